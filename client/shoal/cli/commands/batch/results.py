"""What a response says in a line of the output."""

from collections.abc import Sequence
from dataclasses import asdict

from shoal.apis.json_text import Json
from shoal.client import replies
from shoal.v1 import inference_pb2 as pb

Response = pb.GenerateResponse | pb.EmbedResponse | pb.RerankResponse


def weights_of(responses: Sequence[Response]) -> Json:
    """Names the weights that made any of a line's answers, each once. A vector carries no version."""
    used: list[tuple[str, str]] = []
    fingerprints: list[str] = []
    for response in responses:
        if isinstance(response, pb.GenerateResponse):
            used.append((response.prompt.weights_version, response.prompt.weights_fingerprint))
            used += [
                (span.version, span.fingerprint) for each in response.completions for span in each.weights
            ]
        elif isinstance(response, pb.EmbedResponse):
            fingerprints += [each.weights_fingerprint for each in response.embeddings]
    named = [
        {"version": version, "fingerprint": digest} for version, digest in dict.fromkeys(used) if version
    ]
    return {"weights": named + [{"fingerprint": digest} for digest in dict.fromkeys(fingerprints) if digest]}


def generation_result(response: pb.GenerateResponse) -> Json:
    """Leaves out empty fields, and those that differ from one run to the next."""
    whole = replies.generation(response)
    completions = [
        {"text": each.text} | {k: v for k, v in asdict(each).items() if v and k not in ("index", "weights")}
        for each in whole.completions
    ]
    answer: Json = completions[0] if len(completions) == 1 else {"completions": completions}
    if prompt := {k: v for k, v in asdict(whole.prompt).items() if v and not k.startswith("weights_")}:
        answer["prompt"] = prompt
    usage = {"prompt_tokens": whole.usage.prompt_tokens, "completion_tokens": whole.usage.completion_tokens}
    return answer | {"usage": usage}


def embeddings_result(response: pb.EmbedResponse) -> Json:
    """`truncated` lists the places of the inputs that were cut off."""
    answer: Json = {"vectors": [each.values[:] for each in response.embeddings]}
    if truncated := [place for place, each in enumerate(response.embeddings) if each.truncated]:
        answer["truncated"] = truncated
    return answer | {"usage": {"prompt_tokens": response.usage.prompt_tokens}}


def ranking_result(response: pb.RerankResponse) -> Json:
    ranked = [
        {"index": each.index, "score": each.score} | ({"truncated": True} if each.truncated else {})
        for each in response.results
    ]
    return {"results": ranked, "usage": {"prompt_tokens": response.usage.prompt_tokens}}
