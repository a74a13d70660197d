"""Writes pieces of a Lark grammar, in llguidance's dialect: strings, special tokens and free text."""

import json
from collections.abc import Mapping

from shoal.common.call_syntax.markup import pieces_of

ANYTHING = "(?s:.*)"  # a regular expression for any text


def lark_string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def lark_text_or_token(text: str, special: Mapping[str, int]) -> str:
    """Where `text` is a special token, the model may write that token or spell it out."""
    return f"({lark_string(text)} | <[{special[text]}]>)" if text in special else lark_string(text)


def lark_markup(markup: str, special: Mapping[str, int]) -> str:
    """`special` gives the ids of special tokens, which a grammar's strings do not match.

    Whitespace is optional unless it parts two words, since the versions of one format differ in it.
    """
    pieces, symbols = pieces_of(markup), []
    for piece, following in zip(pieces, [*pieces[1:], ""], strict=False):
        optional = piece.isspace() and not following[:1].isalnum()
        symbols.append(f"<[{special[piece]}]>" if piece in special else lark_string(piece) + "?" * optional)
    return " ".join(symbols)


def lark_repeats(expression: str, most: int | None) -> str:
    """Up to `most` repeats of an expression, to be appended to a rule. None sets no limit."""
    return "" if most == 0 else f" ({expression}){'*' if most is None else f'{{0,{most}}}'}"


def lark_text_without(marker: str) -> str:
    """A terminal's expression for any text that does not spell `marker`."""
    return f"/{ANYTHING}/ & ~(/{ANYTHING}/ {lark_string(marker)} /{ANYTHING}/)"


def lark_up_to(terminal: str, body: str, marker: str, special: Mapping[str, int]) -> tuple[str, str]:
    """The symbols for some text and the marker that ends it, and the definition of their `terminal`.

    `body` is a terminal's expression for the text. The lexer takes the longest match and never backs up, so
    a marker that is not a special token must be part of the same terminal.
    """
    if marker in special:
        return f"{terminal} <[{special[marker]}]>", f"{terminal}: {body}"
    return terminal, f"{terminal}: ({body}) {lark_string(marker)}"
