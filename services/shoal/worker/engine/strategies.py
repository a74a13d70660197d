"""Chooses a worker's way of decoding."""

from dataclasses import fields

from shoal.common.diffusion_blocks import DiffusionBlocks
from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings, flag_name
from shoal.worker.engine.decoding import Decoding, NextToken
from shoal.worker.engine.diffusion import Diffusion, Filling, SynchronousDiffusion
from shoal.worker.engine.speculation.draft_proposer import DraftProposer
from shoal.worker.engine.speculation.strategy import Speculation

_GUESSES = 7


def decoding_flags(settings: WorkerSettings) -> list[str]:
    """Those that were given. They mean nothing to an embedder or a reranker."""
    prefixes = "diffusion_", "draft_", "speculative_"
    names = [each.name for each in fields(settings) if each.name.startswith(prefixes)]
    return [flag_name(name) for name in names if getattr(settings, name) != getattr(WorkerSettings, name)]


def choose_decoding(
    blocks: DiffusionBlocks | None, settings: WorkerSettings, draft: DraftProposer | None = None
) -> Decoding:
    values = {each.name: getattr(settings, f"diffusion_{each.name}") for each in fields(Filling)}
    given = {name: value for name, value in values.items() if value is not None}
    if blocks:
        if settings.speculative_tokens:
            raise SetupError("--speculative-tokens is for autoregressive models, and this one is not")
        kind = SynchronousDiffusion if settings.diffusion_synchronous else Diffusion
        return kind(blocks, Filling(**given))
    if given or settings.diffusion_synchronous:
        flag = flag_name(f"diffusion_{next(iter(given), 'synchronous')}")
        raise SetupError(f"{flag} is for block-diffusion models, and this one is autoregressive")
    if settings.speculative_tokens == 0:
        return NextToken()
    return Speculation(settings.speculative_tokens or _GUESSES, draft)
