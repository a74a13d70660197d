"""Each notation as data, from which its writer, its reader and its grammar all follow."""

import json
from dataclasses import dataclass
from typing import Any

Json = dict[str, Any]

# Templates print values with Python's `str`, so models have learnt both spellings.
CONSTANTS = {"True": "true", "False": "false", "None": "null"}


@dataclass(frozen=True, slots=True)
class TaggedNotation:
    """Each argument stands between tags. A string has no quotes, so only the schema tells it from a number.

    Other values are JSON.
    """

    name: str
    before_key: str
    after_key: str
    padding: str  # on both sides of a value, and no part of it
    after_value: str
    end: str  # of all the arguments
    key_pattern: str = r"[^<>\n]+"

    @property
    def markup(self) -> tuple[str, ...]:
        return self.before_key, self.after_key, self.after_value, self.end

    def write(self, arguments: Json) -> str:
        written = []
        for key, value in arguments.items():
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            padded = f"{self.padding}{text}{self.padding}"
            written.append(f"{self.before_key}{key}{self.after_key}{padded}{self.after_value}\n")
        return "".join(written) + self.end


@dataclass(frozen=True, slots=True)
class Members:
    """The punctuation of an object."""

    start: str
    after_key: str
    end: str
    key_pattern: str | None  # None if keys are quoted like any string


@dataclass(frozen=True, slots=True)
class LiteralNotation:
    """Values look much like JSON, with other punctuation."""

    name: str
    arguments: Members
    objects: Members  # inside an argument's value
    comma: str
    # The marker on both sides of a string, which has no escapes. None for Python's quotes and escapes.
    quote: str | None

    @property
    def markup(self) -> tuple[str, ...]:
        return (self.quote,) if self.quote else ()

    def write(self, arguments: Json) -> str:
        return self._write_members(arguments, self.arguments)

    def write_value(self, value: object) -> str:
        if isinstance(value, dict):
            return self._write_members(value, self.objects)
        if isinstance(value, list):
            return f"[{self.comma.join(map(self.write_value, value))}]"
        if self.quote and isinstance(value, str):
            return f"{self.quote}{value}{self.quote}"
        return json.dumps(value, ensure_ascii=False) if self.quote or isinstance(value, str) else repr(value)

    def _write_members(self, values: Json, members: Members) -> str:
        pairs = (
            f"{key if members.key_pattern else self.write_value(key)}{members.after_key}"
            + self.write_value(value)
            for key, value in values.items()
        )
        return f"{members.start}{self.comma.join(pairs)}{members.end}"


Notation = TaggedNotation | LiteralNotation

XML_PARAMETERS = TaggedNotation(
    "xml-parameters",
    before_key="<parameter=",
    after_key=">",
    padding="\n",
    after_value="</parameter>",
    end="</function>",
)
KEY_VALUE_TAGS = TaggedNotation(
    "key-value-tags",
    before_key="<arg_key>",
    after_key="</arg_key>\n<arg_value>",
    padding="",
    after_value="</arg_value>",
    end="</tool_call>",
)
_GEMMA_OBJECT = Members("{", ":", "}", key_pattern=r"[^\s:<{},][^\n:<{},]*")
GEMMA_VALUES = LiteralNotation("gemma-values", _GEMMA_OBJECT, _GEMMA_OBJECT, comma=",", quote='<|"|>')
PYTHON_KEYWORDS = LiteralNotation(
    "python-keywords",
    arguments=Members("(", "=", ")", key_pattern=r"[^\s=(),]+"),
    objects=Members("{", ": ", "}", key_pattern=None),
    comma=", ",
    quote=None,
)

NOTATIONS: dict[str, Notation] = {
    each.name: each for each in (XML_PARAMETERS, KEY_VALUE_TAGS, GEMMA_VALUES, PYTHON_KEYWORDS)
}
