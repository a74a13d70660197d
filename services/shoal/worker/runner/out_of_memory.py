"""Running out of memory for weights is a fault of the set-up, which a worker reports and survives."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from shoal.common.errors import SetupError


@contextmanager
def out_of_memory_refused() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        torch = sys.modules.get("torch")  # The cpu back end never imports it.
        if not isinstance(error, (MemoryError, torch.OutOfMemoryError) if torch else MemoryError):
            raise
        detail = " ".join(str(error).split())[:200] or type(error).__name__
        raise SetupError(f"the model does not fit: memory ran out while it was loaded ({detail})") from None
