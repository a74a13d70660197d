"""One pool's model, as its requests use it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from shoal.checkpoint import hub
from shoal.checkpoint.tokenizer.loading import read_chat_template
from shoal.common.batcher import Batcher
from shoal.common.settings import TokenizerSettings
from shoal.tokenizer.chat.template import ChatTemplate
from shoal.tokenizer.cost.background import Background
from shoal.tokenizer.cost.budget import COPIES_BYTES, Budget, Share
from shoal.tokenizer.embedding.input_encoder import InputEncoder
from shoal.tokenizer.embedding.layout import InputLayout
from shoal.tokenizer.pools.scheduler_stream import SchedulerStream
from shoal.tokenizer.requests.encoder import Encoder
from shoal.tokenizer.text.vocabulary import Vocabulary
from shoal.v1 import inference_pb2 as pb


@dataclass(frozen=True)
class TokenizerFiles:
    source: str  # as `hub.pinned` names it
    vocabulary: Vocabulary
    template: ChatTemplate
    layout: InputLayout | None  # None for a model that generates

    @property
    def kind(self) -> pb.ModelKind.ValueType:
        if pooling := self.vocabulary.card.pooling:
            return pb.MODEL_KIND_RERANKER if pooling.is_reranker else pb.MODEL_KIND_EMBEDDER
        return pb.MODEL_KIND_GENERATOR


def read_tokenizer_files(settings: TokenizerSettings) -> TokenizerFiles:
    """`settings` name one model. This takes seconds, and may download. Raises SetupError."""
    chat_template = settings.chat_template and read_chat_template(settings.chat_template)
    folder = hub.fetch(settings.source, weights=False)
    vocabulary = Vocabulary(folder, settings)
    if chat_template:
        vocabulary.tokenizer.chat_template = chat_template
    return TokenizerFiles(
        hub.pinned(settings.source, folder),
        vocabulary,
        ChatTemplate(vocabulary.tokenizer, settings.tool_format),
        InputLayout(vocabulary, vocabulary.card.pooling) if vocabulary.card.pooling else None,
    )


class ServedModel:
    """Queues and budgets are each model's own, so that a pool whose requests pile up delays no other."""

    def __init__(
        self,
        files: TokenizerFiles,
        scheduler: SchedulerStream,
        background: Background,
        on_death: Callable[[], object],
    ) -> None:
        self.kind, self.vocabulary, self.scheduler = files.kind, files.vocabulary, scheduler
        self.encoder = Encoder(files.vocabulary, files.template, background, on_death)
        self.batchers: list[Batcher[Any, Any]] = [*self.encoder.batchers]
        self.input_encoder = files.layout and InputEncoder(files.vocabulary, files.layout, on_death)
        if self.input_encoder:
            self.batchers += self.input_encoder.batchers
        self.share = Share()  # of the budget for accepted requests
        self.copies = Budget("the parameters of lists of prompts", COPIES_BYTES, headroom=0)

    @property
    def context_length(self) -> int:
        most = self.vocabulary.card.context_length
        return min(most, self.scheduler.sequence_tokens or most)

    def describe(self) -> pb.GetModelResponse:
        """Leaves out the name, the pool and the kind, which the directory adds from the catalog."""
        card = self.vocabulary.card
        description = pb.GetModelResponse(
            context_length=self.context_length,
            vocab_size=card.vocab_size,
            block_size=card.block_size,
            bos_token_id=card.bos_id,
            eos_token_ids=card.eos_ids,
            ready=self.scheduler.can_serve,
        )
        if card.pooling and not card.pooling.is_reranker:
            description.dimensions = card.pooling.dimensions
            description.prompt_names.extend(sorted(card.pooling.prompts))
        return description
