"""What the process holds of the host's memory, and how its allocators are made to return what has been freed."""

from __future__ import annotations

import ctypes
import platform

import psutil
import pyarrow as pa

_PROCESS = psutil.Process()
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def resident_bytes() -> int:
    return int(_PROCESS.memory_info().rss)


def return_freed() -> None:
    """Give the system the pages that Arrow and `malloc` keep for reuse. Later allocations must fault them in again."""
    pa.default_memory_pool().release_unused()
    if _GLIBC:
        _GLIBC.malloc_trim(0)
