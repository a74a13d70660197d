"""The gated delta rule, which is the recurrence of Gated DeltaNet.

A head's state S is [key size, value size], and each token does this:

    S = decay * S
    S = S + outer(k, strength * (v - k @ S))
    output = q @ S

The tokens go one by one, with the same instructions for each, so the result does not depend on how a prompt
is cut into steps. The chunked form of the rule would use tensor cores, but would lose that.

Only the three lines above are sequential, so a first kernel does the rest for all rows at once. No column of
S depends on another. So a program is one warp that keeps a few columns in its registers, and one sequence
of 32 heads of 128 by 128 gives 512 programs: about one for each of an H100's warp schedulers.
"""

import torch
import triton.language as tl

from shoal.models.spec import DELTA_NET_EPSILON, DeltaNet
from shoal.models.weights import DecayWeights
from shoal.worker.kernels.triton.jit import ceil_div, kernel, power_of_two, row_stride
from shoal.worker.kernels.triton.layout import PackedStep
from shoal.worker.kernels.triton.options import KernelOptions
from shoal.worker.kernels.triton.recurrent.runs import RUN_WORDS, load_run

_VALUES = 1024  # for each program of the first kernel
_STATE_VALUES = 1024  # for each warp. With keys of 128, that is 8 columns, or one sector of memory in a row.
# A recording has room for as many runs as rows, and even a program with no work takes time to launch. So
# there are programs for only this many runs, which is more than a card holds at once, and each takes several.
_RUNS_AT_ONCE = 32
_EPSILON = tl.constexpr(DELTA_NET_EPSILON)


def delta_rule(
    qkv: torch.Tensor,
    controls: torch.Tensor,
    spec: DeltaNet,
    decay: DecayWeights[torch.Tensor],
    states: torch.Tensor,
    step: PackedStep[torch.Tensor],
    options: KernelOptions,
) -> torch.Tensor:
    """`states` is [slots, value heads, key size, value size]. A padding row's output is left unwritten."""
    count, key_width = len(qkv), spec.key_heads * spec.key_size
    queries_keys, gates = states.new_empty(count, 2 * key_width), states.new_empty(count, spec.value_heads, 2)
    sizes, width = (spec.key_heads, spec.group_size, spec.key_size), power_of_two(spec.key_size)
    items, each = count * spec.key_heads, max(1, _VALUES // width)
    inputs = (qkv, controls, decay.rates, decay.bias)
    # The compiler might fuse a multiplication with an addition in only some copies of an unrolled loop.
    fusion = {"enable_fp_fusion": not options.deterministic}
    _prepare[(ceil_div(items, each),)](
        *inputs,
        queries_keys,
        gates,
        items,
        row_stride(qkv),
        row_stride(controls),
        *sizes,
        width,
        each,
        **fusion,
    )

    out = qkv.new_empty(count, spec.value_heads * spec.value_size)
    columns = min(power_of_two(spec.value_size), max(1, _STATE_VALUES // width))
    run_count = len(step.runs) // RUN_WORDS.value
    tensors = (queries_keys, qkv[:, 2 * key_width :], gates, step.runs, step.state_targets, states, out)
    _recur[(spec.value_heads * ceil_div(spec.value_size, columns), min(run_count, _RUNS_AT_ONCE))](
        *tensors, run_count, row_stride(qkv), *sizes, spec.value_size, width, columns, num_warps=1, **fusion
    )
    return out


@kernel
def _prepare(
    qkv: tl.tensor,
    controls: tl.tensor,
    decay_rates: tl.tensor,
    decay_bias: tl.tensor,
    queries_keys: tl.tensor,
    gates: tl.tensor,
    count: int,
    QKV_STRIDE: tl.constexpr,
    CONTROLS_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    EACH: tl.constexpr,
) -> None:
    """Takes EACH key heads. Normalises their Q and K, and finds their value heads' decays and strengths."""
    items = tl.program_id(0).to(tl.int64) * EACH + tl.arange(0, EACH)[:, None]
    row, key_head, dimensions = items // KEY_HEADS, items % KEY_HEADS, tl.arange(0, WIDTH)[None, :]
    real = items < count
    for part in tl.static_range(2):
        at, inside = (part * KEY_HEADS + key_head) * KEY_SIZE + dimensions, real & (dimensions < KEY_SIZE)
        x = tl.load(qkv + row * QKV_STRIDE + at, inside, 0).to(tl.float32)
        x *= tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + _EPSILON) * (KEY_SIZE**-0.5 if part == 0 else 1)
        tl.store(queries_keys + row * 2 * KEY_HEADS * KEY_SIZE + at, x, inside)
    for member in tl.static_range(GROUP):
        head, gate = key_head * GROUP + member, gates + (items * GROUP + member) * 2
        control = controls + row * CONTROLS_STRIDE + head
        interval = tl.load(control + KEY_HEADS * GROUP, real, 0).to(tl.float32) + tl.load(decay_bias + head)
        tl.store(gate, tl.exp(tl.load(decay_rates + head) * _softplus(interval)), real)
        tl.store(gate + 1, 1 / (1 + tl.exp(-tl.load(control, real, 0).to(tl.float32))), real)


@kernel
def _softplus(x: tl.tensor) -> tl.tensor:
    """log(1 + exp(x)). A head with a long memory has a small exp(x), which adding 1 would round away."""
    small = tl.exp(-tl.abs(x))
    series = small * (1 - small * (1 / 2 - small * (1 / 3 - small / 4)))
    return tl.where(x < 0, 0, x) + tl.where(small < 1 / 32, series, tl.log(1 + small))


@kernel
def _recur(
    queries_keys: tl.tensor,
    values: tl.tensor,
    gates: tl.tensor,
    runs: tl.tensor,
    targets: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    run_count: int,
    ROW_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    KEY_SIZE: tl.constexpr,
    VALUE_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """No other program touches this one's columns, so it may write the slot that it has read."""
    ACROSS: tl.constexpr = (VALUE_SIZE + COLUMNS - 1) // COLUMNS
    HEADS: tl.constexpr = KEY_HEADS * GROUP
    SLOT_SIZE: tl.constexpr = HEADS * KEY_SIZE * VALUE_SIZE
    head, dimensions = tl.program_id(0) // ACROSS, tl.arange(0, WIDTH)
    columns = tl.program_id(0) % ACROSS * COLUMNS + tl.arange(0, COLUMNS)
    is_key, is_value = dimensions < KEY_SIZE, columns < VALUE_SIZE
    tile = (head * KEY_SIZE + dimensions[:, None]) * VALUE_SIZE + columns[None, :]
    inside = is_key[:, None] & is_value[None, :]
    # These point to the program's part of row 0.
    queries = queries_keys + head // GROUP * KEY_SIZE + dimensions
    keys, decays, strengths = queries + KEY_HEADS * KEY_SIZE, gates + head * 2, gates + head * 2 + 1
    values, out = values + head * VALUE_SIZE + columns, out + head * VALUE_SIZE + columns

    run = tl.program_id(1)
    while tl.load(runs + run * RUN_WORDS + 1, run < run_count, 0) > 0:  # Padding runs come last.
        first, length, source = load_run(runs, run)
        state = tl.load(states + source * SLOT_SIZE + tile, inside & (source >= 0), 0)
        # The stages fetch later rows while this one is computed.
        for number in tl.range(length, num_stages=4):
            row = first + number
            head_at, gate_at = row * (2 * KEY_HEADS * KEY_SIZE), row * (2 * HEADS)
            q, k = tl.load(queries + head_at, is_key, 0)[:, None], tl.load(keys + head_at, is_key, 0)[:, None]
            v = tl.load(values + row * ROW_STRIDE, is_value, 0).to(tl.float32)
            target = tl.load(targets + row)

            state *= tl.load(decays + gate_at)
            state += k * (tl.load(strengths + gate_at) * (v - tl.sum(state * k, 0)))[None, :]
            tl.store(out + row * (HEADS * VALUE_SIZE), tl.sum(state * q, 0), is_value)
            if target >= 0:
                tl.store(states + target.to(tl.int64) * SLOT_SIZE + tile, state, inside)
        run += tl.num_programs(1)
