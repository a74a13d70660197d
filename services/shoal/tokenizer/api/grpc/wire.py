"""Serializes the replies of Generate. Log-probabilities are already serialized, and are spliced in."""

from collections.abc import Sequence

from shoal.tokenizer.requests.generation import Delta, GenerationState
from shoal.v1 import inference_pb2 as pb

Parts = Sequence[bytes | bytearray]


def response(generation: GenerationState, deltas: Sequence[Delta]) -> bytes:
    head = pb.GenerateResponse(
        request_id=generation.plan.request_id, usage=generation.usage(), diagnostics=generation.diagnostics
    )
    parts: list[bytes | bytearray] = [head.SerializeToString()]
    for completion, scores in deltas:
        parts += _field(head.COMPLETIONS_FIELD_NUMBER, _scored(completion, scores))
    return b"".join([*parts, *_prompt(head.PROMPT_FIELD_NUMBER, generation)])


def start_chunk(generation: GenerationState) -> bytes:
    plan, sampling = generation.plan, generation.plan.task.sampling
    seed = sampling.seed if sampling.temperature > 0 else None
    chunk = pb.GenerateChunk(
        request_id=plan.request_id,
        status=pb.STREAM_STATUS_START,
        seed=seed,
        pinned_model=generation.model.pin,
    )
    return chunk.SerializeToString()


def data_chunk(request_id: str, number: int, delta: Delta, usage_so_far: pb.Usage | None) -> bytes:
    chunk = pb.GenerateChunk(
        request_id=request_id, sequence_number=number, status=pb.STREAM_STATUS_DATA, usage_so_far=usage_so_far
    )
    if not delta.scores:
        chunk.delta.CopyFrom(delta.completion)
        return chunk.SerializeToString()
    return b"".join([chunk.SerializeToString(), *_field(chunk.DELTA_FIELD_NUMBER, _scored(*delta))])


def end_chunk(generation: GenerationState, number: int) -> bytes:
    chunk = pb.GenerateChunk(
        request_id=generation.plan.request_id,
        sequence_number=number,
        status=pb.STREAM_STATUS_END,
        usage=generation.usage(),
        diagnostics=generation.diagnostics,
    )
    return b"".join([chunk.SerializeToString(), *_prompt(chunk.PROMPT_FIELD_NUMBER, generation)])


def _prompt(number: int, generation: GenerationState) -> Parts:
    prompt = generation.prompt()
    return () if prompt is None else _field(number, _scored(prompt, generation.prompt_scores.take()))


def _scored(message: pb.Completion | pb.Prompt, scores: Parts) -> Parts:
    return [message.SerializeToString(), *(_field(message.LOGPROBS_FIELD_NUMBER, scores) if scores else ())]


def _field(number: int, parts: Parts) -> Parts:
    """Encodes a field that holds a message: its tag (one byte for a number under 16), length and parts."""
    head, length = bytearray([number << 3 | 2]), sum(map(len, parts))
    while length >= 0x80:
        head.append(length & 0x7F | 0x80)
        length >>= 7
    head.append(length)
    return [head, *parts]
