"""The process that each grammar's process is forked from. `forks.py` is the worker's client of it.

The server loads the vocabulary once, so that each fork starts in a few milliseconds and shares that memory.
The worker itself must never fork, since gRPC's threads do not survive a fork.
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
from shoal.worker.grammar.forks import COMMAND, FORK, Exit
from shoal.worker.grammar.sandbox.serving import Sandbox
from shoal.worker.grammar.sandbox.vocabulary import GrammarVocabulary


def main(folder: str, vocab_size: str, *stop_ids: str) -> None:
    """Standard input is a socket to the worker. When that closes, this process and all its forks end."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A worker that is asked to stop still finishes requests.
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    worker = socket.socket(fileno=sys.stdin.fileno())
    with suppress(ConnectionError):
        try:
            vocabulary = GrammarVocabulary(Path(folder), int(vocab_size), [int(each) for each in stop_ids])
        except RequestError as error:
            worker.sendall(messages.encode(messages.Failed.of(error)))
        else:
            worker.sendall(messages.encode(None))
            gc.freeze()  # A collection in a fork would copy every page that holds an object.
            _serve(worker, vocabulary)
    os.killpg(os.getpid(), signal.SIGKILL)


def _serve(worker: socket.socket, vocabulary: GrammarVocabulary) -> None:
    """A fork is reaped only when the worker ends it, so the worker never holds a pid that was reused."""
    progress_by_pid: dict[int, mmap] = {}
    while (received := socket.recv_fds(worker, COMMAND.size, 1))[0]:
        (command,), files = COMMAND.unpack(received[0]), received[1]
        if command == FORK:
            progress = mmap(-1, messages.PROGRESS.size)
            if not (pid := os.fork()):
                _run_sandbox(files[0], vocabulary, progress)
            os.close(files[0])
            progress_by_pid[pid] = progress
            worker.sendall(messages.encode(pid))
        else:
            os.kill(command, signal.SIGKILL)
            status = os.waitstatus_to_exitcode(os.waitpid(command, 0)[1])
            with progress_by_pid.pop(command) as progress:
                worker.sendall(messages.encode(Exit(status, *messages.PROGRESS.unpack_from(progress))))


def _run_sandbox(file: int, vocabulary: GrammarVocabulary, progress: mmap) -> NoReturn:
    try:
        devnull = os.open(os.devnull, os.O_RDWR)
        for descriptor in range(3):  # llguidance prints as it aborts, which must not reach the worker's log.
            os.dup2(devnull, descriptor)
        Sandbox(socket.socket(fileno=file), vocabulary, progress).serve()
    except MemoryError:
        os.abort()  # llguidance aborts when out of memory too, so the worker sees one signal for both.
    finally:
        os._exit(0)  # The worker tells one exit from another only by its signal.


if __name__ == "__main__":
    main(*sys.argv[1:])
