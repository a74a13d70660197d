"""The sampler in plain torch, one row at a time."""

import math

import torch

from shoal.worker.engine.step import NO_TOKEN, Draw, Sampling, Score
from shoal.worker.kernels.noise import (
    FIRST_MULTIPLIER,
    LARGEST,
    SECOND_MULTIPLIER,
    WORD,
    inverse_temperature,
    noise_key,
)


def sample_row(logits: torch.Tensor, draw: Draw) -> tuple[int, Score | None]:
    """logits: [vocabulary]"""
    failed = NO_TOKEN, Score(math.nan, [], []) if draw.scoring else None
    if not logits.max().isfinite():
        return failed
    token, scored = draw.given, logits
    as_sampled = draw.scoring is not None and draw.scoring.as_sampled
    if token == NO_TOKEN or as_sampled:
        edited = _edit(logits, draw)
        if not edited.max().isfinite():
            return failed
        shaped = _shape(edited, draw.sampling)
        if token == NO_TOKEN:
            noise = _gumbel(draw, logits) if draw.sampling.temperature else 0
            token = int((shaped + noise).argmax())
        if as_sampled:
            scored = shaped
    return token, _score(scored, token, draw.scoring.top) if draw.scoring else None


def confidence(logits: torch.Tensor, sampling: Sampling, token: int) -> float:
    shaped = (logits - logits.max()) * inverse_temperature(sampling.temperature or 1)
    return float(shaped.double().softmax(0)[token])


def _edit(logits: torch.Tensor, draw: Draw) -> torch.Tensor:
    """Bias, penalties, bans and the mask."""
    sampling, edited, size = draw.sampling, logits.double(), len(logits)
    if sampling.logit_bias:
        tokens, biases = zip(*sampling.logit_bias, strict=True)
        edited.index_add_(0, edited.new_tensor(tokens, dtype=torch.int64), edited.new_tensor(biases))
    if sampling.penalises and draw.history is not None:
        history = edited.new_tensor(draw.history, dtype=torch.int64)
        seen, penalty = edited[history], sampling.repetition_penalty
        edited[history] = torch.where(seen > 0, seen / penalty, seen * penalty)
        counts = history[draw.prompt_length :].bincount(minlength=size).double()
        edited -= sampling.frequency_penalty * counts + sampling.presence_penalty * counts.sign()
    edited = torch.where(edited > LARGEST, LARGEST, edited).float()
    edited[list(draw.banned)] = -math.inf
    if draw.allowed is not None:
        words = edited.new_tensor(draw.allowed, dtype=torch.int64)
        bits = (words[:, None] >> torch.arange(32, device=edited.device) & 1).flatten()[:size]
        edited[len(bits) :] = -math.inf
        edited[: len(bits)].masked_fill_(bits == 0, -math.inf)
    return edited


def _shape(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Temperature and the filters. Tokens that tie with the last one kept are kept too."""
    if sampling.temperature == 0:
        return torch.full_like(logits, -math.inf).index_fill(0, logits.argmax(), 0)
    shaped = ((logits - logits.max()) * inverse_temperature(sampling.temperature)).double()
    if 0 < sampling.top_k < len(logits):
        shaped[logits < logits.topk(sampling.top_k).values[-1]] = -math.inf
    if sampling.top_p < 1:
        ranked, order = logits.sort(descending=True)
        short = int((shaped.softmax(0)[order].cumsum(0) < sampling.top_p).sum())
        shaped[logits < ranked[min(short, len(ranked) - 1)]] = -math.inf
    shaped[shaped.exp() < sampling.min_p] = -math.inf
    return shaped


def _gumbel(draw: Draw, logits: torch.Tensor) -> torch.Tensor:
    first, second = noise_key(draw)
    bits = _mix((_mix(torch.arange(len(logits), device=logits.device) ^ first) + second) & WORD)
    uniform = ((bits >> 1).double() + 0.5) / 2**31
    return -torch.log(-torch.log1p(-uniform))


def _mix(x: torch.Tensor) -> torch.Tensor:
    x = (x ^ x >> 16) * FIRST_MULTIPLIER & WORD
    x = (x ^ x >> 13) * SECOND_MULTIPLIER & WORD
    return x ^ x >> 16


def _score(logits: torch.Tensor, token: int, top: int) -> Score:
    logprobs = logits.double().log_softmax(0).float()
    if not top:
        return Score(float(logprobs[token]), [], [])
    likeliest = logits.sort(descending=True, stable=True).indices[:top]
    likeliest = likeliest[logprobs[likeliest].isfinite()]
    return Score(float(logprobs[token]), likeliest.tolist(), logprobs[likeliest].tolist())
