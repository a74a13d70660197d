"""Bounds the memory of one call to generate. An HTTP call may bring many prompts, which count together."""

from shoal.common.errors import Code, RequestError, invalid
from shoal.tokenizer.cost.budget import Reservation
from shoal.tokenizer.requests.validation import RequestPlan
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.v1 import inference_pb2 as pb

MAX_REPLY_BYTES = 32 * 2**20  # as protobuf; JSON takes more, but is never held whole
MAX_PROMPT_TOKENS = 2**21

_ALWAYS_ALLOWED_BYTES = 2**16  # A full budget must not end a stream whose caller keeps up.

# Somewhat more than an average token takes in a reply: with its text, and with its log-probability's details.
_TOKEN_BYTES = 9
_DETAIL_BYTES = 24
# The Python objects behind a request, and behind each of its completions.
_REQUEST_BYTES = 4_096
_COMPLETION_BYTES = 1_024


class CallCost:
    """Checks a reply's minimum size before the work starts, and its real size as it grows.

    The maximum size is no ground for refusal: most answers stop long before their `max_tokens`.
    """

    def __init__(self, reservation: Reservation, streamed: bool, echoed: bool = False) -> None:
        """An `echoed` prompt is sent again with each of its completions."""
        self.streamed = streamed
        self._reservation, self._echoed = reservation, echoed
        self._prompt_tokens = self._min_reply_bytes = 0
        self._kept = self._unread = 0  # bytes held until the call ends, and until the caller reads them

    def admit(self, request: pb.GenerateRequest, plan: RequestPlan, vocabulary: Vocabulary) -> None:
        self._prompt_tokens += len(plan.prompt)
        if self._prompt_tokens > max(MAX_PROMPT_TOKENS, len(plan.prompt)):
            raise invalid(f"the prompts together are over the limit of {MAX_PROMPT_TOKENS:,} tokens")
        self._min_reply_bytes += self._prompt_bytes(plan, vocabulary) + self._output_bytes(request, plan)
        if (size := self._min_reply_bytes) > MAX_REPLY_BYTES:
            raise invalid(
                f"the reply would have {size:,} bytes or so, over the limit of {MAX_REPLY_BYTES:,};"
                " ask for fewer completions, tokens or log-probabilities at once"
            )
        objects = _REQUEST_BYTES + plan.n * _COMPLETION_BYTES
        messages = request.ByteSize() + plan.task.ByteSize()
        self._kept += objects + messages + 4 * len(plan.prompt)
        self._reservation.admit(self._kept)

    def hold(self, unread: int, tokens: int = 0) -> None:
        """Counts `unread` more bytes of reply, and more `tokens`, whose ids are kept for a failover."""
        self._unread += unread
        self._kept += 4 * tokens
        if self._unread <= _ALWAYS_ALLOWED_BYTES:
            self._reservation.force(self._kept + self._unread)
        else:
            self._reservation.resize(self._kept + self._unread)
        if self._unread > MAX_REPLY_BYTES:
            advice = "read the stream sooner" if self.streamed else "stream it, or lower n or logprobs.top"
            message = f"over {MAX_REPLY_BYTES:,} bytes of this answer are unread; {advice}"
            raise RequestError(Code.RESOURCE_EXHAUSTED, message, reason="UNREAD")

    def release(self, unread: int) -> None:
        self._unread -= unread
        self._reservation.force(min(self._reservation.size, self._kept + self._unread))

    def _prompt_bytes(self, plan: RequestPlan, vocabulary: Vocabulary) -> int:
        size = 0
        if plan.task.HasField("prompt_logprobs"):
            options = plan.task.prompt_logprobs
            size = (len(plan.prompt) - options.start) * _score_bytes(options)
        if self._echoed:
            size = plan.n * (size + vocabulary.text_bytes(plan.prompt))
        return size

    def _output_bytes(self, request: pb.GenerateRequest, plan: RequestPlan) -> int:
        if self.streamed:
            return 0
        least = request.stopping.min_tokens
        if not (plan.stop_ids or plan.stop_strings or plan.task.HasField("constraint")):
            least = max(least, plan.max_tokens or 0)
        score = _score_bytes(plan.task.logprobs) if plan.task.HasField("logprobs") else 0
        return plan.n * max(0, least - len(plan.output_prefix)) * (_TOKEN_BYTES + score)


def _score_bytes(options: pb.LogprobOptions | pb.PromptLogprobOptions) -> int:
    return (1 + options.top) * _DETAIL_BYTES if options.top or options.details else 4
