"""Turns what libraries and the interpreter write to standard error into records of the service's log."""

import io
import logging
import sys
import threading
from typing import Any, TextIO

HANDLED = "shoal_handled"  # marks a record, which may pass several handlers on its way to the root logger


def redirect_handlers(target: logging.Handler, streams: tuple[TextIO | None, ...]) -> None:
    """Sends the records of every handler that writes to one of `streams` to `target` instead, each once.

    torch, transformers and huggingface_hub each add such a handler, with a format of its own, on import.
    """

    def is_first_time(record: logging.LogRecord) -> bool:
        is_first = not hasattr(record, HANDLED)
        setattr(record, HANDLED, True)
        return is_first

    def divert(record: logging.LogRecord) -> bool:
        target.handle(record)
        return False

    def redirect(handler: logging.Handler) -> None:
        if isinstance(handler, logging.StreamHandler) and handler.stream in streams:
            handler.addFilter(divert)

    class RedirectingLogger(logging.Logger):
        def addHandler(self, hdlr: logging.Handler) -> None:
            redirect(hdlr)
            super().addHandler(hdlr)

    target.addFilter(is_first_time)
    logging.setLoggerClass(RedirectingLogger)
    for logger in list(logging.root.manager.loggerDict.values()):
        for handler in getattr(logger, "handlers", ()):
            redirect(handler)


def log_uncaught_exceptions() -> None:
    """Makes each traceback one record. The interpreter would write it a line at a time."""

    def log(message: str, error: BaseException | None) -> None:
        logging.getLogger(__name__).error(message, exc_info=error)

    def log_thread(failure: threading.ExceptHookArgs) -> None:
        if failure.exc_type is not SystemExit:
            log("an exception ended a thread", failure.exc_value)

    sys.excepthook = lambda _, error, __: log("an exception ended the process", error)
    sys.unraisablehook = lambda failure: log(failure.err_msg or "an exception was ignored", failure.exc_value)
    threading.excepthook = log_thread


class LoggedStream(io.RawIOBase):
    """Stands in for standard error, and hands each piece of text to `target` as a record."""

    def __init__(self, target: logging.Handler, descriptor: int) -> None:
        self._target, self._descriptor = target, descriptor

    def as_text(self) -> TextIO:
        return io.TextIOWrapper(self, "utf-8", "backslashreplace", line_buffering=True)  # type: ignore[type-var]

    def write(self, buffer: Any) -> int:
        if text := bytes(buffer).decode(errors="replace").strip():
            # The command prints "error: ..." when a service cannot start.
            level = logging.ERROR if text.startswith("error: ") else logging.WARNING
            self._target.handle(logging.LogRecord("stderr", level, "", 0, text, None, None))
        return len(buffer)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._descriptor
