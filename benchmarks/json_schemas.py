"""Asks a running Shoal for one document of each schema in a file, and validates what comes back.

    python -m benchmarks.json_schemas schemas.jsonl [--address 127.0.0.1:50051]

Each line is {"name": ..., "schema": ...}. The exit status is 1 if a document that ended with STOP is
invalid, or a request failed other than by being refused or by a reported mismatch with its schema.
"""

import argparse
import asyncio
import json
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import jsonschema

from shoal.client import AsyncClient, InvalidRequest, ShoalError

OUTCOMES = ("valid", "cut by max_tokens", "reported as a mismatch", "refused", "INVALID", "FAILED")
PROMPT_CHARACTERS = 600  # of the schema; the grammar has all of it


def fault_of(text: str, schema: Any) -> str:
    validator = jsonschema.validators.validator_for(schema)
    try:
        validator(schema, format_checker=validator.FORMAT_CHECKER).validate(json.loads(text))
    except (ValueError, jsonschema.ValidationError) as error:
        return f"{str(error).splitlines()[0]}: {text!r}"
    return ""


async def attempt(client: AsyncClient, schema: Any, arguments: argparse.Namespace) -> tuple[str, str]:
    """Returns the outcome, and what there is to say about it."""
    shown = json.dumps(schema)[:PROMPT_CHARACTERS]
    try:
        result = await client.generate(
            [{"role": "user", "content": f"{shown}\n\nWrite a short JSON example for this schema."}],
            json_schema=schema,
            max_tokens=arguments.max_tokens,
            temperature=arguments.temperature,
            seed=arguments.seed,
        )
    except InvalidRequest as error:
        return "refused", str(error)
    except ShoalError as error:
        return "reported as a mismatch" if error.reason == "SCHEMA_MISMATCH" else "FAILED", str(error)
    if result.finish_reason == "length":
        return "cut by max_tokens", ""
    fault = fault_of(result.text, schema)
    return ("INVALID" if fault else "valid"), fault


async def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("schemas", type=Path)
    parser.add_argument("--address")
    parser.add_argument("--streams", type=int, default=16)
    parser.add_argument("--max-tokens", type=int, default=512)
    parser.add_argument("--temperature", type=float, default=0.7)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    try:
        lines = arguments.schemas.read_text(encoding="utf-8-sig").split("\n")
        cases = [(case["name"], case["schema"]) for case in map(json.loads, filter(str.strip, lines))]
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read {arguments.schemas}: {error!r}")
    if not cases or arguments.streams < 1:
        parser.error("it takes at least one schema and one stream")

    counts: Counter[str] = Counter()
    waiting = iter(cases)

    async def stream(client: AsyncClient) -> None:
        for name, schema in waiting:
            outcome, remark = await attempt(client, schema, arguments)
            counts[outcome] += 1
            if remark:
                print(f"{outcome}: {name}: {remark}", flush=True)

    async with AsyncClient(arguments.address) as client:
        await asyncio.gather(*(stream(client) for _ in range(arguments.streams)))
    accepted = len(cases) - counts["refused"] - counts["FAILED"]
    print(f"\n{accepted} of {len(cases)} schemas accepted ({accepted / len(cases):.1%})")
    for outcome in OUTCOMES:
        print(f"{counts[outcome]:6} {outcome}")
    return int(counts["INVALID"] + counts["FAILED"] > 0)


if __name__ == "__main__":
    sys.exit(asyncio.run(main()))
