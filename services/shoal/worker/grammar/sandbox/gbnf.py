"""Translates GBNF, the grammar format of llama.cpp, to Lark.

llguidance's own converter garbles `\\u` escapes, keeps `.` from matching a newline, and takes
quadratic time on a long grammar.
"""

import re
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter

from shoal.common.call_syntax.lark_syntax import lark_string

_GAP = r"(?:\s|\#[^\n]*+)*+"
_PART = re.compile(
    rf"""{_GAP}(?:
        (?P<rule>[\w-]++)[ \t]*+::=
      | (?P<name>[\w-]+)
      | "(?P<literal>(?:[^"\\]|\\.)*+)"
      | \[(?P<set>(?:[^\]\\]|\\.)*+)\]
      | (?P<operator>[|()*+?.]|\{{\s*\d+\s*(?:,\s*\d*\s*)?\}})
      | (?P<end>\Z)
      | (?P<unknown>.)
    )""",
    re.VERBOSE | re.DOTALL,
)
_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {character: character for character in '\\"[]-^/'}
_FIRST_RULE = re.compile(rf"{_GAP}[\w-]++[ \t]*+::=")


class _Reference(str):
    """A rule's name, among pieces of Lark."""


def is_gbnf(text: str) -> bool:
    return _FIRST_RULE.match(text) is not None


def gbnf_to_lark(text: str) -> str:
    rules = _parse_rules(text)
    if "root" not in rules:
        raise ValueError("a GBNF grammar needs a rule named root")
    # A rule without recursion becomes a terminal (upper case), which is one regular expression. That is much
    # faster, and the lexer, which takes the longest match and never backs up, does not split it into parts.
    regular = _non_recursive_rules(rules)
    names = {}
    for index, name in enumerate(rules):
        plain = f"r{index}_{re.sub('[^a-zA-Z0-9]', '_', name)}"
        names[name] = plain.upper() if name in regular else plain.lower()
    lines = [
        f"{names[name]}: {' '.join(names[part] if type(part) is _Reference else part for part in body)}"
        for name, body in rules.items()
    ]
    return "\n".join([f"start: {names['root']}", *lines, ""])


def _parse_rules(text: str) -> dict[str, list[str]]:
    rules: dict[str, list[str]] = {}
    body: list[str] = []
    for found in _PART.finditer(text):
        kind = str(found.lastgroup)
        part = found[kind]
        if (kind in ("rule", "end") or found["operator"] in ("|", ")")) and body[-1:] in ([], ["|"], ["("]):
            body.append('""')
        if kind == "rule":
            if part in rules:
                raise ValueError(f"the rule {part} is defined twice")
            body = rules[part] = []
        elif kind == "name":
            body.append(_Reference(part))
        elif kind == "literal":
            body.append(lark_string("".join(map(_unescape, _CHARACTER.findall(part)))))
        elif kind == "set":
            body.append(_character_class(part))
        elif kind == "operator":
            body.append("/(?s:.)/" if part == "." else "".join(part.split()))
        elif kind == "unknown":
            line = text.count("\n", 0, found.end()) + 1
            raise ValueError(f"line {line} cannot be read from {text[found.end() - 1 :][:30]!r}")
    return rules


def _non_recursive_rules(rules: dict[str, list[str]]) -> set[str]:
    """The rules from which no chain of references leads into a cycle."""
    references = {name: [part for part in body if type(part) is _Reference] for name, body in rules.items()}
    for name, others in references.items():
        if undefined := [other for other in others if other not in rules]:
            raise ValueError(f"the rule {name} refers to {undefined[0]}, which is not defined")
    sorter = TopologicalSorter[str](references)
    with suppress(CycleError):  # The sorter still yields every rule that no cycle blocks.
        sorter.prepare()
    found: set[str] = set()
    while ready := sorter.get_ready():
        found.update(ready)
        sorter.done(*ready)
    return found


def _character_class(inside: str) -> str:
    negated = inside.startswith("^")
    members = _CHARACTER.findall(inside[negated:])
    written: list[str] = []
    for index, member in enumerate(members):
        joins = member == "-" and 0 < index < len(members) - 1 and "-" not in written[-2:]
        written.append("-" if joins else f"\\x{{{ord(_unescape(member)):x}}}")
    return f"/[{'^' * negated}{''.join(written)}]/"


def _unescape(written: str) -> str:
    if len(written) == 1:
        return written
    point = int(written[2:], 16) if len(written) > 2 else None
    if point is not None and (point < 0xD800 or 0xDFFF < point <= 0x10FFFF):
        return chr(point)
    if written[1] not in _ESCAPES:
        raise ValueError(f"{written} is not an escape of GBNF")
    return _ESCAPES[written[1]]
