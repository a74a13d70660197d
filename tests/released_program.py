"""A program for the Python client of release 0.1.0. It prints what it learns, as JSON.

It must stay as that release could run it. `SHOAL_ADDRESS` and `SHOAL_ADMIN_ADDRESS` name the cluster, which
it leaves as it found it. It prints nothing that a new release may change, such as a sampled token.
"""

import asyncio
import json

from shoal.client import Admin, AsyncAdmin, AsyncClient, Client, ShoalError

CHAT = [{"role": "user", "content": "Is a whale a fish?"}]
GREEDY = {"temperature": 0, "max_tokens": 6, "ignore_eos": True}
ENDLESS = {"max_tokens": 30_000, "ignore_eos": True}
TOOLS = [{"name": "time"}]


def failure_of(call):
    try:
        call()
    except ShoalError as error:
        return type(error).__name__, error.code.name
    raise AssertionError("the call succeeded")


def generate(client):
    whole = client.generate("The sea", top_logprobs=2, prompt_logprobs=True, **GREEDY)
    yield "text", whole.text, whole.token_ids, whole.finish_reason
    yield "usage", whole.usage.prompt_tokens, whole.usage.completion_tokens
    yield "scores", len(whole.prompt.logprobs), len(whole.completions[0].token_details[0].alternatives)
    yield "stream", "".join(chunk.text for chunk in client.stream(CHAT, **GREEDY))
    yield "future", client.submit(list(range(100, 110)), **GREEDY).result().token_ids
    yield "stop", client.generate("The sea", stop=[whole.text[2:5]], **GREEDY).completions[0].matched_stop
    sampled = client.generate(CHAT, n=3, seed=1, temperature=1, top_p=0.9, max_tokens=4, ignore_eos=True)
    yield "sampled", [(each.index, len(each.token_ids)) for each in sampled.completions]
    yield "choices", client.generate(CHAT, choices=["yes", "no"], temperature=0).text
    yield "schema", json.loads(client.generate(CHAT, json_schema={"const": [1]}, temperature=0).text)
    called = client.generate(CHAT, tools=TOOLS, tool_choice="required", max_tool_calls=1, temperature=0)
    yield "tools", called.finish_reason, [(call.name, call.arguments) for call in called.tool_calls]
    result = {"role": "tool", "tool_call_id": called.tool_calls[0].id, "content": "noon"}
    yield "next turn", client.generate([*CHAT, called.as_message(), result], **GREEDY).finish_reason
    yield "tokens", client.detokenize(client.tokenize(CHAT))
    yield "model", client.get_model().vocab_size, client.get_model().eos_token_ids


def fail(client):
    yield "bad value", failure_of(lambda: client.generate("a", temperature=-1))
    yield "too long", failure_of(lambda: client.generate("a", max_tokens=10**7))
    yield "unknown model", failure_of(lambda: client.generate("a", model="other"))
    yield "timeout", failure_of(lambda: client.generate("a", timeout=0.05, **ENDLESS))
    with client.stream("a", **ENDLESS) as stream:
        next(stream)
        yield "abort", client.abort(stream.request_id), stream.result().finish_reason


def control(admin):
    yield "workers", [each.state for each in admin.get_cluster().workers]
    yield "flush", admin.flush_cache().success
    yield "grammar", admin.prepare_grammar(regex="a+").success
    yield "pause", admin.pause().success, admin.get_cluster().paused, admin.resume().success
    yield "refusal", failure_of(admin.release_memory)


async def call_asynchronously():
    async with AsyncClient() as client, AsyncAdmin() as admin:
        pieces = [chunk.text async for chunk in client.stream(CHAT, **GREEDY)]
        whole = await client.generate(CHAT, **GREEDY)
        return "async", "".join(pieces), whole.text, (await admin.flush_cache()).success


if __name__ == "__main__":
    with Client() as client, Admin() as admin:
        found = [*generate(client), *fail(client), *control(admin), asyncio.run(call_asynchronously())]
    print(json.dumps({name: values for name, *values in found}, indent=1))
