"""`shoal generate`: one prompt, and its answer as it is made."""

import sys
from dataclasses import asdict, dataclass
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from shoal.cli.files import decode
from shoal.cli.flags import DEFAULT_ADDRESS, Address, ApiKey, AsJson, ConstraintFlags, Timeout, grouped
from shoal.cli.terminal import CommandError, note, print_json, write

if TYPE_CHECKING:
    from shoal.client import Stream


@dataclass(frozen=True)
class SamplingFlags:
    """Named as the client's arguments are."""

    max_tokens: Annotated[int | None, Option(metavar="N", help="Unset: until the model stops.")] = None
    temperature: Annotated[float | None, Option(metavar="X", help="0 is greedy. Unset: the model's.")] = None
    top_p: Annotated[float | None, Option(metavar="X", help="Keep this much of the probability.")] = None
    top_k: Annotated[int | None, Option(metavar="N", help="Keep this many of the likeliest tokens.")] = None
    min_p: Annotated[float | None, Option(metavar="X", help="Drop tokens below this share of the best.")] = (
        None
    )
    seed: Annotated[int | None, Option(metavar="N", help="The same seed gives the same answer.")] = None
    repetition_penalty: Annotated[float | None, Option(metavar="X", help="Above 1 discourages.")] = None
    frequency_penalty: Annotated[float | None, Option(metavar="X", help="Taken off for each use.")] = None
    presence_penalty: Annotated[float | None, Option(metavar="X", help="Taken off after any use.")] = None
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End before this text. Repeat it.")] = None
    stop_token_ids: Annotated[
        list[int] | None, Option("--stop-token-id", metavar="ID", help="End at this token. Repeat it.")
    ] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the model's end token.")] = False
    min_tokens: Annotated[int | None, Option(metavar="N", help="Do not stop before this many.")] = None
    priority: Annotated[int, Option(metavar="N", help="Higher runs first.")] = 0
    request_id: Annotated[str | None, Option(metavar="ID", help="For aborting it from elsewhere.")] = None


@grouped
def generate(
    *,
    prompt: Annotated[str, Argument(metavar="PROMPT", help="The prompt, or - to read standard input.")],
    raw: Annotated[bool, Option("--raw", help="Continue the text as it is, with no chat template.")] = False,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    sampling: SamplingFlags,
    constraint: ConstraintFlags,
    as_json: AsJson = False,
    timeout: Timeout = None,
    address: Address = DEFAULT_ADDRESS,
    api_key: ApiKey = None,
) -> None:
    """Stream the answer to a prompt."""
    from shoal.client import Client

    if raw and system is not None:
        raise CommandError("--system needs the chat template, which --raw leaves out")
    if prompt == "-":
        prompt = decode(sys.stdin.buffer.read(), "standard input")
        prompt = prompt if raw else prompt.removesuffix("\n")
    turns = {"system": system, "user": prompt}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text is not None]
    constraints = constraint.arguments()
    with Client(address, api_key=api_key, timeout=timeout) as client:
        stream = client.stream(prompt if raw else messages, **asdict(sampling), **constraints)
        if as_json:
            print_json(stream.result())
        else:
            _show(stream)
        finish_reason = stream.result().finish_reason
    if finish_reason == "aborted":
        raise CommandError("the request was aborted")
    if finish_reason == "length":
        if any(each is not None for each in constraints.values()):
            raise CommandError("the token limit cut the answer off, so it may not satisfy its constraint")
        if sys.stderr.isatty():
            note("(cut off by the token limit)")


def _show(stream: "Stream") -> None:
    """Only the answer goes to standard output."""
    last = "\n"
    try:
        for piece in stream:
            if piece.reasoning:
                write(piece.reasoning, sys.stderr)
            write(piece.text, sys.stdout)
            last = piece.text[-1:] or last
    finally:
        if last != "\n":
            write("\n", sys.stdout)
