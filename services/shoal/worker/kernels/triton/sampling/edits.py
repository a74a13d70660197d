"""Bias, penalties, bans and masks. A ban is a bias of minus infinity."""

import torch
import triton.language as tl

from shoal.worker.kernels import noise
from shoal.worker.kernels.triton.jit import INFINITY, ceil_div, kernel
from shoal.worker.kernels.triton.sampling import draws
from shoal.worker.kernels.triton.sampling.draws import RECORD_WORDS

_LARGEST = tl.constexpr(noise.LARGEST)
_TOKENS = 2048  # for each program


def edit(logits: torch.Tensor, words: torch.Tensor, first: int) -> torch.Tensor:
    """The logits of the draws from `first` on, in float32. Only those that have edits are written."""
    count, vocab_size = logits.shape
    edited = torch.zeros_like(logits, dtype=torch.float32)
    marks = torch.zeros_like(logits, dtype=torch.int32)
    _scatter[(count,)](words, edited, marks, first, vocab_size, 512)
    _apply[(count, ceil_div(vocab_size, _TOKENS))](words, logits, edited, marks, first, vocab_size, _TOKENS)
    return edited


@kernel
def load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@kernel
def _scatter(
    words: tl.tensor, biases: tl.tensor, marks: tl.tensor, first: int, VOCAB: tl.constexpr, EACH: tl.constexpr
) -> None:
    """A token's mark is twice its count in the output, and 1 more if it is in the prompt."""
    record, row = words + (first + tl.program_id(0)) * RECORD_WORDS, tl.program_id(0) * VOCAB
    entries, length = words + tl.load(record + draws.BIASES), tl.load(record + draws.BIASES + 1)
    for start in range(0, length, 2 * EACH):
        at = start + 2 * tl.arange(0, EACH)
        token = tl.load(entries + at, at < length, -1)
        bias = tl.load(entries + at + 1, at < length, 0).to(tl.float32, bitcast=True)
        tl.atomic_add(biases + row + token, bias, (token >= 0) & (token < VOCAB), sem="relaxed")
    history, length = words + tl.load(record + draws.HISTORY), tl.load(record + draws.HISTORY + 1)
    prompt_length = tl.load(record + draws.PROMPT_LENGTH)
    for start in range(0, length, EACH):
        at = start + tl.arange(0, EACH)
        token = tl.load(history + at, at < length, -1)
        known = (token >= 0) & (token < VOCAB)
        tl.atomic_or(marks + row + token, 1, known & (at < prompt_length), sem="relaxed")
        tl.atomic_add(marks + row + token, 2, known & (at >= prompt_length), sem="relaxed")


@kernel
def _apply(
    words: tl.tensor,
    logits: tl.tensor,
    edited: tl.tensor,
    marks: tl.tensor,
    first: int,
    VOCAB: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    """`edited` holds the biases on entry."""
    record = words + (first + tl.program_id(0)) * RECORD_WORDS
    if tl.load(record + draws.EDITED) == 0:
        return
    ids = tl.program_id(1) * EACH + tl.arange(0, EACH)
    at, inside = tl.program_id(0) * VOCAB + ids, ids < VOCAB
    x = tl.load(logits + at, inside, 0).to(tl.float32) + tl.load(edited + at, inside, 0)
    mark, repetition = tl.load(marks + at, inside, 0), load_float(record + draws.REPETITION)
    x = tl.where(mark == 0, x, tl.where(x > 0, x / repetition, x * repetition))
    penalty = (mark >> 1) * load_float(record + draws.FREQUENCY) + load_float(record + draws.PRESENCE)
    x = tl.minimum(tl.where(mark > 1, x - penalty, x), _LARGEST)
    mask, length = words + tl.load(record + draws.MASK), tl.load(record + draws.MASK + 1)
    bits = tl.load(mask + ids // 32, ids // 32 < length, 0) >> ids % 32
    tl.store(edited + at, tl.where((length < 0) | (bits & 1 == 1), x, -INFINITY), inside)
