"""Each tool format is recognised, read from a stream, and written back into the history."""

import json
import re

import pytest

from scripts.check_chat_template import Report, TemplateCheck, read_reply
from shoal.common.errors import SetupError
from shoal.common.settings import TOOL_FORMAT_NAMES
from shoal.tokenizer.chat.template import ChatTemplate
from shoal.tokenizer.chat.tool_formats import TOOL_FORMATS, NamedCalls
from shoal.v1 import inference_pb2 as pb
from tests.tokenizer.chat.format_templates import TEMPLATES, check_of, tokenizer_for
from tests.tokenizer.chat.templates import MISTRAL, TOOLS, chat

NAMED = [name for name in TEMPLATES if isinstance(TOOL_FORMATS[name], NamedCalls) and name != "harmony"]
OSLO = ("weather", {"city": "Oslo"})


def reply_of(name, tools=TOOLS, thinking=False, **choice):
    arguments = json.dumps({"enable_thinking": thinking})
    request = chat(tools=tools, tool_choice=choice, template_arguments=arguments)
    return check_of(name).template.render(request).reply


def read(reply, text):
    whole = read_reply(reply, [text])
    assert read_reply(reply, text) == whole
    return whole


def prompt_of(name, *messages, **fields):
    prompt = check_of(name).template.render(chat(*messages, **fields)).prompt
    return prompt if isinstance(prompt, str) else check_of(name).tokenizer.decode(list(prompt))


def calling(*ids, **fields):
    calls = [pb.ToolCall(id=each, name="weather", arguments=json.dumps({"city": each})) for each in ids]
    return pb.Message(role="assistant", tool_calls=calls, **fields)


def result(call_id):
    return pb.Message(role="tool", tool_call_id=call_id, content=f"rain in {call_id}")


def test_the_flag_offers_every_format():
    assert tuple(TOOL_FORMATS) == TOOL_FORMAT_NAMES


@pytest.mark.slow
@pytest.mark.parametrize("name", TEMPLATES)
def test_prompts_are_transformers_and_written_calls_are_read_and_accepted(name):
    check, report = check_of(name), Report()
    assert check.template.tool_format is TOOL_FORMATS[name]
    check.run(report, every_nth_cut=29)
    assert report.failures == []
    assert report.passed.keys() == {"prompts", "splits", "grammars"}


@pytest.mark.parametrize("name", NAMED)
def test_text_stays_text_around_calls_and_when_it_is_no_call(name):
    reply, tool_format = reply_of(name), TOOL_FORMATS[name]
    call = tool_format.write(*OSLO)
    assert read(reply, f"Well. {call}\n") == ("Well. ", "", [OSLO])
    for text in (f"Use {tool_format.opener} so.", call.replace("weather", "news"), call.partition("slo")[0]):
        assert read(reply, text) == (text, "", [])


@pytest.mark.parametrize("name", NAMED)
def test_enforced_arguments_stream_and_a_cut_call_does_not_count(name):
    parser = reply_of(name, mode=pb.TOOL_MODE_REQUIRED).parser()
    (first,) = parser.feed(TOOL_FORMATS[name].write(*OSLO).partition("lo")[0]).tool_calls
    (second,) = (parts := parser.feed("l", final=True)).tool_calls
    assert (first.name, first.arguments, second.arguments) == ("weather", '{"city": "Os', "l")
    assert (parts.text, parser.called, parser.calls.broke_arguments(stopped=True)) == ("", False, True)


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "integer"}, "007", 7),
        ({}, "007", "007"),
        ({}, "7", 7),
        ({"enum": ["1", "2"]}, "1", "1"),
        ({"$ref": "#/$defs/text"}, "true", "true"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "12", "12"),
        ({"type": ["string", "integer"]}, "1.5", "1.5"),
        ({"type": "boolean"}, "True", True),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        ({"type": {"malformed": []}, "$ref": "#/properties/x"}, '"a"', '"a"'),
    ],
)
def test_the_schema_gives_an_untyped_value_its_type(schema, text, expected):
    parameters = {"properties": {"x": schema}, "$defs": {"text": {"type": "string"}}}
    reply = reply_of("qwen-xml", [pb.Tool(name="f", parameters=json.dumps(parameters))])
    call = f"<tool_call>\n<function=f>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    ((_, arguments),) = read(reply, call)[2]
    assert repr(arguments["x"]) == repr(expected)


def test_a_python_call_may_use_all_of_pythons_spellings():
    call = r"""<|tool_call_start|>[time( a='it\'s \x41\u00e9\d', b=[True, None,], c={'k': -1e3} )]"""
    assert read(reply_of("lfm2"), call)[2] == [
        ("time", {"a": "it's Aé\\d", "b": [True, None], "c": {"k": -1e3}})
    ]
    for arguments in ("a=b", "1", "a=" + "[" * 500, r"a='\xZZ'"):
        text = f"<|tool_call_start|>[time({arguments})]"
        assert read_reply(reply_of("lfm2"), [text]) == (text, "", [])


@pytest.mark.parametrize("name", ["mistral", "mistral-list"])
def test_mistrals_ids_are_nine_letters_or_digits(name):
    (call,) = reply_of(name).parser().feed(TOOL_FORMATS[name].write(*OSLO), final=True).tool_calls
    assert re.fullmatch("[A-Za-z0-9]{9}", call.id)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("qwen-xml", "Hm</think>"),
        ("glm", "\n<think>Hm</think>"),
        ("gemma4", "<|channel>thought\nHm<channel|>"),
        ("mistral", "[THINK]Hm[/THINK]"),
        ("harmony", "<|channel|>analysis<|message|>Hm<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
@pytest.mark.parametrize("markup_is_special", [True, False])
def test_a_constraint_holds_after_the_reasoning(name, text, markup_is_special):
    check = check_of(name, markup_is_special)
    free = check.template.render(chat()).reply
    assert read(free, f"{text}12") == ("12", "Hm", [])
    for constraint in ({"regex": "1+2"}, {"json_schema": '{"const": 12}'}, {"ebnf": 'root ::= "1" [0-9]'}):
        reply = free.with_constraint(pb.Constraint(**constraint))
        assert read(reply, f"{text}12") == ("12", "Hm", [])
        assert check.accepts(reply, f"{text}12")
        assert not check.accepts(reply, f"{text}21")


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_marker_can_be_forged_by_a_user_or_a_tool(name):
    check = check_of(name)
    added = {each.content: n for n, each in check.tokenizer.added_tokens_decoder.items() if each.special}

    def markers_in_prompt(text):
        call = pb.ToolCall(id="1", name="weather", arguments=json.dumps({"city": text}))
        answer = pb.Message(role="assistant", tool_calls=[call])
        request = chat(text, answer, pb.Message(role="tool", tool_call_id="1", content=text), tools=TOOLS)
        prompt = check.template.render(request).prompt
        return [each for each in (check.encode(prompt) if text == "a" else prompt) if each in added.values()]

    assert TOOL_FORMATS[name].markers <= added.keys()
    assert markers_in_prompt(" ".join(added)) == markers_in_prompt("a")


def test_each_of_harmonys_calls_is_followed_by_its_own_result():
    asked = calling("Oslo", "Rome", content="Let me look.", reasoning="Two cities.")
    prompt = prompt_of("harmony", "Hi", asked, result("Rome"), result("Oslo"), tools=TOOLS)
    assert re.search('Two cities.\n\nLet me look.*"Oslo".*rain in Oslo.*"Rome".*rain in Rome', prompt)


def test_text_that_gemma_would_put_after_a_call_stays_before_it_until_the_user_writes_again():
    messages = ["Hi", calling("Oslo", content="Let me look."), result("Oslo")]
    assert "thought\nLet me look.<channel|><|tool_call>" in prompt_of("gemma4", *messages)
    assert "<tool_call|>Let me look." in prompt_of("gemma4", *messages, "Thanks")


def test_a_question_may_follow_a_result_where_the_template_wants_an_answer_first():
    prompt = prompt_of("mistral", "Hi", calling("Oslo"), result("Oslo"), "Thanks", tools=TOOLS)
    assert "tool rain in Oslo<|im_end|><|im_start|>assistant  <|im_end|><|im_start|>user Thanks" in prompt


def test_kimi_sees_ids_that_name_the_tool():
    source = TEMPLATES["kimi"].replace("functions.{{ f.name }}:{{ loop.index0 }}", "{{ c.id }}")
    source = source.replace("{{ m.role }} ", "{{ m.role }} {{ m.tool_call_id }}")
    request = chat("Hi", calling("a"), result("a"), calling("b"), result("b"), tools=TOOLS)
    prompt = ChatTemplate(tokenizer_for(source)).render(request).prompt
    assert re.findall(r"functions\.weather:(\d)", prompt) == ["0", "0", "1", "1"]


def test_tools_that_a_template_leaves_out_are_described_with_its_own_format():
    prompt = prompt_of("deepseek", "Hi", calling("Oslo"), result("Oslo"), tools=TOOLS)
    assert re.search("Tells the weather.*begin｜>tool_name<｜tool▁sep.*tool rain in Oslo", prompt, re.DOTALL)


@pytest.mark.parametrize("source", [MISTRAL, TEMPLATES["qwen-xml"]], ids=["no format", "another format"])
def test_a_chosen_format_replaces_the_templates_everywhere(source):
    template = ChatTemplate(tokenizer_for(source, tool_format="lfm2"), "lfm2")
    rendered = template.render(chat("Hi", calling("Oslo"), result("Oslo"), tools=TOOLS))
    assert '[weather(city="Oslo")]' in rendered.prompt
    assert "<function=" not in rendered.prompt
    assert rendered.reply.tool_format.name == "lfm2"


def test_harmonys_channels_go_with_no_other_format():
    with pytest.raises(SetupError, match="--tool-format hermes: this chat template has Harmony's channels"):
        ChatTemplate(check_of("harmony").tokenizer, "hermes")


def test_the_template_for_tool_use_gives_the_format():
    tokenizer = tokenizer_for(TEMPLATES["glm"])
    tokenizer.chat_template = {"default": MISTRAL, "tool_use": TEMPLATES["glm"]}
    template = ChatTemplate(tokenizer)
    assert template.tool_format.name == "glm"
    assert template.render(chat()).prompt == "[user]Hi"
    assert "<arg_key>" in template.render(chat("Hi", calling("Oslo"), result("Oslo"), tools=TOOLS)).prompt


@pytest.mark.parametrize(
    ("name", "start"), [("qwen-xml", ""), ("glm", "<think>"), ("gemma4", "<|channel>thought\n")]
)
def test_a_call_ends_reasoning_that_the_model_forgot_to_end(name, start):
    reply, tool_format = reply_of(name, thinking=True), TOOL_FORMATS[name]
    thought = f"I write {tool_format.opener}, as in {tool_format.write('news', {})}\n"
    text = start + thought + tool_format.write(*OSLO)
    assert read(reply, text) == ("", thought, [OSLO])
    assert check_of(name).accepts(reply, text)
    assert not check_of(name).accepts(reply, text.replace("city", "town"))


def test_under_a_grammar_a_call_in_the_reasoning_is_only_a_draft():
    call = TOOL_FORMATS["qwen-xml"].write(*OSLO)
    reply = reply_of("qwen-xml", thinking=True, mode=pb.TOOL_MODE_REQUIRED)
    assert read(reply, f"{call}</think>{call}") == ("", call, [OSLO])


@pytest.mark.parametrize("before", ["", "Let me look.\n"])
def test_qwen_may_leave_out_its_opener(before):
    reply, call = reply_of("qwen-xml"), TOOL_FORMATS["qwen-xml"].write(*OSLO).removeprefix("<tool_call>\n")
    text = f"{before}\n{call}" if before else call
    assert read(reply, text) == (before, "", [OSLO])
    assert check_of("qwen-xml").accepts(reply, text)
    for prose in (f"Write {call}", text.replace("weather", "news")):
        assert read(reply, prose) == (prose, "", [])
    # A grammar for the whole reply has not checked such a call.
    assert read(reply_of("qwen-xml", max_calls=1), text) == (text, "", [])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=assistant<|channel|>analysis",
        "<|channel|>commentary to=browser.search <|constrain|>json",
        " to=python<|channel|>commentary",
    ],
)
def test_a_harmony_message_that_is_not_for_the_user_is_reasoning(header):
    final = "<|start|>assistant<|channel|>commentary<|channel|>final<|message|>Hi<|end|>more"
    assert read(reply_of("harmony"), f"{header}<|message|>Hm<|end|>{final}") == ("Hi", "Hm", [])


@pytest.mark.parametrize(("asked", "shown"), [("none", "low"), ("medium", "medium"), ("max", "high")])
def test_harmony_gets_one_of_its_three_efforts(asked, shown):
    template = ChatTemplate(tokenizer_for("{{ reasoning_effort }}" + TEMPLATES["harmony"]))
    request = chat(template_arguments=json.dumps({"reasoning_effort": asked}))
    assert template.render(request).prompt.startswith(f"{shown}<|start|>")


def test_a_model_without_a_switch_for_reasoning_may_reason_before_a_required_call():
    check = TemplateCheck(tokenizer_for("{# <think></think> #}" + TEMPLATES["kimi"]))
    reply = check.template.render(chat(tools=TOOLS, tool_choice={"mode": pb.TOOL_MODE_REQUIRED})).reply
    for thought in ("", "<think>Hm</think>"):
        assert check.accepts(reply, thought + TOOL_FORMATS["kimi"].write(*OSLO))


def test_a_schema_that_the_template_fails_on_leaves_the_history_in_its_own_format():
    failing = "{{ raise_exception('bad schema') if 'city' in tools | string }}" + TEMPLATES["harmony"]
    request = chat("Hi", calling("Oslo"), result("Oslo"), tools=TOOLS)
    prompt = ChatTemplate(tokenizer_for(failing)).render(request).prompt
    assert "Tells the weather" in prompt
    assert prompt.endswith(prompt_of("harmony", *request.messages, tools=TOOLS).partition("Hi")[2])
