"""Steers how much freed memory glibc keeps: little during a streamed upload, and more for large results."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import platform
from collections.abc import Iterator

import numpy as np

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_SETTLED_BYTES = 32 << 20


@contextlib.contextmanager
def returning_large_blocks() -> Iterator[None]:
    """Meanwhile, a freed block of 4 MiB or more goes straight back to the system.

    Left alone, glibc learns to keep blocks of up to 32 MiB, in an arena for each thread. Zarr and Dask read on pools of
    threads, so the process would grow by a chunk or two for each. Afterwards it is left where that learning ends.
    """
    tuned = any(name.startswith("MALLOC_") or name == "GLIBC_TUNABLES" for name in os.environ)
    if tuned or platform.libc_ver()[0] != "glibc":
        yield
        return
    _set_threshold(4 << 20)
    try:
        yield
    finally:
        _set_threshold(_SETTLED_BYTES)


@functools.cache
def keep_large_blocks() -> None:
    """Hasten that learning, with one block that is never touched. Until then, gRPC's buffers cost a fault a page."""
    np.empty(_SETTLED_BYTES - (1 << 20), np.uint8)


def _set_threshold(size: int) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, size)
    libc.mallopt(_TRIM_THRESHOLD, 2 * size)
