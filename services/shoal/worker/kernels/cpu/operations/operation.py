"""What an operation declares, and the arguments that most operations share."""

from shoal.worker.kernels.cpu.native.jit import kernel
from shoal.worker.kernels.cpu.native.structs import Floats, Ints, Struct
from shoal.worker.kernels.cpu.native.vectors import Pointer

CHUNK_ROWS = 16


class Buffer(Struct):
    """Float32 rows, which buffers.py makes. A kernel may read and write whole vectors past `width`.

    What it reads there may be anything, and must reach no result. A source may be a view of wider rows, so a
    kernel that changes its source must keep within the width.
    """

    values: Floats
    stride: int
    width: int


class RowSet(Struct):
    """The rows that an operation covers: all of a step's, its logit rows, or its rows sorted by expert.

    Earlier operations of the same step fill it in. A span is a run of rows that are computed together: rows
    of one sequence for attention, or rows of one expert.
    """

    count: int = 0
    tokens: Ints = None
    positions: Ints = None
    last_keys: Ints = None  # the last position that each row attends to
    sequences: Ints = None  # the sequence that each row is of
    chosen: Ints = None  # for logit rows, the step's row that each one is; for experts, each span's expert
    spans: Ints = None  # span s is the rows from spans[s] to spans[s + 1]
    span_count: int = 0
    slots: Ints = None  # [cache groups, count]
    page_tables: Ints = None  # [cache groups, sequence_count, table_width]
    sequence_count: int = 0
    table_width: int = 0
    # These are the step's arrays of the same names. Only the set of all rows has types and states.
    starts: Ints = None
    has_adapters: bool = False
    adapter_slots: Ints = None
    has_token_types: bool = False
    token_types: Ints = None
    state_sources: Ints = None
    state_targets: Ints = None


class CpuOperation(Struct):
    """A subclass's fields are its arguments, and two kernels divide its work among the threads.

    `count_chunks` runs after all earlier operations of the step. `run` then computes each chunk, on any
    thread and in any order. By default a chunk is CHUNK_ROWS rows, which `chunk_rows` gives.
    """

    rows: RowSet

    def scratch_floats(self) -> int:
        """How much memory of its own a thread needs in `run`."""
        return 0

    @kernel
    def count_chunks(self) -> int:
        return -(-self.rows.count // CHUNK_ROWS)

    def run(self, chunk: int, chunks: int, scratch: Pointer) -> None:
        """Each subclass has this as a kernel."""


@kernel
def chunk_rows(rows: RowSet, chunk: int) -> range:
    return range(chunk * CHUNK_ROWS, min((chunk + 1) * CHUNK_ROWS, rows.count))


@kernel
def row_of(buffer: Buffer, row: int) -> Pointer:
    return buffer.values + row * buffer.stride
