"""Enforces the schemas of a request's tool calls, at no cost until the model begins a call.

A request with tools and the default tool choice is first sent with no grammar. When a completion begins a
call, the request is sent again, with a grammar "on demand" for that completion from that token on. If the
grammar fails, the request is sent a third time without it, and the caller is told what was not enforced.
"""

from collections.abc import Iterable, Sequence

from opentelemetry.trace import Span

from shoal.common.errors import Code, RequestError
from shoal.tokenizer.requests.completion import CompletionState
from shoal.tokenizer.requests.validation import RequestPlan
from shoal.v1 import inference_pb2 as pb
from shoal.v1.cluster_pb2 import Task

_UNRECOGNISED = (
    "A call was not held to its schema: the model began it in a form that the grammar does not have."
)


class ToolEnforcement:
    """Decides which attempts of one request carry the grammar, and tells the caller what was not enforced.

    A request whose grammar applies from its first token needs only the reporting.
    """

    def __init__(
        self,
        plan: RequestPlan,
        completions: Sequence[CompletionState],
        diagnostics: pb.Diagnostics,
        span: Span,
    ) -> None:
        self.changed = False  # whether the grammar must start or be dropped in a new attempt
        self._plan, self._completions, self._diagnostics, self._span = plan, completions, diagnostics, span
        self._reported: set[str] = set()
        self._in_force = False  # whether the running attempt has the grammar on demand
        self._failure: RequestError | None = None
        if plan.reply.constraint is not None:
            self.report(plan.unenforced)

    def prepare(self, task: Task) -> None:
        """Completes the task of a new attempt. If no call has begun, the task carries no grammar."""
        task.prompt_counted = self.changed
        self.changed = self._in_force = False
        if not task.constraint_on_demand:
            return
        for progress in task.sequences:
            completion = self._completions[progress.completion]
            if completion.constraint_from is None:
                continue
            progress.constraint_from, self._in_force = completion.constraint_from, True
            if completion.needs_new_attempt:
                completion.needs_new_attempt = False
                place = {"shoal.completion": completion.index, "shoal.token": completion.constraint_from}
                self._span.add_event("tool call begun", place)
        if self._in_force:
            self.report(self._plan.unenforced)
        else:
            task.ClearField("constraint")
            task.ClearField("constraint_on_demand")

    def after_tokens(self, completion: CompletionState) -> RequestError | None:
        """Looks at a completion that has gained tokens. Returns an error if the request cannot go on."""
        self.changed |= completion.needs_new_attempt
        if self._failure is None:
            if completion.finish_reason and completion.calls_by_enforced[False]:
                self.report(
                    [_UNRECOGNISED] if self._plan.task.constraint_on_demand else self._plan.unenforced
                )
        elif completion.broke_a_call:
            # Pieces of the call have been sent, so it is too late to return it as text.
            message = f"a tool call lost its grammar midway, and did not end as JSON: {self._failure}"
            return RequestError(Code.INTERNAL, message, reason="GRAMMAR_FAILED")
        return None

    def fall_back(self, error: RequestError) -> bool:
        """Drops the grammar after a worker's error, and returns whether the request can continue.

        Grammars fail in many ways, so any error but the deadline counts. An unrelated error will recur.
        """
        if not self._in_force or error.reason == Code.DEADLINE_EXCEEDED.name:
            return False
        self._failure, self.changed = error, True
        for completion in self._completions:
            if not completion.finish_reason:
                completion.drop_grammar()
        self._span.add_event("tool grammar dropped", {"error.type": error.reason})
        self.report([f"Calls are not held to their schemas: {str(error).rstrip('.')}."])
        return True

    def report(self, unenforced: Iterable[str]) -> None:
        """Adds to the diagnostics, once each, since the worker of every attempt repeats the sentences."""
        for sentence in unenforced:
            if sentence not in self._reported:
                self._reported.add(sentence)
                self._diagnostics.unenforced.append(sentence)
