"""The process that grammars' processes are forked from. `forks.py` is the worker's side of it.

It loads the vocabulary once, so that each fork starts in a few milliseconds and shares that memory. The
worker itself must never fork, since gRPC's threads do not survive it.
"""

import gc
import os
import resource
import signal
import socket
import sys
from contextlib import suppress
from mmap import mmap
from pathlib import Path
from typing import NoReturn

from shoal.common.errors import RequestError
from shoal.worker.grammar import messages
from shoal.worker.grammar.forks import FORK, ORDER, Exit
from shoal.worker.grammar.sandbox import Sandbox
from shoal.worker.grammar.vocabulary import Vocabulary


def main(folder: str, vocab_size: str, *stop_ids: str) -> None:
    """Standard input is a socket to the worker. When that closes, this process and all its forks end."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A worker that is asked to stop still finishes requests.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    worker = socket.socket(fileno=sys.stdin.fileno())
    with suppress(ConnectionError):
        try:
            vocabulary = Vocabulary(Path(folder), int(vocab_size), [int(each) for each in stop_ids])
        except RequestError as error:
            worker.sendall(messages.encode(messages.Failed.of(error)))
        else:
            worker.sendall(messages.encode(None))
            gc.freeze()  # A collection in a fork would copy every page that holds an object.
            _serve(worker, vocabulary)
    os.killpg(os.getpid(), signal.SIGKILL)


def _serve(worker: socket.socket, vocabulary: Vocabulary) -> None:
    """A fork is reaped only when the worker ends it, so until then its id cannot be another process's."""
    counters: dict[int, mmap] = {}
    while (received := socket.recv_fds(worker, ORDER.size, 1))[0]:
        (order,), files = ORDER.unpack(received[0]), received[1]
        if order == FORK:
            begun = mmap(-1, messages.BEGUN.size)
            if not (pid := os.fork()):
                _be_sandbox(files[0], vocabulary, begun)
            os.close(files[0])
            counters[pid] = begun
            worker.sendall(messages.encode(pid))
        else:
            os.kill(order, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(order, 0)[1])
            with counters.pop(order) as begun:
                worker.sendall(messages.encode(Exit(status, *messages.BEGUN.unpack_from(begun))))


def _be_sandbox(file: int, vocabulary: Vocabulary, begun: mmap) -> NoReturn:
    status = 1
    try:
        nowhere = os.open(os.devnull, os.O_RDWR)
        for standard in range(3):  # What llguidance prints as it aborts does not belong in the worker's log.
            os.dup2(nowhere, standard)
        Sandbox(socket.socket(fileno=file), vocabulary, begun).serve()
        status = 0
    except MemoryError:
        os.abort()  # as llguidance does
    finally:
        os._exit(status)


if __name__ == "__main__":
    main(*sys.argv[1:])
