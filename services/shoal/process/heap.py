"""Giving freed memory back to the system."""

import ctypes

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3  # of malloc.h


def return_large_blocks() -> None:
    """Has glibc give each block of 1 MiB or more back when it is freed, as other allocators do."""
    if set_option := getattr(ctypes.CDLL(None), "mallopt", None):
        set_option(_M_MMAP_THRESHOLD, 2**20)
        set_option(_M_TRIM_THRESHOLD, 2**22)  # The default of 128 KiB would shrink the heap for every call.


def trim_heap() -> None:
    """Makes glibc return its free memory. Otherwise it keeps freed blocks of up to 32 MB."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
