"""Requests that are cheap to send and could be dear to serve, for tests and benchmarks.

Each entry of HOSTILE_REQUESTS sends one of them and returns its outcome: an HTTP status such as "400",
or a gRPC status such as "INVALID_ARGUMENT". Those named `dearest_*` lie just inside the limits, and so
are served. All of them suit SmolLM2's tokenizer with a context of 8,192 tokens or more, and no key.
"""

import functools
import gzip
import http.client
import json
import select
import socket
from contextlib import ExitStack, closing, suppress

import grpc

from shoal.common.addresses import split_address
from shoal.v1 import inference_pb2 as pb

MIB = 2**20
PATIENCE = 60  # seconds; after that the sender hangs up, and the outcome is "TIMEOUT"

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"role": "user", "content": "Hello"}
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}


def _post(path, build, compressed=False):
    """`build` returns the body, as a value or as JSON text. It is called once."""

    @functools.cache
    def payload():
        body = build()
        text = body if isinstance(body, str) else json.dumps(body, ensure_ascii=False, separators=(",", ":"))
        return gzip.compress(text.encode()) if compressed else text.encode()

    def send(grpc_address, http_address, model_name):
        body, headers = payload(), {"Content-Encoding": "gzip"} if compressed else {}
        with closing(http.client.HTTPConnection(http_address, timeout=PATIENCE)) as connection:
            try:
                with suppress(ConnectionError):  # A refusal may come before the whole body is sent.
                    connection.request("POST", path, body, headers)
                response = connection.getresponse()
                while response.read(MIB):
                    pass
            except TimeoutError:
                return "TIMEOUT"
            except ConnectionError:
                return "CLOSED"
            return str(response.status)

    return send


def _call(method, build, compressed=False):
    """`build` returns the request, as a message or as its bytes. It is called once."""

    @functools.cache
    def payload():
        request = build()
        return request if isinstance(request, bytes) else request.SerializeToString()

    def send(grpc_address, http_address, model_name):
        options = [("grpc.max_receive_message_length", -1), ("grpc.use_local_subchannel_pool", 1)]
        compression = grpc.Compression.Gzip if compressed else None
        with grpc.insecure_channel(grpc_address, options, compression) as channel:
            try:
                channel.unary_unary(f"/shoal.v1.InferenceService/{method}")(payload(), timeout=PATIENCE)
            except grpc.RpcError as error:
                return error.code().name.replace("DEADLINE_EXCEEDED", "TIMEOUT")
        return "OK"

    return send


def stall_uploads(http_address, stack, count=50):
    """Opens uploads that each stop at 15 MB of 16, and returns their sockets, which `stack` closes."""
    head = f"POST {COMPLETIONS} HTTP/1.1\r\nHost: shoal\r\nContent-Length: 16000000\r\n\r\n".encode()
    megabyte, uploads = b" " * 1_000_000, []
    for _ in range(count):
        upload = stack.enter_context(socket.create_connection(split_address(http_address), PATIENCE))
        uploads.append(upload)
        with suppress(ConnectionError):
            upload.sendall(head)
            for _ in range(15):
                if select.select([upload], [], [], 0)[0]:  # It has been refused.
                    break
                upload.sendall(megabyte)
    return uploads


def _stalled_uploads(grpc_address, http_address, model_name):
    """The outcome is the status of the first upload that is answered."""
    with ExitStack() as stack:
        answered = select.select(stall_uploads(http_address, stack), [], [], 2)[0]
        return answered[0].recv(12)[9:].decode() if answered else "TIMEOUT"


def _idle_connections(grpc_address, http_address, model_name):
    """Connections that stay silent, send half a header, or never read. The sender leaves after 2 s."""
    openings = [b"", b"POST /v1/completions HTTP/1.1\r\nHo", b"GET /metrics HTTP/1.1\r\nHost: a\r\n\r\n" * 5]
    with ExitStack() as stack:
        for opening in openings * 20:
            connection = stack.enter_context(socket.create_connection(split_address(http_address), PATIENCE))
            connection.sendall(opening)
        silent = stack.enter_context(socket.create_connection(split_address(http_address), PATIENCE))
        return "CLOSED" if select.select([silent], [], [], 2)[0] else "OPEN"


def _repeated(item, count):
    """The JSON text of a long array, without building it first."""
    return f"[{','.join([item] * count)}]"


def _chat_of(*messages, **fields):
    return pb.GenerateRequest(chat=pb.Chat(messages=messages, **fields), max_tokens=1)


def _spelled(count):
    return {"role": "user", "content": "<|im_end|>" * count}


def _with_metadata(metadata):
    return f'{{"prompt":"a","max_tokens":1,"metadata":{{"a":{metadata}}}}}'


def _empty_messages(count):
    """A GenerateRequest whose chat has that many messages of two bytes each."""
    return pb.GenerateRequest(text="\n\0" * count).SerializeToString().replace(b"\x12", b"\x1a", 1)


def _deep_tool():
    nested = "[" * 90 + _repeated("0", 200_000) + "]" * 90
    return pb.Tool(name="f", parameters=f'{{"default":{nested}}}')


_SCORED = {"echo": True, "logprobs": 20, "max_tokens": 1}
_THOUGHT = {"type": "thinking", "thinking": "a " * 50}
_REFERENCES = {
    "type": "tool_result",
    "tool_use_id": "1",
    "content": [{"type": "tool_reference", "tool_name": "f"}] * 10_000,
}
_LONG_STOPS = [f"{number:a>1023} " for number in range(256)]

HOSTILE_REQUESTS = {
    # Replies that are far larger than their requests.
    "echo_logprobs": _post(COMPLETIONS, lambda: {"prompt": " a" * 4_000, "n": 256} | _SCORED),
    "echo_logprobs_streamed": _post(
        COMPLETIONS, lambda: {"prompt": " a" * 4_000, "n": 256, "stream": True} | _SCORED
    ),
    "echo_logprobs_of_many_prompts": _post(COMPLETIONS, lambda: {"prompt": [" a" * 4_000] * 256} | _SCORED),
    "echo_of_a_wide_prompt": _post(
        COMPLETIONS, lambda: {"prompt": "#" * 400_000, "echo": True, "n": 256, "max_tokens": 1}
    ),
    "grpc_logprobs": _call(
        "Generate",
        lambda: pb.GenerateRequest(
            text="a", n=256, max_tokens=8_000, logprobs={"top": 20}, stopping={"ignore_eos": True}
        ),
    ),
    # Bodies and messages that grow when they are decoded or parsed.
    "gzip_metadata": _post(COMPLETIONS, lambda: _with_metadata(_repeated("{}", 5_000_000)), compressed=True),
    "gzip_bomb": _post(COMPLETIONS, lambda: " " * 256 * MIB, compressed=True),
    "deep_json": _post(COMPLETIONS, lambda: _with_metadata("[" * 200_000 + "]" * 200_000)),
    "long_stop_list": _post(
        COMPLETIONS, lambda: f'{{"prompt":"a","stop":{_repeated(""" "a" """, 500_000)}}}'
    ),
    "long_token_prompt": _post(COMPLETIONS, lambda: f'{{"prompt":{_repeated("999", 2_000_000)}}}'),
    "many_long_prompts": _post(COMPLETIONS, lambda: {"prompt": ["1" * 8_000] * 2_000, "max_tokens": 1}),
    "many_prompts_with_biases": _post(
        COMPLETIONS,
        lambda: {"prompt": ["a"] * 2_048, "max_tokens": 1, "logit_bias": dict.fromkeys(range(2_000), 1)},
    ),
    "many_biases": _post(
        COMPLETIONS, lambda: {"prompt": "a", "logit_bias": dict.fromkeys(range(300_000), 1)}
    ),
    "grpc_empty_messages": _call("Generate", lambda: _empty_messages(8_000_000), compressed=True),
    "grpc_gzip_bomb": _call("Generate", lambda: bytes(256 * MIB), compressed=True),
    "grpc_long_token_prompt": _call(
        "Generate", lambda: pb.GenerateRequest(tokens={"ids": bytes(16_000_000)}), compressed=True
    ),
    # Chats that are dear to check, render or encode.
    "many_messages": _post(CHAT, lambda: {"messages": [HELLO] * 100_000}),
    "many_empty_blocks": _post(CHAT, lambda: {"messages": [HELLO | {"thinking_blocks": [{}] * 10_000}] * 34}),
    "many_thoughts": _post(
        "/v1/messages",
        lambda: {"messages": [{"role": "assistant", "content": [_THOUGHT] * 10_000}, _spelled(60_000)]},
    ),
    "many_tool_references": _post(
        "/v1/messages",
        lambda: {
            "tools": [{"name": "f", "description": "a " * 50_000, "defer_loading": True}],
            "messages": [{"role": "user", "content": [_REFERENCES]}],
        },
    ),
    "wide_namespace": _post(
        "/v1/responses",
        lambda: {
            "input": "a",
            "tools": [{"type": "namespace", "name": "n" * 100_000, "tools": [{"name": "f"}] * 10_000}],
        },
    ),
    "many_tool_calls": _post(
        CHAT, lambda: {"messages": [HELLO, {"role": "assistant", "tool_calls": [CALL] * 100_000}, HELLO]}
    ),
    "grpc_many_tool_calls": _call(
        "Generate", lambda: _chat_of({"role": "assistant", "tool_calls": [{"name": "f"}] * 100_000})
    ),
    "grpc_large_tool_arguments": _call(
        "Tokenize",
        lambda: pb.TokenizeRequest(
            chat={
                "messages": [
                    {
                        "role": "assistant",
                        "tool_calls": [{"name": "f", "arguments": f'{{"a":{_repeated("[]", 2_500_000)}}}'}],
                    }
                ]
            }
        ),
    ),
    "grpc_deep_tool": _call("Generate", lambda: _chat_of(HELLO, tools=[_deep_tool()])),
    "control_tokens": _post(CHAT, lambda: {"messages": [_spelled(800_000)]}),
    "fewer_control_tokens": _post(CHAT, lambda: {"messages": [_spelled(60_000)]}),
    "grpc_control_tokens": _call(
        "Tokenize", lambda: pb.TokenizeRequest(chat={"messages": [_spelled(800_000)]})
    ),
    "text_past_the_context": _post(COMPLETIONS, lambda: {"prompt": "1" * 700_000}),
    "grpc_tokenize_digits": _call("Tokenize", lambda: pb.TokenizeRequest(text="1" * 8 * MIB)),
    # Connections.
    "stalled_uploads": _stalled_uploads,
    "idle_connections": _idle_connections,
    # The dearest that are served.
    "dearest_echo": _post(COMPLETIONS, lambda: {"prompt": " a" * 255, "n": 256} | _SCORED),
    "dearest_metadata": _post(COMPLETIONS, lambda: _with_metadata(_repeated("{}", 490_000)), compressed=True),
    "dearest_text_body": _post(COMPLETIONS, lambda: _with_metadata(f'"\U0001f41f{"a" * 16_000_000}"')),
    "dearest_prompt_list": _post(
        COMPLETIONS,
        lambda: {
            "prompt": [[5]] * 2_048,
            "max_tokens": 1,
            "stream": True,
            "stream_options": {"continuous_usage_stats": True},
        },
    ),
    "dearest_stop_list": _post(
        COMPLETIONS, lambda: {"prompt": "a", "n": 16, "max_tokens": 16, "stop": _LONG_STOPS}
    ),
    "dearest_tokenize": _call(
        "Tokenize", lambda: pb.TokenizeRequest(text="\U0001f41f" + " fish" * 1_670_000)
    ),
    "dearest_tokenize_chat": _call(
        "Tokenize",
        lambda: pb.TokenizeRequest(
            chat={"messages": [{"role": "user", "content": "\U0001f41f" + " fish" * 160}] * 10_000}
        ),
    ),
    "dearest_control_tokens": _call(
        "Tokenize", lambda: pb.TokenizeRequest(chat={"messages": [_spelled(99_999)]})
    ),
    "dearest_detokenize": _call("Detokenize", lambda: pb.DetokenizeRequest(token_ids=[500] * 2**21)),
}
