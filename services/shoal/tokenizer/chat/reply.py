"""What is known about a reply before it is written: how it is constrained, and how to read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shoal.common.constraints import check_size, parse_schema, parse_structures
from shoal.common.errors import invalid
from shoal.tokenizer.chat.boundary import Boundary, CallOpening, Opening, TriggerOpening
from shoal.tokenizer.chat.call_grammar import begun_call_grammar, call_grammar, within_limit
from shoal.tokenizer.chat.calls import CallReader
from shoal.tokenizer.chat.conversation import Choice, Json
from shoal.tokenizer.chat.dialects import END_THINK, HERMES, THINK, Dialect
from shoal.tokenizer.chat.parser import ReplyParser
from shoal.tokenizer.chat.reasoning import ReasoningReader
from shoal.v1 import inference_pb2 as pb


@dataclass(frozen=True, slots=True)
class ReplyForm:
    """The default is plain text."""

    reasons: bool = False  # the model is going to reason
    reasoning_end: str = ""  # "" if the model has no such marker
    in_reasoning: bool = False  # the prompt has already opened the reasoning
    special: Mapping[str, int] = field(default_factory=dict)  # the tokens that are hidden from text
    turn_end: int | None = None  # the token with which a chat's template ends an answer
    dialect: Dialect = HERMES
    choice: Choice = field(default_factory=lambda: Choice({}))
    constraint: pb.Constraint | None = None  # for the worker to enforce, with after_reasoning set
    own: pb.Constraint | None = None  # the caller's constraint, whose text is passed on untouched
    unenforced: tuple[str, ...] = ()  # what the grammar for calls leaves out, a sentence for each

    def offering(self, choice: Choice) -> "ReplyForm":
        """The form of a reply that may call tools."""
        if not choice.enforced:
            return replace(self, choice=choice)
        grammar, unenforced = within_limit(
            choice, lambda each: call_grammar(each, self.dialect, self.special)
        )
        check_size(len(grammar), "the grammar for chat.tools")
        constraint = pb.Constraint(ebnf=grammar, after_reasoning=self.reasons)
        return replace(self, choice=choice, constraint=constraint, unenforced=unenforced)

    def under(self, own: pb.Constraint) -> "ReplyForm":
        """The form of this reply when the caller gives a constraint, which has passed its checks."""
        constraint = pb.Constraint(after_reasoning=self.reasons)
        constraint.MergeFrom(own)
        if constraint.after_reasoning and not self.reasoning_end:
            raise invalid(
                f"constraint.after_reasoning needs a model that ends its reasoning with {END_THINK}"
            )
        if self.choice.required:
            return self  # The reply is calls alone, so it has no text to constrain.
        if not self.choice.parameters:
            return replace(self, constraint=constraint, own=own)
        answer = self._answer_beside_calls(own)
        constraint.ebnf, unenforced = within_limit(
            self.choice,
            lambda each: call_grammar(each, self.dialect, self.special, answer, constraint.after_reasoning),
        )
        check_size(len(constraint.ebnf), "the grammar for chat.tools and constraint.json_schema")
        return replace(self, constraint=constraint, own=own, unenforced=unenforced)

    def on_demand(self) -> tuple[pb.Constraint, tuple[str, ...]]:
        """For a reply without a constraint: the one that takes over in a call, and what that leaves out."""
        grammar, unenforced = within_limit(
            self.choice, lambda each: begun_call_grammar(each, self.dialect, self.special)
        )
        return pb.Constraint(ebnf=grammar), unenforced

    def without_schemas(self) -> "ReplyForm":
        """To keep while the request runs: parsed schemas are large, and only the grammar needed them."""
        if not self.choice.parameters:
            return self
        names: dict[str, Json] = {name: {} for name in self.choice.parameters}
        return replace(self, choice=replace(self.choice, parameters=names))

    @property
    def visible(self) -> frozenset[str]:
        """The special tokens that the text decoder must show: those that the parser or a grammar names."""
        named = [THINK, END_THINK] if self.reasoning_end else []
        if self.choice.parameters:
            named += [self.dialect.opener, self.dialect.closer]
        if self.own is not None and self.own.structural_tag:
            named += [text for s in parse_structures(self.own.structural_tag) for text in (s.begin, s.end)]
        elif self.own is not None:
            named.append(self.own.ebnf)
        text = "\n".join(named)
        return frozenset(token for token in self.special if token in text) if text else frozenset()

    @property
    def reasoning_start(self) -> str:
        """The marker without which the constraint holds at once; "" if it always waits, or never does.

        A template that allows for reasoning may come with a model that never reasons.
        """
        waits = self.constraint is not None and self.constraint.after_reasoning
        insisted = self.own is not None and self.own.HasField("after_reasoning")
        return THINK if waits and not (self.in_reasoning or insisted) else ""

    def parser(self) -> ReplyParser:
        """A new parser, for one completion."""
        calls = None
        if self.choice.parameters:
            anchored = self.dialect.bare or self.own is not None
            calls = CallReader(self.dialect, self.choice.parameters, anchored, self.constraint is not None)
        # Whitespace may be part of a caller's constrained text, but not where that can only be JSON.
        return ReplyParser(self._reasoning_reader(trims_answer=self.own is None or calls is not None), calls)

    @property
    def may_end_in_free_text(self) -> bool:
        """False if it must end with constrained text, of which a stop in its reasoning would rob it."""
        return not self.choice.required and (self.own is None or bool(self.own.structural_tag))

    def boundary(self) -> Boundary | None:
        """A new one, for one completion. None unless free text may turn into constrained text."""
        opening: Opening
        if self.own is not None and self.own.structural_tag:
            opening = TriggerOpening([each.trigger for each in parse_structures(self.own.structural_tag)])
        elif self.choice.parameters and self.may_end_in_free_text:
            opening = CallOpening(self.dialect, self.choice.parameters)
        else:
            return None
        return Boundary(self._reasoning_reader(trims_answer=False), opening)

    def _reasoning_reader(self, trims_answer: bool) -> ReasoningReader | None:
        if self.constraint is None:
            return ReasoningReader(self.in_reasoning, trims_answer) if self.reasoning_end else None
        if not self.constraint.after_reasoning:
            return None
        optional = bool(self.reasoning_start)
        return ReasoningReader(not optional, trims_answer, exact=optional)

    def _answer_beside_calls(self, own: pb.Constraint) -> Json:
        """The schema of an answer that cannot be mistaken for a call."""
        advice = "set chat.tool_choice to allow no calls, or leave one out"
        if not own.HasField("json_schema"):
            raise invalid(f"constraint cannot be told apart from a call to chat.tools; {advice}")
        answer = parse_schema(own.json_schema, "constraint.json_schema")
        listed, key = answer.get("properties", {}), self.dialect.arguments_key
        if not (self.dialect.bare and isinstance(listed, dict)):
            return answer
        # A bare call is a JSON document too. The key of its arguments is what sets it apart.
        if key in listed:
            raise invalid(
                f"constraint.json_schema has the property {key!r}, so on this model it cannot be told apart"
                f" from a call to chat.tools; rename the property, {advice}"
            )
        return answer | {"properties": listed | {key: False}}
