"""`shoal chat`: a conversation, in which Ctrl-C stops the answer and not the program."""

import json
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from shoal.cli.commands.generate import show
from shoal.cli.input.flags import ConstraintFlags, InferenceFlags, SamplingFlags, Timeout, grouped
from shoal.cli.output.terminal import CommandError, note

if TYPE_CHECKING:
    from shoal.client import Client

_HELP = """\
  /clear   forget the conversation      Ctrl-C   stop the answer
  /undo    forget the last exchange     Ctrl-D   leave, as /exit does
  /retry   answer the last message again
A line that ends with \\ goes on in the next."""


class Conversation:
    def __init__(self, client: "Client", system: str | None, options: dict[str, Any]) -> None:
        self._client, self._options = client, options
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, Any]] = []
        self.model = client.get_model(timeout=30)

    def hear(self, line: str) -> None:
        match line.strip():
            case "":
                pass
            case "/exit" | "/quit" | "/bye":
                raise EOFError
            case "/help" | "/?":
                note(_HELP)
            case "/undo" | "/retry" if not self._turns:
                raise CommandError("nothing has been said yet")
            case "/clear":
                self._turns = []
                note("(forgot the conversation)")
            case "/undo":
                del self._turns[-2:]
                note("(forgot the last exchange)")
            case "/retry":
                self._answer(self._turns[:-1])
            case word if word.startswith("/") and word[1:].isalpha():
                raise CommandError(f"{word} is not a command; /help lists them")
            case _:
                self._answer([*self._turns, {"role": "user", "content": line}])

    def _answer(self, turns: list[dict[str, Any]]) -> None:
        """The history is what the user saw: a part of an answer stays, and an unanswered message does not."""
        turns = self._fitting(turns)
        shown: list[str] = []
        try:
            with self._client.stream(self._opening + turns, **self._options) as stream:
                show(stream, shown)
                reason = stream.result().finish_reason
            if reason in ("length", "aborted"):
                note("(cut off by the token limit)" if reason == "length" else "(aborted)")
        finally:
            if shown:
                self._turns = [*turns, {"role": "assistant", "content": "".join(shown)}]

    def _fitting(self, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Leaves out the oldest exchanges, until there is room for an answer."""
        context = self.model.context_length
        room = context - (self._options["max_tokens"] or min(1024, context // 4))
        start = 0
        while start < len(turns) - 1 and len(self._client.tokenize(self._opening + turns[start:])) > room:
            start += 2
        if start:
            note(f"(forgot the oldest {start} messages, to fit the context of {context:,} tokens)")
        return turns[start:]


@grouped
def chat(
    *,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    sampling: SamplingFlags,
    constraint: ConstraintFlags,
    timeout: Timeout = None,
    server: InferenceFlags,
) -> None:
    """Hold a conversation. Ctrl-C stops an answer, and Ctrl-D leaves."""
    from shoal.client import ShoalError

    interactive = sys.stdin.isatty()
    with server.connect(timeout) as client:
        conversation = Conversation(client, system, asdict(sampling) | constraint.arguments())
        if interactive:
            _edit_lines()
            note(f"Chatting with {conversation.model.name}. /help lists the commands, and Ctrl-D leaves.")
        else:
            _decode_as_saved()
        while True:
            line = None
            try:
                conversation.hear(line := _read(interactive))
            except EOFError:
                if interactive and line is None:
                    note("")
                return
            except (KeyboardInterrupt, ShoalError, CommandError) as error:
                if not interactive:  # A script's later lines would answer something that was never said.
                    raise
                if isinstance(error, KeyboardInterrupt):
                    note("\n(Ctrl-D or /exit leaves)" if line is None else "(stopped)")
                else:
                    note(f"error: {error}")


def _read(interactive: bool) -> str:
    if interactive:
        note("")
    lines = [input(">>> " * interactive).removeprefix("\ufeff").removesuffix("\r")]
    try:
        while lines[-1].endswith("\\"):
            lines[-1:] = [lines[-1][:-1], input("... " * interactive).removesuffix("\r")]
    except EOFError:  # A file's last line has nowhere to go on, and is sent as it is.
        if interactive:
            raise
    return "\n".join(lines)


def _decode_as_saved() -> None:
    source: Any = sys.stdin
    source.reconfigure(encoding=json.detect_encoding(source.buffer.peek(4)[:4]), errors="surrogateescape")


def _edit_lines() -> None:
    """Importing readline gives `input` its editing and its arrow keys."""
    with suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one message.
