"""The memory of the state slots.

A slot holds each recurrent layer's history, and then its memory if it has one. The history is the
convolution's last inputs, oldest first: [convolution_width - 1, padded channels]. DeltaNet's memory is
[value_heads, strips, key_size, STRIP], so that a strip of one head's value columns lies together.
"""

from shoal.models.spec import DeltaNet, ModelSpec, Recurrent
from shoal.worker.kernels.cpu.native.host import LANES, round_up
from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.mapping import mapped
from shoal.worker.kernels.cpu.native.structs import Floats, Struct
from shoal.worker.kernels.cpu.native.vectors import Pointer

# Value columns do not affect each other. A strip of a published model is 16 KB, which fits any L1 cache.
STRIP = 2 * LANES
_FLOAT_BYTES = 4


class StatePart(Struct):
    """One layer's history or memory, in every slot."""

    start: Floats  # in slot 0
    slot_floats: int


class StateSlots:
    def __init__(self, spec: ModelSpec, count: int) -> None:
        self.count = max(1, count) if spec.recurrent else 0  # Kernels take 0 for a model without state.
        self.histories: dict[int, StatePart] = {}
        self.memories: dict[int, StatePart] = {}
        slot_floats = state_bytes(spec) // _FLOAT_BYTES
        unused = mapped((self.count * slot_floats,))
        for number, mixer in spec.recurrent.items():
            for parts, size in (
                (self.histories, _history_floats(mixer)),
                (self.memories, _memory_floats(mixer)),
            ):
                parts[number], unused = StatePart(start=unused, slot_floats=slot_floats), unused[size:]


def state_bytes(spec: ModelSpec) -> int:
    return (
        sum(_history_floats(each) + _memory_floats(each) for each in spec.recurrent.values()) * _FLOAT_BYTES
    )


@kernel
def part_in_slot(part: StatePart, slot: int) -> Pointer:
    return part.start + slot * part.slot_floats


def _history_floats(mixer: Recurrent) -> int:
    return (mixer.convolution_width - 1) * round_up(mixer.channels, LANES)


def _memory_floats(mixer: Recurrent) -> int:
    if not isinstance(mixer, DeltaNet):
        return 0
    return mixer.value_heads * mixer.key_size * round_up(mixer.value_size, STRIP)
