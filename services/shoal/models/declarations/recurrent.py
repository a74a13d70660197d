"""The parameters of the mixers that keep a recurrent state."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from shoal.models.declarations.declarer import Declarer
from shoal.models.parameters import Role, Section, Selection
from shoal.models.spec import DeltaNet, ShortConvolution
from shoal.models.weights import (
    ConvolutionWeights,
    DecayWeights,
    DeltaNetWeights,
    Matrix,
    ShortConvolutionWeights,
    Vector,
)


def declare_delta_net(here: Declarer[Matrix, Vector], spec: DeltaNet) -> DeltaNetWeights[Matrix, Vector]:
    """Ranks divide the key heads, and each key head's value heads go with it."""
    names, hidden = here.names, here.spec.hidden_size
    keys, heads = Section(spec.key_heads, spec.key_size), Section(spec.key_heads, spec.group_size)
    values = Section(spec.key_heads, spec.group_size * spec.value_size)
    if len(names.delta_inputs) == 1:
        inputs = _stored_by_key_head(here, names.delta_inputs[0], [keys, keys, values, values], Role.OTHER)
    else:
        qkv = here.split_by_outputs(names.delta_inputs[0], [keys, keys, values], hidden)
        inputs = here.matrix([qkv, here.split_by_outputs(names.delta_inputs[1], [values], hidden)])
    if len(names.delta_controls) == 1:
        controls = _stored_by_key_head(here, names.delta_controls[0], [heads, heads], Role.UNROUNDED)
    else:
        controls = here.matrix(here.from_hidden(names.delta_controls, [heads, heads]), role=Role.UNROUNDED)
    return DeltaNetWeights(
        spec=spec,
        inputs=inputs,
        controls=controls,
        convolution=_convolution(here, [keys, keys, values], spec.convolution_width, biased=False, silu=True),
        decay=DecayWeights(
            here.split_vector(names.log_decay_rates, [heads], prepare=lambda logs: -np.exp(logs)),
            here.split_vector(names.decay_bias, [heads]),
        ),
        norm=here.norm(names.delta_norm, spec.norm, spec.value_size),
        output=here.to_hidden(names.recurrent_output, values),
    )


def declare_short_convolution(
    here: Declarer[Matrix, Vector], spec: ShortConvolution
) -> ShortConvolutionWeights[Matrix, Vector]:
    names, channels = here.names, Section(spec.channels)
    return ShortConvolutionWeights(
        spec=spec,
        inputs=here.matrix(here.from_hidden([names.convolution_inputs], [channels] * 3, spec.bias)),
        convolution=_convolution(here, [channels], spec.convolution_width, spec.bias, silu=False),
        output=here.to_hidden(names.recurrent_output, channels, spec.bias),
    )


def _stored_by_key_head(
    here: Declarer[Matrix, Vector], name: str, sections: Sequence[Section], role: Role
) -> Matrix:
    """A matrix of these sections, whose file has all the rows of one key head together."""
    sizes = [section.unit_size for section in sections]
    stored = Section(sections[0].units, sum(sizes))
    rows = [stored.rows(range(end - size, end)) for size, end in zip(sizes, accumulate(sizes), strict=True)]
    return here.matrix(
        here.from_hidden([name], [stored]), role=role, selections=[Selection(0, np.concatenate(rows))]
    )


def _convolution(
    here: Declarer[Matrix, Vector], channels: Sequence[Section], width: int, biased: bool, silu: bool
) -> ConvolutionWeights[Vector]:
    name = here.names.convolution
    taps = here.split_vector(f"{name}.weight", channels, (1, width), lambda stored: stored[:, 0].T.copy())
    return ConvolutionWeights(taps, here.split_vector(f"{name}.bias", channels) if biased else None, silu)
