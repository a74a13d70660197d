"""InferenceService, as a translation to and from the front door."""

import itertools

from shoal.runtime import tracing
from shoal.runtime.calls import TRACE_ID, Context, Door
from shoal.tokenizer.front import Front
from shoal.v1 import inference_pb2 as pb
from shoal.v1 import inference_pb2_grpc


class InferenceService(inference_pb2_grpc.InferenceServiceServicer):
    def __init__(self, front: Front, door: Door) -> None:
        self._front, self._door = front, door

    async def Generate(self, request: pb.GenerateRequest, context: Context) -> pb.GenerateResponse:
        async with (
            self._door.call("Generate", context) as call,
            self._front.generate(request, call, streamed=False) as generation,
        ):
            return await generation.response()

    async def StreamGenerate(self, request: pb.GenerateRequest, context: Context) -> None:  # type: ignore[override]
        async with (
            self._door.call("StreamGenerate", context) as call,
            self._front.generate(request, call, streamed=True) as generation,
        ):
            numbers = itertools.count()

            async def write(chunk: pb.GenerateChunk) -> None:
                chunk.request_id, chunk.sequence_number = generation.plan.request_id, next(numbers)
                await context.write(chunk)

            await generation.started()
            await context.send_initial_metadata([(TRACE_ID, tracing.trace_id(call.span))])
            await write(pb.GenerateChunk(status=pb.STREAM_STATUS_START))
            while deltas := await generation.deltas():
                for delta in deltas:
                    await write(pb.GenerateChunk(status=pb.STREAM_STATUS_DATA, delta=delta))
            usage, prompt, diagnostics = generation.usage(), generation.prompt(), generation.diagnostics()
            await write(
                pb.GenerateChunk(
                    status=pb.STREAM_STATUS_END, usage=usage, prompt=prompt, diagnostics=diagnostics
                )
            )

    async def Abort(self, request: pb.AbortRequest, context: Context) -> pb.AbortResponse:
        async with self._door.call("Abort", context):
            return pb.AbortResponse(found=await self._front.abort(request))

    async def Tokenize(self, request: pb.TokenizeRequest, context: Context) -> pb.TokenizeResponse:
        async with self._door.call("Tokenize", context) as call:
            return await self._front.tokenize(request, call)

    async def Detokenize(self, request: pb.DetokenizeRequest, context: Context) -> pb.DetokenizeResponse:
        async with self._door.call("Detokenize", context):
            return pb.DetokenizeResponse(text=await self._front.detokenize(request))

    async def GetModel(self, request: pb.GetModelRequest, context: Context) -> pb.GetModelResponse:
        async with self._door.call("GetModel", context):
            return self._front.describe_model()
