"""How much of a GPU's memory is free for this process's tensors, within any --memory-share."""

from shoal.common.errors import SetupError

# CUDA tells no process how much of a card it holds outside torch's allocator, so these are allowances.
_CONTEXT_BYTES = 640 << 20
_NCCL_BYTES = 1 << 30
# Kernels as they load, CUDA graphs and cuBLAS's workspaces. These come after the cache has been sized.
LIBRARY_BYTES = 768 << 20


def process_bytes(with_nccl: bool) -> int:
    """The most that a process is taken to hold of a card outside its tensors."""
    return _CONTEXT_BYTES + _NCCL_BYTES * with_nccl + LIBRARY_BYTES


def limit_card_memory(place: str, share: float, with_nccl: bool) -> None:
    """Keeps the whole process within this share. At the limit, torch's allocator frees its cached blocks."""
    import torch  # The cpu back end never imports it.

    free, total = torch.cuda.mem_get_info(place)
    # The process cannot hold more than is taken. On a card that is otherwise empty, that figure is exact.
    taken = total - free - torch.cuda.memory_reserved(place)
    overhead = min(process_bytes(with_nccl), taken + LIBRARY_BYTES)
    if share * total <= overhead:
        raise SetupError(
            f"--memory-share {share:g} is {share * total / 1e6:,.0f} MB of {place}, and CUDA itself needs"
            f" {overhead / 1e6:,.0f} MB"
        )
    torch.cuda.set_per_process_memory_fraction(share - overhead / total, place)


def free_card_memory(place: str) -> int:
    """Blocks that torch's allocator has cached count as taken."""
    import torch

    free, total = torch.cuda.mem_get_info(place)
    allowed = int(torch.cuda.get_per_process_memory_fraction(place) * total)
    return max(0, min(free - LIBRARY_BYTES, allowed - torch.cuda.memory_reserved(place)))
