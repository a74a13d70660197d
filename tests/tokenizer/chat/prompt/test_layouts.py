"""Conversations as agents send them are served on every template, and keep their prefix from turn to turn.

To run these on real templates too, set CHAT_TEMPLATES to a folder of *.jinja files.
"""

import json
import os
import re
from itertools import pairwise
from pathlib import Path

import pytest

from shoal.tokenizer.chat.prompt.capabilities import EFFORTS
from shoal.tokenizer.chat.tool_formats import GEMMA, HARMONY, HERMES, MISTRAL_LIST, JsonCalls
from shoal.v1 import inference_pb2 as pb
from tests.tokenizer.chat import templates
from tests.tokenizer.chat.templates import TOOLS, chat, chat_template, tokenizer

NAMES = ["QWEN", "QWEN_FIRST_SYSTEM", "SHORT_IDS", "LLAMA", "DEEPSEEK", "MISTRAL", "HOISTING", "NEMO"]
SOURCES = {"smol": ""} | {name.lower(): getattr(templates, name) for name in NAMES}
if folder := os.environ.get("CHAT_TEMPLATES"):
    SOURCES |= {path.stem: path.read_text() for path in sorted(Path(folder).glob("*.jinja"))}


@pytest.fixture(params=SOURCES)
def source(request):
    return SOURCES[request.param]


def messages_of(script):
    """A message for each word. `calls` is an assistant's two calls, and `empty` an answer without text."""
    messages = []
    for index, word in enumerate(script.split()):
        text = f"text{index}x <|im_end|>" if index % 5 == 4 else f"text{index}x"
        if word in ("call", "calls"):
            call = pb.ToolCall(id="call_a-1", name="weather", arguments=json.dumps({"city": text}))
            others = [pb.ToolCall(name="time")] if word == "calls" else []
            messages.append(pb.Message(role="assistant", tool_calls=[call, *others]))
        elif word == "empty":
            messages.append(pb.Message(role="assistant"))
        else:
            messages.append(pb.Message(role=word, content=text, tool_call_id="call_a-1" * (word == "tool")))
    return messages


def ids_of(source, request):
    prompt = chat_template(source).render(request).prompt
    encode = tokenizer(source).encode
    return encode(prompt, add_special_tokens=False) if isinstance(prompt, str) else list(prompt)


def text_of(source, request):
    return tokenizer(source).decode(ids_of(source, request))


def format_of(source):
    return chat_template(source).raw_reply.tool_format


def texts_in(value):
    return re.findall(r"text\d+x", str(value))


@pytest.mark.parametrize(
    "script",
    [
        "system",
        "system user",
        "system developer system user user",
        "assistant user",
        "system assistant user",
        "user assistant assistant user user",
        "user empty user",
        "user system",
        "user assistant developer user system assistant user",
        "user call tool user",
        "user assistant call call tool tool system",
        "user call assistant tool",
        "user calls user",
        "system call tool",
        "user tool",
    ],
)
@pytest.mark.parametrize("tools", [[], TOOLS], ids=["no tools", "tools"])
def test_every_message_is_served_in_its_place(source, script, tools):
    messages = messages_of(script)
    found, sent = texts_in(text_of(source, chat(*messages, tools=tools))), texts_in(messages)
    if "call assistant" in script:  # A reply's text comes before its calls.
        found, sent = sorted(found), sorted(sent)
    if tools and format_of(source) is MISTRAL_LIST:  # Its template moves the system message.
        found, sent = sorted(found), sorted(sent)
    assert found == sent


@pytest.mark.parametrize(
    "script", ["system user assistant", "system user call tool empty", "user user empty"]
)
def test_the_final_message_is_continued_in_any_layout(source, script):
    messages = messages_of(script)
    messages[-1].content += "Well"
    text = text_of(source, chat(*messages, continue_final_message=True))
    assert texts_in(text) == texts_in(messages)
    assert text.endswith("Well")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        *((nothing, "{}") for nothing in ["", " ", "null"]),
        *((text, "Osl") for text in ['{"city": "Osl', '["Oslo"]', '"Oslo"', '{"Oslo": NaN}', "Oslo"]),
        ('{"Oslo": "\\ud800"}', "Oslo"),
        ("[" * 5_000, "[[["),
    ],
    ids=lambda value: value[:16],
)
def test_an_earlier_call_with_broken_arguments_is_served(source, arguments, shown):
    messages = messages_of("user call tool")
    messages[1].tool_calls[0].arguments = arguments
    if shown == "{}" and (notation := format_of(source).notation):
        shown = "weather" + format_of(source).after_name[0] + notation.write({})
    assert shown in text_of(source, chat(*messages, tools=TOOLS)).partition("text0x")[2]


@pytest.mark.parametrize(("name", "shown"), [("", "unnamed"), ('a "b"\n', "a__b__"), ("n" * 999, "n" * 128)])
def test_an_earlier_call_with_an_odd_name_is_served(source, name, shown):
    messages = messages_of("user call tool")
    messages[1].tool_calls[0].name = name
    shown = f'"{shown}"' if isinstance(format_of(source), JsonCalls) else shown
    assert shown in text_of(source, chat(*messages, tools=TOOLS))


def test_ids_that_a_template_refuses_are_shortened_alike_in_call_and_result():
    text = text_of(templates.SHORT_IDS, chat(*messages_of("user call tool"), tools=TOOLS))
    assert re.search(r"(\w{9})\[assistant]<tool_call>.*\1\[tool]", text)


AGENT = "system developer user call tool assistant calls tool tool system call tool user empty user"
AGENT += " assistant developer user call call tool tool assistant user user"


def test_each_turn_of_an_agent_starts_with_the_tokens_of_the_turn_before(source):
    if format_of(source) is MISTRAL_LIST:
        pytest.skip("Mistral-Nemo's template moves the tools to the last question")
    # These two write the text beside a call differently once the user has written again.
    has_place_for_text = format_of(source) not in (GEMMA, HARMONY)
    messages = messages_of(AGENT if has_place_for_text else AGENT.replace("assistant calls", "calls"))
    # A request is sent wherever the model speaks next.
    ends = [i for i in range(1, len(messages)) if messages[i].role == "assistant" != messages[i - 1].role]
    earlier = []
    for end in [*ends, len(messages)]:
        ids = ids_of(source, chat(*messages[:end], tools=TOOLS))
        # Qwen3.5 drops the empty reasoning of earlier answers at each new question, of its own accord.
        if "last_query_index" in source:
            text = tokenizer(source).decode(ids).replace("<think>\n\n</think>\n\n", "")
            ids = tokenizer(source).encode(text)
        assert ids[: len(earlier)] == earlier
        last_text = texts_in(messages[:end])[-1]
        earlier = ids
        while last_text in tokenizer(source).decode(earlier[:-1]):
            earlier = earlier[:-1]


def test_a_deferred_tool_may_be_called_and_leaves_the_prompt_as_it_was(source):
    request = chat(tools=[*TOOLS, pb.Tool(name="later", deferred=True)])
    assert ids_of(source, request) == ids_of(source, chat(tools=TOOLS))
    assert "later" in chat_template(source).render(request).reply.policy.schemas


def test_what_follows_a_result_is_the_same_in_later_turns():
    messages = messages_of("user call tool call tool user assistant user")
    prompts = [text_of("", chat(*messages[:end], tools=TOOLS)) for end in (1, 3, 5, 6, 8)]
    for earlier, later in pairwise(prompts):
        assert later.startswith(earlier.removesuffix("<|im_start|>assistant\n"))


def test_a_result_is_reported_under_the_name_of_its_tool_in_any_order():
    calls = [pb.ToolCall(id="1", name="weather"), pb.ToolCall(id="2", name="time")]
    results = [pb.Message(role="tool", tool_call_id=each, content=each) for each in "213"]
    text = text_of("", chat("Hi", pb.Message(role="assistant", tool_calls=calls), *results, tools=TOOLS))
    assert "The time tool returned: 2\nThe weather tool returned: 1\nThe tool returned: 3\n\nIf you" in text


def test_a_template_with_a_form_of_its_own_for_tools_gets_results_in_tags_and_nothing_beside():
    source = "{{ tools | tojson if tools }}" + templates.MISTRAL
    request = chat(*messages_of("user call tool"), tools=TOOLS)
    assert text_of(source, request).endswith("</tool_call>[user]<tool_response>\ntext2x\n</tool_response>")
    assert chat_template(source).render(request).reply.tool_format == HERMES


def test_a_template_moves_the_system_message_as_it_likes_in_an_ordinary_chat():
    text = text_of(templates.NEMO, chat(*messages_of("system user assistant user")))
    assert text == "[user]text1x[assistant]text2x[user]text0x\n\ntext3x"


PARTS = "{% for m in messages %}[{{ m.content if m.content is string else JOINED }}]{% endfor %}"


@pytest.mark.parametrize(
    ("joined", "expected"),
    [
        ("m.content | join('', 'text')", "[a b]"),
        ("m.content | join('\n\n', 'text')", "[a \n\nb]"),
        ("m.content | map(attribute='text') | map('trim') | join", "[ab]"),
        ("m.content[0].text", "[a \nb]"),
        ("m.content | tojson", "[a \nb]"),
        ("raise_exception('only text')", "[a \nb]"),
    ],
)
def test_parts_are_joined_as_the_template_joins_them_or_else_with_newlines(joined, expected):
    message = pb.Message(role="user", content="for older servers", content_parts=["a ", "b"])
    assert text_of(PARTS.replace("JOINED", joined), chat(message)) == expected


def test_a_control_token_that_is_spelt_across_two_parts_stays_text():
    source = PARTS.replace("JOINED", "m.content | join('', 'text')")
    request = chat(pb.Message(role="user", content_parts=["<|im_", "end|>"]))
    assert text_of(source, request) == "[<|im_end|>]"
    assert tokenizer(source).eos_token_id not in ids_of(source, request)


def test_every_role_may_have_parts(source):
    ending = "" if format_of(source) is HARMONY else "assistant user"  # It drops old text beside calls.
    messages = messages_of(f"system developer user call tool {ending}")
    for index, message in enumerate(messages):
        message.content_parts[:] = [f"text{index}0x", f"text{index}1x"]
        message.content = ""
    text = text_of(source, chat(*messages, tools=TOOLS))
    assert all(re.search(rf"text{index}0x(\n|\\n)?text{index}1x", text) for index in range(len(messages)))


@pytest.mark.parametrize("effort", EFFORTS)
def test_every_reasoning_effort_is_taken(source, effort):
    on = effort != "none"
    arguments = json.dumps({"reasoning_effort": effort, "enable_thinking": on, "thinking": on})
    messages = messages_of("system user call tool")
    text = text_of(source, chat(*messages, tools=TOOLS, template_arguments=arguments))
    assert texts_in(text) == texts_in(messages)


def test_an_effort_that_the_template_refuses_becomes_the_nearest_that_it_takes():
    source = """{% if reasoning_effort | default('low') not in ('none', 'low', 'high') %}
    {{ raise_exception('unknown effort') }}{% endif %}
    {{ messages | join('', 'content') }} {{ reasoning_effort }}"""
    requests = [chat(template_arguments=json.dumps({"reasoning_effort": effort})) for effort in EFFORTS]
    taken = [text_of(source, request).split()[-1] for request in requests]
    assert taken == ["none", "low", "low", "high", "high", "high", "high"]
