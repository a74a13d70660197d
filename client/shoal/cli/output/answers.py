"""How `shoal generate` and `shoal chat` show an answer as it is made."""

import sys
from typing import TYPE_CHECKING

from shoal.cli.output.terminal import write

if TYPE_CHECKING:
    from shoal.client import Stream


def print_stream(stream: "Stream", shown: list[str]) -> None:
    """Prints the answer to stdout and any reasoning to stderr. `shown` keeps the text even if interrupted."""
    try:
        for piece in stream:
            if piece.reasoning:
                write(piece.reasoning, sys.stderr)
            shown.append(piece.text)
            write(piece.text, sys.stdout)
    finally:
        if any(shown) and not "".join(shown).endswith("\n"):
            write("\n", sys.stdout)
