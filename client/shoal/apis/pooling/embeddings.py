"""The body and the reply of POST /v1/embeddings, in OpenAI's form."""

import base64
import reprlib
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Literal

from pydantic import PlainValidator, TypeAdapter
from pydantic_core import to_json

from shoal.apis.conversation import ONLY_TEXT
from shoal.apis.fields import Int32, Text, TokenIds, Unsupported
from shoal.apis.json_text import encode
from shoal.apis.pooling.body import Inputs, PoolingBody, PoolingQuery, usage_fields
from shoal.apis.reading import read_body
from shoal.v1 import inference_pb2 as pb

_TEXT, _TEXTS = TypeAdapter(Text), TypeAdapter(Inputs[Text])
_IDS, _ID_LISTS = TypeAdapter(TokenIds), TypeAdapter(Inputs[TokenIds])
_NAME_A_PROMPT = "give one of the model's prompts as prompt_name"
_NORMALISING = Unsupported("vectors have a length of 1 if the checkpoint has a Normalize module")


@dataclass(frozen=True, kw_only=True)
class EmbedQuery(PoolingQuery):
    request: pb.EmbedRequest
    as_base64: bool


def _inputs(given: object) -> pb.EmbedRequest:
    """An input is a text or token ids, and there may be one or a list of them."""
    if isinstance(given, str):
        return pb.EmbedRequest(texts=[_TEXT.validate_python(given, strict=True)])
    if not isinstance(given, list):
        raise ValueError(f"must be a string or an array, not {reprlib.repr(given)}")
    if not given:
        raise ValueError("is empty")
    if isinstance(given[0], int | float):
        return pb.EmbedRequest(tokens=[pb.TokenIds(ids=_IDS.validate_python(given, strict=True))])
    if isinstance(given[0], list):
        lists = _ID_LISTS.validate_python(given, strict=True)
        return pb.EmbedRequest(tokens=[pb.TokenIds(ids=ids) for ids in lists])
    return pb.EmbedRequest(texts=_TEXTS.validate_python(given, strict=True))


class _EmbeddingsBody(PoolingBody):
    # Each of these would change the vectors, so none may pass as an unknown field.
    unsupported = {
        **PoolingBody.unsupported,
        "task": Unsupported(_NAME_A_PROMPT),
        "input_type": Unsupported(_NAME_A_PROMPT),
        "instruction": Unsupported(f"{_NAME_A_PROMPT}, or begin each input with it"),
        "normalize": _NORMALISING,
        "normalized": _NORMALISING,
        "use_activation": _NORMALISING,
        "embedding_type": Unsupported("use encoding_format", "float"),
        "embed_dtype": Unsupported(neutral="float32"),
        "output_dtype": Unsupported(neutral="float"),
        "output_dimension": Unsupported("use dimensions"),
        "add_special_tokens": Unsupported("token ids are fed as they are", True),
        "late_chunking": Unsupported(neutral=False),
        "return_multivector": Unsupported(neutral=False),
        "images": Unsupported(ONLY_TEXT, []),
    }

    input: Annotated[pb.EmbedRequest, PlainValidator(_inputs)]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Int32 | None = None
    prompt_name: Text | None = None


def read_embeddings(value: object) -> EmbedQuery:
    body, unknown = read_body(_EmbeddingsBody, value)
    request = body.input
    request.MergeFrom(
        pb.EmbedRequest(
            request_id=body.request_id,
            model=body.model,
            dimensions=body.dimensions,
            prompt_name=body.prompt_name,
            truncate=body.truncates(),
            priority=body.priority,
        )
    )
    return EmbedQuery(
        unknown=unknown,
        names={"texts": "input", "tokens": "input"},
        token_limits=body.token_limits(),
        returns_diagnostics=body.return_diagnostics,
        request=request,
        as_base64=body.encoding_format == "base64",
    )


def embeddings_text(query: EmbedQuery, response: pb.EmbedResponse) -> Iterator[str]:
    """The reply's JSON text, in pieces of one vector each."""
    vector_text = _base64_text if query.as_base64 else _array_text
    yield encode({"id": response.request_id, "object": "list", "model": response.model})[:-1] + ',"data":['
    for index, embedding in enumerate(response.embeddings):
        head = f'{"," if index else ""}{{"object":"embedding","index":{index},"embedding":'
        tail = ',"truncated":true}' if embedding.truncated else "}"
        yield head + vector_text(embedding.values[:]) + tail
    yield "]," + encode({"usage": usage_fields(response.usage)} | query.extras(response.diagnostics))[1:]


def _base64_text(values: list[float]) -> str:
    packed = struct.pack(f"<{len(values)}f", *values)
    return f'"{base64.b64encode(packed).decode()}"'


def _array_text(values: list[float]) -> str:
    """pydantic writes floats several times as fast as the json module does."""
    return to_json(values, inf_nan_mode="null").decode()
