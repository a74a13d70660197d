"""Makes the reply of a finished request. Each row is finished by itself, so no batch changes its bits."""

import math
import struct

import numpy as np

from shoal.tokenizer.embedding.pooling_state import PoolingState
from shoal.v1 import inference_pb2 as pb

_SLICE_VALUES = 2**17
_LEAST_NORM = 1e-12  # as in torch.nn.functional.normalize


def embed_response(state: PoolingState, model: str) -> pb.EmbedResponse:
    """Takes the vectors out of `state`, so that their memory is freed as the reply grows."""
    plan, fingerprint = state.plan, state.weights_fingerprint
    response = pb.EmbedResponse(
        request_id=plan.request_id, model=model, usage=state.usage(), diagnostics=state.diagnostics
    )
    # Packed floats are their own bytes on the wire, so parsing them makes no Python object for each.
    values_tag = pb.Embedding(values=[0] * plan.dimensions).SerializeToString()[: -4 * plan.dimensions]
    step = max(1, _SLICE_VALUES // plan.dimensions)
    for start in range(0, len(plan.inputs), step):
        numbers = range(start, min(start + step, len(plan.inputs)))
        rows = np.frombuffer(b"".join(map(state.vectors.pop, numbers)), "<f4").reshape(-1, plan.dimensions)
        if plan.card.normalises:
            wide = rows.astype(np.float64)
            norms = np.sqrt(np.square(wide).sum(axis=1, keepdims=True))
            rows = (wide / np.maximum(norms, _LEAST_NORM)).astype("<f4")
        for number, row in zip(numbers, rows, strict=True):
            truncated = plan.inputs[number].truncated
            embedding = response.embeddings.add(truncated=truncated, weights_fingerprint=fingerprint)
            embedding.MergeFromString(values_tag + row.tobytes())
    return response


def rerank_response(state: PoolingState, model: str, top_n: int | None) -> pb.RerankResponse:
    plan, ranked = state.plan, []
    for index, each in enumerate(plan.inputs):
        [logit] = struct.unpack("<f", state.vectors[index])
        score = _sigmoid(logit) if plan.card.sigmoid else logit
        ranked.append(pb.RankedDocument(index=index, score=score, truncated=each.truncated))
    ranked.sort(key=lambda each: -each.score)  # By the rounded score, which is what the caller sees.
    return pb.RerankResponse(
        request_id=plan.request_id,
        results=ranked[:top_n],
        model=model,
        usage=state.usage(),
        diagnostics=state.diagnostics,
    )


def _sigmoid(logit: float) -> float:
    small = math.exp(-abs(logit))  # This cannot overflow.
    return (1 if logit >= 0 else small) / (1 + small)
