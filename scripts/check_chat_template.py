"""Checks that Shoal serves tools with a chat template. No weights are needed.

    python scripts/check_chat_template.py TEMPLATE.jinja... [--model NAME_OR_FOLDER] [--tool-format FORMAT]

For each template it checks that prompts have the tokens that transformers gives, that the calls which the
template writes are read back as they were, wherever the text is cut, and that each grammar accepts them.
Without --model, the template's markers are added to SmolLM2's vocabulary: once as special tokens,
and once with the markup of calls left as text. It exits with 1 if a check fails.
"""

import argparse
import codecs
import json
import re
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from shoal.checkpoint import hub
from shoal.checkpoint.model_files import open_model
from shoal.checkpoint.tokenizer.loading import hide_torch_from_transformers, read_chat_template
from shoal.common.errors import RequestError, SetupError
from shoal.common.settings import TOOL_FORMAT_NAMES
from shoal.tokenizer.chat.reply.spec import ReplySpec
from shoal.tokenizer.chat.template import ChatTemplate
from shoal.v1 import inference_pb2 as pb
from shoal.worker.grammar.messages import Preamble
from shoal.worker.grammar.sandbox.matchers import compile_constraint
from shoal.worker.grammar.sandbox.positions import Position
from shoal.worker.grammar.sandbox.vocabulary import GrammarVocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Json = dict[str, Any]
Call = tuple[str, Json]

_STAND_IN = "HuggingFaceTB/SmolLM2-135M-Instruct"
_TURN_MARKER = re.compile(r"<\|[\w\"]+\|?>|<\w+\|>|<\uff5c[^<>]+>|\[/?[A-Z_]{3,}]|<(?:start|end)_of_turn>")


def _object(required: Sequence[str] = (), **properties: Json) -> Json:
    return {"type": "object", "properties": properties, "required": list(required)}


_STRING, _INTEGER = {"type": "string"}, {"type": "integer"}
_STOP = _object(["city"], city=_STRING, nights=_INTEGER, tags={"type": "array", "items": _STRING})
SCHEMAS = {
    "write_file": _object(["path", "text"], path=_STRING, text=_STRING, append={"type": "boolean"}),
    "plan_trip": _object(
        ["code"],
        code=_STRING,
        budget={"type": "number"},
        note={"type": ["string", "null"]},
        stops={"type": "array", "items": _STOP},
        unit={"type": "string", "enum": ["km", "miles"]},
    ),
    "clock": _object(),
}
_STOPS = [{"city": "東京", "nights": 2, "tags": ["a,b", "}]", "🐟"]}, {"city": "", "tags": []}]
CALLS: list[Call] = [
    ("write_file", {"path": "é/1.py", "text": "\nif a < b:\n\tprint(\"\\n\", '{')\n\n", "append": False}),
    ("plan_trip", {"code": "007", "budget": -12.5, "note": None, "stops": _STOPS, "unit": "km"}),
    ("clock", {}),
]


@dataclass
class Report:
    passed: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)
    # Chats that transformers refuses, or of which it drops a part. Shoal rearranges these.
    incomparable: int = 0

    def add(self, kind: str, passed: bool, what: object) -> None:
        if passed:
            self.passed[kind] += 1
        else:
            self.failures.append(f"{kind}: {what}")


class TemplateCheck:
    def __init__(self, tokenizer: "PreTrainedTokenizerBase", tool_format: str | None = None) -> None:
        self.tokenizer, self.template = tokenizer, ChatTemplate(tokenizer, tool_format)
        with tempfile.TemporaryDirectory() as folder:
            tokenizer.save_pretrained(folder)
            self._stop = cast(int, tokenizer.eos_token_id)
            self.vocabulary = GrammarVocabulary(Path(folder), len(tokenizer), [self._stop])

    @cached_property
    def _writes_calls(self) -> bool:
        return self._written_by_template(CALLS[:1], {}) is not None

    @cached_property
    def _one_call(self) -> bool:
        """Whether the template writes only one of a message's calls."""
        return self._writes_calls and self._written_by_template(CALLS, {}) is None

    def run(self, report: Report, every_nth_cut: int = 1) -> None:
        for messages in _chats():
            for with_tools in (True, False):
                self._compare_prompts(messages, with_tools, report)
        for calls in [*([call] for call in CALLS), *([] if self._one_call else [CALLS])]:
            for thinking in (True, False):
                self._check_calls(calls, thinking, report, every_nth_cut)

    def encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def accepts(self, reply: ReplySpec, text: str) -> bool:
        """Whether the reply's grammar lets the model write `text` and stop. With none, the one on demand."""
        # A token may not run on past the end of the reasoning, so a model would not write one that does.
        thought, marker, answer = text.rpartition(reply.reasoning_end or "\0")
        tokens = self.encode(thought + marker) + self.encode(answer)
        if constraint := reply.constraint:
            preamble = Preamble(reply.reasoning_end * constraint.after_reasoning, reply.reasoning_start)
        else:
            constraint, boundary = reply.constraint_on_demand()[0], reply.boundary()
            assert boundary is not None
            decoder = codecs.getincrementaldecoder("utf-8")()
            for index, token in enumerate(tokens):
                if not boundary.crossed:
                    boundary.feed(decoder.decode(self.vocabulary.tokens[token].removeprefix(b"\xff")), index)
            if not boundary.crossed:
                return False
            preamble = Preamble(skipped_tokens=boundary.first_token)
        position = Position(compile_constraint(self.vocabulary, constraint, private=False), preamble)
        for token in [*tokens, self._stop]:
            if not position.allowed()[token // 32] >> (token % 32) & 1:
                return False
            if token != self._stop:
                position.advance([token])
        return True

    def _compare_prompts(self, messages: list[Json], with_tools: bool, report: Report) -> None:
        messages = [self._as_template_takes(message) for message in messages]
        expected = self._render([self._for_transformers(each) for each in messages], with_tools, True)
        parts = [each["content"] for each in messages] + (["Does clock."] if with_tools else [])
        has_several = any(len(each.get("calls", ())) > 1 for each in messages)
        if (
            expected is None
            or not all(part in expected for part in parts)
            or (has_several and self._one_call)
        ):
            report.incomparable += 1
            return
        prompt = self.template.render(_chat(messages, _tools() if with_tools else [])).prompt
        tokens = self.encode(prompt) if isinstance(prompt, str) else list(prompt)
        report.add("prompts", tokens == self.encode(expected), f"{self.tokenizer.decode(tokens)!r}")

    def _as_template_takes(self, message: Json) -> Json:
        """Where a template writes no calls, its users write them into the content, as Shoal does."""
        if "calls" in message and self.template.tool_format and not self._writes_calls:
            return message | {"written": self.template.tool_format.write_all(message["calls"])}
        return message

    def _check_calls(self, calls: list[Call], thinking: bool, report: Report, every_nth_cut: int) -> None:
        variables, tool_format = {"enable_thinking": thinking}, self.template.tool_format
        assert tool_format is not None
        text = self._written_by_template(calls, variables)
        text = text or tool_format.write_all(calls)
        question = [{"role": "user", "content": "Go."}]
        for choice, strict in [({}, False), ({}, True), ({"mode": pb.TOOL_MODE_REQUIRED}, False)]:
            chat = _chat(
                question, _tools(strict), tool_choice=choice, template_arguments=json.dumps(variables)
            )
            reply = self.template.render(chat).reply
            for cut in range(0, len(text), every_nth_cut):
                found = read_reply(reply, [text[:cut], text[cut:]])
                report.add("splits", (found[0].strip(), found[2]) == ("", calls), f"{text!r} gave {found}")
            report.add("grammars", self.accepts(reply, text), f"{text!r} with {choice}, strict={strict}")

    def _written_by_template(self, calls: list[Call], variables: Json) -> str | None:
        """What a model would write to make these calls, up to its stop token. None if the template cannot."""
        question = {"role": "user", "content": "Go."}
        answer = {"role": "assistant", "content": "", "calls": calls}
        answer |= {"reasoning": "Let me see."} if variables.get("enable_thinking") else {}
        prompt = self._render([question], True, True, **variables) or ""
        whole = self._render([question, self._for_transformers(answer)], True, False, **variables) or ""
        text = whole.removeprefix(prompt) if whole.startswith(prompt) else whole.rpartition("Go.")[2]
        if not all(name in text for name, _ in calls):
            return None
        reply = self.template.render(_chat([question], [], template_arguments=json.dumps(variables))).reply
        if not whole.startswith(prompt):  # The history lacks the reasoning that the prompt opens or closes.
            text = reply.reasoning_end * reply.in_reasoning + text[text.find(reply.tool_format.opener) :]
        stops = [each for each in (self._stop, reply.turn_end, reply.calls_end) if each is not None]
        for stop in self.tokenizer.convert_ids_to_tokens(stops):
            text = text.partition(stop)[0]
        return text

    def _for_transformers(self, message: Json) -> Json:
        converted = {key: message[key] for key in ("role", "content", "tool_call_id") if key in message}
        if "written" in message:
            converted["content"] = message["written"]
        elif "calls" in message:
            converted["tool_calls"] = [
                {"id": _id(name), "type": "function", "function": {"name": name, "arguments": arguments}}
                for name, arguments in message["calls"]
            ]
        if (thought := message.get("reasoning")) and (markers := self.template.reasoning):
            if markers.message_key:
                return converted | {markers.message_key: thought}
            blocks = [{"type": "thinking", "thinking": thought}, {"type": "text", "text": message["content"]}]
            return converted | {"content": blocks}
        return converted

    def _render(self, messages: list[Json], with_tools: bool, asks: bool, **variables: Any) -> str | None:
        functions = [{"name": n, "description": f"Does {n}.", "parameters": s} for n, s in SCHEMAS.items()]
        tools: Any = [{"type": "function", "function": each} for each in functions] if with_tools else None
        try:
            text = self.tokenizer.apply_chat_template(
                messages, tools, add_generation_prompt=asks, tokenize=False, **variables
            )
        except Exception:  # A template is a program, and can raise anything.
            return None
        return cast(str, text)


def read_reply(reply: ReplySpec, pieces: Sequence[str]) -> tuple[str, str, list[Call]]:
    """The text, the reasoning and the calls of a reply that arrives in these pieces."""
    parser = reply.parser()
    parts = [*map(parser.feed, pieces), parser.feed("", final=True)]
    calls: dict[int, list[pb.ToolCall]] = {}
    for piece in (piece for part in parts for piece in part.tool_calls):
        calls.setdefault(piece.index, []).append(piece)
    whole = [
        (each[0].name, json.loads("".join(piece.arguments for piece in each))) for each in calls.values()
    ]
    return "".join(part.text for part in parts), "".join(part.reasoning for part in parts), whole


def _chats() -> Iterator[list[Json]]:
    """Each request of an agent's loop, with and without a system message."""

    def calling(*calls: Call) -> list[Json]:
        results = [{"role": "tool", "content": f"Done é{n}", "tool_call_id": _id(n)} for n, _ in calls]
        return [{"role": "assistant", "content": "", "reasoning": "Let me see.", "calls": calls}, *results]

    answer = {"role": "assistant", "content": "It is done.", "reasoning": "All went well."}
    steps = [calling(CALLS[0]), [answer, {"role": "user", "content": "And now?"}], calling(*CALLS[1:])]
    for opening in ([], [{"role": "system", "content": "Be brief."}]):
        messages: list[Json] = [*opening, {"role": "user", "content": "Plan a trip to 東京."}]
        yield messages
        for step in steps:
            yield (messages := [*messages, *step])


def _id(name: str) -> str:
    return f"call{list(SCHEMAS).index(name):05}"


def _tools(strict: bool = False) -> list[pb.Tool]:
    return [
        pb.Tool(name=name, description=f"Does {name}.", parameters=json.dumps(schema), strict=strict)
        for name, schema in SCHEMAS.items()
    ]


def _chat(messages: list[Json], tools: list[pb.Tool], **fields: Any) -> pb.Chat:
    chat = pb.Chat(tools=tools, **fields)
    for message in messages:
        added = chat.messages.add(**{k: v for k, v in message.items() if k not in ("calls", "written")})
        for name, arguments in message.get("calls", ()):
            added.tool_calls.add(id=_id(name), name=name, arguments=json.dumps(arguments))
    return chat


def with_markers(
    tokenizer: "PreTrainedTokenizerBase", markup_is_special: bool, tool_format: str | None = None
) -> "PreTrainedTokenizerBase":
    """Adds its template's markers to a vocabulary that was made for another template."""
    named = set(_TURN_MARKER.findall(str(tokenizer.chat_template)))
    with_all = deepcopy(tokenizer)  # Some formats are recognised only where the vocabulary has their markers.
    with_all.add_tokens(sorted(named))
    template = ChatTemplate(with_all, tool_format)
    markup = {
        marker for each in (template.tool_format, template.reasoning) if each for marker in each.markers
    }
    tokenizer.add_tokens(sorted(named | markup if markup_is_special else named - markup), special_tokens=True)
    return tokenizer


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("templates", nargs="+", metavar="TEMPLATE")
    parser.add_argument("--model", help="whose tokenizer to use, as it is")
    parser.add_argument("--tool-format", choices=TOOL_FORMAT_NAMES)
    options = parser.parse_args()
    hide_torch_from_transformers()
    files, failed = open_model(hub.fetch(options.model or _STAND_IN, weights=False)), False
    for path in options.templates:
        report, formats = Report(), ""
        for markup_is_special in [True] if options.model else [True, False]:
            tokenizer = files.load_tokenizer()
            tokenizer.chat_template = read_chat_template(path)
            if not options.model:
                with_markers(tokenizer, markup_is_special, options.tool_format)
            check = TemplateCheck(tokenizer, options.tool_format)
            if (tool_format := check.template.tool_format) is None:
                print(f"{Path(path).name}: no format for tools, so Shoal offers them in its own words")
                break
            formats = f"{tool_format.name}, reasoning {getattr(check.template.reasoning, 'name', 'none')}"
            check.run(report)
        else:
            counts = ", ".join(f"{count:,} {kind}" for kind, count in report.passed.items())
            print(f"{Path(path).name}: {formats}: {counts} passed; {len(report.failures):,} failed", end="")
            print(
                f"; {report.incomparable} chats that transformers cuts short" if report.incomparable else ""
            )
            for failure in list(dict.fromkeys(report.failures))[:5]:
                print(f"  {failure}")
            failed |= bool(report.failures)
    return int(failed)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except (SetupError, RequestError) as error:
        sys.exit(str(error))
