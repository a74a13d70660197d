"""Rewrites the parts of a `pattern` that llguidance does not take: lookaround, `\\b` and backreferences."""

import re

from shoal.worker.grammar.schemas.nodes import Json, Substitute

_CLASS = r"\[(?:[^\]\\]|\\.)*+\]"
_PIECE = re.compile(rf"\\k<\w+>|\\[1-9]\d*|\\.|{_CLASS}|\(\?<?[=!]|.", re.DOTALL)
_LOOKAROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_BACKREFERENCE = re.compile(r"\\(k<|[1-9])")
_ANY = r"[\s\S]"

# One character, which is captured in the form that goes between brackets.
_CHARACTER = r"(?:\[(?P<set>(?!\^)(?:[^\]\\]|\\.)++)\]|(?P<one>\\[dswnrt\W]|[\w @/:,_-]))"
# A grammar has no complement, so only negative lookaheads of these shapes have an equivalent.
_NEGATIVE_LOOKAHEADS = [
    (re.compile(shape.replace("X", _CHARACTER)), equivalent)
    for shape, equivalent in {
        "X": "^(?:[^X]|$)",  # does not start with it
        r"X\*\$": "[^X]",  # has something else
        r"\.\*X": "^[^X]*$",  # does not have it
        r"\.\*X\$": "(?:^|[^X])$",  # does not end with it
        r"\.\*X(?P=one)": "^[X]?(?:[^X][X]?)*$",  # never has it twice in a row
    }.items()
]

_DECIMAL = re.compile(
    re.escape(r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,WHOLE}|(?=[\d.]{1,LENGTH}0*$)FRACTION0*$)")
    .replace("WHOLE", r"(?P<whole>\d{1,2})")
    .replace("LENGTH", r"\d+")
    .replace("FRACTION", r"(?:\\d\{0,(?P=whole)\}\\\.\\d\{0,(?P<places>\d{1,2})\}|\\d\*\\\.\\d\*)")
)
_ZOD_DURATION = (
    r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(?=\d)(\d+H)?(\d+M)?(\d+([.,]\d+)?S)?)?)$"
)


def substitute_pattern(schema: Json) -> Substitute | None:
    pattern = schema["pattern"]
    if decimal := _DECIMAL.fullmatch(pattern):
        return Substitute([{"pattern": _decimal(int(decimal["whole"]), decimal["places"])}])
    pieces = _PIECE.findall(pattern)
    if (plain := _without_assertions(pieces)) == pattern:
        return None
    if pattern == _ZOD_DURATION:  # Its lookaheads only rule out a P or a T with nothing after it.
        return Substitute([{"pattern": plain}, {"pattern": "[^PT]$"}])
    if pieces[0] != "^" or any(piece == "|" and not depth for piece, depth in _with_depths(pieces)):
        return Substitute([{"pattern": plain}], sufficient=False)

    # Each lookahead at the start is a pattern of its own, which the whole string must match too.
    patterns, rest, sufficient = [], pieces[1:], True
    while rest and rest[0] in ("(?=", "(?!"):
        end = _end_of_group(rest)
        sign, inside, rest = rest[0], rest[1:end], rest[end + 1 :]
        looser = _without_assertions(inside)
        equivalent = f"^(?:{looser})" if sign == "(?=" else _without_match("".join(inside))
        if sign == "(?=" and inside[-1:] == ["$"] and "|" not in inside:
            equivalent = f"^{looser}"  # llguidance takes $ only at the very end.
        elif sign == "(?=" and "$" in inside:
            equivalent = None
        patterns += [equivalent] if equivalent else []
        sufficient &= equivalent is not None and looser == "".join(inside)
    patterns.append("^" + (looser := _without_assertions(rest)))
    return Substitute([{"pattern": each} for each in patterns], sufficient and looser == "".join(rest))


def other_than(texts: list[str]) -> str:
    """A pattern for every string but these."""
    following: dict[str, set[str]] = {}
    for text in texts:
        for length in range(len(text) + 1):
            following.setdefault(text[:length], set()).update(text[length : length + 1])
    alternatives = []
    for prefix, characters in following.items():
        departure = f"[^{escape(''.join(sorted(characters)))}]" if characters else _ANY
        alternatives.append(f"{escape(prefix)}(?:{departure}{_ANY}*){'' if prefix in texts else '?'}")
    return f"^(?:{'|'.join(alternatives)})$"


def as_whole_match(pattern: str) -> str:
    """An expression for the whole of each string in which `pattern` is found."""
    alternatives: list[list[str]] = [[]]
    for piece, depth in _with_depths(_PIECE.findall(pattern)):
        if piece == "|" and not depth:
            alternatives.append([])
        else:
            alternatives[-1].append(piece)
    for pieces in alternatives:
        pieces[:] = pieces[1:] if pieces[:1] == ["^"] else [f"{_ANY}*", *pieces]
        pieces[:] = pieces[:-1] if pieces[-1:] == ["$"] else [*pieces, f"{_ANY}*"]
    return "|".join(f"(?:{''.join(pieces)})" for pieces in alternatives)


def escape(text: str) -> str:
    return "".join(each if each.isalnum() else f"\\x{{{ord(each):x}}}" for each in text)


def _without_match(lookahead: str) -> str | None:
    """A pattern for strings at whose start `lookahead` does not match."""
    if (lookahead := lookahead.removeprefix("^")) == "$":
        return _ANY
    for shape, equivalent in _NEGATIVE_LOOKAHEADS:
        if found := shape.fullmatch(lookahead):
            return equivalent.replace("X", found["set"] or found["one"])
    return None


def _decimal(whole: int, places: str | None) -> str:
    """Decimals within pydantic's max_digits and decimal_places.

    The pattern that pydantic 2.12 writes for them lacks an anchor, and lets through what it then rejects.
    """

    def digits(before: int, after: int) -> str:
        if not before:  # pydantic counts a bare 0 as a digit before the point.
            return rf"0\.[0-9]{{1,{max(1, after)}}}"
        return f"(?:0|[1-9][0-9]{{0,{before - 1}}})" + (rf"(?:\.[0-9]{{1,{after}}})?" if after else "")

    if places is not None:
        return f"^[+-]?{digits(whole, int(places))}$"
    return f"^[+-]?(?:{'|'.join(digits(before, whole - before) for before in range(whole + 1))})$"


def _with_depths(pieces: list[str]) -> list[tuple[str, int]]:
    """Each piece with the number of groups that are open after it."""
    depth, found = 0, []
    for piece in pieces:
        depth += piece.startswith("(") - (piece == ")")
        found.append((piece, depth))
    return found


def _end_of_group(pieces: list[str]) -> int:
    return next((at for at, (_, depth) in enumerate(_with_depths(pieces)) if not depth), len(pieces))


def _without_assertions(pieces: list[str]) -> str:
    """A pattern that matches all that the given one does."""
    kept, outside = [], None  # `outside` is the depth around the lookaround that is being skipped
    for piece, depth in _with_depths(pieces):
        if outside is not None:
            outside = None if depth == outside else outside
        elif piece in _LOOKAROUNDS:
            outside = depth - 1
        elif piece not in (r"\b", r"\B"):
            kept.append(f"(?:{_ANY}*)" if _BACKREFERENCE.match(piece) else piece)
    return "".join(kept)
