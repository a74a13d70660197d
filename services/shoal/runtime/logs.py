"""Log lines, as text or as JSON. A call's `extra` becomes fields of the line."""

import json
import logging
import re
from datetime import UTC, datetime

_STANDARD = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_PLAIN = re.compile(r"[\w.,:/-]+", re.ASCII)


def configure(service: str, level: str, form: str) -> None:
    handler = logging.StreamHandler()
    text = f"%(asctime)s {service} %(levelname)s %(message)s"
    handler.setFormatter(_Json(service) if form == "json" else _Text(text, datefmt="%H:%M:%S"))
    logging.basicConfig(handlers=[handler])
    logging.captureWarnings(True)
    logging.getLogger("shoal").setLevel(level.upper())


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
