"""The recurrent kernels, on packed steps. kernels/test_recurrent.py compares them with their definitions."""

import numpy as np
import pytest
import torch

from shoal.models.spec import DeltaNet, Norm
from shoal.models.weights import ConvolutionWeights, DecayWeights
from shoal.worker.engine.step import NO_STATE
from shoal.worker.kernels.triton import layout
from shoal.worker.kernels.triton.options import KernelOptions
from shoal.worker.kernels.triton.recurrent import delta_rule
from shoal.worker.kernels.triton.recurrent.convolution import convolve
from tests.worker.models.driving import step_of

SPEC = DeltaNet(
    key_heads=1, value_heads=1, key_size=8, value_size=12, convolution_width=4, norm=Norm(epsilon=1)
)
PADDED = layout.StepShape(cache_groups=1, rows=16, logit_rows=1, runs=16)
OPTIONS = KernelOptions(deterministic=True)
UNWRITTEN = 123.0


class Mixer:
    def __init__(self, place, slots):
        chance = torch.Generator().manual_seed(0)
        self.inputs, taps, rates = (
            torch.randn(shape, generator=chance).to(place)
            for shape in [(PADDED.rows, SPEC.channels + 2), (4, SPEC.channels), (1,)]
        )
        self.convolution, self.decay = (
            ConvolutionWeights(taps, None, True),
            DecayWeights(-rates.exp() / 9, rates),
        )
        self.histories = taps.new_empty(slots, 3, SPEC.channels)
        self.memories = taps.new_empty(slots, 1, SPEC.key_size, SPEC.value_size)

    def run(self, *feeds):
        """A feed is a range of the inputs, the slot that it starts from, and the slots to write, by input."""
        rows, starts = (
            [at for span, _, _ in feeds for at in span],
            np.cumsum([0, *(len(each[0]) for each in feeds)]),
        )
        sources = [source for _, source, _ in feeds]
        targets = [slots.get(at, NO_STATE) for span, _, slots in feeds for at in span]
        step = step_of(rows, rows, [rows], starts, [[[0]]], [], sources, targets)
        x = torch.full_like(self.inputs, torch.nan)
        x[: len(rows)] = self.inputs[rows]
        return np.split(self.launch(x, layout.pack(step, [], PADDED)), starts[1:])[:-1]

    @np.errstate(all="ignore")
    def launch(self, x, words):
        step = layout.unpack(torch.from_numpy(words).to(x.device), PADDED)
        qkv = convolve(x[:, :-2], self.convolution, self.histories, step, OPTIONS)
        out = delta_rule.delta_rule(qkv, x[:, -2:], SPEC, self.decay, self.memories, step, OPTIONS)
        return out.cpu().numpy()

    def written_slots(self):
        return [
            (each != UNWRITTEN).flatten(1).any(1).nonzero().flatten().tolist()
            for each in (self.histories, self.memories)
        ]


@pytest.fixture
def mixer(place):
    made = Mixer(place, slots=4)
    made.histories.fill_(UNWRITTEN)
    made.memories.fill_(UNWRITTEN)
    return made


def test_padding_writes_no_slot(mixer):
    mixer.launch(mixer.inputs, np.zeros_like(layout.blank(PADDED)))  # Graphs are recorded on zeros.
    assert mixer.written_slots() == [[], []]
    mixer.run((range(1), NO_STATE, {}), (range(2), NO_STATE, {0: 2}))
    assert mixer.written_slots() == [[2], [2]]


def test_chunks_change_no_bit_when_programs_share_a_head_and_take_several_sequences(mixer, monkeypatch):
    monkeypatch.setattr(delta_rule, "_STATE_VALUES", 64)
    monkeypatch.setattr(delta_rule, "_RUNS_AT_ONCE", 2)
    (whole,) = mixer.run((range(7), NO_STATE, {1: 1, 3: 3}))
    assert np.abs(whole).min() > 0
    feeds = (range(4, 5), 3, {4: 3}), (range(1), NO_STATE, {0: 0}), (range(2, 6), 1, {2: 1, 5: 2})
    later = (range(1, 2), 0, {}), (range(3, 4), 1, {}), (range(6, 7), 2, {}), (range(5, 7), 3, {})
    for (span, _, _), rows in zip(feeds + later, mixer.run(*feeds) + mixer.run(*later), strict=True):
        np.testing.assert_array_equal(rows, whole[span])


@pytest.mark.gpu
def test_a_slot_may_start_beyond_2_to_the_31_values(place):
    """It asks for 18 GB, but a host backs only the pages that are written."""
    last = 2**31 // (3 * SPEC.channels) + 1
    mixer = Mixer(place, slots=last + 1)
    (whole,) = mixer.run((range(5), NO_STATE, {2: last, 3: 0}))
    np.testing.assert_array_equal(mixer.run((range(3, 4), last, {3: last}))[0], whole[3:4])
    for states in (mixer.histories, mixer.memories):
        assert torch.equal(states[last], states[0])
