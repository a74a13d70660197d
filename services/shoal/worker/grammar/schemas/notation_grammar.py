"""Writes the Lark grammar of a tool's arguments in a notation other than JSON.

llguidance compiles schemas for JSON alone. So the objects, arrays and unquoted strings of a notation are
spelt out here, and whatever the notation writes as JSON does, such as a number, is handed to `%json`.
"""

import json
import re
from collections.abc import Callable, Iterator, Mapping

from llguidance import regex_to_lark

from shoal.common.call_syntax.lark_syntax import lark_markup, lark_string, lark_text_without, lark_up_to
from shoal.common.call_syntax.notations import CONSTANTS, LiteralNotation, Members, Notation, TaggedNotation
from shoal.worker.grammar.schemas.nodes import Json, Place
from shoal.worker.grammar.schemas.raw_strings import raw_string_conditions
from shoal.worker.grammar.schemas.shapes import Conditions, Shape, shapes_of

_TRACKED_NAMES = 64  # A rule's parameter has this many bits, one for each name that has been written.
_UNENFORCED = ("patternProperties", "minProperties", "maxProperties")
_SPELLINGS = {ours: (ours, pythons) for pythons, ours in CONSTANTS.items()}
_PYTHON_ESCAPE = r"\\([^xuU]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U000[0-9a-fA-F]{5})"
_PYTHON_STRING = rf"""/"([^"\\]|{_PYTHON_ESCAPE})*"|'([^'\\]|{_PYTHON_ESCAPE})*'/"""
_PYTHON_KEY = r""""[^"\\\n]*"|'[^'\\\n]*'"""
_NO_QUOTE_INSIDE = r"/[^'\\]*/"


class NotationGrammar:
    """`document` is in llguidance's keywords, and `embed` writes a part of it as `%json`.

    Raises ValueError if the notation cannot write any arguments that the schema allows.
    """

    def __init__(
        self, document: Json, notation: Notation, special: Mapping[str, int], embed: Callable[[Json], str]
    ) -> None:
        self.gaps: dict[Place, None] = {}  # the keywords that are left out, in order and without repeats
        self._notation, self._special, self._embed = notation, special, embed
        self._definitions: Json = document.get("$defs", {})
        self._rules: list[str] = []
        self._symbols: dict[object, str] = {}  # for each expression or value that already has a rule
        # A queue, since a schema may refer to itself.
        self._unwritten: list[tuple[str, list[Shape], str]] = []
        try:
            objects = [shape for shape in shapes_of([document], self._definitions) if "object" in shape.types]
            self._define("start", [self._arguments(shape) for shape in objects], "#")
            for name, shapes, path in self._unwritten:
                if isinstance(notation, TaggedNotation):
                    self._define(name, list(self._tagged_values(notation, shapes, path)), path)
                else:
                    forms = [each for shape in shapes for each in self._literals(notation, shape, path)]
                    self._define(name, forms, path)
        except RecursionError:
            raise ValueError("a $ref leads back to itself") from None
        self.text = "\n".join(self._rules)

    def _define(self, name: str, alternatives: list[str | None], path: str) -> None:
        if not any(alternatives):
            raise ValueError(f"the model's format can write no value that is allowed at {path[-200:]}")
        self._rules.append(f"{name}: {' | '.join(dict.fromkeys(filter(None, alternatives)))}")

    def _value(self, conditions: Conditions, path: str) -> str | None:
        """The rule for a value, or None if no value is allowed."""
        key = tuple(dict.fromkeys(id(each) for each in conditions if each is not True))
        if key not in self._symbols:
            if not (shapes := shapes_of(conditions, self._definitions)):
                return None
            self._symbols[key] = f"value_{len(self._symbols)}"
            self._unwritten.append((self._symbols[key], shapes, path))
        return self._symbols[key]

    def _arguments(self, shape: Shape) -> str | None:
        notation = self._notation
        if shape.values is not None:
            self.gaps[Place("enum" if shape.every("enum") else "const", "#")] = None
        if isinstance(notation, LiteralNotation):
            return self._object(notation, notation.arguments, shape, "#")
        before, after = self._markup(notation.before_key), self._markup(notation.after_key)
        after += f" {lark_string(notation.padding)}"
        members = self._members(shape, "#", notation.key_pattern, f'{before} KEY {after} VALUE "\\n"?', "")
        return members and f"{members} {self._markup(notation.end)}"

    def _tagged_values(self, notation: TaggedNotation, shapes: list[Shape], path: str) -> Iterator[str]:
        """The ways to write a value of any of these shapes, with its closing tag."""
        closer = f"{lark_string(notation.padding)} {self._markup(notation.after_value)}"
        containers = []
        for shape in shapes:
            if "string" in shape.types:
                yield self._raw_string(shape, path, notation.padding, notation.after_value)
            yield from (f"{each} {closer}" for each in self._scalars(shape))
            if types := sorted(shape.types & {"array", "object"}):
                containers.append(shape.as_schema(*types))
        if containers:  # They go together, since llguidance refuses alone one that nothing satisfies.
            yield f"{self._json({'anyOf': containers})} {closer}"

    def _literals(self, notation: LiteralNotation, shape: Shape, path: str) -> Iterator[str | None]:
        """The ways to write a value of this shape."""
        yield from self._scalars(shape)
        if "string" in shape.types:
            yield from self._quoted_strings(notation, shape, path)
        if shape.values is not None:
            yield from (
                self._exactly(notation, each) for each in shape.values if isinstance(each, dict | list)
            )
            return
        if "array" in shape.types:
            yield self._array(notation, shape, path)
        if "object" in shape.types:
            yield self._object(notation, notation.objects, shape, path)

    def _scalars(self, shape: Shape) -> Iterator[str]:
        for value, kind in ((None, "null"), (True, "boolean"), (False, "boolean")):
            if kind in shape.types and (shape.values is None or any(each is value for each in shape.values)):
                yield from map(lark_string, _SPELLINGS[json.dumps(value)])
        if kinds := [kind for kind in ("number", "integer") if kind in shape.types]:
            yield self._json(shape.as_schema(kinds[0]))

    def _quoted_strings(self, notation: LiteralNotation, shape: Shape, path: str) -> Iterator[str]:
        if notation.quote:
            yield f"{self._markup(notation.quote)} {self._raw_string(shape, path, '', notation.quote)}"
            return
        conditions, gaps = raw_string_conditions(shape)
        if not (conditions or gaps):
            yield self._terminal(_PYTHON_STRING)
            return
        yield self._json(shape.as_schema("string"))  # Python reads a JSON string as JSON does.
        if not gaps and not any("'" in str(each) or "\\" in str(each) for each in shape.values or ()):
            yield self._terminal(f""""'" ({" & ".join([*conditions, _NO_QUOTE_INSIDE])}) "'" """)

    def _raw_string(self, shape: Shape, path: str, padding: str, closer: str) -> str:
        conditions, gaps = raw_string_conditions(shape)
        self.gaps |= dict.fromkeys(Place(keyword, path) for keyword in gaps)
        body = " & ".join([*conditions, lark_text_without(closer)])
        if conditions and padding:  # Otherwise the padding is optional, and the text may include it.
            body = f"({body}) {lark_string(padding)}"
        if body not in self._symbols:
            self._symbols[body], rule = lark_up_to(f"TEXT_{len(self._symbols)}", body, closer, self._special)
            self._rules.append(rule)
        return self._symbols[body]

    def _array(self, notation: LiteralNotation, shape: Shape, path: str) -> str | None:
        least, most = shape.bounds("minItems", "maxItems")
        comma = self._markup(notation.comma)
        # The first item is always spelt out, since no comma comes before it.
        spelt = max([1, *map(len, shape.every("prefixItems"))])
        items = []
        for index in range(spelt + 1):
            is_allowed = most is None or index < most
            if not (item := is_allowed and self._value(shape.of_item(index), f"{path}/items")):
                most = index
                break
            items.append(item)
        if most is not None and most < least:
            return None
        rest = ""
        if len(items) > spelt:
            rest = (
                f"({comma} {items.pop()}){{{max(0, least - spelt)},{'' if most is None else most - spelt}}}"
            )
        for index, item in reversed(list(enumerate(items))):
            rest = f"({comma if index else ''} {item} {rest}){'?' if index >= least else ''}"
        return f'"[" {rest} "]"'

    def _object(self, notation: LiteralNotation, members: Members, shape: Shape, path: str) -> str | None:
        member = f"KEY {self._markup(members.after_key)} VALUE"
        inside = self._members(shape, path, members.key_pattern, member, self._markup(notation.comma))
        return inside and f"{self._markup(members.start)} {inside} {self._markup(members.end)}"

    def _members(self, shape: Shape, path: str, key_pattern: str | None, form: str, comma: str) -> str | None:
        """An object's members in any order, each at most once. `form` has the words KEY and VALUE.

        The order is free because templates differ in it: Gemma's sorts the keys.
        """
        self.gaps |= dict.fromkeys(Place(keyword, path) for keyword in _UNENFORCED if shape.every(keyword))
        required = dict.fromkeys(name for names in shape.every("required") for name in names)
        names = required | dict.fromkeys(name for listed in shape.every("properties") for name in listed)
        members = []
        for name in names:
            key = self._key(name, key_pattern)
            if key and (value := self._value(shape.of_property(name), f"{path}/properties/{name}")):
                members.append(form.replace("VALUE", value).replace("KEY", key))
            elif name in required:
                return None
        tracked = min(len(members), _TRACKED_NAMES)
        if len(required) > tracked:
            self.gaps[Place("required", path)] = None
        if value := self._value(shape.of_property(None), f"{path}/additionalProperties"):
            members.append(
                form.replace("VALUE", value).replace("KEY", self._other_key([*names], key_pattern))
            )
        if not members:
            return '""'

        member, more = f"member_{len(self._rules)}", f"more_{len(self._rules)}"
        choices = [
            f"{each} {more}::set_bit({bit}) %if bit_clear({bit})" if bit < tracked else f"{each} {more}::_"
            for bit, each in enumerate(members)
        ]
        may_end = f" %if is_ones([0:{min(len(required), tracked)}])" if required else ""
        may_go_on = f" %if not(is_ones([0:{tracked}]))" if len(members) == tracked else ""
        if not tracked:  # llguidance refuses a parameter that no condition reads.
            self._rules.append(f"{member}: {members[0]}")
            return f"({member} ({comma} {member})*)?"
        self._rules.append(f"{member}::_: " + "\n | ".join(choices))
        self._rules.append(f'{more}::_: ""{may_end}\n | {comma} {member}::_{may_go_on}')
        return f"({member}::0x0){'' if required else '?'}"

    def _key(self, name: str, pattern: str | None) -> str | None:
        """None if the notation cannot write this name."""
        if pattern is None:
            return f"({' | '.join(map(lark_string, _python_spellings(name)))})"
        if re.fullmatch(pattern, name):
            return lark_string(name)
        return self._exactly(self._notation, name) if isinstance(self._notation, LiteralNotation) else None

    def _other_key(self, listed: list[str], pattern: str | None) -> str:
        spellings = listed if pattern else [each for name in listed for each in _python_spellings(name)]
        exceptions = f" & ~({' | '.join(map(lark_string, spellings))})" if spellings else ""
        # A key that opened with a quote would be read as a string.
        unquoted = """ & /[^"'](?s:.*)/""" if pattern else ""
        return self._terminal(f"/{regex_to_lark(pattern or _PYTHON_KEY, '')}/{unquoted}{exceptions}")

    def _exactly(self, notation: LiteralNotation, value: object) -> str:
        text = notation.write_value(value)
        if not notation.quote:
            return lark_string(text)
        return f" {self._markup(notation.quote)} ".join(map(lark_string, text.split(notation.quote)))

    def _json(self, schema: Json) -> str:
        refers = '"$ref"' in json.dumps(schema)
        return self._named("json", self._embed(schema | {"$defs": self._definitions} if refers else schema))

    def _terminal(self, expression: str) -> str:
        return self._named("TERMINAL", expression)

    def _named(self, kind: str, expression: str) -> str:
        if expression not in self._symbols:
            self._symbols[expression] = f"{kind}_{len(self._symbols)}"
            self._rules.append(f"{self._symbols[expression]}: {expression}")
        return self._symbols[expression]

    def _markup(self, markup: str) -> str:
        return lark_markup(markup, self._special)


def _python_spellings(name: str) -> list[str]:
    return list(dict.fromkeys([json.dumps(name, ensure_ascii=False), repr(name)]))
