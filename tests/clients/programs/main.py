"""Calls one program's `ask` for the tests: a line of JSON in for each call, and a line out.

The programs run in the frameworks' own environment, which pytest cannot import from. One process serves many
tests, because a framework takes seconds to import.
"""

import asyncio
import importlib
import json
import sys
import traceback

from pydantic_core import to_jsonable_python


async def serve(program, replies):
    for line in sys.stdin:
        try:
            reply = {"value": to_jsonable_python(await program.ask(**json.loads(line)))}
        except Exception as error:
            types = [each.__name__ for each in type(error).__mro__]
            reply = {"error_types": types, "traceback": traceback.format_exc()}
        print(json.dumps(reply), file=replies, flush=True)


if __name__ == "__main__":
    replies, sys.stdout = sys.stdout, sys.stderr  # Frameworks print advice, which is no reply.
    asyncio.run(serve(importlib.import_module(sys.argv[1]), replies))
