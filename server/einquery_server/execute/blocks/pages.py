"""Have the system back a fresh result with memory before its blocks arrive."""

from __future__ import annotations

import ctypes
import mmap
import sys
import threading

import numpy as np

_MADV_POPULATE_WRITE = 23  # faults pages in and changes no byte, so it may race with writers. Older kernels refuse it
_LEAST_BYTES = 256 << 20
_STEP = 8 << 20  # no thread can start, nor memory be mapped, during one call
_THREADS = 4


def populate(array: np.ndarray, stop: threading.Event) -> None:
    """Start on a contiguous array's pages in the background, from its first byte on.

    One block's rows are spread over many pages, so the first few blocks would otherwise take every fault, and hold up
    the device meanwhile.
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
