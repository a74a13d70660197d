"""Where kernels run: on a card, or in Triton's interpreter. Nothing else in the back end calls CUDA."""

import gc
import logging
import os
import statistics
import subprocess
from collections.abc import Callable, Sequence

import torch
import triton
from triton.runtime.interpreter import interpreter_builder

from shoal.common.errors import SetupError
from shoal.process.heap import trim_heap
from shoal.worker.engine.step import Ints
from shoal.worker.host.card_memory import free_card_memory
from shoal.worker.host.free_memory import free_host_memory
from shoal.worker.kernels.triton import interpreted_dot

log = logging.getLogger(__name__)

Work = Callable[[], object]

_TIMED_RUNS = 7
# Filling so much before a timed run empties the L2 cache. It also keeps the card busy while the host launches
# the run, whose time would otherwise include the host's.
_FILLER_BYTES, _FILLS = 192 << 20, 16


class Interpreter:
    """Stands in for `Cuda` on the host."""

    # Triton's interpreter computes bfloat16 wrongly, and says nothing. Tests patch that, and set this.
    has_bfloat16 = False
    graph_pool_bytes = 0

    def __init__(self, threads: int) -> None:
        torch.set_num_threads(threads)
        interpreted_dot.install()
        self.place, self.name, self.programs, self.generation = torch.device("cpu"), "interpreted", 8, 9

    def upload(self, words: Ints, target: torch.Tensor) -> None:
        target[: len(words)].copy_(torch.from_numpy(words))

    def download(self, words: torch.Tensor) -> Callable[[], Ints]:
        return words.clone().numpy

    def warm(self, work: Work) -> None:
        """The interpreter compiles nothing."""

    def record(self, works: Sequence[Work]) -> list[Work]:
        return list(works)

    def progress(self) -> object:
        """Changes within a launch, which may take seconds here. Any thread may ask."""
        return getattr(interpreter_builder, "grid_idx", None)  # which program runs, once any has

    def free_memory(self) -> int:
        return free_host_memory()

    def set_aside(self, size: int) -> None:
        """The host's memory does not fragment as torch's CUDA allocator does, so nothing is set aside."""

    def lasting_words(self, *shape: int) -> torch.Tensor:
        return torch.zeros(shape, dtype=torch.int32)

    def trim(self) -> None:
        trim_heap()


class Cuda:
    """Work runs in the order of its launch.

    Only the thread that made it may use it, since each thread has its own current device.
    """

    has_bfloat16 = True
    graph_pool_bytes = 0  # the scratch memory that `record` sets aside for its graphs

    def __init__(self, name: str) -> None:
        self.place = torch.device(name)
        torch.cuda.set_device(self.place)
        card = torch.cuda.get_device_properties(self.place)
        self.name: str = card.name
        self.programs: int = 8 * card.multi_processor_count  # how many of a kernel's programs keep it busy
        self.generation: int = card.major  # of its compute capability
        # cuBLAS keeps a workspace for each stream that it has seen, so one stream serves every recording.
        self._recorder = torch.cuda.Stream()  # type: ignore[no-untyped-call]
        try:
            triton.runtime.driver.active.get_current_target()
        except (RuntimeError, AssertionError, OSError, subprocess.CalledProcessError) as error:
            raise SetupError(
                f"Triton cannot start; it needs a C compiler, Python's headers and libcuda.so.1: {error}"
            ) from None

    def upload(self, words: Ints, target: torch.Tensor) -> None:
        """Queues a copy to the start of `target`."""
        # torch hands out no pinned block again until the copies queued on it are done.
        staged = torch.empty(len(words), dtype=torch.int32, pin_memory=True)
        staged.numpy()[:] = words
        target[: len(words)].copy_(staged, non_blocking=True)

    def download(self, words: torch.Tensor) -> Callable[[], Ints]:
        """Queues a copy to the host. The function returned waits for it, and for no later work."""
        staged = torch.empty(words.shape, dtype=torch.int32, pin_memory=True)
        staged.copy_(words, non_blocking=True)
        copied = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
        copied.record()

        def wait() -> Ints:
            copied.synchronize()
            return staged.numpy()

        return wait

    def warm(self, work: Work) -> None:
        """Has every kernel that `work` launches compiled and loaded."""
        work()
        torch.cuda.synchronize()

    def time(self, work: Work) -> float:
        """The seconds that the card spends on `work` when the L2 cache holds none of its data."""
        self.warm(work)
        filler, spans = torch.empty(_FILLER_BYTES, dtype=torch.uint8, device=self.place), []
        for _ in range(_TIMED_RUNS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))  # type: ignore[no-untyped-call]
            for _ in range(_FILLS):
                filler.zero_()
            start.record()
            work()
            end.record()
            spans.append((start, end))
        torch.cuda.synchronize()
        return statistics.median(float(start.elapsed_time(end)) for start, end in spans) / 1e3

    def record(self, works: Sequence[Work]) -> list[Work]:
        """Replays of `works`, which come largest first and leave their results in tensors made before.

        The graphs share their scratch memory, which is safe because they run one at a time.
        They must be dropped together: with any one, torch may free the cuBLAS workspace that all use.
        """
        pool, replays = torch.cuda.graph_pool_handle(), list[Work]()
        gc.collect()  # An old graph that was collected during a capture would invalidate the capture.
        torch.cuda.synchronize()
        for work in works:
            with torch.cuda.stream(self._recorder):
                self.warm(work)  # Nothing may be loaded or set up during a capture.
            graph = torch.cuda.CUDAGraph()
            # Other threads, such as NCCL's watchdog, may go on calling CUDA.
            with torch.cuda.graph(graph, pool, self._recorder, capture_error_mode="thread_local"):
                if not replays:
                    self.set_aside(self.graph_pool_bytes)
                work()
            replays.append(graph.replay)
        return replays

    def progress(self) -> None:
        """A card's kernels are brief, so the marks between them show enough (see progress.py)."""

    def free_memory(self) -> int:
        return free_card_memory(str(self.place))

    def set_aside(self, size: int) -> None:
        """Leaves one free piece of this size in torch's allocator, from which later tensors are cut.

        Otherwise steps of several sizes would each leave pieces of their own. One small tensor in such a
        piece keeps all of it from the card, and a larger step could then run out of memory.
        """
        torch.empty(size, dtype=torch.uint8, device=self.place)

    def lasting_words(self, *shape: int) -> torch.Tensor:
        """Zeros that outlive a step, and so must not divide the piece that is set aside for steps."""
        with torch.cuda.stream(self._recorder):  # The allocator keeps each stream's memory apart.
            words = torch.empty(shape, dtype=torch.int32, device=self.place)
        return words.zero_()

    def trim(self) -> None:
        """Also ends the process if the card has failed.

        A CUDA error in a step ends the worker, but a failed load does not. Every load begins with this call.
        """
        try:
            torch.cuda.synchronize()
        except RuntimeError as error:
            log.critical("stopping: %s has failed, and stays so for this process: %s", self.place, error)
            os._exit(1)
        # When Triton refuses a tiling, it leaves its exception in a reference cycle, which holds the callers'
        # frames and so their executor. After the worker's gc.freeze(), that cycle would never be collected.
        gc.collect()
        torch.cuda.empty_cache()
        trim_heap()


KernelDevice = Cuda | Interpreter
