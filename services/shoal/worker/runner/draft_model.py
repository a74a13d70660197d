"""Finds, checks and loads the smaller model that `--draft-model` names."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from shoal.checkpoint import hub
from shoal.checkpoint.model_card import ModelCard, read_card
from shoal.checkpoint.model_config import read_spec
from shoal.checkpoint.model_files import open_model
from shoal.checkpoint.weights import CheckpointHeaders
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.worker.engine.speculation.draft_proposer import DraftProposer
from shoal.worker.runner.model_runner import ModelRunner

log = logging.getLogger(__name__)

# Of the free memory. The draft loads first, so that the served model's cache can take all that is left.
_CACHE_SHARE = 1 / 16
# Models of one vocabulary may pad it differently, or rename some special tokens. No answer depends on that.
_MOST_DIFFERENT_TOKENS = 0.02


class DraftModel:
    """Making it fetches and checks the files. All else is for the engine's thread, except `progress`."""

    def __init__(self, settings: WorkerSettings, served_folder: Path, served: ModelCard) -> None:
        assert settings.draft_model
        self.name, self._served = settings.draft_model, served
        self.proposer = DraftProposer(served.vocab_size)
        self._runner: ModelRunner | None = None
        with self.named_in_errors():
            if served.blocks:
                raise SetupError(f"{settings.model} is a block-diffusion model, which takes no guesses")
            if settings.speculative_tokens == 0:
                raise SetupError("--speculative-tokens 0 turns off the guesses that it would make")
            self.folder = hub.fetch(self.name, weights=not settings.random_weights)
            self._card = read_card(self.folder)
            if self._card.blocks or self._card.pooling:
                raise SetupError("a draft must be an autoregressive model that generates text")
            _require_same_vocabulary(self.folder, served_folder)
            self._is_quantized = (
                not settings.random_weights
                and CheckpointHeaders(self.folder, read_spec(self.folder)).is_quantized
            )
            if self._is_quantized and settings.draft_quantize:
                raise SetupError("it is quantized already, so leave out --draft-quantize")

    def settings_beside(self, served: WorkerSettings) -> WorkerSettings:
        """`served` has the settings of the served model's first device."""
        own, served_context = served.for_draft(), served.context_length or self._served.context_length
        assert own
        return replace(
            own,
            quantize=None if self._is_quantized else own.quantize,
            # Rounding the draft's K and V can cost a guess, but never changes an answer.
            kv_cache_dtype=served.kv_cache_dtype or ("float16" if served.backend == "cpu" else None),
            context_length=min(served_context, self._card.context_length),
            max_running=None,
        )

    def open(self, served: WorkerSettings, released: bool) -> None:
        with self.named_in_errors():
            own = self.settings_beside(served)
            self._runner = ModelRunner(self.folder, own, released=released, cache_share=_CACHE_SHARE)
        if not released:
            self._start_proposing(self._runner)

    def release(self) -> None:
        assert self._runner
        self.proposer.use_runner(None)
        self._runner.release()

    def load_if_released(self) -> None:
        """The worker can serve without its draft, so a failure here only costs speed."""
        assert self._runner
        if self._runner.fingerprint:
            return
        try:
            self._runner.load(self.folder, self._runner.first_fingerprint)
        except SetupError as error:
            log.warning("serving without the draft model %s, which failed to load: %s", self.name, error)
        else:
            self._start_proposing(self._runner)

    def progress(self) -> object:
        return self._runner and self._runner.progress()

    @contextmanager
    def named_in_errors(self) -> Iterator[None]:
        try:
            yield
        except SetupError as error:
            raise SetupError(f"--draft-model {self.name}: {error}") from None

    def _start_proposing(self, runner: ModelRunner) -> None:
        self.proposer.use_runner(runner)
        message = "the draft model %s has a KV cache of %s tokens and %s MB of weights (%s)"
        sizes = f"{runner.cache_tokens:,}", f"{runner.weight_bytes / 1e6:,.0f}"
        log.info(message, self.name, *sizes, runner.weight_format)


def _require_same_vocabulary(draft_folder: Path, served_folder: Path) -> None:
    draft, served = _tokens_by_id(draft_folder), _tokens_by_id(served_folder)
    different = sorted(number for number, token in served.items() if draft.get(number) != token)
    if len(different) > _MOST_DIFFERENT_TOKENS * len(served):
        raise SetupError(
            f"its vocabulary is not the served model's: {len(different):,} of {len(served):,} tokens differ,"
            f" such as token {different[0]}; choose a smaller model of the same family"
        )


def _tokens_by_id(folder: Path) -> dict[int, str]:
    lists = open_model(folder).token_lists()
    vocabulary = lists["model"]["vocab"]
    if isinstance(vocabulary, dict):
        tokens = {number: token for token, number in vocabulary.items()}
    else:  # A unigram tokenizer lists its tokens in order, each with a score.
        tokens = {number: token for number, (token, _) in enumerate(vocabulary)}
    return tokens | {each["id"]: each["content"] for each in lists.get("added_tokens") or ()}
