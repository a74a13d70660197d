"""Validates an EmbedRequest or a RerankRequest, once, and turns it into a `PoolingPlan`."""

from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from shoal.apis.limits import MAX_INPUTS
from shoal.checkpoint.model_card import PoolingCard
from shoal.common.errors import RequestError, invalid, too_long
from shoal.tokenizer.cost.background import Background
from shoal.tokenizer.cost.budget import Reservation
from shoal.tokenizer.embedding.input_encoder import InputEncoder, TextTokens
from shoal.tokenizer.embedding.layout import InputTokens
from shoal.tokenizer.requests.validation import MAX_NAME_LENGTH, check_ids, check_length, check_range
from shoal.v1 import inference_pb2 as pb

PoolingRequest = pb.EmbedRequest | pb.RerankRequest

MAX_REPLY_VALUES = 2**24
MAX_REQUEST_TOKENS = 2**23  # after truncation, and with a query counted once for each document

_REPLY_COPIES = 3  # as the workers sent it, as a message, and as that message's bytes
_REQUEST_BYTES = 4_096
_INPUT_BYTES = 256  # the Python objects behind one input


class EncodedInput(NamedTuple):
    tokens: bytes  # little-endian int32
    second_text_tokens: int
    truncated: bool

    @property
    def length(self) -> int:
        return len(self.tokens) // 4


@dataclass
class PoolingPlan:
    request_id: str
    priority: int
    input_field: str  # the request's field that holds the inputs
    card: PoolingCard
    dimensions: int  # the values that are kept of each vector
    skipped_tokens: int = 0  # of each input, as in PoolingInput
    inputs: list[EncodedInput] = field(default_factory=list)
    tokens: int = 0  # of all inputs


class PoolingPlanner:
    """Plans one request. `limit` is the most tokens that an input may have."""

    def __init__(
        self, request: PoolingRequest, encoder: InputEncoder, limit: int, reservation: Reservation
    ) -> None:
        """Makes every check that needs no tokenizing, and reserves the reply's memory, before any work."""
        self._request, self._encoder, self._limit = request, encoder, limit
        self._layout, card = encoder.layout, encoder.layout.card
        check_length("request_id", request.request_id, MAX_NAME_LENGTH, "characters")
        if isinstance(request, pb.EmbedRequest):
            input_field, dimensions = _check_embed(request, card)
            self._prompt = _prompt(request.prompt_name if request.HasField("prompt_name") else None, card)
        else:
            input_field, dimensions = _check_rerank(request), 1
            self._prompt = _prompt(None, card)
        self._plan = PoolingPlan(request.request_id, request.priority, input_field, card, dimensions)
        bytes_per_input = _INPUT_BYTES + _REPLY_COPIES * 4 * dimensions
        reservation.admit(
            _REQUEST_BYTES + request.ByteSize() + len(getattr(request, input_field)) * bytes_per_input
        )
        self._reservation = reservation

    async def plan(self, background: Background, vocab_size: int, deadline: float | None) -> PoolingPlan:
        """Encodes every input, so that an overlong one is refused before any other runs."""
        request, plan, reservation = self._request, self._plan, self._reservation
        held = reservation.size
        if isinstance(request, pb.EmbedRequest) and request.tokens:
            await background.run(request.ByteSize(), lambda: self._add_token_ids(request.tokens, vocab_size))
            reservation.admit(held + 4 * plan.tokens)
            return plan
        plan.skipped_tokens = self._layout.unpooled_tokens[self._prompt]
        if isinstance(request, pb.EmbedRequest):
            query, texts = None, (self._prompt + text for text in request.texts)
        else:
            queries = self._encoder.encode([self._prompt + request.query], lambda _: "query", deadline)
            [[query]] = [each async for each in queries]
            texts = (text for text in request.documents)
        async for encoded in self._encoder.encode(texts, self._name, deadline):
            for text in encoded:
                self._add_text(text, query)
            reservation.admit(held + 4 * plan.tokens)
        return plan

    def _add_token_ids(self, inputs: Sequence[pb.TokenIds], vocab_size: int) -> None:
        for number, each in enumerate(inputs):
            try:
                check_ids(self._name(number), ids := each.ids[: self._limit], vocab_size)
            except RequestError as error:  # By default, LangChain sends the ids of OpenAI's tokenizer.
                raise invalid(f"{error}; if another model's tokenizer made the ids, send the text") from None
            self._check_fits(len(each.ids), "")
            self._add(InputTokens(ids, 0), len(each.ids))

    def _add_text(self, text: TextTokens, query: TextTokens | None) -> None:
        length = len(text.ids) + self._layout.special_tokens + (len(query.ids) if query else 0)
        if length > self._limit:
            is_whole = text.is_whole and (query is None or query.is_whole)
            included = " with the query" if query else " with its prompt" if self._prompt else ""
            self._check_fits(length, included, "" if is_whole else "more than ")
        if query:
            self._add(self._layout.pair(query.ids, text.ids, self._limit), length)
        else:
            self._add(self._layout.single(text.ids, self._limit), length)

    def _check_fits(self, length: int, included: str, qualifier: str = "") -> None:
        if length > self._limit and not self._request.truncate:
            raise too_long(
                f"{self._name(len(self._plan.inputs))} has {qualifier}{length:,} tokens{included}, over the"
                f" model's limit of {self._limit:,}; shorten it, or set truncate"
            )

    def _add(self, tokens: InputTokens, whole_length: int) -> None:
        plan, (ids, second_text_tokens) = self._plan, tokens
        if len(ids) <= plan.skipped_tokens:
            raise invalid(f"{self._name(len(plan.inputs))} is empty: the model needs at least one token")
        plan.tokens += len(ids)
        if plan.tokens > MAX_REQUEST_TOKENS:
            raise invalid(
                f"{plan.input_field} is over the limit of {MAX_REQUEST_TOKENS:,} tokens in all;"
                " send fewer at once"
            )
        plan.inputs.append(
            EncodedInput(array("i", ids).tobytes(), second_text_tokens, len(ids) < whole_length)
        )

    def _name(self, number: int) -> str:
        return f"{self._plan.input_field}[{number}]"


def _check_embed(request: pb.EmbedRequest, card: PoolingCard) -> tuple[str, int]:
    """Returns the field that has the inputs, and the length of the reply's vectors."""
    if request.texts and request.tokens:
        raise invalid("texts cannot go with tokens: set one of them")
    input_field, inputs = ("tokens", request.tokens) if request.tokens else ("texts", request.texts)
    if not inputs:
        raise invalid("texts is empty: give at least one text, or tokens")
    check_length(input_field, inputs, MAX_INPUTS, "entries")
    if request.tokens and request.prompt_name:
        raise invalid("prompt_name applies only to texts, since token ids are fed as they are")
    dimensions = request.dimensions if request.HasField("dimensions") else card.dimensions
    check_range("dimensions", dimensions, 1, card.dimensions)
    if len(inputs) * dimensions > MAX_REPLY_VALUES:
        raise invalid(
            f"{input_field} has {len(inputs):,} entries, whose vectors of {dimensions:,} would be over the"
            f" limit of {MAX_REPLY_VALUES:,} values; send at most {MAX_REPLY_VALUES // dimensions:,} at once"
        )
    return input_field, dimensions


def _check_rerank(request: pb.RerankRequest) -> str:
    if not request.query:
        raise invalid("query is empty")
    if not request.documents:
        raise invalid("documents is empty: give at least one")
    check_length("documents", request.documents, MAX_INPUTS, "entries")
    if request.HasField("top_n"):
        check_range("top_n", request.top_n, 1, 2**31 - 1)
    return "documents"


def _prompt(name: str | None, card: PoolingCard) -> str:
    """None chooses the model's default prompt, and the empty name chooses none."""
    if name is None:
        return card.prompts.get(card.default_prompt_name or "", "")
    if name and name not in card.prompts:
        known = f"choose one of {', '.join(sorted(card.prompts))}" if card.prompts else "this model has none"
        raise invalid(f"prompt_name {name[:200]!r} is not one of the model's prompts; {known}")
    return card.prompts.get(name, "")
