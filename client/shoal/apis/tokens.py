"""The bodies of POST /tokenize and /detokenize, in vLLM's spelling."""

from dataclasses import dataclass

from shoal.apis.completions.chat import ChatFields
from shoal.apis.fields import BadField, BodyModel, Text, TokenIds
from shoal.apis.query import ParsedBody, TokenQuery
from shoal.apis.reading import read_body
from shoal.v1 import inference_pb2 as pb


@dataclass(frozen=True, kw_only=True)
class DetokenizeQuery(ParsedBody):
    model: str
    request: pb.DetokenizeRequest


class _TokenizeBody(ChatFields):
    model: Text = ""
    prompt: Text | None = None
    add_special_tokens: bool | None = None
    return_token_strs: bool = False


class _DetokenizeBody(BodyModel):
    model: Text = ""
    tokens: TokenIds


def read_tokenize(value: object) -> TokenQuery:
    body, unknown = read_body(_TokenizeBody, value)
    if (body.prompt is None) == (not body.messages):
        raise BadField("", "needs either prompt or messages")
    request = pb.TokenizeRequest(add_special_tokens=body.add_special_tokens, model=body.model)
    if body.prompt is None:
        request.chat.CopyFrom(body.chat())
    elif chat_only := body.model_fields_set & ChatFields.model_fields.keys():
        raise BadField(min(chat_only), "goes with messages, not with prompt")
    else:
        request.text = body.prompt
    return TokenQuery(
        unknown=unknown,
        names={"text": "prompt"},
        model=body.model,
        request=request,
        spells_tokens=body.return_token_strs,
    )


def read_detokenize(value: object) -> DetokenizeQuery:
    body, unknown = read_body(_DetokenizeBody, value)
    request = pb.DetokenizeRequest(token_ids=body.tokens, model=body.model)
    return DetokenizeQuery(unknown=unknown, names={"token_ids": "tokens"}, model=body.model, request=request)
