"""Runs an ordinary agent loop against a running Shoal, and counts the tasks that it finishes.

    python -m benchmarks.tool_loops tuning|counted [--url http://127.0.0.1:8000/v1]

It uses the openai package with default settings, but for a bound on turns and on their length. A task
passes if the right tools were called with the right arguments, and the loop ends in an answer with a value
that only their results could give. Tune prompts on the tuning set alone.
"""

import argparse
import asyncio
import json
import re
from typing import Any

from openai import AsyncOpenAI

from benchmarks.tool_tasks import COUNTED, TUNING, Call, Task

MAX_TURNS = 4
MAX_TOKENS = 120
NOT_FOUND = "Error: nothing was found for these arguments."


def expected_call(task: Task, name: str, arguments: str) -> Call | None:
    """The call of the task that this is. The case of letters does not matter, but types do."""
    try:
        given = json.loads(arguments.lower())
    except ValueError:
        return None
    for call in task.calls:
        if call.name == name and json.loads(json.dumps(call.arguments).lower()) == given:
            return call
    return None


def fault_of(task: Task, made: list[Call | None], answer: str) -> str:
    """Why a loop that ended in `answer` fails, or "" if it passes. A wrong call is None in `made`."""
    if made and not task.calls:
        return "called a tool that was not needed"
    if any(call not in made for call in task.calls):
        return "did not make the right calls"
    if "tool_call" in answer or "tool_response" in answer or '"arguments"' in answer:
        return "left markup in its answer"
    without_separators = re.sub(r"(?<=\d),(?=\d{3})", "", answer)
    if not re.search(rf"(?<!\d){re.escape(task.value)}(?!\d)", without_separators, re.IGNORECASE):
        return f"answered without {task.value}"
    return ""


async def attempt(client: AsyncOpenAI, model: str, task: Task) -> tuple[str, list[Any]]:
    """Returns the fault, if any, and the conversation."""
    messages: list[Any] = [{"role": "system", "content": task.system}] if task.system else []
    messages.append({"role": "user", "content": task.question})
    made = []
    for _ in range(MAX_TURNS):
        completion = await client.chat.completions.create(
            model=model, messages=messages, tools=task.tools, max_tokens=MAX_TOKENS
        )
        choice = completion.choices[0]
        messages.append(choice.message.model_dump(exclude_none=True))
        if choice.finish_reason == "length":
            return f"was cut at {MAX_TOKENS} tokens", messages
        if not choice.message.tool_calls:
            return fault_of(task, made, choice.message.content or ""), messages
        for call in choice.message.tool_calls:
            made.append(expected := expected_call(task, call.function.name, call.function.arguments))
            result = expected.result if expected else NOT_FOUND
            messages.append({"role": "tool", "tool_call_id": call.id, "content": result})
    return f"was still calling after {MAX_TURNS} turns", messages


def show(messages: list[Any]) -> None:
    for message in messages:
        calls = [
            f"{c['function']['name']}{c['function']['arguments']}" for c in message.get("tool_calls", ())
        ]
        print(f"       {message['role']}: {message.get('content') or ''!r}", *calls)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", choices=["tuning", "counted"])
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1")
    parser.add_argument("--key", default="unused")
    parser.add_argument("--verbose", action="store_true", help="show the conversations that pass, too")
    arguments = parser.parse_args()
    tasks = TUNING if arguments.tasks == "tuning" else COUNTED

    async with AsyncOpenAI(base_url=arguments.url, api_key=arguments.key) as client:
        model = (await client.models.list()).data[0].id
        outcomes = await asyncio.gather(*(attempt(client, model, task) for task in tasks))
    for task, (fault, messages) in zip(tasks, outcomes, strict=True):
        print(f"FAIL {task.question} It {fault}." if fault else f"pass {task.question}")
        if fault or arguments.verbose:
            show(messages)
    print(f"\n{model}")
    for count, kind in enumerate(["no call", "one call", "two calls"]):
        faults = [fault for task, (fault, _) in zip(tasks, outcomes, strict=True) if len(task.calls) == count]
        if faults:
            print(f"{faults.count(''):3} of {len(faults)} tasks that need {kind}")


if __name__ == "__main__":
    asyncio.run(main())
