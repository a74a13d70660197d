"""Whether weights fit on a device, and how large a KV cache fits beside them."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

import psutil

from shoal.common.errors import SetupError
from shoal.common.page_hashes import PAGE_SIZE
from shoal.common.settings import WorkerSettings
from shoal.worker.engine.kv_cache import CacheGroup, capacity_tokens
from shoal.worker.runner.device import Device

# A GPU is the worker's own. A host's memory is shared, often with other workers that saw it free too.
_GPU_CACHE_SHARE = 0.95
_CPU_CACHE_SHARE = 0.25
_CPU_CACHE_BYTES = 4 << 30
_ONE_CONTEXT_SHARE = 0.5  # how far the CPU's share stretches to hold one full context
_WINDOWS_PER_SLOT = 2  # One is for the running sequence, and one is left to the prefix cache.


class MemoryPlan:
    """Made while the device is empty. It fixes the cache's size, and then judges other weights against it."""

    def __init__(
        self,
        device: Device,
        settings: WorkerSettings,
        groups: Sequence[CacheGroup],
        weight_bytes: int,
        max_running: int,
        max_step_tokens: int,
    ) -> None:
        self._device, self._settings, self.groups = device, settings, tuple(groups)
        self._max_running, self._max_step_tokens = max_running, max_step_tokens
        self._largest_weight_bytes = self._weight_bytes = weight_bytes
        self._free_at_start, self._resident_when_empty = device.free_memory(), _resident_bytes()
        page_size = groups[0].page_size
        if (tokens := settings.kv_cache_tokens) is None:
            self.groups = self._default_groups()
        elif tokens < page_size:
            raise SetupError(f"--kv-cache-tokens {tokens}: one page of this model is {page_size}")
        else:
            self.groups = self._sized(tokens // page_size)
        self._require(weight_bytes, self.groups, self._free_at_start)

    def require_room_once_empty(self, weight_bytes: int, loaded: bool) -> None:
        """Refuses weights that will not fit once the present ones and the cache are freed. For any thread."""
        self._require(weight_bytes, self._cache_at_risk(weight_bytes), self._free_once_empty(loaded))

    def reserve(self, weight_bytes: int) -> None:
        """For an empty device, just before it reads these weights."""
        # A GPU's cache is allocated at once, which is a better test than this estimate.
        groups = self._sized(1) if self._device.on_gpu else self._cache_at_risk(weight_bytes)
        self._require(weight_bytes, groups, self._device.free_memory())
        self._weight_bytes, self._resident_when_empty = weight_bytes, _resident_bytes()
        self._largest_weight_bytes = max(self._largest_weight_bytes, weight_bytes)

    def _cache_at_risk(self, weight_bytes: int) -> Sequence[CacheGroup]:
        """Only weights larger than all earlier ones must prove that the whole cache fits beside them.

        Otherwise a worker on a host that has filled up could not go back to the weights that it just had.
        """
        return self.groups if weight_bytes > self._largest_weight_bytes else self._sized(1)

    def _free_once_empty(self, loaded: bool) -> int:
        if self._device.on_gpu:  # Only the engine's thread may call CUDA.
            return self._free_at_start
        free = self._device.free_memory()
        if not loaded:  # A released worker has lent its memory to a trainer, and expects it back.
            return max(free, self._free_at_start)
        # A host's cache takes memory only as its pages are first used.
        used_cache = _resident_bytes() - self._resident_when_empty - self._weight_bytes
        return free + self._weight_bytes + min(max(used_cache, 0), self._bytes(self.groups))

    def _default_groups(self) -> tuple[CacheGroup, ...]:
        room = self._free_at_start - self._weight_bytes
        context_pages = self.groups[0].pages_for(self.groups[0].context_length)
        budget = room * _GPU_CACHE_SHARE
        if not self._device.on_gpu:
            one_context = min(self._bytes(self._sized(context_pages)), room * _ONE_CONTEXT_SHARE)
            budget = max(min(room * _CPU_CACHE_SHARE, _CPU_CACHE_BYTES), one_context)
        # Until one whole context fits, windowed groups give up memory, but they keep half of it.
        for windows in range(_WINDOWS_PER_SLOT * self._max_running, 0, -1):
            groups = self._sized(context_pages, windows)
            windowed = [group if group.slides else replace(group, page_count=0) for group in groups]
            if self._bytes(groups) <= budget or self._bytes(windowed) <= budget / 2:
                break
        sizes = range(1, context_pages * self._max_running + 1)
        fitting = bisect_right(sizes, budget, key=lambda pages: self._bytes(self._sized(pages, windows)))
        return self._sized(max(1, fitting), windows)

    def _sized(self, pages: int, windows: int | None = None) -> tuple[CacheGroup, ...]:
        """Each group with so many pages, but a windowed one with no more than so many windows and a step."""
        windows = windows or _WINDOWS_PER_SLOT * self._max_running

        def most(group: CacheGroup) -> int:
            usable = windows * (group.sequence_pages + 1) + group.pages_for(self._max_step_tokens)
            return usable if group.slides else pages

        return tuple(replace(group, page_count=min(pages, most(group))) for group in self.groups)

    def _bytes(self, groups: Sequence[CacheGroup]) -> int:
        pairs = zip(groups, self._device.page_bytes, strict=True)
        return sum(group.page_count * group.page_size // PAGE_SIZE * size for group, size in pairs)

    def _require(self, weight_bytes: int, groups: Sequence[CacheGroup], free: int) -> None:
        if weight_bytes + (cache_bytes := self._bytes(groups)) > free:
            smaller = "use a smaller model" + ", or raise --tensor-parallel" * self._device.on_gpu
            can_shrink = groups[0].page_count > 1 and weight_bytes < free
            where = " each rank" * (self._settings.tensor_parallel > 1)
            raise SetupError(
                f"the model does not fit{where}: its weights ({weight_bytes / 1e6:,.0f} MB) and a KV cache of"
                f" {capacity_tokens(groups):,} tokens ({cache_bytes / 1e6:,.0f} MB) exceed the"
                f" {free / 1e6:,.0f} MB that are free; {'lower --kv-cache-tokens' if can_shrink else smaller}"
            )


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)
