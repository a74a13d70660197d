"""The tools of a Responses body. Models know only functions with plain names, so each tool becomes one."""

from collections.abc import Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from shoal.apis.conversation import TOOL_MODES, FunctionTool
from shoal.apis.fields import Array, BadField, BodyModel, Text, by_type
from shoal.apis.json_text import encode
from shoal.v1 import inference_pb2 as pb

INPUT = "input"  # the one parameter of the function that stands for a custom tool

_HOSTED = (
    'Shoal runs no tools itself: turn this one off in the client (in Codex, web_search = "disabled"),'
    " or offer a function that does its work"
)
_HOW_IT_IS_CALLED = frozenset({"allowed_callers", "defer_loading", "output_schema", "async"})


def full_name(namespace: str, name: str) -> str:
    """The name by which the model knows a tool."""
    return f"{namespace}.{name}" if namespace else name


class _Function(FunctionTool):
    unused = _HOW_IT_IS_CALLED


class _Format(BodyModel):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: Text = ""


class _CustomTool(BodyModel):
    """A tool whose input is free text."""

    unused = _HOW_IT_IS_CALLED

    name: Text
    description: Text = ""
    format: _Format | None = None

    @property
    def lark(self) -> str:
        return self.format.definition if self.format and self.format.syntax == "lark" else ""

    def proto(self) -> pb.Tool:
        text = {"type": "string"}
        if self.lark:
            text["description"] = f"Text that follows this Lark grammar:\n{self.lark}"
        elif self.format and self.format.definition:
            text["pattern"] = f"^(?:{self.format.definition})$"
        parameters = {"type": "object", "properties": {INPUT: text}, "required": [INPUT]}
        return pb.Tool(name=self.name, description=self.description, parameters=encode(parameters))


_CALLABLE: dict[str, type[BodyModel]] = {"function": _Function, "custom": _CustomTool}


class _Namespace(BodyModel):
    name: Annotated[str, Field(max_length=128)]  # Each of its tools gets a copy.
    description: Text = ""
    tools: Array[Annotated[_Function | _CustomTool, by_type(_CALLABLE, "function", _HOSTED)]]


Tool = Annotated[
    _Function | _CustomTool | _Namespace, by_type({**_CALLABLE, "namespace": _Namespace}, "function", _HOSTED)
]


class DeclaredTool(NamedTuple):
    """A tool, as its caller knows it."""

    namespace: str
    name: str
    is_custom: bool


class ToolTable:
    """All the tools of one body."""

    def __init__(self) -> None:
        self.protos: list[pb.Tool] = []
        self.offered: dict[str, DeclaredTool] = {}  # by the name that the model knows
        self.unenforced: list[str] = []

    def add(self, tools: list[Tool], deferred: bool = False) -> list[pb.Tool]:
        """Returns the tools that it added. `deferred` ones join in mid-conversation, and only if new."""
        before = len(self.protos)
        for proto, tool, namespace in _flattened(tools):
            if deferred and proto.name in self.offered:
                continue
            proto.deferred = deferred
            self.protos.append(proto)
            self.offered[proto.name] = DeclaredTool(namespace, tool.name, isinstance(tool, _CustomTool))
            if isinstance(tool, _CustomTool) and tool.lark:  # The input is written inside a JSON string.
                self.unenforced.append(f'tool "{proto.name}": the Lark grammar of its input')
        return self.protos[before:]


def _flattened(tools: list[Tool]) -> Iterator[tuple[pb.Tool, _Function | _CustomTool, str]]:
    """Each function for the model, with the tool that it stands for and that tool's namespace."""
    for entry in tools:
        namespace, members = (entry.name, entry.tools) if isinstance(entry, _Namespace) else ("", [entry])
        for number, tool in enumerate(members):
            proto = tool.proto() if isinstance(tool, _CustomTool) else pb.Tool(**vars(tool))
            proto.name = full_name(namespace, tool.name)
            if namespace and entry.description and not number:  # Once is enough, and saves tokens.
                proto.description = f"About {namespace}: {entry.description}\n\n{proto.description}"
            yield proto, tool, namespace


class _ToolName(BodyModel):
    type: Literal["function", "custom"] = "function"
    namespace: Text = ""
    name: Text


class ToolChoice(BodyModel):
    type: Literal["auto", "none", "required", "function", "custom", "allowed_tools"]
    namespace: Text = ""
    name: Text = ""
    mode: Literal["auto", "required"] = "auto"
    tools: Array[_ToolName] = []

    def proto(self) -> pb.ToolChoice:
        if self.type in TOOL_MODES:
            return pb.ToolChoice(mode=TOOL_MODES[self.type])
        if self.type == "allowed_tools":
            if not self.tools:
                raise BadField("tool_choice.tools", 'is empty; to allow no tool, set tool_choice to "none"')
            names = [full_name(tool.namespace, tool.name) for tool in self.tools]
            return pb.ToolChoice(mode=TOOL_MODES[self.mode], names=names)
        if not self.name:
            raise BadField("tool_choice.name", "is missing")
        names = [full_name(self.namespace, self.name)]
        return pb.ToolChoice(mode=pb.TOOL_MODE_REQUIRED, names=names, max_calls=1)
