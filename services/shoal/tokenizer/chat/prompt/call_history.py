"""Rewrites earlier calls and their results for a template that has its own format for them."""

import hashlib
from itertools import takewhile

from shoal.tokenizer.chat.conversation import Json
from shoal.tokenizer.chat.tool_formats import SHORT_ID_LENGTH


def with_short_ids(message: Json) -> Json:
    """Shortens ids by hashing, so that a call and its result still match, in this and every later turn."""

    def short(call_id: str) -> str:
        if len(call_id) == SHORT_ID_LENGTH and call_id.isalnum():
            return call_id
        return hashlib.sha256(call_id.encode()).hexdigest()[:SHORT_ID_LENGTH]

    if message["role"] == "tool":
        return message | {"tool_call_id": short(message.get("tool_call_id", ""))}
    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    return message


def with_numbered_ids(messages: list[Json]) -> list[Json]:
    """Kimi names a call's tool only in its id, such as "functions.weather:0", and copies the ids it sees."""
    renamed, new_ids, count = [], dict[str, str](), 0
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            new_ids[call["id"]] = f"functions.{call['function']['name']}:{count}"
            calls.append(call | {"id": new_ids[call["id"]]})
            count += 1
        if calls:
            message = message | {"tool_calls": calls}
        elif message.get("tool_call_id") in new_ids:
            message = message | {"tool_call_id": new_ids[message["tool_call_id"]]}
        renamed.append(message)
    return renamed


def with_one_call_at_a_time(messages: list[Json]) -> list[Json]:
    """Each call gets a message of its own, followed by its result. Harmony's template writes only one."""
    arranged, at = [], 0
    while at < len(messages):
        message, at = messages[at], at + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            arranged.append(message)
            continue
        results = list(takewhile(lambda each: each["role"] == "tool", messages[at:]))
        at += len(results)
        # A result whose id matches no call belongs to the call in the same position.
        places = {call["id"]: place for place, call in enumerate(calls) if call["id"]}
        turns = [[{"role": "assistant", "content": "", "tool_calls": [call]}] for call in calls]
        turns[0] = [message | {"tool_calls": calls[:1]}]
        for place, result in enumerate(results):
            turns[places.get(result.get("tool_call_id"), min(place, len(calls) - 1))].append(result)
        arranged += [each for turn in turns for each in turn]
    return arranged


def with_text_as_reasoning(messages: list[Json]) -> list[Json]:
    """Since the user last wrote, the text beside a call joins the call's reasoning.

    Gemma 4's template would put that text after the results and end the turn, though the model has yet to
    answer. Harmony's refuses a call with both. Each drops the reasoning of earlier turns in any case.
    """
    last_question = max((i for i, message in enumerate(messages) if message["role"] == "user"), default=-1)
    arranged = []
    for index, message in enumerate(messages):
        if "tool_calls" in message and message["content"]:
            message = dict(message)
            thoughts = [message.pop("reasoning_content", ""), message["content"]]
            if index > last_question:
                message |= {"content": "", "reasoning_content": "\n\n".join(filter(None, thoughts))}
        arranged.append(message)
    return arranged
