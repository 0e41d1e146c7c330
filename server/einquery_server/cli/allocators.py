"""Bounds the freed memory that glibc and Arrow keep for a server's many threads."""

from __future__ import annotations

import ctypes
import os
import platform

from einquery_kernels.host import CORES

_ARENA_MAX = -8  # mallopt's parameter
_SMALL_MACHINE_BYTES = 6 << 30


def configure_allocators(memory: int) -> None:
    """Call it before threads start, and before Arrow is imported."""
    if platform.libc_ver()[0] != "glibc":
        return
    if not {"MALLOC_ARENA_MAX", "GLIBC_TUNABLES"} & os.environ.keys():
        # By default there are eight arenas a core, and each creeps up to its own peak.
        ctypes.CDLL(None).mallopt(_ARENA_MAX, max(4, CORES // 2))
    if memory < _SMALL_MACHINE_BYTES:
        # Arrow's own pool is quicker, but keeps a few hundred MB that it cannot be made to return.
        os.environ.setdefault("ARROW_DEFAULT_MEMORY_POOL", "system")
