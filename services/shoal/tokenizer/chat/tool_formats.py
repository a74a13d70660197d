"""The formats in which models write tool calls, as data. A format's reader and its grammar follow from it."""

import json
import secrets
import string
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, ClassVar

from shoal.common.call_syntax import notations
from shoal.common.call_syntax.markup import markers_in

# The whitespace that may stand between the parts of a call. It is bounded, so a model cannot pad for ever.
SPACE = r" |\n[ \t]{0,16}"
SHORT_ID_LENGTH = 9  # Mistral's templates refuse a tool call's id of any other length.

Calls = Iterable[tuple[str, Any]]  # each a name and its arguments


@dataclass(frozen=True, slots=True)
class JsonCalls:
    """A call is a JSON object with "name" and `arguments_key`, between the markers `opener` and `closer`."""

    name: str
    opener: str
    closer: str
    arguments_key: str = "arguments"
    # Bare calls need no opener, and so count only at the start of the answer.
    bare: bool = False
    # One pair of markers holds all the calls, as a JSON list. Otherwise each call has its own pair.
    listed: bool = False
    # Ids are SHORT_ID_LENGTH letters or digits, and the model may write one after a call's arguments.
    short_ids: bool = False

    notation: ClassVar[None] = None
    stop: ClassVar[str] = ""

    @property
    def markers(self) -> frozenset[str]:
        return markers_in(self.opener, self.closer)

    def write(self, name: str, arguments: Any) -> str:
        return self.write_all([(name, arguments)])

    def write_all(self, calls: Calls) -> str:
        """The text of a message that makes these calls. "" for none."""
        objects = [
            json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)
            for name, arguments in calls
        ]
        if self.listed and objects:
            return f"{self.opener}[{', '.join(objects)}]{self.closer}"
        return "\n".join(each if self.bare else f"{self.opener}\n{each}\n{self.closer}" for each in objects)


@dataclass(frozen=True, slots=True, kw_only=True)
class NamedCalls:
    """A tool's name stands in markup, before its arguments. Two calls are written as:

    opener before_name NAME after_name ARGUMENTS after_arguments
    between_calls NAME after_name ARGUMENTS after_arguments closer
    """

    name: str
    opener: str
    before_name: str = ""
    after_name: tuple[str, ...] = ("",)  # The model may write any of these, and Shoal writes the first.
    notation: notations.Notation | None = None  # of the arguments; None is JSON
    after_arguments: str = ""
    between_calls: str | None  # None if a reply can make only one call
    closer: str = ""
    stop: str = ""  # the token with which the model waits for results, if that is not how it ends a turn
    numbered: bool = False  # A name is followed by the call's number in the chat, as in "weather:0".
    short_ids: bool = False
    opener_is_optional: bool = False  # A line that starts with `before_name` begins a call too.

    bare: ClassVar[bool] = False

    @property
    def markers(self) -> frozenset[str]:
        around = (self.opener, self.before_name, *self.after_name, self.after_arguments, self.closer)
        return markers_in(*around, self.between_calls or "", *(self.notation.markup if self.notation else ()))

    def write(self, name: str, arguments: Any) -> str:
        return self.write_all([(name, arguments)])

    def write_all(self, calls: Calls) -> str:
        """The text of a message that makes these calls. "" for none."""
        written = [
            (f"{name}:{number}" if self.numbered else name)
            + self.after_name[0]
            + (self.notation.write(arguments) if self.notation else json.dumps(arguments, ensure_ascii=False))
            + self.after_arguments
            for number, (name, arguments) in enumerate(calls)
        ]
        first = self.opener + self.before_name
        return first + (self.between_calls or first).join(written) + self.closer if written else ""


ToolFormat = JsonCalls | NamedCalls

HERMES = JsonCalls("hermes", "<tool_call>", "</tool_call>")
HERMES_LIST = JsonCalls("hermes-list", "<tool_call>", "</tool_call>", listed=True)  # SmolLM2's
LLAMA = JsonCalls("llama3", "<|python_tag|>", "", arguments_key="parameters", bare=True)
MISTRAL_LIST = JsonCalls("mistral-list", "[TOOL_CALLS]", "", listed=True, short_ids=True)

QWEN_XML = NamedCalls(
    name="qwen-xml",
    opener="<tool_call>",
    before_name="\n<function=",
    after_name=(">\n",),
    notation=notations.XML_PARAMETERS,
    after_arguments="\n</tool_call>",
    between_calls="\n<tool_call>\n<function=",
    opener_is_optional=True,  # Qwen3-Coder often leaves it out after text.
)
GLM = NamedCalls(
    name="glm",
    opener="<tool_call>",
    after_name=("\n",),
    notation=notations.KEY_VALUE_TAGS,
    between_calls="\n<tool_call>",
    stop="<|observation|>",
)
GEMMA = NamedCalls(
    name="gemma4",
    opener="<|tool_call>",
    before_name="call:",
    notation=notations.GEMMA_VALUES,
    after_arguments="<tool_call|>",
    between_calls="<|tool_call>call:",
    stop="<|tool_response>",
)
LFM2 = NamedCalls(
    name="lfm2",
    opener="<|tool_call_start|>",
    before_name="[",
    notation=notations.PYTHON_KEYWORDS,
    between_calls=", ",
    closer="]<|tool_call_end|>",
)
MISTRAL = NamedCalls(
    name="mistral",
    opener="[TOOL_CALLS]",
    after_name=("[ARGS]",),
    between_calls="[TOOL_CALLS]",
    short_ids=True,
)
DEEPSEEK = NamedCalls(
    name="deepseek",
    opener="<｜tool▁calls▁begin｜>",
    before_name="<｜tool▁call▁begin｜>",
    after_name=("<｜tool▁sep｜>",),
    after_arguments="<｜tool▁call▁end｜>",
    between_calls="<｜tool▁call▁begin｜>",
    closer="<｜tool▁calls▁end｜>",
)
DEEPSEEK_V3 = NamedCalls(
    name="deepseek-v3",
    opener=DEEPSEEK.opener,
    before_name="<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    after_name=("\n```json\n",),
    after_arguments="\n```<｜tool▁call▁end｜>",
    between_calls="\n<｜tool▁call▁begin｜>function<｜tool▁sep｜>",
    closer=DEEPSEEK.closer,
)
KIMI = NamedCalls(
    name="kimi",
    opener="<|tool_calls_section_begin|>",
    before_name="<|tool_call_begin|>functions.",
    after_name=("<|tool_call_argument_begin|>",),
    after_arguments="<|tool_call_end|>",
    between_calls="<|tool_call_begin|>functions.",
    closer="<|tool_calls_section_end|>",
    numbered=True,
)
# A call is a message to a function. Its header may name the recipient before the channel or after it, and
# `harmony.py` turns both into this opener. So the channel may still follow the name.
HARMONY = NamedCalls(
    name="harmony",
    opener="<|channel|>commentary to=functions",
    before_name=".",
    after_name=tuple(
        f"{channel}{content_type}<|message|>"
        for channel in ("", "<|channel|>commentary", "<|channel|>analysis")
        for content_type in (" <|constrain|>json", " json", " code", "")
    ),
    between_calls=None,
    stop="<|call|>",
)

_ALL: tuple[ToolFormat, ...] = (
    *(HERMES, HERMES_LIST, LLAMA, QWEN_XML, GEMMA, HARMONY, MISTRAL, MISTRAL_LIST),
    *(DEEPSEEK, DEEPSEEK_V3, KIMI, GLM, LFM2),
)
TOOL_FORMATS = {each.name: each for each in _ALL}


def new_call_id(tool_format: ToolFormat) -> str:
    if tool_format.short_ids:
        return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(SHORT_ID_LENGTH))
    return f"call_{secrets.token_hex(12)}"
