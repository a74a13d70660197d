"""Runs a recorded program for each step."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np

from shoal.worker.engine.step import Draw, Drawn, Ints, Step
from shoal.worker.kernels.cpu import attention, linear, sampler
from shoal.worker.kernels.cpu.crew import Crew
from shoal.worker.kernels.cpu.draws import DrawRecords
from shoal.worker.kernels.cpu.host import LANES, VECTOR_UNIT, round_up
from shoal.worker.kernels.cpu.packing import Packed, Packer, mapped
from shoal.worker.kernels.cpu.program import Program
from shoal.worker.kernels.cpu.records import Kind, address
from shoal.worker.kernels.drawn_tokens import fill_drawn_tokens
from shoal.worker.kernels.host_memory import free_host_memory, trim_heap
from shoal.worker.kernels.interface import PAGE_SIZE, Model
from shoal.worker.models.config import ModelConfig
from shoal.worker.models.tensors import FLOAT32, Tensor

_FIRST_CAPACITY = 256


class CpuExecutor:
    def __init__(self, backend: "CpuBackend", model: Model[Packed, Tensor], cache: Tensor) -> None:
        self._backend, self._model, self._cache = backend, model, cache
        self._config = config = backend.config
        self._program = Program(config, model, cache, _FIRST_CAPACITY)
        group = config.heads // config.kv_heads
        self._span_rows = attention.span_rows(group)
        floats = max(
            linear.SCRATCH_FLOATS,
            attention.scratch_floats(group, round_up(config.head_size, LANES)),
            sampler.scratch_floats(config.vocab_size),
        )
        self._scratch = mapped((backend.crew.threads, round_up(floats, 1024)))
        self._logit_count = 0
        self._drawn: list[int] = []

    def forward(self, step: Step) -> None:
        tokens = fill_drawn_tokens(step.tokens, self._drawn)
        tokens, positions, slots, table, chosen = (
            np.ascontiguousarray(array, np.int32)
            for array in (tokens, step.positions, step.slots, step.page_table, step.logit_rows)
        )
        sequences = np.arange(len(table), dtype=np.int32).repeat(step.starts[1:] - step.starts[:-1])
        self._check(tokens, positions, slots, table, chosen, sequences)
        if len(tokens) > self._program.capacity:
            self._program = Program(self._config, self._model, self._cache, 2 * len(tokens))
        program, alive = self._program, []
        for record, at, of in (
            (program.all_rows, positions, sequences),
            (program.logit_rows, positions[chosen], sequences[chosen]),
        ):
            spans = _spans(of, self._span_rows)
            alive.append(arrays := (tokens, at, slots, chosen, of, table, spans))
            record[0] = (len(at), *map(address, arrays), table.shape[1], len(spans) - 1, 0)
        self._run(program.forward)
        self._logit_count = len(chosen)

    def sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]:
        if len(draws) != self._logit_count:
            raise ValueError(f"{len(draws)} draws for {self._logit_count} rows of logits")
        written = DrawRecords(draws, self._config.vocab_size)
        self._program.logit_rows["draws"] = address(written.records)
        self._run(self._program.sample)
        drawn = written.results()
        self._drawn = list(drawn.tokens)
        return lambda: drawn

    def logits(self) -> Tensor:
        return self._program.logits.array[: self._logit_count, : self._config.vocab_size].copy()

    def _run(self, operations: Tensor) -> None:
        self._backend.run(operations, self._scratch)

    def _check(
        self, tokens: Ints, positions: Ints, slots: Ints, table: Ints, chosen: Ints, sequences: Ints
    ) -> None:
        """Kernels trust their indices, so a faulty step must stop here, before it can corrupt memory."""
        if not len(tokens) == len(positions) == len(slots) == len(sequences):
            raise ValueError("a step's tokens, positions, slots and starts disagree about its rows")
        gaps = (positions[1:] - positions[:-1] != 1) & (sequences[1:] == sequences[:-1])
        if gaps.any() or (chosen[1:] <= chosen[:-1]).any():
            raise ValueError("a sequence's positions must be consecutive, and logit rows must ascend")
        for name, indices, limit in (
            ("token", tokens, self._config.vocab_size),
            ("position", positions, table.shape[1] * PAGE_SIZE),
            ("slot", slots, len(self._cache) * PAGE_SIZE),
            ("page", table, len(self._cache)),
            ("logit row", chosen, len(tokens)),
        ):
            if indices.size and indices.view(np.uint32).max() >= limit:
                raise ValueError(f"a step has a {name} outside 0 to {limit - 1}")


def _spans(sequences: Ints, most_rows: int) -> Ints:
    """Cuts each sequence's rows into spans. Returns their starts, and the last one's end."""
    rows = np.arange(len(sequences) + 1, dtype=np.int32)
    opens = np.ones(len(rows), bool)
    opens[:-1] = (rows[:-1] - sequences.searchsorted(sequences)) % most_rows == 0
    return rows[opens]


class CpuBackend:
    on_gpu = False

    def __init__(self, config: ModelConfig, threads: int) -> None:
        self.config, self.crew = config, Crew(threads)
        self._page_shape = (config.layers, config.kv_heads, 2, PAGE_SIZE * round_up(config.head_size, LANES))
        self.page_bytes = math.prod(self._page_shape) * FLOAT32.itemsize
        self.description = f"cpu ({VECTOR_UNIT}, {threads} thread{'s' if threads > 1 else ''})"
        self.run: Callable[[Tensor, Tensor], None] = self.crew.run

    def free_memory(self) -> int:
        return free_host_memory()

    def store(self) -> Packer:
        return Packer()

    def executor(self, model: Model[Packed, Tensor], page_count: int) -> CpuExecutor:
        return CpuExecutor(self, model, mapped((page_count, *self._page_shape)))

    def trim(self) -> None:
        trim_heap()

    @contextmanager
    def named_ranges(self) -> Iterator[None]:
        from torch.profiler import record_function

        def run_one_by_one(program: Tensor, scratch: Tensor) -> None:
            for number, kind in enumerate(program["kind"].tolist()):
                with record_function(f"shoal::{Kind(kind).name.lower()}"):
                    self.crew.run(program[number : number + 1], scratch)

        self.run = run_one_by_one
        try:
            yield
        finally:
            self.run = self.crew.run
