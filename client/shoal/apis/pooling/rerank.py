"""The body and the reply of POST /v1/rerank. One reply serves the clients of Cohere, Jina and vLLM."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated

from shoal.apis.conversation import ONLY_TEXT
from shoal.apis.fields import BodyModel, Int32, Text, Unsupported, string_as
from shoal.apis.json_text import Json, encode
from shoal.apis.pooling.body import Inputs, PoolingBody, PoolingQuery, TruncationLimit, usage_fields
from shoal.apis.reading import read_body
from shoal.v1 import inference_pb2 as pb

_SIGMOID = "the checkpoint decides whether scores pass through a sigmoid"


@dataclass(frozen=True, kw_only=True)
class RerankQuery(PoolingQuery):
    request: pb.RerankRequest
    returns_documents: bool


class _Document(BodyModel):
    unsupported = {"image": Unsupported(ONLY_TEXT)}

    text: Text


class _RerankBody(PoolingBody):
    unsupported = {
        **PoolingBody.unsupported,
        "rank_fields": Unsupported("join the fields into each document's text", ["text"]),
        "max_chunks_per_doc": Unsupported("split long documents, or set truncate"),
        "max_tokens_per_query": Unsupported("shorten the query, or set truncate"),
        "instruction": Unsupported("begin the query with it"),
        "raw_scores": Unsupported(_SIGMOID),
        "normalize": Unsupported(_SIGMOID),
        "use_activation": Unsupported(_SIGMOID, True),
        "return_embeddings": Unsupported("use /v1/embeddings", False),
    }
    counterparts = {"top_k": "top_n", "return_text": "return_documents"}

    query: Text
    documents: Inputs[Annotated[_Document, string_as(lambda text: {"text": text}, dict)]]
    top_n: Int32 = 0  # vLLM's clients send 0 for all.
    return_documents: bool = True  # Jina's and vLLM's clients expect them, and Cohere's do not mind.
    max_tokens_per_doc: Int32 | None = None

    def token_limits(self) -> list[TruncationLimit]:
        if self.max_tokens_per_doc is None:
            return super().token_limits()
        return [*super().token_limits(), TruncationLimit("max_tokens_per_doc", self.max_tokens_per_doc)]


def read_rerank(value: object) -> RerankQuery:
    body, unknown = read_body(_RerankBody, value)
    request = pb.RerankRequest(
        request_id=body.request_id,
        model=body.model,
        query=body.query,
        documents=[each.text for each in body.documents],
        top_n=body.top_n or None,
        truncate=body.truncates(),
        priority=body.priority,
    )
    return RerankQuery(
        unknown=unknown,
        token_limits=body.token_limits(),
        returns_diagnostics=body.return_diagnostics,
        request=request,
        returns_documents=body.return_documents,
    )


def rerank_text(query: RerankQuery, response: pb.RerankResponse) -> Iterator[str]:
    """The reply's JSON text, in pieces of one result each."""
    yield encode({"id": response.request_id, "object": "list", "model": response.model})[:-1] + ',"results":['
    for place, ranked in enumerate(response.results):
        result: Json = {"index": ranked.index, "relevance_score": ranked.score}
        if query.returns_documents:
            result["document"] = {"text": query.request.documents[ranked.index]}
        if ranked.truncated:
            result["truncated"] = True
        yield ("," if place else "") + encode(result)
    meta = {"tokens": {"input_tokens": response.usage.prompt_tokens}}  # Cohere's form of the usage
    ending = {"usage": usage_fields(response.usage), "meta": meta}
    yield "]," + encode(ending | query.extras(response.diagnostics))[1:]
