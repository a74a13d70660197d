"""Runs a recorded program for each step."""

import re
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any

import numpy as np

from shoal.checkpoint.tensors import Tensor
from shoal.models.spec import ModelSpec
from shoal.process.heap import trim_heap
from shoal.worker.engine.step import Draw, Drawn, Step
from shoal.worker.host.free_memory import free_host_memory
from shoal.worker.kernels.adapters import AdapterRoom, AdapterUpdates, StackUpdates
from shoal.worker.kernels.backend import ForwardPass
from shoal.worker.kernels.cache_types import CacheType
from shoal.worker.kernels.cpu.adapters import AdapterSlots
from shoal.worker.kernels.cpu.cache import allocate_cache, page_bytes
from shoal.worker.kernels.cpu.draws import DrawRecords
from shoal.worker.kernels.cpu.native.host import VECTOR_UNIT
from shoal.worker.kernels.cpu.operations import step_layout
from shoal.worker.kernels.cpu.operations.operation import CpuOperation
from shoal.worker.kernels.cpu.operations.whole_attention import attends_in_place
from shoal.worker.kernels.cpu.program import Capacity, Program
from shoal.worker.kernels.cpu.stacked_adapters import StackSlots
from shoal.worker.kernels.cpu.states import StateSlots, state_bytes
from shoal.worker.kernels.cpu.thread_pool import ThreadPool
from shoal.worker.kernels.cpu.weights import CpuMatrix, Packer
from shoal.worker.kernels.drawn_tokens import fill_drawn_tokens
from shoal.worker.kernels.page_tables import HostPageTables

_FIRST_CAPACITY = Capacity(rows=256, inbox=1 << 16)


class CpuExecutor:
    def __init__(
        self,
        spec: ModelSpec,
        pool: ThreadPool,
        model: ForwardPass[CpuMatrix, Tensor],
        page_counts: Sequence[int],
        state_count: int,
        cache_type: CacheType,
        adapters: AdapterRoom[CpuMatrix] | None,
    ) -> None:
        self._spec, self._pool, self._page_tables = spec, pool, HostPageTables(len(page_counts))
        self._has_states = bool(spec.recurrent)
        self._adapters, self._stacks = AdapterSlots(adapters), StackSlots(adapters)
        caches, states = allocate_cache(spec, page_counts, cache_type), StateSlots(spec, state_count)
        self._record = partial(Program, spec, model, caches, page_counts, states, pool.threads)
        self._start_program(_FIRST_CAPACITY, with_adapters=False)
        self._logit_count = 0
        self._drawn: list[int] = []

    def forward(self, step: Step) -> None:
        page_tables = self._page_tables.update(step)
        (rows, inbox), needed = self._program.capacity, step_layout.inbox_size(step, page_tables)
        if len(step.tokens) > rows or needed > inbox:
            larger = Capacity(max(rows, 2 * len(step.tokens)), max(inbox, 2 * needed))
            self._start_program(larger, self._program.has_adapters)
        if len(step.adapter_slots) and not self._program.has_adapters:  # Until now, they have cost nothing.
            self._start_program(self._program.capacity, with_adapters=True)
        self._logit_count, program = 0, self._program
        tokens = fill_drawn_tokens(step.tokens, self._drawn)
        step_layout.post(step, tokens, page_tables, program.inbox, self._has_states)
        self._pool.run(program.forward)
        step_layout.raise_any_fault(program.inbox)
        self._logit_count = len(step.logit_rows)

    def sample(self, draws: Sequence[Draw]) -> Callable[[], Drawn]:
        if len(draws) != self._logit_count:
            raise ValueError(f"{len(draws)} draws for {self._logit_count} rows of logits")
        written = DrawRecords(draws, self._program.draws, self._spec.vocab_size)
        self._pool.run(self._program.sample)
        drawn = written.results()
        self._drawn = list(drawn.tokens)
        return lambda: drawn

    def logits(self) -> Tensor:
        return np.array(self._program.logits.values[: self._logit_count, : self._program.logits.width])

    def load_adapter(self, slot: int, updates: AdapterUpdates, stacked: StackUpdates = ()) -> None:
        self._adapters.load(slot, updates)
        self._stacks.load(slot, stacked)

    def _start_program(self, capacity: Capacity, with_adapters: bool) -> None:
        slots = (self._adapters, self._stacks) if with_adapters else (None, None)
        self._program = program = self._record(capacity, *slots)
        self._pool.reserve_scratch(max(program.forward.scratch_floats, program.sample.scratch_floats))


class CpuBackend:
    on_gpu = overlaps = False
    weight_itemsize: int | None = None

    def __init__(self, spec: ModelSpec, threads: int, cache_type: CacheType | None = None) -> None:
        self._spec, self._threads = spec, threads
        self._cache_type = CacheType.FLOAT32 if cache_type is None else cache_type
        self.page_bytes: Sequence[int] = page_bytes(spec, self._cache_type)
        self.state_bytes = state_bytes(spec)
        cache = "" if attends_in_place(spec) else self._cache_type.remark(usual=CacheType.FLOAT32)
        self.description = f"cpu ({VECTOR_UNIT}, {threads} thread{'s' if threads > 1 else ''}{cache})"

    @cached_property
    def _pool(self) -> ThreadPool:
        return ThreadPool(self._threads)

    def compile(self) -> None:
        _ = self._pool  # Its threads run the one native function that holds every operation.

    def free_memory(self) -> int:
        return free_host_memory()

    def adapter_bytes(self, room: AdapterRoom[Any]) -> int:
        return 0  # A slot takes memory only once it is filled.

    def store(self) -> Packer:
        return Packer()

    def executor(
        self,
        model: ForwardPass[CpuMatrix, Tensor],
        page_counts: Sequence[int],
        state_count: int = 0,
        adapters: AdapterRoom[CpuMatrix] | None = None,
    ) -> CpuExecutor:
        return CpuExecutor(
            self._spec, self._pool, model, page_counts, state_count, self._cache_type, adapters
        )

    def progress(self) -> object:
        return self._pool.progress()

    def trim(self) -> None:
        trim_heap()

    def named_ranges(self) -> AbstractContextManager[None]:
        from torch.profiler import record_function

        def named(operation: CpuOperation) -> AbstractContextManager[object]:
            words = re.findall("[A-Z][a-z]*", type(operation).__name__)
            return record_function(f"shoal::{'_'.join(words).lower()}")

        return self._pool.watched(named)
