"""Finds the common kind of ambiguous grammar, whose parser does cubic work that llguidance does not count.

A rule that can both begin and end with itself, such as `e: e "+" e`, always gives some text two parses.
"""

import re
from dataclasses import dataclass, field

_MAX_RULES = 1_000  # The search is quadratic. A larger grammar is limited only by its CPU budget.
_RULE = re.compile(
    r"^[ \t]*[?!]?([a-z_][\w-]*+)(?:\[[^\]\n]*\])?(?:\.-?\d+)?[ \t]*:|^[ \t]*[%A-Z].*", re.MULTILINE
)
_SYMBOL = re.compile(r"([\w-]+|[(\[|]|[)\]])\s*+([?*]|\{\s*[0,][^}]*\}|\{[^}]*\})?")


@dataclass
class _Ends:
    """The symbols with which a piece of a rule can begin and end."""

    first: set[str] = field(default_factory=set)
    last: set[str] = field(default_factory=set)
    optional: bool = True

    def then(self, other: "_Ends") -> "_Ends":
        first = self.first | other.first if self.optional else self.first
        last = self.last | other.last if other.optional else other.last
        return _Ends(first, last, self.optional and other.optional)


def is_ambiguous(outline: str) -> bool:
    """`outline` is a Lark grammar with a terminal's name for each string, expression and directive."""
    parts = _RULE.split(outline)
    bodies = {name: body for name, body in zip(parts[1::2], parts[2::2], strict=True) if name}
    if len(bodies) > _MAX_RULES:
        return False
    ends = {name: _ends_of(body) for name, body in bodies.items()}
    first = {name: each.first for name, each in ends.items()}
    last = {name: each.last for name, each in ends.items()}
    return any(_reaches_itself(name, first) and _reaches_itself(name, last) for name in ends)


def _ends_of(body: str) -> _Ends:
    groups = [[_Ends()]]  # the alternatives of each open group
    for symbol, repeat in _SYMBOL.findall(body):
        if symbol in "([":
            groups.append([_Ends()])
        elif symbol == "|":
            groups[-1].append(_Ends())
        else:
            closes = symbol in ")]" and len(groups) > 1
            piece = _either(groups.pop()) if closes else _Ends({symbol}, {symbol}, optional=False)
            piece.optional |= symbol == "]" or re.match(r"[?*]|\{\s*[0,]", repeat) is not None
            groups[-1][-1] = groups[-1][-1].then(piece)
    return _either(groups[0])


def _either(alternatives: list[_Ends]) -> _Ends:
    first = {symbol for each in alternatives for symbol in each.first}
    last = {symbol for each in alternatives for symbol in each.last}
    return _Ends(first, last, any(each.optional for each in alternatives))


def _reaches_itself(rule: str, edges: dict[str, set[str]]) -> bool:
    seen, pending = set(edges[rule]), list(edges[rule])
    while pending and rule not in seen:
        new = edges.get(pending.pop(), set()) - seen
        seen |= new
        pending += new
    return rule in seen
