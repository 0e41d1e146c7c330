"""Have the system back a fresh array with memory before its cells arrive."""

from __future__ import annotations

import ctypes
import mmap
import sys
import threading

import numpy as np

from einquery_kernels.host import CORES
from einquery_server.tensor.spare import with_room

_MADV_POPULATE_WRITE = 23  # faults pages in and changes no byte, so it may race with writers. Older kernels refuse it
_LEAST_BYTES = 32 << 20
_STEP = 8 << 20  # no thread can start, nor memory be mapped, during one call
_THREADS = max(1, min(4, CORES // 2))


def fresh(size: int, dtype: np.dtype) -> np.ndarray:
    """An empty array that is about to be filled."""
    array = with_room(size, dtype)
    populate(array, threading.Event())
    return array


def populate(array: np.ndarray, stop: threading.Event) -> None:
    """Start on a contiguous array's pages in the background, from its first byte on.

    Otherwise the one thread that fills it, or the first few blocks of a streamed result, would take every fault.
    """
    if sys.platform != "linux" or array.nbytes < _LEAST_BYTES:
        return
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    first = array.ctypes.data // mmap.PAGESIZE * mmap.PAGESIZE

    def work(number: int) -> None:
        end = array.ctypes.data + array.nbytes  # naming the array here also keeps it alive
        for start in range(first + number * _STEP, end, _THREADS * _STEP):
            if stop.is_set() or madvise(start, min(_STEP, end - start), _MADV_POPULATE_WRITE):
                return

    for number in range(_THREADS):
        threading.Thread(target=work, args=(number,), name="einquery-pages", daemon=True).start()
