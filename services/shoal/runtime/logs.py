"""Log lines, as text or as JSON. A call's `extra` becomes fields of the line."""

import json
import logging
import re
import sys
from datetime import UTC, datetime
from typing import TextIO

from shoal.runtime.lossy_output import LossyOutput, dropped_notice, make_pipe_non_blocking

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_PLAIN = re.compile(r"[\w.,:/-]+", re.ASCII)


def configure(service: str, level: str, form: str) -> None:
    """Takes over standard error, so that no log line, traceback or progress bar waits for a reader."""
    text = f"%(asctime)s {service} %(levelname)s %(message)s"
    formatter = _Json(service) if form == "json" else _Text(text, datefmt="%H:%M:%S")

    def notice(count: int) -> str:
        line = {"levelname": "WARNING", "msg": dropped_notice(count), "dropped_lines": count}
        return formatter.format(logging.makeLogRecord(line))

    if sys.stderr:  # It is None when the process was started with it closed.
        make_pipe_non_blocking(sys.stderr.fileno())
        output = LossyOutput(sys.stderr.fileno(), notice)
        sys.stderr = output.as_text(sys.stderr.encoding)
        handler = _Handler(output)
        handler.setFormatter(formatter)
        logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("shoal").setLevel(level.upper())


def dropped_lines() -> int:
    return sum(each.output.dropped_lines for each in logging.root.handlers if isinstance(each, _Handler))


class _Handler(logging.StreamHandler[TextIO]):
    def __init__(self, output: LossyOutput) -> None:
        super().__init__(sys.stderr)
        self.output = output

    def emit(self, record: logging.LogRecord) -> None:
        super().emit(record)
        if record.levelno >= logging.CRITICAL:  # The process is about to end, perhaps by `os._exit`.
            self.output.wait_until_written()


def _fields(record: logging.LogRecord) -> dict[str, object]:
    return {name: value for name, value in vars(record).items() if name not in _STANDARD}


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """A caller chooses its request's id, so values are quoted where they could forge a line."""
        words = [super().formatMessage(record)]
        for name, value in _fields(record).items():
            words.append(f"{name}={value if _PLAIN.fullmatch(str(value)) else json.dumps(str(value))}")
        return " ".join(words)


class _Json(logging.Formatter):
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
