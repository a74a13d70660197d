"""Giving freed memory back to the system."""

import ctypes


def trim_heap() -> None:
    """glibc keeps freed blocks of up to 32 MB for itself until it is asked for them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
