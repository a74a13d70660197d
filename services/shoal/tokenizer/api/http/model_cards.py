"""The replies of GET /v1/models, in OpenAI's form or in Anthropic's."""

from collections.abc import Sequence
from datetime import UTC, datetime

from shoal.apis.json_text import Json
from shoal.v1.inference_pb2 import GetModelResponse, ModelKind


class ModelCards:
    def __init__(self) -> None:
        self._created = datetime.now(UTC).replace(microsecond=0)

    def listing(self, models: Sequence[GetModelResponse], for_anthropic: bool) -> Json:
        cards = [self.card(each, models, for_anthropic) for each in models]
        if not for_anthropic:
            return {"object": "list", "data": cards}
        first, last = (models[0].name, models[-1].name) if models else (None, None)
        return {"has_more": False, "first_id": first, "last_id": last, "data": cards}

    def card(self, model: GetModelResponse, models: Sequence[GetModelResponse], for_anthropic: bool) -> Json:
        """`models` are all that are served, among which an adapter's base is found."""
        name, context = model.name, model.context_length or None  # It is unknown until the files are read.
        if for_anthropic:
            card: Json = {"id": name, "type": "model", "display_name": name, "lifecycle": "active"}
            return card | {"created_at": self._created.isoformat(), "max_input_tokens": context}
        card = {"id": name, "object": "model", "owned_by": "shoal", "created": int(self._created.timestamp())}
        kind = ModelKind.Name(model.kind).removeprefix("MODEL_KIND_").lower() if model.kind else None
        card |= {"max_model_len": context, "kind": kind}
        if model.adapter_fingerprint:  # The field is vLLM's.
            bases = (each.name for each in models if each.pool == model.pool and not each.adapter_fingerprint)
            card["parent"] = next(bases, None)
        return card
