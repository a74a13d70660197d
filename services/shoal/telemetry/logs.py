"""Log lines, as text or as JSON. A call's `extra` becomes fields of the line."""

import json
import logging
import os
import re
import sys
from datetime import UTC, datetime
from typing import TextIO

from shoal.common.errors import RequestError
from shoal.telemetry import foreign_output
from shoal.telemetry.lossy_output import LossyOutput, dropped_notice, make_pipe_non_blocking

_STANDARD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime", foreign_output.HANDLED}
_PLAIN = re.compile(r"[\w.,:/-]+", re.ASCII)
# Where an error's message may begin to quote the request: at a quoted value, a list or an object, at the
# value that was given in place of a right one, or at the colon before the words of a library or a template.
_QUOTATION = re.compile(r"""(?<!\w)['"\[{]|, not |:\s""")
_MAX_PROBLEM_CHARACTERS = 200


def configure(service: str, level: str, form: str) -> None:
    """Takes over standard error, so that no log line, traceback or progress bar waits for a reader."""
    text = f"%(asctime)s {service} %(levelname)s %(message)s"
    formatter = _JsonFormatter(service) if form == "json" else _TextFormatter(text, datefmt="%H:%M:%S")

    def notice(count: int) -> str:
        line = {"levelname": "WARNING", "msg": dropped_notice(count), "dropped_lines": count}
        return formatter.format(logging.makeLogRecord(line))

    if sys.stderr:  # It is None when the process was started with it closed.
        make_pipe_non_blocking(sys.stderr.fileno())
        output = LossyOutput(sys.stderr.fileno(), notice)
        handler = _Handler(output, sys.stderr.encoding)
        handler.setFormatter(formatter)
        logging.basicConfig(handlers=[handler])
        if form == "json":
            os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
            foreign_output.log_uncaught_exceptions()
            sys.stderr = foreign_output.LoggedStream(handler, output.fileno()).as_text()
        else:
            sys.stderr = handler.stream
        foreign_output.redirect_handlers(handler, (sys.__stderr__, sys.stderr))
    logging.captureWarnings(True)
    logging.getLogger("shoal").setLevel(level.upper())


def dropped_lines() -> int:
    return sum(each.output.dropped_lines for each in logging.root.handlers if isinstance(each, _Handler))


def error_fields(error: RequestError) -> dict[str, str]:
    """For the `extra` of a line about a failed call. The message ends before it can quote the request."""
    message = str(error)
    problem = _QUOTATION.split(message, maxsplit=1)[0][:_MAX_PROBLEM_CHARACTERS]
    return {"reason": error.reason, "problem": problem if problem == message else f"{problem.rstrip()} ..."}


class _Handler(logging.StreamHandler[TextIO]):
    def __init__(self, output: LossyOutput, encoding: str) -> None:
        super().__init__(output.as_text(encoding))
        self.output = output

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        if record.levelno >= logging.CRITICAL:  # The process is about to end, perhaps by `os._exit`.
            self.output.wait_until_written()


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _STANDARD_ATTRIBUTES}


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Escapes line breaks, so that a caller's request id or weights label cannot forge a line."""
        record.message = record.message.replace("\r", "\\r").replace("\n", "\\n")
        words = [super().formatMessage(record)]
        for name, value in _fields(record).items():
            words.append(f"{name}={value if _PLAIN.fullmatch(str(value)) else json.dumps(str(value))}")
        return " ".join(words)


class _JsonFormatter(logging.Formatter):
    def __init__(self, service: str) -> None:
        super().__init__()
        self._service = service

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "service": self._service,
            "message": record.getMessage(),
            **_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)
