"""`shoal chat`: a conversation, in which Ctrl-C stops the answer and not the program."""

import json
import sys
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from shoal.cli.input.flags import ConstraintFlags, InferenceFlags, ModelName, SamplingFlags, Timeout
from shoal.cli.input.models import require_generator
from shoal.cli.input.signatures import grouped
from shoal.cli.output.answers import print_stream
from shoal.cli.output.terminal import CommandError, note

if TYPE_CHECKING:
    from shoal.client import Client

_HELP = """\
  /clear   forget the conversation      Ctrl-C   stop the answer
  /undo    forget the last exchange     Ctrl-D   leave, as /exit does
  /retry   answer the last message again
A line that ends with \\ goes on in the next."""


class ChatSession:
    def __init__(self, client: "Client", system: str | None, options: dict[str, Any]) -> None:
        self._client, self._options = client, options
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._turns: list[dict[str, Any]] = []
        self.model = require_generator(client, options.get("model"))

    def handle_line(self, line: str) -> None:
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
        """Streams an answer. The history keeps a partial answer, and drops a message that got none."""
        turns = self._fit_to_context(turns)
        shown: list[str] = []
        try:
            with self._client.stream(self._opening + turns, **self._options) as stream:
                print_stream(stream, shown)
                reason = stream.result().finish_reason
            if reason in ("length", "aborted"):
                note("(cut off by the token limit)" if reason == "length" else "(aborted)")
        finally:
            if shown:
                self._turns = [*turns, {"role": "assistant", "content": "".join(shown)}]

    def _fit_to_context(self, turns: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Leaves out the oldest exchanges, until there is room for an answer."""
        context = self.model.context_length
        room = context - (self._options["max_tokens"] or min(1024, context // 4))
        start = 0
        while start < len(turns) - 1 and self._count_tokens(turns[start:]) > room:
            start += 2
        if start:
            note(f"(forgot the oldest {start} messages, to fit the context of {context:,} tokens)")
        return turns[start:]

    def _count_tokens(self, turns: list[dict[str, Any]]) -> int:
        return len(self._client.tokenize(self._opening + turns, model=self.model.name))


@grouped
def chat(
    *,
    system: Annotated[str | None, Option(metavar="TEXT", help="A system message.")] = None,
    model: ModelName = None,
    sampling: SamplingFlags,
    constraint: ConstraintFlags,
    timeout: Timeout = None,
    server: InferenceFlags,
) -> None:
    """Hold a conversation. Ctrl-C stops an answer, and Ctrl-D leaves."""
    from shoal.client import ShoalError

    interactive = sys.stdin.isatty()
    with server.connect(timeout) as client:
        session = ChatSession(client, system, asdict(sampling) | constraint.arguments() | {"model": model})
        if interactive:
            _enable_line_editing()
            note(f"Chatting with {session.model.name}. /help lists the commands, and Ctrl-D leaves.")
        else:
            _detect_stdin_encoding()
        while True:
            line = None
            try:
                session.handle_line(line := _read_message(interactive))
            except EOFError:
                if interactive and line is None:
                    note("")
                return
            except (KeyboardInterrupt, ShoalError, CommandError) as error:
                if not interactive:  # A script's later lines would follow an answer that never came.
                    raise
                if isinstance(error, KeyboardInterrupt):
                    note("\n(Ctrl-D or /exit leaves)" if line is None else "(stopped)")
                else:
                    note(f"error: {error}")


def _read_message(interactive: bool) -> str:
    if interactive:
        note("")
    lines = [input(">>> " * interactive).removeprefix("\ufeff").removesuffix("\r")]
    try:
        while lines[-1].endswith("\\"):
            lines[-1:] = [lines[-1][:-1], input("... " * interactive).removesuffix("\r")]
    except EOFError:  # A file that ends with a backslash has its last line sent as it is.
        if interactive:
            raise
    return "\n".join(lines)


def _detect_stdin_encoding() -> None:
    source: Any = sys.stdin
    source.reconfigure(encoding=json.detect_encoding(source.buffer.peek(4)[:4]), errors="surrogateescape")


def _enable_line_editing() -> None:
    """Importing readline gives `input` its editing and its arrow keys."""
    with suppress(ImportError):
        import readline

        readline.parse_and_bind("set enable-bracketed-paste on")  # Pasted lines are one message.
