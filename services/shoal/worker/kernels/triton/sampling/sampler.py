"""Sampling on the device: a program for each draw, which makes only the passes that the draw asks for."""

from collections.abc import Callable, Sequence

import torch
import triton.language as tl

from shoal.worker.engine.step import Draw, Drawn
from shoal.worker.kernels.triton.devices import KernelDevice
from shoal.worker.kernels.triton.jit import INFINITY, kernel, power_of_two
from shoal.worker.kernels.triton.sampling import draws, scans
from shoal.worker.kernels.triton.sampling.draws import RECORD_WORDS, RESULT_WORDS
from shoal.worker.kernels.triton.sampling.edits import edit, load_float

ROWS_AT_ONCE = 256  # This bounds the scratch memory of edits.
_LAUNCH = {"num_warps": 16, "maxnreg": 128}  # Without maxnreg, ptxas may spill to use fewer registers.


def sample(
    device: KernelDevice, logits: torch.Tensor, asked: Sequence[Draw], tick: Callable[[], None]
) -> tuple[torch.Tensor, Callable[[], Drawn]]:
    """Returns the tokens on the device, and a function that waits for everything on the host."""
    vocab_size = logits.shape[1]
    records = draws.PackedDraws(asked, vocab_size)
    tops, confident = records.tops, records.confident
    words = logits.new_empty(len(records.words), dtype=torch.int32)
    device.upload(records.words, words)
    width = RESULT_WORDS.value + 2 * max(tops.values(), default=0)
    results, lanes = words.new_zeros(len(asked), width), min(power_of_two(vocab_size), 4096)
    for first in range(0, len(asked), ROWS_AT_ONCE):
        rows = logits[first : first + ROWS_AT_ONCE]
        edited = edit(rows, words, first) if records.edited else words.view(torch.float32)
        for each in (_choose, _score) if tops or confident else (_choose,):
            tick()
            each[(len(rows),)](words, rows, edited, results, first, width, vocab_size, lanes, **_LAUNCH)
    arrived = device.download(results)
    return results[:, draws.TOKEN.value], lambda: draws.read_results(arrived(), tops, confident)


@kernel
def _store_float(word: tl.tensor, value: tl.tensor) -> None:
    tl.store(word, value.to(tl.int32, bitcast=True))


@kernel
def _choose(
    words: tl.tensor,
    logits: tl.tensor,
    edited: tl.tensor,
    results: tl.tensor,
    first: int,
    width: int,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    number, offset = first + tl.program_id(0), tl.program_id(0) * VOCAB
    record, result = words + number * RECORD_WORDS, results + number * width
    is_edited = tl.load(record + draws.EDITED) != 0
    row, infinity = (logits + offset, edited + offset, is_edited), tl.full([], INFINITY, tl.float32)
    plain_peak, peak_id = scans.likeliest_after((row[0], row[1], False), infinity, -1, VOCAB, LANES)
    peak = plain_peak
    if is_edited:
        peak, peak_id = scans.likeliest_after(row, infinity, -1, VOCAB, LANES)
    if (tl.abs(plain_peak) == INFINITY) | (tl.abs(peak) == INFINITY):
        tl.store(result + draws.TOKEN, -1)
        return

    token = tl.load(record + draws.GIVEN)
    inverse_temperature = load_float(record + draws.INVERSE_TEMPERATURE)
    floor = -infinity
    if inverse_temperature > 0:
        top_k, top_p = tl.load(record + draws.TOP_K), load_float(record + draws.TOP_P)
        if top_k > 0:
            floor = scans.floor_for(row, (peak, 0.0 * peak, floor, -infinity), top_k, VOCAB, LANES)
        if top_p < 1:
            rule = (peak, inverse_temperature, floor, -infinity)
            wanted = top_p * scans.total_weight(row, rule, VOCAB, LANES)
            floor = scans.floor_for(row, rule, wanted, VOCAB, LANES)
        if token < 0:
            rule = (peak, inverse_temperature, floor, load_float(record + draws.LOG_MIN_P))
            token = scans.draw(row, rule, record + draws.KEY, VOCAB, LANES)
    tl.store(result + draws.TOKEN, tl.where(token < 0, peak_id, token))
    tl.store(result + draws.PEAK_ID, peak_id)
    _store_float(result + draws.PLAIN_PEAK, plain_peak)
    _store_float(result + draws.PEAK, peak)
    _store_float(result + draws.FLOOR, floor)


@kernel
def _score(
    words: tl.tensor,
    logits: tl.tensor,
    edited: tl.tensor,
    results: tl.tensor,
    first: int,
    width: int,
    VOCAB: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """Confidences and log-probabilities, from what `_choose` left in the results."""
    number, offset = first + tl.program_id(0), tl.program_id(0) * VOCAB
    result, record = results + number * width, words + number * RECORD_WORDS
    token, top = tl.load(result + draws.TOKEN), tl.load(record + draws.TOP)
    if token < 0:
        return
    peak = load_float(result + draws.PLAIN_PEAK)
    inverse_temperature = load_float(record + draws.INVERSE_TEMPERATURE)
    infinity = tl.full([], INFINITY, tl.float32)
    scaling = tl.where(inverse_temperature > 0, inverse_temperature, 1)
    if tl.load(record + draws.CONFIDENT) != 0:
        plain, tempered = (logits + offset, edited + offset, False), (peak, scaling, -infinity, -infinity)
        weight = tl.exp(scans.shaped(scans.read(plain, token, VOCAB), tempered))
        _store_float(result + draws.CONFIDENCE, weight / scans.total_weight(plain, tempered, VOCAB, LANES))
    if top < 0:
        return

    as_sampled = tl.load(record + draws.AS_SAMPLED) != 0
    row = (logits + offset, edited + offset, as_sampled & (tl.load(record + draws.EDITED) != 0))
    rule = (
        tl.where(as_sampled, load_float(result + draws.PEAK), peak),
        tl.where(as_sampled, scaling, 1),
        tl.where(as_sampled, load_float(result + draws.FLOOR), -infinity),
        tl.where(as_sampled, load_float(record + draws.LOG_MIN_P), -infinity),
    )
    # As sampled, a greedy draw gives all the weight to one token, even among equals.
    greedy, peak_id = as_sampled & (inverse_temperature == 0), tl.load(result + draws.PEAK_ID)
    log_total = tl.where(greedy, 0, tl.log(scans.total_weight(row, rule, VOCAB, LANES)))
    logprob = scans.shaped(scans.read(row, token, VOCAB), rule) - log_total
    _store_float(result + draws.LOGPROB, tl.where(greedy & (token != peak_id), -infinity, logprob))
    logit, token = infinity, -1
    for rank in range(top):
        logit, token = scans.likeliest_after(row, logit, token, VOCAB, LANES)
        logprob = tl.where(greedy & (rank > 0), -infinity, scans.shaped(logit, rule) - log_total)
        tl.store(result + RESULT_WORDS + 2 * rank, token)
        _store_float(result + RESULT_WORDS + 2 * rank + 1, logprob)
