"""Text as people save it: UTF-8, UTF-16 or UTF-32, with or without a BOM, and with any line ends."""

import json
import os
from pathlib import Path

from shoal.cli.output.terminal import CommandError


def decode(data: bytes, source: str) -> str:
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise CommandError(f"{source} is not UTF-8 or UTF-16 text (see byte {error.start})") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str, flag: str) -> str:
    try:
        return decode(Path(path).read_bytes(), f"{flag} {path}")
    except OSError as error:
        raise CommandError(f"{flag} {path}: cannot read that file: {error.strerror}") from None


def json_argument(value: str | None, flag: str) -> str | None:
    """The JSON that a flag gives, either inline or as the name of a file."""
    if value is None:
        return None
    inline = value.lstrip("\ufeff \t\r\n").startswith("{")
    text = value.lstrip("\ufeff") if inline else read_text(value, flag)
    try:
        json.loads(text)
    except (ValueError, RecursionError) as error:
        raise CommandError(f"{flag}{'' if inline else ' ' + value} is not valid JSON: {error}") from None
    return text


def grammar_argument(value: str | None, flag: str) -> str | None:
    """A grammar, inline or as a file's name. Every rule has a colon, so a value without one is a name."""
    if value is None or (":" in value and not os.access(value, os.F_OK)):
        return value
    return read_text(value, flag)
