"""The messages and tools of a chat request."""

from shoal.apis.fields import BadField, Fields
from shoal.v1 import inference_pb2 as pb

_MODES = {"auto": pb.TOOL_MODE_UNSPECIFIED, "none": pb.TOOL_MODE_NONE, "required": pb.TOOL_MODE_REQUIRED}
# What client libraries add to a message that they got as an answer, or wish to have cached.
_NOTES = ("annotations", "parsed", "provider_specific_fields", "cache_control")


def read_chat(body: Fields) -> pb.Chat:
    if not (messages := body.inners("messages")):
        raise BadField("messages", "is missing or empty")
    chat = pb.Chat(
        messages=[_message(each) for each in messages],
        template_arguments=body.json_text("chat_template_kwargs") or "",
        continue_final_message=bool(body.take("continue_final_message", bool)),
    )
    strict = False
    for tool in body.inners("tools"):
        function = _function(tool)
        chat.tools.add(
            name=function.need("name", str),
            description=function.take("description", str),
            parameters=function.json_text("parameters"),
        )
        strict |= bool(function.take("strict", bool))
        function.finish()

    choice = chat.tool_choice
    _choose(body, choice)
    if body.take("parallel_tool_calls", bool) is False and chat.tools:
        choice.max_calls = 1
    if strict and not choice.names:  # Naming the tools puts their calls under a grammar.
        choice.names.extend(tool.name for tool in chat.tools)
    return chat


def _message(given: Fields) -> pb.Message:
    reasoning, other_spelling = given.take("reasoning_content", str), given.take("reasoning", str)
    message = pb.Message(
        role=given.need("role", str),
        content=_content(given),
        name=given.take("name", str) or "",
        tool_call_id=given.take("tool_call_id", str) or "",
        reasoning=reasoning or other_spelling or "",
    )
    for index, call in enumerate(given.inners("tool_calls")):
        call_id, function = call.take("id", str), _function(call)
        name, arguments = function.need("name", str), function.json_text("arguments")
        message.tool_calls.add(index=index, id=call_id, name=name, arguments=arguments)
        function.finish(harmless=("parsed_arguments",))
    given.finish(_NOTES, {"refusal": ""})
    return message


def _content(message: Fields) -> str:
    if not message.holds("content", list):
        return message.take("content", str) or ""
    texts = []
    for part in message.inners("content"):
        part.one_of("type", ("text",))
        texts.append(part.need("text", str))
        part.finish(_NOTES)
    return "".join(texts)


def _function(outer: Fields) -> Fields:
    """Unwraps {"type": "function", "function": {...}}."""
    outer.one_of("type", ("function",), default="function")
    function = outer.inner("function")
    outer.finish(harmless=("index", *_NOTES))
    return function


def _choose(body: Fields, choice: pb.ToolChoice) -> None:
    if not body.holds("tool_choice", dict):
        choice.mode = _MODES[body.one_of("tool_choice", _MODES, default="auto")]
        return
    given = body.inner("tool_choice")
    if given.holds("allowed_tools", dict):
        given.one_of("type", ("allowed_tools",), default="allowed_tools")
        allowed = given.inner("allowed_tools")
        choice.mode = _MODES[allowed.one_of("mode", ("auto", "required"), default="auto")]
        if not (tools := allowed.inners("tools")):
            raise BadField(allowed.param("tools"), 'is empty; to allow no tool, set tool_choice to "none"')
        allowed.finish()
        given.finish()
    else:
        choice.mode, choice.max_calls, tools = pb.TOOL_MODE_REQUIRED, 1, [given]
    choice.names.extend(_function(tool).need("name", str) for tool in tools)
