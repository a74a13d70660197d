"""The one entry point that the gRPC and HTTP APIs both call.

A request is bound to its model, validated and encoded. It becomes a `GenerationState`, or for embedding and
reranking a `PoolingState`. Its pool's `SchedulerStream` sends that to the scheduler as jobs, and feeds it the
workers' output. The API reads the answer from it, whole or in pieces.
"""

from array import array
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from functools import partial

from shoal.common.errors import invalid
from shoal.rpc.calls import IncomingCall
from shoal.telemetry.tracing import Tracing
from shoal.tokenizer.cost.budget import ARRIVING_BYTES, Budget, Reservation
from shoal.tokenizer.embedding.planning import PoolingPlanner, PoolingRequest
from shoal.tokenizer.embedding.pooling_state import PoolingState
from shoal.tokenizer.embedding.replies import embed_response, rerank_response
from shoal.tokenizer.front_door.open_requests import OpenRequests
from shoal.tokenizer.front_door.reporting import RequestReporter
from shoal.tokenizer.pools.directory import BoundModel, PoolDirectory
from shoal.tokenizer.pools.names import ANY_KIND, Kind
from shoal.tokenizer.requests.call_cost import CallCost
from shoal.tokenizer.requests.encoder import MAX_TOKENIZE_IDS, Encoded
from shoal.tokenizer.requests.generation import GenerationState
from shoal.tokenizer.requests.validation import MAX_NAME_LENGTH, check_fields, check_ids, make_plan
from shoal.v1 import inference_pb2 as pb

MAX_DETOKENIZE_BYTES = 16 * 2**20
UPLOAD_SECONDS = 300  # for a whole body or message

NamingRequest = (
    pb.GenerateRequest | PoolingRequest | pb.TokenizeRequest | pb.DetokenizeRequest | pb.GetModelRequest
)
_KINDS: dict[type[NamingRequest], Kind] = {
    pb.GenerateRequest: pb.MODEL_KIND_GENERATOR,
    pb.EmbedRequest: pb.MODEL_KIND_EMBEDDER,
    pb.RerankRequest: pb.MODEL_KIND_RERANKER,
}


class FrontDoor:
    """`abort_elsewhere` aborts a request that another tokenizer may have."""

    def __init__(
        self,
        directory: PoolDirectory,
        abort_elsewhere: Callable[[pb.AbortRequest], Awaitable[bool]],
        tracing: Tracing,
        reporter: RequestReporter,
    ) -> None:
        self.background, self.accepted = directory.background, directory.accepted
        self.arriving = Budget("requests that are arriving", ARRIVING_BYTES)
        self.open_requests = OpenRequests(reporter, tracing, self.background)
        self._directory, self._abort_elsewhere, self._tracing = directory, abort_elsewhere, tracing

    def bind(self, request: NamingRequest, size: int) -> AbstractAsyncContextManager[BoundModel]:
        """Finds the model that a request of `size` bytes names. The methods below run inside this block."""
        pin = request.pinned_model if isinstance(request, pb.GenerateRequest) else ""
        return self._directory.bind(request.model, _KINDS.get(type(request), ANY_KIND), size, pin)

    @asynccontextmanager
    async def generate(
        self,
        model: BoundModel,
        requests: Sequence[pb.GenerateRequest],
        call: IncomingCall,
        streamed: bool,
        echoed: bool = False,
    ) -> AsyncIterator[list[GenerationState]]:
        """No request starts until all are valid. Leaving the block, for any reason, stops the work."""
        with Reservation(self.accepted, model.served.share) as reservation:
            prepare = partial(self._prepare_generation, model, CallCost(reservation, streamed, echoed))
            start = model.served.scheduler.submit
            async with self.open_requests.run(requests, model.choice, call, prepare, start) as generations:
                yield generations

    @asynccontextmanager
    async def embed_or_rerank(
        self, model: BoundModel, request: PoolingRequest, call: IncomingCall, arriving: Reservation
    ) -> AsyncIterator[pb.EmbedResponse | pb.RerankResponse]:
        """The reply's memory is counted, and a drain waits, until the block is left."""
        name = model.choice.name
        with Reservation(self.accepted, model.served.share) as reservation:
            prepare = partial(self._prepare_pooling, model, reservation, arriving)
            running = self.open_requests.run([request], model.choice, call, prepare, PoolingState.send_jobs)
            async with running as [state]:
                await state.wait_until_done()
                size = len(state.plan.inputs) * (64 + state.plan.dimensions // 8)  # as costly as parsing this
                if isinstance(request, pb.EmbedRequest):
                    yield await self.background.run(size, partial(embed_response, state, name))
                else:
                    top_n = request.top_n or None
                    yield await self.background.run(size, partial(rerank_response, state, name, top_n))

    async def abort(self, request: pb.AbortRequest) -> bool:
        if not request.request_id:
            raise invalid("request_id is empty")
        if len(request.request_id) > MAX_NAME_LENGTH:
            return False
        return self.open_requests.abort(request.request_id) or await self._abort_elsewhere(request)

    async def tokenize(
        self, model: BoundModel, request: pb.TokenizeRequest, call: IncomingCall
    ) -> Sequence[int]:
        if not request.WhichOneof("input"):
            raise invalid("input is missing: set text or chat")
        if request.add_special_tokens and not request.HasField("text"):
            raise invalid("add_special_tokens applies only to text input")
        return (await self._encode(model, request, call)).ids

    async def detokenize(self, model: BoundModel, request: pb.DetokenizeRequest) -> pb.DetokenizeResponse:
        if (count := len(request.token_ids)) > MAX_TOKENIZE_IDS:
            raise invalid(f"token_ids has {count:,}, over the limit of {MAX_TOKENIZE_IDS:,} entries")
        vocabulary = model.served.vocabulary

        def decode() -> pb.DetokenizeResponse:
            check_ids("token_ids", ids := array("i", request.token_ids), vocabulary.card.vocab_size)
            if (size := vocabulary.text_bytes(ids)) > MAX_DETOKENIZE_BYTES:
                raise invalid(f"token_ids spell {size:,} bytes, over the limit of {MAX_DETOKENIZE_BYTES:,}")
            [text] = vocabulary.backend.decode_batch([ids], skip_special_tokens=False)
            return pb.DetokenizeResponse(text=text)

        return await self.background.run(8 * count, decode)  # about the size of the text

    async def describe_model(self, request: pb.GetModelRequest) -> pb.GetModelResponse:
        async with self.bind(request, len(request.model)) as model:
            return self._directory.describe(model.choice)

    def list_models(self) -> list[pb.GetModelResponse]:
        return self._directory.describe_all()

    async def _prepare_generation(
        self, model: BoundModel, cost: CallCost, request: pb.GenerateRequest, call: IncomingCall
    ) -> GenerationState:
        served = model.served
        vocabulary, template = served.vocabulary, served.encoder.template
        check_fields(request, vocabulary.card)
        if request.HasField("tokens"):
            ids, reply = Encoded(request.tokens.ids, template.plain_reply)
        else:
            ids, reply = await self._encode(model, request, call)
        if request.constraint.after_reasoning and not request.HasField("chat"):
            reply = template.raw_reply
        if request.clamp_max_tokens and len(ids) + request.max_tokens > served.context_length:
            request.ClearField("max_tokens")

        def build() -> GenerationState:
            plan = make_plan(request, ids, reply, vocabulary)
            return GenerationState(plan, model.choice, vocabulary.pieces, call, cost)

        generation = await self.background.run(request.ByteSize(), build)
        cost.admit(request, generation.plan, vocabulary)
        return generation

    async def _prepare_pooling(
        self,
        model: BoundModel,
        reservation: Reservation,
        arriving: Reservation,
        request: PoolingRequest,
        call: IncomingCall,
    ) -> PoolingState:
        served = model.served
        assert served.input_encoder, "binding has checked the model's kind"
        planner = PoolingPlanner(request, served.input_encoder, served.context_length, reservation)
        arriving.resize(0)  # The pool's share counts it now, so a slow pool holds up no other's arrivals.
        with self._tracing.stage("encode", call.span):
            plan = await planner.plan(self.background, served.vocabulary.card.vocab_size, call.deadline)
        return PoolingState(plan, call, served.scheduler.submit)

    async def _encode(
        self, model: BoundModel, request: pb.GenerateRequest | pb.TokenizeRequest, call: IncomingCall
    ) -> Encoded:
        with self._tracing.stage("encode", call.span):
            return await model.served.encoder.encode(request, call.deadline)
