"""What an output may hold before its constrained text: skipped tokens, reasoning, or one space."""

from typing import NamedTuple


class Preamble(NamedTuple):
    """By default there is none, and the grammar holds from the first token."""

    # The output is free until this text has appeared, and may not stop before.
    reasoning_end: str = ""
    # If set, reasoning_end applies only to an output that opens with this text.
    reasoning_start: str = ""
    # A space at the start of the first token is no part of the text, so the grammar does not see it.
    leading_space: bool = False
    # The grammar does not see this many of the first tokens.
    skipped_tokens: int = 0


NO_PREAMBLE = Preamble()
