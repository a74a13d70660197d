"""Names the card, and measures its limits with plain matrix products."""

import time
from importlib.metadata import version


def measure_card(device: str) -> str:
    """Returns its name."""
    import torch

    side = 8192 if device != "cpu" else 128
    square, long = (torch.randn(n * side, side, dtype=torch.bfloat16, device=device) for n in (1, 16))

    def seconds(work) -> float:
        work().flatten()[0].item()
        began = time.perf_counter()
        for _ in range(100):
            result = work()
        result.flatten()[0].item()
        return (time.perf_counter() - began) / 100

    name = "the CPU, through Triton's interpreter" if device == "cpu" else torch.cuda.get_device_name(device)
    print(f"{name}; torch {torch.__version__}, Triton {version('triton')}")
    print(f"  one row's product reads {long.nbytes / seconds(lambda: square[:1] @ long.T) / 1e9:,.0f} GB/s")
    print(f"  a square product does {2 * side**3 / seconds(lambda: square @ square.T) / 1e12:,.1f} TFLOP/s")
    return name
