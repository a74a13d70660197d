"""What each argument puts on the wire, and how a wrong one is refused."""

import json
import re
from pathlib import Path

import numpy as np
import pydantic
import pytest
from google.protobuf.json_format import MessageToDict

from shoal.client import Admin, AsyncAdmin, AsyncClient, Client, InvalidRequest, ToolCall, replies
from shoal.v1 import inference_pb2 as pb
from tests.client.stand_in import SERVICES

CHAT = [{"role": "user", "content": "Hi"}]
EVERY_OPTION = {
    "max_tokens": 0,
    "n": 2,
    "temperature": 0,
    "top_p": 0.5,
    "top_k": 3,
    "min_p": 0.25,
    "seed": -(2**63),
    "repetition_penalty": 1.5,
    "frequency_penalty": 0.75,
    "presence_penalty": 1.25,
    "logit_bias": {7: -1},
    "stop": "end",
    "stop_token_ids": [4],
    "ignore_eos": True,
    "min_tokens": 5,
    "regex": "a+",
    "after_reasoning": False,
    "add_special_tokens": False,
    "top_logprobs": 6,
    "logprob_details": True,
    "logprobs_as_sampled": True,
    "top_prompt_logprobs": 8,
    "prompt_logprob_details": True,
    "prompt_logprobs_start": 9,
    "return_prompt_token_ids": True,
    "show_control_tokens": True,
    "clamp_max_tokens": True,
    "diffusion_threshold": 0.875,
    "diffusion_edit_threshold": 0.625,
    "diffusion_max_edit_passes": 10,
    "output_prefix": [11],
    "priority": -12,
    "cache_salt": "salt",
    "model": "tiny",
    "pinned_model": "pin",
    "request_id": "mine",
}


def sent(server):
    return MessageToDict(server.received().request, preserving_proto_field_name=True)


def test_every_rpc_has_a_method_on_both_kinds_of_client():
    kinds = {"InferenceService": (Client, AsyncClient), "AdminService": (Admin, AsyncAdmin)}
    for service in SERVICES:
        names = {re.sub(r"(?<=.)([A-Z])", r"_\1", method.name).lower() for method in service.methods}
        if "stream_generate" in names:
            names = names - {"stream_generate"} | {"stream", "submit"}
        for kind in kinds[service.name]:
            assert {name for name in dir(kind) if not name.startswith("_")} == names | {"close"}


def test_a_bare_prompt_sets_nothing_else(client, server):
    client.generate("")
    assert sent(server) == {"text": ""}


def test_every_field_of_a_request_has_an_argument(client, server):
    client.generate(np.array([1, 2]), **EVERY_OPTION)
    request = sent(server)
    assert request == {
        "request_id": "mine",
        "tokens": {"ids": [1, 2]},
        "max_tokens": 0,
        "sampling": {
            "temperature": 0,
            "top_p": 0.5,
            "top_k": 3,
            "min_p": 0.25,
            "seed": str(-(2**63)),
            "repetition_penalty": 1.5,
            "frequency_penalty": 0.75,
            "presence_penalty": 1.25,
            "logit_bias": {"7": -1},
        },
        "stopping": {"strings": ["end"], "token_ids": [4], "ignore_eos": True, "min_tokens": 5},
        "constraint": {"regex": "a+", "after_reasoning": False},
        "n": 2,
        "priority": -12,
        "logprobs": {"top": 6, "details": True, "as_sampled": True},
        "prompt_logprobs": {"top": 8, "details": True, "start": 9},
        "cache_salt": "salt",
        "diffusion": {"threshold": 0.875, "edit_threshold": 0.625, "max_edit_passes": 10},
        "model": "tiny",
        "pinned_model": "pin",
        "output_prefix": [11],
        "add_special_tokens": False,
        "return_prompt_token_ids": True,
        "show_control_tokens": True,
        "clamp_max_tokens": True,
    }
    for field in pb.GenerateRequest.DESCRIPTOR.fields:
        if field.name not in ("text", "chat"):
            assert field.name in request
        if field.message_type and field.name not in ("chat", "constraint"):
            assert set(request[field.name]) == set(field.message_type.fields_by_name)


class Person(pydantic.BaseModel):
    name: str


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"logprobs": True, "prompt_logprobs": True}, {"logprobs": {}, "prompt_logprobs": {}}),
        ({"json_schema": {}}, {"constraint": {"json_schema": "{}"}}),
        ({"json_schema": {"const": "é"}}, {"constraint": {"json_schema": '{"const": "é"}'}}),
        ({"json_schema": "true"}, {"constraint": {"json_schema": "true"}}),
        ({"json_schema": Person}, {"constraint": {"json_schema": json.dumps(Person.model_json_schema())}}),
        ({"ebnf": 'root ::= "a"'}, {"constraint": {"ebnf": 'root ::= "a"'}}),
        ({"structural_tag": {"triggers": []}}, {"constraint": {"structural_tag": '{"triggers": []}'}}),
        ({"choices": ("a", "b")}, {"constraint": {"choices": {"texts": ["a", "b"]}}}),
        ({"choices": []}, {"constraint": {"choices": {}}}),
    ],
)
def test_options_that_are_present_even_when_empty(client, server, options, expected):
    client.generate("x", **options)
    assert sent(server) == {"text": "x", **expected}


def test_tools_and_their_calls_may_be_flat_or_in_openais_shape(client, server):
    tool = {"name": "add", "description": "Adds.", "parameters": {"type": "object"}, "strict": True}
    shapes = [
        (tool, ToolCall(index=0, id="c1", name="add", arguments='{"a": 1}'), {"name": "add"}, "Hi"),
        (
            {"type": "function", "function": tool},
            {"id": "c1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}},
            {"type": "function", "function": {"name": "add"}},
            [{"type": "text", "text": "Hi"}],
        ),
    ]
    for tool, call, choice, content in shapes:
        messages = [
            {"role": "user", "content": content, "name": "ann"},
            {"role": "assistant", "content": None, "tool_calls": [call], "reasoning": "Hm"},
            {"role": "tool", "content": "1", "tool_call_id": "c1"},
        ]
        options = {"max_tool_calls": 1, "template_arguments": {"a": False}, "continue_final_message": True}
        client.tokenize(messages, tools=[tool], tool_choice=choice, **options)
        assert sent(server)["chat"] == {
            "messages": [
                {"role": "user", "content": "Hi", "name": "ann"},
                {
                    "role": "assistant",
                    "tool_calls": [{"id": "c1", "name": "add", "arguments": '{"a": 1}'}],
                    "reasoning": "Hm",
                },
                {"role": "tool", "content": "1", "tool_call_id": "c1"},
            ],
            "tools": [
                {"name": "add", "description": "Adds.", "parameters": '{"type": "object"}', "strict": True}
            ],
            "tool_choice": {"mode": "TOOL_MODE_REQUIRED", "names": ["add"], "max_calls": 1},
            "template_arguments": '{"a": false}',
            "continue_final_message": True,
        }


def test_several_parts_are_also_sent_joined_for_older_servers(client, server):
    client.tokenize([{"role": "user", "content": [{"type": "text", "text": text} for text in "ab"]}])
    assert sent(server)["chat"]["messages"] == [
        {"role": "user", "content": "a\nb", "content_parts": ["a", "b"]}
    ]


def test_a_tool_may_be_deferred(client, server):
    client.tokenize(CHAT, tools=[{"name": "later", "deferred": True}])
    assert sent(server)["chat"]["tools"] == [{"name": "later", "deferred": True}]


def test_diagnostics_name_what_was_not_enforced():
    reply = pb.GenerateResponse(diagnostics={"unenforced": ["uniqueItems"]})
    assert replies.generation(reply).diagnostics.unenforced == ("uniqueItems",)


@pytest.mark.parametrize("name", EVERY_OPTION)
def test_a_wrong_type_is_refused_by_the_arguments_name(client, name):
    with pytest.raises(InvalidRequest, match=f"^{name} must be"):
        client.generate("x", **{name: object()})


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (None, {}, "prompt must be"),
        (b"bytes", {}, "prompt must be"),
        ([], {}, "prompt is an empty list"),
        (["one", "two"], {}, "prompt must be one text"),
        ([1, 2**31], {}, "prompt[1] does not fit"),
        ([1, 2.5], {}, "prompt[1] must be an integer"),
        ("a\ud800", {}, "prompt is not valid Unicode: a lone surrogate at index 1"),
        ([*CHAT, "text"], {}, "prompt[1] must be a dict"),
        ([{"content": "x"}], {}, "prompt[0] needs a role"),
        ([{"role": "user", "contents": "x"}], {}, "prompt[0] has the unknown key 'contents'"),
        ([{"role": "user", "content": "\udfff"}], {}, "prompt[0].content is not valid Unicode"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], {}, "prompt[0].content[0] must be"),
        ("x", {"max_tokens": True}, "max_tokens must be an integer"),
        ("x", {"max_tokens": 10**5000}, "max_tokens does not fit"),
        ("x", {"seed": 2**63}, "seed does not fit a signed 64-bit"),
        ("x", {"temperature": 10**400}, "temperature does not fit"),
        ("x", {"logit_bias": {"5": 1}}, "a key of logit_bias must be an integer"),
        ("x", {"choices": "yes"}, "choices must be a list"),
        ("x", {"regex": "a", "choices": ["a"]}, "give one constraint, not regex and choices"),
        ("x", {"json_schema": {"const": {1}}}, "json_schema cannot be written as JSON"),
        ("x", {"json_schema": {"const": "\ud800"}}, "json_schema is not valid Unicode"),
        ("x", {"json_schema": int}, "json_schema must be"),
        ("x", {"tools": [{"name": "add"}]}, "tools needs a prompt that is a list of messages"),
        (CHAT, {"tools": [{"function": {"nam": "x"}}]}, "tools[0].function has the unknown key 'nam'"),
        (CHAT, {"tools": [{"type": "web_search"}]}, "tools[0].type must be"),
        (CHAT, {"tool_choice": "always"}, "tool_choice must be"),
        (CHAT, {"allowed_tools": []}, "allowed_tools is empty"),
        ("x", {"timeout": float("nan")}, "timeout must be"),
    ],
    ids=lambda value: ascii(value)[:40] if isinstance(value, str) else "",
)
def test_a_wrong_argument_is_named_and_nothing_is_sent(client, server, prompt, options, message):
    with pytest.raises(InvalidRequest, match=re.escape(message)):
        client.generate(prompt, **options)
    assert server.calls.empty()


@pytest.mark.parametrize("form", ["generate", "stream", "submit"])
def test_an_unknown_keyword_is_a_type_error(client, form):
    with pytest.raises(TypeError, match="max_new_tokens"):
        getattr(client, form)("x", max_new_tokens=1)


@pytest.mark.parametrize("address", ["", "localhost", "http://localhost:50051", "localhost:70000", 50051])
def test_a_malformed_address_is_refused(address):
    with pytest.raises(InvalidRequest, match="address must be"):
        Client(address)


@pytest.mark.parametrize(
    ("method", "arguments", "expected"),
    [
        ("flush_cache", {}, {}),
        ("update_weights", {"source": Path("/w"), "version": "v2"}, {"source": "/w", "version": "v2"}),
        ("pause", {"mode": "requeue"}, {"mode": "PAUSE_MODE_REQUEUE"}),
        ("resume", {}, {}),
        ("release_memory", {}, {}),
        ("abort_requests", {"id_prefix": "r"}, {"id_prefix": "r"}),
        ("abort_requests", {"all": True}, {"all": True}),
        (
            "configure",
            {"max_running": 0, "batch_wait_timeout": 0.002, "reset": True},
            {"batching": {"max_running": 0, "batch_wait_timeout": "0.002s"}, "reset": True},
        ),
        ("prepare_grammar", {"regex": "a"}, {"constraint": {"regex": "a"}}),
        ("profile", {"steps": 3}, {"steps": 3}),
        ("drain", {"worker_ids": "w1", "undo": True}, {"worker_ids": ["w1"], "undo": True}),
        ("load_adapter", {"source": Path("/a"), "name": "n"}, {"source": "/a", "name": "n"}),
        ("unload_adapter", {"name": "n"}, {"name": "n"}),
        ("move_name", {"name": "n"}, {"name": "n"}),
        ("retire_model", {}, {}),
    ],
)
def test_control_calls_carry_their_arguments_and_options(admin, server, method, arguments, expected):
    getattr(admin, method)(**arguments, model="m", worker_timeout=1.5, no_wait=True)
    assert sent(server) == {"options": {"timeout": "1.500s", "no_wait": True, "model": "m"}, **expected}
