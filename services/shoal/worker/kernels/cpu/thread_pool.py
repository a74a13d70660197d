"""The threads that run a program, and how they share its work.

Each operation's chunks are dealt out in equal runs, so that a thread streams through neighbouring weights.
A thread that finishes its run takes from the others'. Whoever finishes an operation's last chunk deals out
the next one. So threads wait for chunks, never for each other: one that the system has set aside, or that
wakes late, holds up nothing but the chunk in its hands. Between programs, the helpers sleep on a pipe.
"""

import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cache, partial

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils

from shoal.checkpoint.tensors import Tensor
from shoal.worker.kernels.cpu.affinity import HelperAffinity
from shoal.worker.kernels.cpu.chunks import count_chunks, run_chunk
from shoal.worker.kernels.cpu.host import IS_X86, round_up
from shoal.worker.kernels.cpu.jit import call, entry_point, inlined, instruction, kernel
from shoal.worker.kernels.cpu.mapping import mapped
from shoal.worker.kernels.cpu.program import Operations
from shoal.worker.kernels.cpu.records import OPERATION, Kind, address, operation_at
from shoal.worker.kernels.cpu.vectors import I32, I64, floats

# The board is 64-bit words, by their offsets in bytes. Those that threads write often have a line each.
_LINE = 128
_CURRENT, _CHUNKS, _END, _THREADS, _SCRATCH, _SCRATCH_BYTES, _BELL, _ROPE = range(0, 64, 8)
_UNFINISHED = _LINE
_RUNS = 2 * _LINE  # per thread: its run's end in the high half, and its next chunk in the low half

_OPERATION_BYTES = OPERATION.itemsize
# A waiting thread holds no chunk, so it is the cheapest one for another process to take a core from.
_SPINS_TO_GIVE_WAY = 64
_SPINS_TO_NAP = 4000  # over 100 microseconds: the awaited thread has likely lost its core and needs this one
_NAP_MICROSECONDS = 20

Watch = Callable[[Kind], AbstractContextManager[object]]


class ThreadPool:
    """The calling thread, and threads - 1 helpers that live as long as this object."""

    def __init__(self, threads: int) -> None:
        self._board = board = mapped(((_RUNS + threads * _LINE) // 8,), np.dtype(np.int64))
        board[_BELL // 8], board[_ROPE // 8] = os.pipe()
        board[_THREADS // 8] = threads
        self._take_part = partial(_compile(), address(board))
        self._watch: Watch | None = None
        helpers = [
            threading.Thread(target=self._take_part, args=(number, 0, 0), name="shoal-kernels", daemon=True)
            for number in range(1, threads)
        ]
        for helper in helpers:
            helper.start()
        self._seating = HelperAffinity(helpers)
        weakref.finalize(self, _dismiss, helpers, board)

    def reserve_scratch(self, floats_per_thread: int) -> None:
        self._scratch = scratch = mapped((self._board[_THREADS // 8], round_up(floats_per_thread, _LINE)))
        self._board[_SCRATCH // 8], self._board[_SCRATCH_BYTES // 8] = address(scratch), scratch.strides[0]

    def run(self, operations: Operations) -> None:
        self._seating.make_room()
        if self._watch is None:
            self._take_part(0, operations.address, len(operations.records))
            return
        for number, kind in enumerate(operations.records["kind"].tolist()):
            with self._watch(Kind(kind)):
                self._take_part(0, operations.address + number * _OPERATION_BYTES, 1)

    def progress(self) -> bytes:
        """Changes with every chunk that a thread takes. Waiting writes nothing."""
        return self._board.tobytes()

    @contextmanager
    def watched(self, watch: Watch) -> Iterator[None]:
        """Meanwhile, operations run one at a time, each inside a context that `watch` gives."""
        self._watch = watch
        try:
            yield
        finally:
            self._watch = None


def _dismiss(helpers: list[threading.Thread], board: Tensor) -> None:
    os.close(board[_ROPE // 8])
    for helper in helpers:
        helper.join()
    os.close(board[_BELL // 8])


@cache
def _compile() -> Callable[[int, int, int, int], None]:
    return entry_point(_take_part, types.void(*[types.int64] * 4))


def _take_part(board: int, thread: int, program: int, length: int) -> None:
    """Thread 0 runs a program and returns. A helper joins each program until the pipe is closed."""
    if thread == 0:
        _write(board + _END, program + length * _OPERATION_BYTES)
        _deal(board, program)
        if length > 1 or _read(board + _CHUNKS) > 1:
            for _ in range(1, _read(board + _THREADS)):
                _ring(_read(board + _ROPE))
    while thread == 0 or _sleep_until_rung(_read(board + _BELL)) != 0:
        waited = 0
        while _read(board + _CURRENT):
            finished = _run_chunks(board, thread)
            waited = 0 if finished else waited + 1
            if finished:
                if _add(board + _UNFINISHED, -finished) == finished:
                    _deal(board, _read(board + _CURRENT) + _OPERATION_BYTES)
            elif waited > _SPINS_TO_NAP:
                _nap(_NAP_MICROSECONDS)
            elif waited % _SPINS_TO_GIVE_WAY == 0:
                _give_way()
            else:
                _pause()
        if thread == 0:
            break


@inlined
def _run_chunks(board: int, thread: int) -> int:
    threads, finished = _read(board + _THREADS), 0
    for offset in range(threads):
        run = board + _RUNS + (thread + offset) % threads * _LINE
        chunk = _claim(run)
        while chunk >= 0:
            # Until this chunk is reported, the operation cannot end, and its memory stays alive.
            scratch = floats(_read(board + _SCRATCH) + thread * _read(board + _SCRATCH_BYTES))
            run_chunk(operation_at(_read(board + _CURRENT)), chunk, _read(board + _CHUNKS), scratch)
            finished, chunk = finished + 1, _claim(run)
    return finished


@kernel
def _claim(run: int) -> int:
    word: int = _read(run)
    if word & 0xFFFFFFFF < word >> 32:  # Looking first keeps waiting threads from fighting over the line.
        word = _add(run, 1)
    return word & 0xFFFFFFFF if word & 0xFFFFFFFF < word >> 32 else -1


@kernel
def _deal(board: int, op: int) -> None:
    """Opens the first operation from this one on that has any work, or ends the program."""
    for each in range(op, _read(board + _END), _OPERATION_BYTES):
        chunks = count_chunks(operation_at(each))
        if chunks:
            _write(board + _CURRENT, each)
            _write(board + _CHUNKS, chunks)
            _write(board + _UNFINISHED, chunks)
            threads = _read(board + _THREADS)
            for thread in range(threads):
                first, end = chunks * thread // threads, chunks * (thread + 1) // threads
                _write(board + _RUNS + thread * _LINE, end << 32 | first)
            return
    _write(board + _CURRENT, 0)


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
def _give_way(builder: ir.IRBuilder) -> None:
    call(builder, "sched_yield", I32)


@instruction(types.void, types.int32)
def _nap(builder: ir.IRBuilder, microseconds: ir.Value) -> None:
    call(builder, "usleep", I32, microseconds)


@instruction(types.void, types.int32)
def _ring(builder: ir.IRBuilder, rope: ir.Value) -> None:
    call(builder, "write", I64, rope, cgutils.alloca_once_value(builder, I64(0)), I64(1))


@instruction(types.int64, types.int32)
def _sleep_until_rung(builder: ir.IRBuilder, bell: ir.Value) -> ir.Value:
    """Returns 0 once the pipe is closed."""
    return call(builder, "read", I64, bell, cgutils.alloca_once(builder, I64), I64(1))
