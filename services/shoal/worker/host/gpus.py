"""How many GPUs a worker could use. `python -m shoal.worker.host.gpus` prints it, for `shoal up`."""

import ctypes


def count_gpus() -> int:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:  # Without a driver, asking torch would cost seconds and 200 MB for nothing.
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() else 0


if __name__ == "__main__":
    print(count_gpus())
