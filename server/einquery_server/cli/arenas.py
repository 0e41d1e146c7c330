"""Bounds the freed memory that glibc keeps for a server's many threads."""

from __future__ import annotations

import ctypes
import os
import platform

from einquery_kernels.host import CORES

_ARENA_MAX = -8  # mallopt's parameter


def limit_arenas() -> None:
    """Call it before threads start. By default there are eight arenas a core, and each creeps up to its own peak."""
    if platform.libc_ver()[0] == "glibc" and not {"MALLOC_ARENA_MAX", "GLIBC_TUNABLES"} & os.environ.keys():
        ctypes.CDLL(None).mallopt(_ARENA_MAX, max(4, CORES // 2))
