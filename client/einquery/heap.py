"""Keeps glibc from hoarding the chunks of a streamed upload."""

from __future__ import annotations

import contextlib
import ctypes
import os
import platform
from collections.abc import Iterator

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


def _set_threshold(size: int) -> None:
    libc = ctypes.CDLL(None)
    libc.mallopt(_MMAP_THRESHOLD, size)
    libc.mallopt(_TRIM_THRESHOLD, 2 * size)
