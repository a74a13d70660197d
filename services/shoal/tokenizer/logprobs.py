"""Workers' scores in the form that callers get."""

from collections.abc import Sequence

from shoal.v1 import inference_pb2 as pb
from shoal.v1.cluster_pb2 import Score


def add_score(
    logprobs: pb.Logprobs,
    token: int,
    score: Score,
    options: pb.LogprobOptions | pb.PromptLogprobOptions,
    pieces: Sequence[bytes],
) -> None:
    logprobs.values.append(score.logprob)
    if options.details or options.top:
        detail = logprobs.details.add(token_id=token, piece=pieces[token], logprob=score.logprob)
        for other, logprob in zip(score.top_ids, score.top_logprobs, strict=True):
            detail.alternatives.add(token_id=other, piece=pieces[other], logprob=logprob)
