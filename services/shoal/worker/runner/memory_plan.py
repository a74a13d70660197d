"""Whether weights fit on a device, and how many KV pages and state slots fit beside them."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import replace

import psutil

from shoal.common.errors import SetupError
from shoal.common.page_hashes import PAGE_SIZE
from shoal.common.settings import WorkerSettings
from shoal.worker.engine.kv_cache import CacheGroup, capacity_tokens
from shoal.worker.engine.state_pool import slots_to_run
from shoal.worker.host.card_memory import LIBRARY_BYTES
from shoal.worker.kernels.page_tables import grown
from shoal.worker.runner.device import Device

# A GPU, or its share of one, is the worker's own. The margin is for allowances that prove too small.
_GPU_CACHE_SHARE = 0.97
# A host's memory is shared, often with other workers that saw it free too.
_CPU_CACHE_SHARE = 0.25
_CPU_CACHE_BYTES = 4 << 30
_ONE_CONTEXT_SHARE = 0.5  # how far the CPU's share stretches to hold one full context
_WINDOWS_PER_SLOT = 2  # One is for the running sequence, and one is left to the prefix cache.
_PAGE_NUMBER_BYTES = 4

# For a model with recurrent layers. Its state is set aside first, and the pages divide what is left.
_OWN_GPU_STATE_SHARE = 0.5
_SHARED_STATE_SHARE = 0.125  # on a host, or on a GPU whose cache is limited by hand
_SHARED_STATE_BYTES = 4 << 30
_STATES_PER_SEQUENCE = 4  # its own, and the snapshots of its prompt and its answer
_TOKENS_PER_STATE = 64  # A small KV cache has no use for many slots, since a snapshot needs its pages.
_FEWEST_STATES = 4


class MemoryPlan:
    """Made while the device is empty. It settles the cache's size, then judges other weights against it."""

    def __init__(
        self,
        device: Device,
        settings: WorkerSettings,
        groups: Sequence[CacheGroup],
        weight_bytes: int,
        max_running: int,
        max_step_tokens: int,
        cache_share: float | None = None,
    ) -> None:
        self._cache_share = (
            cache_share  # For a draft model: the share of the free memory that its cache takes.
        )
        self._device, self._settings, self.groups = device, settings, tuple(groups)
        self._max_running, self._max_step_tokens = max_running, max_step_tokens
        self._largest_weight_bytes = self._weight_bytes = weight_bytes
        self._free_at_start, self._resident_when_empty = self._free_now(), _resident_bytes()
        self._is_settled = not device.on_gpu
        self._divide()

    def settle(self) -> None:
        """Once a GPU has its first weights, sizes the cache anew from the memory that is really free.

        That counts what no estimate has: the allocator's rounding, and the kernels' layouts of the weights.
        """
        if not self._is_settled:
            self._device.trim()
            self._free_at_start, self._is_settled = self._free_now() + self._weight_bytes, True
            self._divide()

    def _divide(self) -> None:
        page_size = self.groups[0].page_size
        self.state_count = self._count_states() if self._device.state_bytes else 0
        if (tokens := self._settings.kv_cache_tokens) is None:
            self.groups = self._default_groups()
        elif tokens < page_size:
            raise SetupError(f"--kv-cache-tokens {tokens}: one page of this model is {page_size}")
        else:
            self.groups = self._sized(tokens // page_size)
        self._require(self._weight_bytes, self._free_at_start, whole_cache=True)

    def _free_now(self) -> int:
        """Less the adapters' slots, and on a GPU, the page tables at their largest.

        As the tables grow, the smaller copy is there too.
        """
        places = -(-self.groups[0].context_length // PAGE_SIZE)
        entries = grown(0, self._max_running) * grown(0, places) * len(self.groups)
        tables = 2 * _PAGE_NUMBER_BYTES * entries * self._device.on_gpu
        return max(0, self._device.free_memory() - self._device.adapter_bytes - tables)

    def require_room_once_empty(self, weight_bytes: int, loaded: bool) -> None:
        """Refuses weights that will not fit once the present ones and the cache are freed. For any thread."""
        self._require(weight_bytes, self._free_once_empty(loaded), self._is_cache_at_risk(weight_bytes))

    def reserve(self, weight_bytes: int) -> None:
        """For an empty device, just before it reads these weights."""
        # A GPU's cache is allocated at once, which is a better test than this estimate.
        whole_cache = not self._device.on_gpu and self._is_cache_at_risk(weight_bytes)
        # Libraries that an earlier start has loaded would count twice: as taken, and by their allowance.
        loaded_libraries = LIBRARY_BYTES if self._device.on_gpu and self._is_settled else 0
        self._require(weight_bytes, self._free_now() + loaded_libraries, whole_cache)
        self._weight_bytes, self._resident_when_empty = weight_bytes, _resident_bytes()
        self._largest_weight_bytes = max(self._largest_weight_bytes, weight_bytes)

    def _is_cache_at_risk(self, weight_bytes: int) -> bool:
        """Only weights larger than all earlier ones must prove that the whole cache fits beside them.

        Otherwise a worker on a host that has filled up could not go back to the weights that it just had.
        """
        return weight_bytes > self._largest_weight_bytes

    def _free_once_empty(self, loaded: bool) -> int:
        if self._device.on_gpu:  # Only the engine's thread may call CUDA.
            return self._free_at_start
        free = self._device.free_memory()
        if not loaded:  # A released worker has lent its memory to a trainer, and expects it back.
            return max(free, self._free_at_start)
        # A host's cache takes memory only as its pages are first used.
        used_cache = _resident_bytes() - self._resident_when_empty - self._weight_bytes
        whole_cache = self._bytes(self.groups) + self._state_bytes
        return free + self._weight_bytes + min(max(used_cache, 0), whole_cache)

    @property
    def _state_bytes(self) -> int:
        return self.state_count * self._device.state_bytes

    def _count_states(self) -> int:
        room, tokens = self._free_at_start - self._weight_bytes, self._settings.kv_cache_tokens
        wanted, budget = _STATES_PER_SEQUENCE * self._max_running, room * _OWN_GPU_STATE_SHARE
        if tokens is not None:
            wanted = min(wanted, tokens // _TOKENS_PER_STATE)
            room -= self._bytes(self._sized(tokens // self.groups[0].page_size))
        if tokens is not None or not self._device.on_gpu:
            budget = min(room * _SHARED_STATE_SHARE, _SHARED_STATE_BYTES)
        if self._cache_share:
            budget = min(budget, room * self._cache_share)
        # A user who names --max-running gets slots for so many sequences, or is told that they do not fit.
        fewest = max(_FEWEST_STATES, slots_to_run(self._settings.max_running or 0))
        return max(fewest, min(wanted, int(budget // self._device.state_bytes)))

    def _default_groups(self) -> tuple[CacheGroup, ...]:
        room = self._free_at_start - self._weight_bytes - self._state_bytes
        context_pages = self.groups[0].pages_for(self.groups[0].context_length)
        budget = room * _GPU_CACHE_SHARE
        if not self._device.on_gpu:
            one_context = min(self._bytes(self._sized(context_pages)), room * _ONE_CONTEXT_SHARE)
            budget = max(min(room * _CPU_CACHE_SHARE, _CPU_CACHE_BYTES), one_context)
        if self._cache_share:
            budget = min(budget, room * self._cache_share)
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

    def _require(self, weight_bytes: int, free: int, whole_cache: bool) -> None:
        """Without `whole_cache`, one page of each group and one state slot must fit beside the weights."""
        groups = self.groups if whole_cache else self._sized(1)
        states = self.state_count if whole_cache else min(1, self.state_count)
        cache_bytes, state_bytes = self._bytes(groups), states * self._device.state_bytes
        if weight_bytes + cache_bytes + state_bytes <= free:
            return
        if groups[0].page_count > 1 and weight_bytes + state_bytes < free:
            advice = "lower --kv-cache-tokens"
        elif states > _FEWEST_STATES and weight_bytes < free:
            advice = "lower --max-running"
        else:
            advice = "use a smaller model" + ", or raise --tensor-parallel" * self._device.on_gpu
        within = ""
        if share := self._settings.memory_share:
            within, advice = f" within --memory-share {share:g}", f"raise that share, or {advice}"
        if adapter_bytes := self._device.adapter_bytes:
            within += f" beside the adapters' slots ({adapter_bytes / 1e6:,.0f} MB)"
            experts = " or --max-expert-rank" * bool(self._settings.max_expert_rank)
            advice = f"lower --adapter-slots or --max-adapter-rank{experts}, or {advice}"
        where = " each rank" * (self._settings.tensor_parallel > 1)
        state = f", {states:,} slots of recurrent state ({state_bytes / 1e6:,.0f} MB)" if states else ""
        raise SetupError(
            f"the model does not fit{where}: its weights ({weight_bytes / 1e6:,.0f} MB){state} and a KV cache"
            f" of {capacity_tokens(groups):,} tokens ({cache_bytes / 1e6:,.0f} MB) exceed the"
            f" {free / 1e6:,.0f} MB that are free{within}; {advice}"
        )


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)
