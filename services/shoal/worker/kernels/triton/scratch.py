"""An upper bound on the memory that steps need, beside the weights and the cache.

A row's temporary values are counted in the model's type. A float32 or an int32 counts as two.
"""

from typing import Any, NamedTuple

from shoal.models.spec import DeltaNet, Mixer, Mixture, Mlp, ModelSpec, ShortConvolution
from shoal.worker.kernels.adapters import AdapterRoom
from shoal.worker.kernels.reference.weights import DECODING_BYTES
from shoal.worker.kernels.triton.adapters.matrix_slots import list_layouts, slot_bytes
from shoal.worker.kernels.triton.adapters.plan import MOST_SPLITS
from shoal.worker.kernels.triton.adapters.stack_slots import StackLayout, stack_bytes
from shoal.worker.kernels.triton.attention.merge import partial_bytes
from shoal.worker.kernels.triton.recordings import list_recordings
from shoal.worker.kernels.triton.sampling.sampler import ROWS_AT_ONCE

_FLOAT32_BYTES = 4
_DRIVER_BYTES_PER_LAYER = 4 << 20  # an allowance for the driver's own records of all the graphs
# torch's allocator rounds up each layer's cache, and keeps small tensors in pieces of their own.
_ROUNDING_BYTES_PER_LAYER, _SMALL_TENSOR_BYTES = 4 << 20, 96 << 20


class Scratch(NamedTuple):
    """In bytes."""

    step: int  # for the largest step outside a graph, with its sampling
    graphs: int  # for the pool that all graphs share
    kept: int  # from step to step


def plan_scratch(
    spec: ModelSpec, most_rows: int, itemsize: int, graphs: bool, ranks: int, programs: int
) -> Scratch:
    """`programs` is how many small programs keep the device busy."""
    row, logit_row = values_per_row(spec) * itemsize, spec.output_size * itemsize
    # Gathering the ranks' logits takes two more copies, and a third to cut off any padding.
    copies = 1 if ranks == 1 else 3 + bool(spec.output_size % ranks)

    def forward_pass(rows: int, logit_rows: int) -> int:
        # Any update may bring quantized weights, which a large step decodes a slice at a time. A small step
        # keeps the sums of its split products in the same room.
        return rows * row + logit_rows * copies * logit_row + DECODING_BYTES

    recordings = list_recordings(most_rows) if graphs else []
    edits = 0 if spec.pooling else 2 * min(most_rows, ROWS_AT_ONCE) * spec.vocab_size * _FLOAT32_BYTES
    graph_output = max((each.logit_rows for each in recordings), default=1) * logit_row
    per_layer = _ROUNDING_BYTES_PER_LAYER + _DRIVER_BYTES_PER_LAYER * graphs
    allowances = per_layer * len(spec.layers) + _SMALL_TENSOR_BYTES
    return Scratch(
        step=forward_pass(most_rows, most_rows) + edits,
        graphs=max((forward_pass(each.rows, each.logit_rows) for each in recordings), default=0),
        kept=graph_output + partial_bytes(programs) + _stacked_biases(spec) * itemsize + allowances,
    )


def plan_adapter_scratch(
    spec: ModelSpec, room: AdapterRoom[Any] | None, most_rows: int, itemsize: int, graphs: bool
) -> Scratch:
    """What slots for adapters add. A gated product's updates take the room of unfused gates and ups."""
    if room is None or not room.slots:
        return Scratch(0, 0, 0)
    rank = max((each.most_total_rank for each in list_layouts(room, itemsize)), default=0)
    shrunk_row = (MOST_SPLITS * rank + _pair_words(spec, room, itemsize)) * _FLOAT32_BYTES
    # Each graph is recorded again with adapters, and then has about twice the kernels.
    more_graphs = 2 * _DRIVER_BYTES_PER_LAYER * len(spec.layers) * graphs
    return Scratch(
        step=most_rows * shrunk_row,
        graphs=list_recordings(most_rows)[-1].rows * shrunk_row * graphs,
        kept=slot_bytes(room, itemsize) + stack_bytes(room, itemsize) + more_graphs,
    )


def _pair_words(spec: ModelSpec, room: AdapterRoom[Any], itemsize: int) -> int:
    """For each of a row's experts or heads: its shrunk values, its expert and whether it is updated."""
    mixtures = [each.feed_forward for each in spec.layers if isinstance(each.feed_forward, Mixture)]
    heads = [each.heads for each in spec.attentions.values() if each.latent]
    pairs = max([each.chosen for each in mixtures] + heads, default=0)
    return pairs * max((StackLayout.of(each, itemsize).most_rank + 2 for each in room.stacks), default=0)


def _stacked_biases(spec: ModelSpec) -> int:
    """A layer's first step copies its experts' biases into one array."""
    mixtures = [each.feed_forward for each in spec.layers if isinstance(each.feed_forward, Mixture)]
    return sum(each.count * (2 * each.mlp_size + spec.hidden_size) for each in mixtures if each.linear_biases)


def values_per_row(spec: ModelSpec) -> int:
    """The most that one row has at once, before the logits."""
    layer = max(
        _mixer(each.mixer) + _feed_forward(each.feed_forward, spec.hidden_size) for each in spec.layers
    )
    # The inputs of all layers are a table's row, plus a projection and its norm.
    layer_inputs = 3 * len(spec.layers) * spec.layer_inputs.size if spec.layer_inputs else 0
    return 5 * spec.hidden_size + layer + layer_inputs


def _mixer(mixer: Mixer) -> int:
    if isinstance(mixer, DeltaNet | ShortConvolution):
        # Each row may be a sequence, whose history is copied in float32.
        history = 2 * (mixer.convolution_width - 1) * mixer.channels
        if isinstance(mixer, ShortConvolution):
            return history + 7 * mixer.channels
        # Q, K and V come before and after the convolution, and Q and K again in float32. The output is
        # narrowed, normed and gated.
        keys, values = mixer.key_heads * mixer.key_size, mixer.value_heads * mixer.value_size
        return history + 2 * mixer.channels + 4 * keys + 6 * (values + mixer.value_heads)
    queries = mixer.heads * mixer.head_size
    if latent := mixer.latent:
        compressed = 2 * (mixer.head_size + (latent.query_rank or 0))
        return (
            compressed + 3 * queries + mixer.heads * (latent.key_size + latent.rope_size + latent.value_size)
        )
    return (9 if mixer.output_gate else 5) * queries


def _feed_forward(feed_forward: Mlp | Mixture, hidden_size: int) -> int:
    if isinstance(feed_forward, Mlp):
        return 3 * feed_forward.size
    # Experts whose gates and ups differ in form write both, and only then gate them. With FP8 weights, the
    # second product has a rounded copy of its rows beside its results.
    size = feed_forward.mlp_size
    routed = feed_forward.chosen * (size + max(2 * size, size + hidden_size) + 2)
    routing = 4 * feed_forward.count  # a logit for each expert, and a place in its list
    shared = feed_forward.shared_mlp
    return routed + routing + (3 * shared.size if shared else 0) + 4 * hidden_size * feed_forward.own_norms
