"""`shoal generate`: one prompt, and its answer as it is made."""

import sys
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option

from shoal.cli.input.files import decode
from shoal.cli.input.flags import AsJson, ConstraintFlags, InferenceFlags, ModelName, SamplingFlags, Timeout
from shoal.cli.input.signatures import grouped
from shoal.cli.output.answers import print_stream
from shoal.cli.output.terminal import CommandError, note, print_json


@grouped
def generate(
    *,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The prompt, or - to read standard input.")],
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    model: ModelName = None,
    sampling: SamplingFlags,
    request_id: Annotated[str | None, Option(metavar="ID", help="For aborting it from elsewhere.")] = None,
    constraint: ConstraintFlags,
    as_json: AsJson = False,
    timeout: Timeout = None,
    server: InferenceFlags,
) -> None:
    """Stream the answer to a prompt."""
    if raw and system is not None:
        raise CommandError("--system needs the chat template, which --raw leaves out")
    if prompt == "-":
        prompt = decode(sys.stdin.buffer.read(), "standard input")
        prompt = prompt if raw else prompt.removesuffix("\n")
    turns = {"system": system, "user": prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    constraints = constraint.arguments()
    with server.connect(timeout) as client:
        stream = client.stream(
            prompt if raw else messages, model=model, request_id=request_id, **asdict(sampling), **constraints
        )
        if as_json:
            print_json(stream.result())
        else:
            print_stream(stream, [])
        finish_reason = stream.result().finish_reason
    if finish_reason == "aborted":
        raise CommandError("the request was aborted")
    if finish_reason == "length":
        if any(each is not None for each in constraints.values()):
            raise CommandError("the token limit cut the answer off, so it may not satisfy its constraint")
        if sys.stderr.isatty():
            note("(cut off by the token limit)")
