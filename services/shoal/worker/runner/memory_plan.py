"""Whether weights fit on a device, and how large a KV cache fits beside them. Pages are the engine's."""

import psutil

from shoal.common.errors import SetupError
from shoal.common.settings import WorkerSettings
from shoal.worker.kernels.interface import PAGE_SIZE
from shoal.worker.runner.device import Device

# A GPU is the worker's own. A host's memory is shared, often with other workers that saw it free too.
_GPU_CACHE_SHARE = 0.95
_CPU_CACHE_SHARE = 0.25
_CPU_CACHE_BYTES = 4 << 30
_ONE_CONTEXT_SHARE = 0.5  # how far the CPU's share stretches to hold one full context


class MemoryPlan:
    """Made while the device is empty. It fixes the cache's size, and then judges other weights against it."""

    def __init__(
        self,
        device: Device,
        settings: WorkerSettings,
        page_size: int,
        weight_bytes: int,
        context_length: int,
        max_running: int,
    ) -> None:
        self._device, self._settings, self._page_size = device, settings, page_size
        self._page_bytes = device.page_bytes * page_size // PAGE_SIZE
        self._largest_weight_bytes = self._weight_bytes = weight_bytes
        self._free_at_start, self._resident_when_empty = device.free_memory(), _resident_bytes()
        if (tokens := settings.kv_cache_tokens) is None:
            self.page_count = self._default_pages(-(-context_length // page_size), max_running)
        elif tokens < page_size:
            raise SetupError(f"--kv-cache-tokens {tokens}: one page of this model is {page_size}")
        else:
            self.page_count = tokens // page_size
        self._require(weight_bytes, self.page_count, self._free_at_start)

    def require_room_once_empty(self, weight_bytes: int, loaded: bool) -> None:
        """Refuses weights that will not fit once the present ones and the cache are freed. For any thread."""
        self._require(weight_bytes, self._pages_at_risk(weight_bytes), self._free_once_empty(loaded))

    def reserve(self, weight_bytes: int) -> None:
        """For an empty device, just before it reads these weights."""
        # A GPU's cache is allocated at once, which is a better test than this estimate.
        pages = 1 if self._device.on_gpu else self._pages_at_risk(weight_bytes)
        self._require(weight_bytes, pages, self._device.free_memory())
        self._weight_bytes, self._resident_when_empty = weight_bytes, _resident_bytes()
        self._largest_weight_bytes = max(self._largest_weight_bytes, weight_bytes)

    def _pages_at_risk(self, weight_bytes: int) -> int:
        """Only weights larger than all earlier ones must prove that the whole cache fits beside them.

        Otherwise a worker on a host that has filled up could not go back to the weights that it just had.
        """
        return self.page_count if weight_bytes > self._largest_weight_bytes else 1

    def _free_once_empty(self, loaded: bool) -> int:
        if self._device.on_gpu:  # Only the engine's thread may call CUDA.
            return self._free_at_start
        free = self._device.free_memory()
        if not loaded:  # A released worker has lent its memory to a trainer, and expects it back.
            return max(free, self._free_at_start)
        # A host's cache takes memory only as its pages are first used.
        used_cache = _resident_bytes() - self._resident_when_empty - self._weight_bytes
        return free + self._weight_bytes + min(max(used_cache, 0), self.page_count * self._page_bytes)

    def _default_pages(self, context_pages: int, max_running: int) -> int:
        room = (self._free_at_start - self._weight_bytes) / self._page_bytes
        if self._device.on_gpu:
            pages = room * _GPU_CACHE_SHARE
        else:
            modest = min(room * _CPU_CACHE_SHARE, _CPU_CACHE_BYTES / self._page_bytes)
            pages = max(modest, min(context_pages, room * _ONE_CONTEXT_SHARE))
        return max(1, min(int(pages), context_pages * max_running))

    def _require(self, weight_bytes: int, pages: int, free: int) -> None:
        if weight_bytes + (cache_bytes := pages * self._page_bytes) > free:
            smaller = "use a smaller model" + ", or raise --tensor-parallel" * self._device.on_gpu
            advice = "lower --kv-cache-tokens" if pages > 1 and weight_bytes < free else smaller
            where = " each rank" * (self._settings.tensor_parallel > 1)
            raise SetupError(
                f"the model does not fit{where}: its weights ({weight_bytes / 1e6:,.0f} MB) and a KV cache of"
                f" {pages * self._page_size:,} tokens ({cache_bytes / 1e6:,.0f} MB) exceed the"
                f" {free / 1e6:,.0f} MB that are free; {advice}"
            )


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)
