"""What is known about a reply before it is written: how it is constrained, and how to read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from shoal.common.call_syntax.notations import TaggedNotation
from shoal.common.call_syntax.value_types import ArgumentTypes, argument_types
from shoal.common.constraints import check_size, parse_schema, parse_structures
from shoal.common.errors import invalid
from shoal.tokenizer.chat.calls.detector import CallDetector
from shoal.tokenizer.chat.calls.grammar import begun_call_grammar, call_grammar, within_limit
from shoal.tokenizer.chat.calls.heads import CallHeads
from shoal.tokenizer.chat.calls.json_reader import JsonCallReader
from shoal.tokenizer.chat.calls.named_reader import NamedCallReader
from shoal.tokenizer.chat.conversation import Json, ToolPolicy
from shoal.tokenizer.chat.harmony import HarmonyFrame, HarmonyReader, ReplySection
from shoal.tokenizer.chat.reasoning_formats import CHANNELS, THINK, ReasoningFormat
from shoal.tokenizer.chat.reply.boundary import Boundary, TriggerDetector
from shoal.tokenizer.chat.reply.parser import CallReader, ReplyParser
from shoal.tokenizer.chat.reply.reasoning import ReasoningReader, ReasoningSplitter
from shoal.tokenizer.chat.tool_formats import HERMES, JsonCalls, NamedCalls, ToolFormat
from shoal.v1 import inference_pb2 as pb


@dataclass(frozen=True, slots=True)
class ReplySpec:
    """The defaults describe a reply of plain text."""

    reasons: bool = False  # whether the model is going to reason
    reasoning: ReasoningFormat | None = None  # None if the model has no such markers
    reasoning_lead: str = ""  # the whitespace that the model writes before it opens its reasoning
    in_reasoning: bool = False  # whether the prompt has already opened the reasoning
    special: Mapping[str, int] = field(default_factory=dict)  # the tokens that are hidden from text
    turn_end: int | None = None  # the token with which a chat's template ends an answer
    calls_end: int | None = None  # the token with which the tool format waits for results
    tool_format: ToolFormat = HERMES
    policy: ToolPolicy = field(default_factory=lambda: ToolPolicy({}))
    tools: Mapping[str, ArgumentTypes] = field(default_factory=dict)  # by name, for the reader of calls
    constraint: pb.Constraint | None = None  # for the worker to enforce, with after_reasoning set
    requested: pb.Constraint | None = None  # the request's `constraint`, whose text is not parsed
    unenforced: tuple[str, ...] = ()  # what the grammar for calls leaves out, a sentence for each

    def with_tools(self, policy: ToolPolicy) -> "ReplySpec":
        """This reply, with a grammar for its calls if the policy needs one from the start."""
        is_untyped = isinstance(self.tool_format.notation, TaggedNotation)
        tools = {
            name: argument_types(schema) if is_untyped else ArgumentTypes()
            for name, schema in policy.schemas.items()
        }
        reply = replace(self, policy=policy, tools=tools)
        return reply._with_call_grammar(self.reasons, "chat.tools") if policy.enforced else reply

    def with_constraint(self, requested: pb.Constraint) -> "ReplySpec":
        """This reply under the caller's own constraint, which has been validated."""
        constraint = pb.Constraint(after_reasoning=self.reasons)
        constraint.MergeFrom(requested)
        if constraint.after_reasoning and not self.reasoning:
            raise invalid(f"constraint.after_reasoning needs a model with a marker such as {THINK.end}")
        if self.policy.required:
            return self  # The reply is calls alone, so it has no text to constrain.
        reply = replace(self, requested=requested)
        if self.policy.schemas:
            answer, fields = self._answer_beside_calls(requested), "chat.tools and constraint.json_schema"
            return reply._with_call_grammar(constraint.after_reasoning, fields, answer)
        frame = self._frame(constraint.after_reasoning)
        return replace(reply, constraint=frame.around(requested) if frame else constraint)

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
        named = list(self.reasoning.markers) if self.reasoning else []
        if self.policy.schemas:
            named += self.tool_format.markers
        if tag := self._structural_tag:
            named += [text for each in parse_structures(tag) for text in (each.begin, each.end)]
        elif self.requested is not None:
            named.append(self.requested.ebnf)
        text = "\n".join(named)
        return frozenset(token for token in self.special if token in text) if text else frozenset()

    @property
    def reasoning_end(self) -> str:
        return self.reasoning.end if self.reasoning else ""

    @property
    def reasoning_start(self) -> str:
        """The constraint waits only if the reply opens with this marker. "" if it always waits, or never.

        A template that allows for reasoning may come with a model that never reasons.
        """
        waits = self.constraint is not None and self.constraint.after_reasoning
        insisted = self.requested is not None and self.requested.HasField("after_reasoning")
        is_optional = waits and not (self.in_reasoning or insisted)
        return self.reasoning_lead + self.reasoning.start if self.reasoning and is_optional else ""

    def parser(self) -> ReplyParser:
        """A new parser, for one completion."""
        calls: CallReader | None = None
        if self.policy.schemas:
            anchored = self.tool_format.bare or self.requested is not None
            enforced = self.constraint is not None
            if isinstance(self.tool_format, JsonCalls):
                calls = JsonCallReader(self.tool_format, self.tools, anchored, enforced)
            else:
                calls = NamedCallReader(self.tool_format, self.tools, anchored, enforced)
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

    def _with_call_grammar(self, may_reason: bool, fields: str, answer: Json | None = None) -> "ReplySpec":
        frame = self._frame(may_reason)
        write = partial(call_grammar, answer=answer, after_reasoning=may_reason, frame=frame)
        grammar, unenforced = within_limit(write, self.policy, self.tool_format, self.special)
        check_size(len(grammar), f"the grammar for {fields}")
        # A frame has the reasoning in the grammar, so the worker need not wait for its end.
        constraint = pb.Constraint(ebnf=grammar, after_reasoning=may_reason and not frame)
        return replace(self, constraint=constraint, unenforced=unenforced)

    def _frame(self, may_reason: bool) -> HarmonyFrame | None:
        if self.reasoning is not CHANNELS:
            return None
        return HarmonyFrame(self._first_section, may_reason, self.special)

    @property
    def _first_section(self) -> ReplySection:
        """Where a reply in the Harmony format begins. One that does not reason continues a message."""
        if self.in_reasoning:
            return ReplySection.ANALYSIS
        if self.reasons:
            return ReplySection.HEADER
        return ReplySection.COMMENTARY if self.policy.required else ReplySection.FINAL

    def _reasoning_reader(self, trims_answer: bool) -> ReasoningSplitter | None:
        if self.reasoning is None:
            return None
        if self.reasoning is CHANNELS:
            return HarmonyReader(
                self._first_section, bool(self.tools), constrained=self.requested is not None
            )
        if self.constraint is None:
            calls = None
            if self.tools and isinstance(self.tool_format, NamedCalls):
                calls = CallHeads(self.tool_format.opener, self.tool_format.before_name, self.tools)
            return ReasoningReader(self.reasoning, self.in_reasoning, trims_answer, calls=calls)
        if not self.constraint.after_reasoning:
            return None
        return ReasoningReader(self.reasoning, not self.reasoning_start, trims_answer, self.reasoning_start)

    def _answer_beside_calls(self, requested: pb.Constraint) -> Json:
        """The schema of an answer that cannot be mistaken for a call."""
        advice = "set chat.tool_choice to allow no calls, or leave one out"
        if not requested.HasField("json_schema"):
            raise invalid(f"constraint cannot be told apart from a call to chat.tools; {advice}")
        answer = parse_schema(requested.json_schema, "constraint.json_schema")
        listed, tool_format = answer.get("properties", {}), self.tool_format
        if not (isinstance(tool_format, JsonCalls) and tool_format.bare and isinstance(listed, dict)):
            return answer
        # A bare call is a JSON document too. The key of its arguments is what sets it apart.
        if (key := tool_format.arguments_key) in listed:
            raise invalid(
                f"constraint.json_schema has the property {key!r}, so on this model it cannot be told apart"
                f" from a call to chat.tools; rename the property, {advice}"
            )
        return answer | {"properties": listed | {key: False}}
