"""The output file, which is also the only record of progress.

Each line begins with its request's index and digest. So the file itself shows how far a run came, and
whether it was made from these requests.
"""

import json
import os
import re
import stat
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from shoal.cli.commands.batch.digests import Digests
from shoal.cli.output.terminal import CommandError, name_weights

# JSON allows these unescaped, but they are terminal controls, line ends to some readers, or not UTF-8.
_UNSAFE = re.compile("[\x7f-\x9f\u2028\u2029\ud800-\udfff]")


class ResultFile:
    def __init__(self, file: BinaryIO, name: str, resumable: bool) -> None:
        self._file, self._name, self.resumable = file, name, resumable
        self.on_terminal = file.isatty()
        self.count = self.failed = 0
        self.first_failure = ""
        # By the model that results name, if they do: how many of them each version had a part in.
        self.by_weights: dict[str, Counter[str]] = defaultdict(Counter)
        self.without_weights = 0  # Answers from the first release, which named none.
        self.order_unchecked = 0  # Answers from that release, to lines where the order of keys matters.

    def resume(self, requests: Iterator[tuple[int, Digests]]) -> None:
        """Checks the file's results against each request's line and digest, and cuts off a torn last line."""
        if not self.resumable:
            return
        intact_bytes = self._file.seek(0)
        for written in self._file:
            if not written.strip(b"\r\n"):
                intact_bytes += len(written)
                continue
            line, digests = next(requests, (0, Digests("", "")))
            if not line or not any(self._begins(written, digest) for digest in digests):
                raise self._mismatch(f"is not the result of line {line:,}" if line else "has no request")
            if not written.endswith(b"\n"):
                break
            try:
                result = json.loads(written)
            except ValueError:
                raise self._mismatch("is damaged") from None
            self.order_unchecked += result["digest"] != digests.exact and not result.get("error")
            self._tally(result)
            intact_bytes += len(written)
        self._file.truncate(intact_bytes)

    def add(self, digest: str, result: dict[str, Any]) -> None:
        text = json.dumps({"index": self.count, "digest": digest} | result, ensure_ascii=False, default=list)
        try:
            self._file.write(_UNSAFE.sub(lambda it: f"\\u{ord(it[0]):04x}", text).encode() + b"\n")
            self._file.flush()
        except BrokenPipeError:
            raise
        except OSError as error:
            raise CommandError(f"cannot write {self._name}: {error.strerror}") from None
        self._tally(result)

    def _begins(self, written: bytes, digest: str) -> bool:
        """Whether a line, which may be torn, begins as the next result would with that digest."""
        head = json.dumps({"index": self.count, "digest": digest})[:-1].encode()
        return head.startswith(written.rstrip(b"\0")[: len(head)])

    def _tally(self, result: dict[str, Any]) -> None:
        self.count += 1
        if error := result.get("error"):
            self.failed += 1
            self.first_failure = self.first_failure or f"line {error['line']}: {error['message']}"
        elif "weights" in result:
            self.by_weights[result.get("model", "")].update(
                name_weights(**each) for each in result["weights"]
            )
        else:
            self.without_weights += 1

    def _mismatch(self, problem: str) -> CommandError:
        return CommandError(
            f"{self._name} was made from other requests or flags: its line {self.count + 1:,} {problem}; "
            "name another file, or give --overwrite"
        )


@contextmanager
def open_output(name: str, source: str, overwrite: bool) -> Iterator[ResultFile]:
    if name == "-":
        _refuse_if_input(sys.stdout.buffer, name, source)
        yield ResultFile(sys.stdout.buffer, "standard output", resumable=False)
        return
    path = Path(name)
    try:
        regular = path.is_file() or not path.exists()
        file: Any = path.open("a+b" if regular else "ab")
    except OSError as error:
        raise CommandError(f"cannot write {name}: {error.strerror}") from None
    try:
        if regular:
            _refuse_if_input(file, name, source)
            _lock(file, name)
            if overwrite:
                file.truncate(0)
        yield ResultFile(file, name, resumable=regular)
    finally:
        with suppress(OSError):  # Only a write that has failed already can be left to flush.
            file.close()


def _refuse_if_input(file: BinaryIO, name: str, source: str) -> None:
    with suppress(OSError):
        written = os.fstat(file.fileno())
        read = os.fstat(sys.stdin.fileno()) if source == "-" else Path(source).stat()
        if stat.S_ISREG(written.st_mode) and os.path.samestat(written, read):
            raise CommandError(f"--output {name} is the input; name another file")


def _lock(file: BinaryIO, name: str) -> None:
    if sys.platform != "win32":
        import fcntl

        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise CommandError(f"another run is writing {name}") from None
        except OSError:
            pass  # Some network file systems have no locks.
