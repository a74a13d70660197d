"""Recognises a CSV file that was given in place of JSON Lines, so that it is refused and not run."""

import csv
import json
import re

BLANK = " \t\n\ufeff"  # Files that were joined have a BOM in the middle.
_LONGEST_ROW = 2**16  # Only this much of a row is looked at.
_QUOTED_CELLS = re.compile(r'"[^"]*+"[,;\t]++ *+[^\s,;]|\w*+[,;\t]"')  # A quoted cell beside another.
_TITLE_ROWS = 10  # How far down a table's first row is looked for.
_HEADINGS = {"prompt", "text", "input", "question", "instruction", "message"}


def is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def is_csv(head: str, name: str) -> bool:
    """`head` is the file's start. A quoted cell is valid JSON, so parsing alone would not tell."""
    for row in head.split("\n", _TITLE_ROWS)[:_TITLE_ROWS]:
        row = row[:_LONGEST_ROW].strip(BLANK)
        if row.startswith(("{", "[")):
            return False
        if row and name.lower().endswith((".csv", ".tsv")):
            return True
        if is_json(row):
            value = json.loads(row)
            named_json_lines = name.lower().endswith((".jsonl", ".ndjson"))
            return not named_json_lines and isinstance(value, str) and _is_heading(value)
        cells = (cell for delimiter in ",;\t" for cell in next(csv.reader([row], delimiter=delimiter)))
        if _QUOTED_CELLS.match(row) or any(map(_is_heading, cells)):
            return True
    return False


def _is_heading(cell: str) -> bool:
    return cell.strip().lower().removesuffix("s") in _HEADINGS
