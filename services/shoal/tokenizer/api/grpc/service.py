"""The gRPC InferenceService, which translates calls to and from the `FrontDoor`.

gRPC's generated glue would read and parse a message on the event loop, before any key or limit is
checked. So each method is registered as one that reads its own request, which is the same on the wire.
"""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TypeVar

import grpc
from google.protobuf.message import DecodeError, Message

from shoal.common.errors import Code, RequestError, invalid
from shoal.rpc.calls import TRACE_ID, CallInterceptor, Context, IncomingCall
from shoal.rpc.ports import MAX_MESSAGE_BYTES
from shoal.tokenizer.api.grpc import wire
from shoal.tokenizer.cost.background import SMALL_BYTES
from shoal.tokenizer.cost.budget import Reservation
from shoal.tokenizer.cost.message_fields import check_fields_on_wire
from shoal.tokenizer.cost.unread_replies import UnreadReplies, unread_error
from shoal.tokenizer.embedding.planning import PoolingRequest
from shoal.tokenizer.front_door.door import UPLOAD_SECONDS, FrontDoor
from shoal.tokenizer.requests.generation import GenerationState
from shoal.v1 import inference_pb2 as pb

M = TypeVar("M", bound=Message)

# gRPC does not say how much of a message has arrived. After this long, the largest size is assumed.
SLOW_UPLOAD_SECONDS = 10


class InferenceService:
    def __init__(self, front_door: FrontDoor, interceptor: CallInterceptor) -> None:
        self._front_door, self._interceptor = front_door, interceptor
        self._replies = UnreadReplies(front_door.accepted)

    def register(self, server: grpc.aio.Server) -> None:
        unary: Callable[..., grpc.RpcMethodHandler[bytes, bytes]] = grpc.stream_unary_rpc_method_handler
        handlers = {
            "Generate": unary(self._generate),
            "StreamGenerate": grpc.stream_stream_rpc_method_handler(self._stream_generate),
            "Abort": unary(self._abort),
            "Tokenize": unary(self._tokenize),
            "Detokenize": unary(self._detokenize),
            "GetModel": unary(self._get_model),
            "ListModels": unary(self._list_models),
            "Embed": unary(partial(self._embed_or_rerank, "Embed", pb.EmbedRequest)),
            "Rerank": unary(partial(self._embed_or_rerank, "Rerank", pb.RerankRequest)),
        }
        service = grpc.method_handlers_generic_handler(self._interceptor.service, handlers)
        server.add_generic_rpc_handlers([service])

    async def _generate(self, _: object, context: Context) -> bytes:
        async with (
            self._interceptor.call("Generate", context) as call,
            self._generating(call, context, streamed=False) as generation,
        ):
            await generation.wait_until_done()
            return self._replies.reply(wire.response(generation, generation.take_all()), context)

    async def _stream_generate(self, _: object, context: Context) -> None:
        async with self._interceptor.call("StreamGenerate", context) as call:
            # The status queues behind unread messages. Raised out here, its traceback holds no generation.
            if not await self._stream(call, context):
                raise unread_error()

    async def _stream(self, call: IncomingCall, context: Context) -> bool:
        """Returns whether the caller read the stream to its end."""
        async with self._generating(call, context, streamed=True) as generation:
            request_id, numbers = generation.plan.request_id, itertools.count(1)
            await generation.wait_until_started()
            await context.send_initial_metadata([(TRACE_ID, generation.diagnostics.trace_id)])
            write = self._replies.write
            try:
                await write(wire.start_chunk(generation), context)
                while deltas := await generation.deltas():
                    usage = generation.usage()  # Taken now, since more tokens arrive during the writes.
                    while deltas:
                        so_far = usage if len(deltas) == 1 else None
                        await write(
                            wire.data_chunk(request_id, next(numbers), deltas.pop(0), so_far), context
                        )
                await write(wire.end_chunk(generation, next(numbers)), context)
            except TimeoutError:
                generation.fail(unread_error())
                return False
            return True

    async def _abort(self, _: object, context: Context) -> bytes:
        async with self._interceptor.call("Abort", context):
            with Reservation(self._front_door.arriving) as reservation:
                request = await self._read(pb.AbortRequest, context, reservation)
                return pb.AbortResponse(found=await self._front_door.abort(request)).SerializeToString()

    async def _tokenize(self, _: object, context: Context) -> bytes:
        async with self._interceptor.call("Tokenize", context) as call:
            with Reservation(self._front_door.arriving) as reservation:
                request = await self._read(pb.TokenizeRequest, context, reservation)
                async with self._front_door.bind(request, reservation.size) as model:
                    ids = await self._front_door.tokenize(model, request, call)
                reply = await self._front_door.background.run(
                    len(ids), lambda: pb.TokenizeResponse(token_ids=ids).SerializeToString()
                )
                return self._replies.reply(reply, context)

    async def _detokenize(self, _: object, context: Context) -> bytes:
        async with self._interceptor.call("Detokenize", context):
            with Reservation(self._front_door.arriving) as reservation:
                request = await self._read(pb.DetokenizeRequest, context, reservation)
                async with self._front_door.bind(request, reservation.size) as model:
                    response = await self._front_door.detokenize(model, request)
                return self._replies.reply(response.SerializeToString(), context)

    async def _get_model(self, _: object, context: Context) -> bytes:
        async with self._interceptor.call("GetModel", context):
            with Reservation(self._front_door.arriving) as reservation:
                request = await self._read(pb.GetModelRequest, context, reservation)
                return (await self._front_door.describe_model(request)).SerializeToString()

    async def _list_models(self, _: object, context: Context) -> bytes:
        async with self._interceptor.call("ListModels", context):
            with Reservation(self._front_door.arriving) as reservation:
                await self._read(pb.ListModelsRequest, context, reservation)
            response = pb.ListModelsResponse(models=self._front_door.list_models())
            return self._replies.reply(response.SerializeToString(), context)

    async def _embed_or_rerank(
        self, method: str, kind: type[PoolingRequest], _: object, context: Context
    ) -> bytes:
        front_door = self._front_door
        async with self._interceptor.call(method, context) as call:
            with Reservation(front_door.arriving) as arriving:
                request = await self._read(kind, context, arriving)
                async with (
                    front_door.bind(request, arriving.size) as model,
                    front_door.embed_or_rerank(model, request, call, arriving) as response,
                ):
                    return self._replies.reply(response.SerializeToString(), context)

    @asynccontextmanager
    async def _generating(
        self, call: IncomingCall, context: Context, streamed: bool
    ) -> AsyncIterator[GenerationState]:
        with Reservation(self._front_door.arriving) as arriving:
            request = await self._read(pb.GenerateRequest, context, arriving)
            async with (
                self._front_door.bind(request, arriving.size) as model,
                self._front_door.generate(model, [request], call, streamed) as [generation],
            ):
                arriving.resize(0)
                yield generation

    async def _read(self, kind: type[M], context: Context, reservation: Reservation) -> M:
        data = await receive(context, reservation)
        reservation.resize(len(data))
        return await self._front_door.background.run(len(data), lambda: _parse(kind, data))


async def receive(context: Context, reservation: Reservation) -> bytes:
    """Reads a call's one message without parsing it."""
    loop = asyncio.get_running_loop()
    refusal = RequestError(Code.DEADLINE_EXCEEDED, f"the message did not arrive within {UPLOAD_SECONDS} s")

    def count_as_largest() -> None:
        nonlocal refusal
        try:
            reservation.resize(MAX_MESSAGE_BYTES)
            timeout.reschedule(loop.time() + UPLOAD_SECONDS - SLOW_UPLOAD_SECONDS)
        except RequestError as error:
            refusal = error
            timeout.reschedule(loop.time())

    slow = loop.call_later(SLOW_UPLOAD_SECONDS, count_as_largest)
    try:
        async with asyncio.timeout(None) as timeout:  # Only a slow message pays for a second timer.
            data = await context.read()
    except TimeoutError:
        raise refusal from None
    finally:
        slow.cancel()
    if not isinstance(data, bytes):
        raise invalid("the call has no request message")
    return data


def _parse(kind: type[M], data: bytes) -> M:
    if len(data) > SMALL_BYTES:
        check_fields_on_wire(data, kind)
    try:
        message = kind.FromString(data)
    except DecodeError:
        raise invalid(f"the message is not a valid {kind.__name__}") from None
    if len(data) <= SMALL_BYTES:
        return message
    message.DiscardUnknownFields()
    return kind.FromString(message.SerializeToString())  # Only a copy frees the unknown fields' memory.
