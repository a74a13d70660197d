"""What is known about a reply before it is written: how it is constrained, and how to read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from shoal.runtime.constraints import check_size, parse_schema, parse_structures
from shoal.runtime.errors import invalid
from shoal.tokenizer.chat.call_grammar import call_grammar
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

    def offering(self, choice: Choice) -> "ReplyForm":
        """The form of a reply that may call tools."""
        if not choice.enforced:
            return replace(self, choice=choice)
        grammar = call_grammar(choice, self.dialect, self.special)
        check_size(len(grammar), "the grammar for chat.tools")
        return replace(
            self, choice=choice, constraint=pb.Constraint(ebnf=grammar, after_reasoning=self.reasons)
        )

    def under(self, own: pb.Constraint) -> "ReplyForm":
        """The form of this reply when the caller gives a constraint, which has passed its checks."""
        constraint = pb.Constraint(after_reasoning=self.reasons)
        constraint.MergeFrom(own)
        if constraint.after_reasoning and not self.reasoning_end:
            raise invalid(
                f"constraint.after_reasoning needs a model that ends its reasoning with {END_THINK}"
            )
        if self.choice.required:
            raise invalid("constraint cannot apply when chat.tool_choice requires a call; leave one out")
        if self.choice.parameters:
            # Only then does the first character tell an answer from a call.
            if not own.HasField("json_schema") or self.dialect.bare:
                raise invalid(
                    "constraint cannot be told apart from a call to chat.tools on this model; "
                    "set chat.tool_choice.mode to TOOL_MODE_NONE, or leave one out"
                )
            answer = parse_schema(own.json_schema, "constraint.json_schema")
            constraint.ebnf = call_grammar(self.choice, self.dialect, self.special, answer)
            check_size(len(constraint.ebnf), "the grammar for chat.tools and constraint.json_schema")
        return replace(self, constraint=constraint, own=own)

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

    def parser(self) -> ReplyParser:
        """A new parser, for one completion."""
        constrained = self.constraint is not None
        waits = self.constraint is not None and self.constraint.after_reasoning
        reasoning = calls = None
        if self.reasoning_end and (waits or not constrained):
            reasoning = ReasoningReader(begun=self.in_reasoning or waits, trims_answer=self.own is None)
        if self.choice.parameters:
            anchored = self.dialect.bare or self.own is not None
            calls = CallReader(self.dialect, self.choice.parameters, anchored=anchored, trusted=constrained)
        return ReplyParser(reasoning, calls)
