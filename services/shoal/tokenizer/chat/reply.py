"""What is known about a reply before it is written: how it is constrained, and how to read it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from shoal.common.constraints import check_size, parse_schema, parse_structures
from shoal.common.errors import invalid
from shoal.tokenizer.chat.boundary import Boundary, CallDetector, TriggerDetector
from shoal.tokenizer.chat.call_grammar import begun_call_grammar, call_grammar, within_limit
from shoal.tokenizer.chat.calls import CallReader
from shoal.tokenizer.chat.conversation import Json, ToolPolicy
from shoal.tokenizer.chat.reasoning import ReasoningReader
from shoal.tokenizer.chat.tool_formats import END_THINK, HERMES, THINK, ToolFormat
from shoal.v1 import inference_pb2 as pb


class Parts(NamedTuple):
    text: str = ""
    reasoning: str = ""
    # A call's first piece has its id and name. The arguments of pieces with one index join up.
    tool_calls: Sequence[pb.ToolCall] = ()


class ReplyParser:
    """Splits a reply into parts as it is written, in linear time. Any chunking gives the same result."""

    def __init__(self, reasoning: ReasoningReader | None = None, calls: CallReader | None = None) -> None:
        self._reasoning = reasoning
        self.calls = calls
        self.reasoning = False  # whether the text fed last was reasoning, or one of its markers

    @property
    def called(self) -> bool:
        """Whether a complete call has been read."""
        return self.calls is not None and self.calls.count > 0

    def set_enforced(self, enforced: bool) -> None:
        """Says whether the text from here on is written under the grammar for calls."""
        if self.calls is not None:
            self.calls.enforced = enforced

    def feed(self, text: str, final: bool = False) -> Parts:
        """Text that may start a marker or a call is held back until it is decided, or until `final`."""
        thought = ""
        if self._reasoning is not None:
            thought, text = self._reasoning.feed(text, final)
            self.reasoning = self._reasoning.was_inside
        if self.calls is None:
            return Parts(text, thought)
        text, calls = self.calls.feed(text, final)
        return Parts(text, thought, calls)


@dataclass(frozen=True, slots=True)
class ReplySpec:
    """The defaults describe a reply of plain text."""

    reasons: bool = False  # whether the model is going to reason
    reasoning_end: str = ""  # "" if the model has no such marker
    in_reasoning: bool = False  # whether the prompt has already opened the reasoning
    special: Mapping[str, int] = field(default_factory=dict)  # the tokens that are hidden from text
    turn_end: int | None = None  # the token with which a chat's template ends an answer
    tool_format: ToolFormat = HERMES
    policy: ToolPolicy = field(default_factory=lambda: ToolPolicy({}))
    constraint: pb.Constraint | None = None  # for the worker to enforce, with after_reasoning set
    requested: pb.Constraint | None = None  # the request's `constraint`, whose text is not parsed
    unenforced: tuple[str, ...] = ()  # what the grammar for calls leaves out, a sentence for each

    def with_tools(self, policy: ToolPolicy) -> "ReplySpec":
        """This reply, with a grammar for its calls if the policy needs one from the start."""
        if not policy.enforced:
            return replace(self, policy=policy)
        grammar, unenforced = within_limit(call_grammar, policy, self.tool_format, self.special)
        check_size(len(grammar), "the grammar for chat.tools")
        constraint = pb.Constraint(ebnf=grammar, after_reasoning=self.reasons)
        return replace(self, policy=policy, constraint=constraint, unenforced=unenforced)

    def with_constraint(self, requested: pb.Constraint) -> "ReplySpec":
        """This reply under the caller's own constraint, which has been validated."""
        constraint = pb.Constraint(after_reasoning=self.reasons)
        constraint.MergeFrom(requested)
        if constraint.after_reasoning and not self.reasoning_end:
            raise invalid(
                f"constraint.after_reasoning needs a model that ends its reasoning with {END_THINK}"
            )
        if self.policy.required:
            return self  # The reply is calls alone, so it has no text to constrain.
        if not self.policy.schemas:
            return replace(self, constraint=constraint, requested=requested)
        answer = self._answer_beside_calls(requested)
        write = partial(call_grammar, answer=answer, after_reasoning=constraint.after_reasoning)
        constraint.ebnf, unenforced = within_limit(write, self.policy, self.tool_format, self.special)
        check_size(len(constraint.ebnf), "the grammar for chat.tools and constraint.json_schema")
        return replace(self, constraint=constraint, requested=requested, unenforced=unenforced)

    def constraint_on_demand(self) -> tuple[pb.Constraint, tuple[str, ...]]:
        """The constraint that takes over once a call has begun, and what it leaves unenforced."""
        grammar, unenforced = within_limit(begun_call_grammar, self.policy, self.tool_format, self.special)
        return pb.Constraint(ebnf=grammar), unenforced

    def without_schemas(self) -> "ReplySpec":
        """A copy to keep while the request runs. Parsed schemas are large, and only grammars need them."""
        if not self.policy.schemas:
            return self
        names: dict[str, Json] = {name: {} for name in self.policy.schemas}
        return replace(self, policy=replace(self.policy, schemas=names))

    @property
    def visible_tokens(self) -> frozenset[str]:
        """The special tokens that the text decoder must show: those that the parser or a grammar names."""
        named = [THINK, END_THINK] if self.reasoning_end else []
        if self.policy.schemas:
            named += [self.tool_format.opener, self.tool_format.closer]
        if tag := self._structural_tag:
            named += [text for each in parse_structures(tag) for text in (each.begin, each.end)]
        elif self.requested is not None:
            named.append(self.requested.ebnf)
        text = "\n".join(named)
        return frozenset(token for token in self.special if token in text) if text else frozenset()

    @property
    def reasoning_start(self) -> str:
        """The constraint waits only if the reply opens with this marker. "" if it always waits, or never.

        A template that allows for reasoning may come with a model that never reasons.
        """
        waits = self.constraint is not None and self.constraint.after_reasoning
        insisted = self.requested is not None and self.requested.HasField("after_reasoning")
        return THINK if waits and not (self.in_reasoning or insisted) else ""

    def parser(self) -> ReplyParser:
        """A new parser, for one completion."""
        calls = None
        if self.policy.schemas:
            anchored = self.tool_format.bare or self.requested is not None
            calls = CallReader(self.tool_format, self.policy.schemas, anchored, self.constraint is not None)
        # Whitespace may be part of a caller's constrained text, but not where that can only be JSON.
        trims_answer = self.requested is None or calls is not None
        return ReplyParser(self._reasoning_reader(trims_answer), calls)

    @property
    def may_end_in_free_text(self) -> bool:
        """False if the reply must end with constrained text, which a stop in its reasoning would cut off."""
        return not self.policy.required and (self.requested is None or bool(self._structural_tag))

    def boundary(self) -> Boundary | None:
        """A new boundary, for one completion. None unless free text may turn into constrained text."""
        reasoning = self._reasoning_reader(trims_answer=False)
        if tag := self._structural_tag:
            return Boundary(reasoning, TriggerDetector([each.trigger for each in parse_structures(tag)]))
        if self.policy.schemas and self.may_end_in_free_text:
            return Boundary(reasoning, CallDetector(self.tool_format, self.policy.schemas))
        return None

    @property
    def _structural_tag(self) -> str:
        return "" if self.requested is None else self.requested.structural_tag

    def _reasoning_reader(self, trims_answer: bool) -> ReasoningReader | None:
        if self.constraint is None:
            return ReasoningReader(self.in_reasoning, trims_answer) if self.reasoning_end else None
        if not self.constraint.after_reasoning:
            return None
        optional = bool(self.reasoning_start)
        return ReasoningReader(not optional, trims_answer, exact=optional)

    def _answer_beside_calls(self, requested: pb.Constraint) -> Json:
        """The schema of an answer that cannot be mistaken for a call."""
        advice = "set chat.tool_choice to allow no calls, or leave one out"
        if not requested.HasField("json_schema"):
            raise invalid(f"constraint cannot be told apart from a call to chat.tools; {advice}")
        answer = parse_schema(requested.json_schema, "constraint.json_schema")
        listed, key = answer.get("properties", {}), self.tool_format.arguments_key
        if not (self.tool_format.bare and isinstance(listed, dict)):
            return answer
        # A bare call is a JSON document too. The key of its arguments is what sets it apart.
        if key in listed:
            raise invalid(
                f"constraint.json_schema has the property {key!r}, so on this model it cannot be told apart"
                f" from a call to chat.tools; rename the property, {advice}"
            )
        return answer | {"properties": listed | {key: False}}
