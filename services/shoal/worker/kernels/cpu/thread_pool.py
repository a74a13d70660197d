"""The threads that run a program, and how they share its work.

Each operation's chunks are distributed in equal runs, so that a thread streams through neighbouring weights.
A thread that finishes its run takes from the others'. Whoever finishes an operation's last chunk distributes
the next one. So threads wait for chunks, never for each other: one that the system has set aside, or that
wakes late, holds up nothing but the chunks in its hands. Between programs, the helpers sleep on a pipe.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from shoal.checkpoint.tensors import Tensor
from shoal.worker.kernels.cpu.affinity import HelperAffinity
from shoal.worker.kernels.cpu.native.host import IS_X86, round_up
from shoal.worker.kernels.cpu.native.jit import call, entry_point, inlined, instruction, kernel
from shoal.worker.kernels.cpu.native.mapping import mapped
from shoal.worker.kernels.cpu.native.structs import address
from shoal.worker.kernels.cpu.native.vectors import I32, I64, floats
from shoal.worker.kernels.cpu.operations.operation import CpuOperation
from shoal.worker.kernels.cpu.operations.table import OPERATIONS, count_chunks, run_chunk

# The threads' shared state is 64-bit words, named by their offsets in bytes. The words that threads write
# often have a cache line each.
_LINE = 128
_CURRENT, _CHUNKS, _END, _THREADS, _SCRATCH, _SCRATCH_BYTES, _WAKE_READER, _WAKE_WRITER = range(0, 64, 8)
_UNFINISHED = _LINE
_RUNS = 2 * _LINE  # per thread: its run's end in the high half, and its next chunk in the low half

_OPERATION_BYTES = 16  # of an entry in an OperationList
_MOST_CHUNKS_CLAIMED = 8
# A waiting thread holds no chunk, so it is the cheapest one for another process to take a core from.
_SPINS_TO_YIELD = 64
# After over 100 microseconds, the awaited thread has likely lost its core and needs this one.
_SPINS_TO_SLEEP = 4000
_SLEEP_MICROSECONDS = 20

Watch = Callable[[CpuOperation], AbstractContextManager[object]]


class OperationList:
    """Operations as the threads read them: for each, its kind and the address of its arguments."""

    def __init__(self, operations: Sequence[CpuOperation]) -> None:
        self.operations = operations
        self._entries = np.array(
            [(OPERATIONS.index(type(each)), address(each.memory)) for each in operations]
        )
        self.address = address(self._entries)  # Kept, since numpy is slow to give it.
        self.scratch_floats = max(each.scratch_floats() for each in operations)


class ThreadPool:
    """The calling thread, and threads - 1 helpers that live as long as this object."""

    def __init__(self, threads: int) -> None:
        self.threads = threads
        self._board = shared = mapped(((_RUNS + threads * _LINE) // 8,), np.dtype(np.int64))
        shared[_WAKE_READER // 8], shared[_WAKE_WRITER // 8] = os.pipe()
        shared[_THREADS // 8] = threads
        self._run_thread = partial(_compile(), address(shared))
        self._watch: Watch | None = None
        self._programs_run = 0
        self._scratch: Tensor = np.empty((threads, 0), np.float32)
        helpers = [
            threading.Thread(target=self._run_thread, args=(number, 0, 0), name="shoal-kernels", daemon=True)
            for number in range(1, threads)
        ]
        for helper in helpers:
            helper.start()
        self._affinity = HelperAffinity(helpers)
        weakref.finalize(self, _stop_helpers, helpers, shared)

    def reserve_scratch(self, floats_per_thread: int) -> None:
        if floats_per_thread <= self._scratch.shape[1]:  # Several executors may share the pool.
            return
        self._scratch = scratch = mapped((self._board[_THREADS // 8], round_up(floats_per_thread, _LINE)))
        self._board[_SCRATCH // 8], self._board[_SCRATCH_BYTES // 8] = address(scratch), scratch.strides[0]

    def run(self, program: OperationList) -> None:
        self._affinity.avoid_callers_core()
        self._programs_run += 1
        if self._watch is None:
            self._run_thread(0, program.address, len(program.operations))
            return
        for number, operation in enumerate(program.operations):
            with self._watch(operation):
                self._run_thread(0, program.address + number * _OPERATION_BYTES, 1)

    def progress(self) -> tuple[int, bytes]:
        """Changes whenever a thread takes chunks. Waiting writes nothing.

        The board looks the same at the same point of two like programs, so the programs are counted too.
        """
        return self._programs_run, self._board.tobytes()

    @contextmanager
    def watched(self, watch: Watch) -> Iterator[None]:
        """Meanwhile, operations run one at a time, each inside a context that `watch` gives."""
        self._watch = watch
        try:
            yield
        finally:
            self._watch = None


def _stop_helpers(helpers: list[threading.Thread], shared: Tensor) -> None:
    os.close(shared[_WAKE_WRITER // 8])
    for helper in helpers:
        helper.join()
    os.close(shared[_WAKE_READER // 8])


@cache
def _compile() -> Callable[[int, int, int, int], None]:
    return entry_point(_run_thread, types.void(*[types.int64] * 4))


def _run_thread(shared: int, thread: int, program: int, length: int) -> None:
    """Thread 0 runs a program and returns. A helper joins each program until the pipe is closed."""
    if thread == 0:
        _write(shared + _END, program + length * _OPERATION_BYTES)
        _distribute(shared, program)
        if length > 1 or _read(shared + _CHUNKS) > 1:
            for _ in range(1, _read(shared + _THREADS)):
                _wake_helper(_read(shared + _WAKE_WRITER))
    while thread == 0 or _sleep_until_woken(_read(shared + _WAKE_READER)) != 0:
        waited = 0
        while _read(shared + _CURRENT):
            finished = _run_chunks(shared, thread)
            waited = 0 if finished else waited + 1
            if finished:
                if _add(shared + _UNFINISHED, -finished) == finished:
                    _distribute(shared, _read(shared + _CURRENT) + _OPERATION_BYTES)
            elif waited > _SPINS_TO_SLEEP:
                _sleep(_SLEEP_MICROSECONDS)
            elif waited % _SPINS_TO_YIELD == 0:
                _yield_core()
            else:
                _pause()
        if thread == 0:
            break


@inlined
def _run_chunks(shared: int, thread: int) -> int:
    threads, finished = _read(shared + _THREADS), 0
    for offset in range(threads):
        run = shared + _RUNS + (thread + offset) % threads * _LINE
        first, end = _claim(run)
        while first < end:
            # Until these chunks are reported, the operation cannot end, and its memory stays alive.
            scratch = floats(_read(shared + _SCRATCH) + thread * _read(shared + _SCRATCH_BYTES))
            entry, chunks = _read(shared + _CURRENT), _read(shared + _CHUNKS)
            for chunk in range(first, end):
                run_chunk(_read(entry), _read(entry + 8), (chunk, chunks, scratch))
            finished += end - first
            first, end = _claim(run)
    return finished


@kernel
def _claim(run: int) -> tuple[int, int]:
    """Takes a range of the run's chunks, which is empty if none is left.

    An atomic addition stalls the reading of weights, so a thread takes several chunks at a time. It takes
    the last ones singly, so that the threads finish together.
    """
    word: int = _read(run)
    left = (word >> 32) - (word & 0xFFFFFFFF)
    if left <= 0:  # Looking first keeps waiting threads from fighting over the line.
        return 0, 0
    count = min(max(left // 3, 1), _MOST_CHUNKS_CLAIMED)
    word = _add(run, count)
    first = word & 0xFFFFFFFF
    return first, min(first + count, word >> 32)


@kernel
def _distribute(shared: int, op: int) -> None:
    """Opens the first operation from this one on that has any work, or ends the program."""
    for each in range(op, _read(shared + _END), _OPERATION_BYTES):
        chunks = count_chunks(_read(each), _read(each + 8), ())
        if chunks:
            _write(shared + _CURRENT, each)
            _write(shared + _CHUNKS, chunks)
            _write(shared + _UNFINISHED, chunks)
            threads = _read(shared + _THREADS)
            for thread in range(threads):
                first, end = chunks * thread // threads, chunks * (thread + 1) // threads
                _write(shared + _RUNS + thread * _LINE, end << 32 | first)
            return
    _write(shared + _CURRENT, 0)


@instruction(types.int64, types.int64)
def _read(builder: ir.IRBuilder, place: ir.Value) -> ir.Value:
    return builder.load_atomic(builder.inttoptr(place, I64.as_pointer()), "acquire", 8)


@instruction(types.void, types.int64, types.int64)
def _write(builder: ir.IRBuilder, place: ir.Value, value: ir.Value) -> None:
    builder.store_atomic(value, builder.inttoptr(place, I64.as_pointer()), "release", 8)


@instruction(types.int64, types.int64, types.int64)
def _add(builder: ir.IRBuilder, place: ir.Value, value: ir.Value) -> ir.Value:
    """Returns the word as it was."""
    return builder.atomic_rmw("add", builder.inttoptr(place, I64.as_pointer()), value, "acq_rel")


@instruction(types.void)
def _pause(builder: ir.IRBuilder) -> None:
    if IS_X86:
        call(builder, "llvm.x86.sse2.pause", ir.VoidType())


@instruction(types.void)
def _yield_core(builder: ir.IRBuilder) -> None:
    call(builder, "sched_yield", I32)


@instruction(types.void, types.int32)
def _sleep(builder: ir.IRBuilder, microseconds: ir.Value) -> None:
    call(builder, "usleep", I32, microseconds)


@instruction(types.void, types.int32)
def _wake_helper(builder: ir.IRBuilder, pipe: ir.Value) -> None:
    call(builder, "write", I64, pipe, cgutils.alloca_once_value(builder, I64(0)), I64(1))


@instruction(types.int64, types.int32)
def _sleep_until_woken(builder: ir.IRBuilder, pipe: ir.Value) -> ir.Value:
    """Returns 0 once the pipe is closed."""
    return call(builder, "read", I64, pipe, cgutils.alloca_once(builder, I64), I64(1))
