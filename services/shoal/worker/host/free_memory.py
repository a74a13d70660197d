"""How much of the host's memory is free."""

from pathlib import Path

import psutil

from shoal.process.cores import CGROUP

# The limit, the usage, the statistics, and the prefix of those that count file cache: cgroup v2, then v1.
_CGROUP_FILES = (
    ("memory.max", "memory.current", "memory.stat", ""),
    ("memory/memory.limit_in_bytes", "memory/memory.usage_in_bytes", "memory/memory.stat", "total_"),
)


def free_host_memory(cgroup: Path = CGROUP) -> int:
    """What the machine has available, or what a container's limit leaves if that is less."""
    free: int = psutil.virtual_memory().available
    for limit, usage, statistics, prefix in _CGROUP_FILES:
        try:
            left = int((cgroup / limit).read_text()) - int((cgroup / usage).read_text())
            counts = dict(line.split() for line in (cgroup / statistics).read_text().splitlines())
        except (OSError, ValueError):  # Not this cgroup version, or no limit.
            continue
        # Cached files, such as weights just downloaded, count as usage, but the kernel can evict them.
        cached = sum(int(counts.get(prefix + kind, 0)) for kind in ("active_file", "inactive_file"))
        return max(0, min(free, left + cached))
    return free
