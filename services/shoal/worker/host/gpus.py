"""How many GPUs a worker could use, and what keeps it from using a card that is present.

`python -m shoal.worker.host.gpus` prints the count. Given a --device and a --backend, it prints the warning
for them instead. `shoal up` asks in that way, since either answer may import torch.
"""

import ctypes
import importlib.util
import os
import re
import shutil
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

_NVIDIA, _DISPLAY_CLASS = "0x10de", "0x03"  # on the PCI bus
_AMPERE = (8, 0)


def count_gpus() -> int:
    if _are_hidden() or not _driver():  # Asking torch would cost seconds and 200 MB for nothing.
        return 0
    import torch

    return torch.cuda.device_count() if torch.cuda.is_available() and not _too_old_for_torch() else 0


def driver_cuda_version() -> str | None:
    """The latest CUDA that the driver supports, such as "12.4"."""
    version = ctypes.c_int()
    if not (driver := _driver()) or driver.cuDriverGetVersion(ctypes.byref(version)):
        return None
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def expects_gpu(device: str, backend: str, root: Path = Path("/")) -> bool:
    """Whether the machine has a card, and the user has not chosen the CPU. It imports no torch."""
    if device == "cpu" or backend == "cpu" or _are_hidden():
        return False
    if _has_device_files(root) or any(_cards_on_the_bus(root)):
        return True
    return bool((driver := _driver()) and driver.cuInit(0) == 0)  # Under WSL, only the driver knows.


def gpu_warning(device: str, backend: str, root: Path = Path("/")) -> str | None:
    """For a worker with these flags that would run slowly beside a card, or on one."""
    if expects_gpu(device, backend, root) and not count_gpus():
        return (
            f"THE GPU IS NOT USED, and the CPU is many times slower: {why_no_gpu(root)}."
            " Pass --device cpu if that is what you want"
        )
    place = "cuda:0" if device in ("auto", "cuda") else device
    found = backend == "auto" and re.fullmatch(r"cuda:([0-9]+)", place)
    if found and int(found[1]) < count_gpus() and (obstacle := obstacle_to_triton(place)):
        return f"THE GPU RUNS THE REFERENCE BACK END, which is many times slower: {obstacle}"
    return None


def why_no_gpu(root: Path = Path("/")) -> str:
    """For when `count_gpus` gives 0."""
    if _are_hidden():
        return "CUDA_VISIBLE_DEVICES hides every card"
    if not (driver := _driver()):
        if _has_device_files(root):
            return (
                "the driver's libcuda.so.1 is not on the library path; add its folder to LD_LIBRARY_PATH,"
                " or give the container the driver's `compute` capability"
            )
        if any(_cards_on_the_bus(root)):
            return "NVIDIA's driver is not installed, or this container was not given the card (--gpus all)"
        return "this machine has no NVIDIA card"
    import torch

    if not torch.version.cuda:
        return f"torch {torch.__version__} is not built for CUDA; install a build that is"
    supported = driver_cuda_version()
    # A driver also runs programs that were built for a later CUDA of the same major version.
    if supported and int(supported.split(".")[0]) < int(torch.version.cuda.split(".")[0]):
        return (
            f"the driver supports CUDA up to {supported}, and torch is built for {torch.version.cuda};"
            f" update the driver, or install a build of torch for CUDA {supported} or earlier"
        )
    if code := driver.cuInit(0):
        name = ctypes.c_char_p(b"an unknown error")
        driver.cuGetErrorName(code, ctypes.byref(name))
        return f"the driver answers {(name.value or b'').decode()} ({code}); see whether nvidia-smi works"
    if torch.cuda.is_available() and _too_old_for_torch():
        return f"the {torch.cuda.get_device_name(0)} is too old for this build of torch"
    return "torch cannot start CUDA; `python -c 'import torch; torch.cuda.init()'` says why"


def obstacle_to_triton(device: str) -> str | None:
    if not importlib.util.find_spec("triton"):
        return "Triton is not installed; torch's CUDA build for Linux brings it, as does `pip install triton`"
    if device == "cpu":
        return None
    import torch

    if torch.cuda.get_device_capability(device) < _AMPERE:
        return f"the {torch.cuda.get_device_name(device)} has no bfloat16; that takes an Ampere card or later"
    if not find_compiler():
        return "Triton needs a C compiler, and there is none; install gcc, or name a compiler in CC"
    if not has_python_headers():
        return "Triton needs Python's headers, and Python.h is missing; install python3-dev or its like"
    return None


def find_compiler() -> str | None:
    """The one that Triton would build its launcher with."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    return next(filter(None, map(shutil.which, names)), None)


def has_python_headers() -> bool:
    # Debian's own scheme names a folder under /usr/local. Triton does not use it either.
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")
    return Path(sysconfig.get_path("include", scheme), "Python.h").exists()


def _driver() -> ctypes.CDLL | None:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None


def _are_hidden() -> bool:
    return os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")


def _has_device_files(root: Path) -> bool:
    return any(root.glob("dev/nvidia[0-9]*"))


def _cards_on_the_bus(root: Path) -> Iterator[Path]:
    for each in root.glob("sys/bus/pci/devices/*"):
        with suppress(OSError):
            vendor, kind = ((each / name).read_text() for name in ("vendor", "class"))
            if vendor.startswith(_NVIDIA) and kind.startswith(_DISPLAY_CLASS):
                yield each


def _too_old_for_torch() -> bool:
    """Whether torch has kernels for none of the cards. It lists such cards, and fails at the first launch."""
    import torch

    built = [int(match[1]) for each in torch.cuda.get_arch_list() if (match := re.search(r"_(\d+)", each))]
    cards = map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return all(10 * major + minor < min(built, default=0) for major, minor in cards)


if __name__ == "__main__":
    print((gpu_warning(sys.argv[1], sys.argv[2]) or "") if sys.argv[1:] else count_gpus())
