"""Large host arrays whose pages are locked, so that a card reads their blocks with no copy on the host."""

from __future__ import annotations

import threading
import weakref
from typing import Any, NamedTuple

import numpy as np

from einquery_kernels.cuda import driver

LEAST_BYTES = 256 << 20
_LEAST_LINE = 1 << 10  # bytes; a card moves shorter ones more slowly than the host packs them
_MOST_PITCH = (1 << 31) - 1


class Lines(NamedTuple):
    """Equal runs of bytes, `pitch` apart. Holding `owner` keeps them locked."""

    owner: np.ndarray
    first: int
    height: int
    width: int
    pitch: int


_lock = threading.Lock()  # a page is locked for the whole process, so every device shares these
_tried: dict[int, tuple[weakref.ref[np.ndarray], bool]] = {}  # by address


def lock(array: np.ndarray, context: Any) -> None:
    """Lock a flat, contiguous array until it goes, if it is large and the system allows. `context` is current."""
    first, cuda = array.ctypes.data, driver.load()

    def unlock(held: bool) -> None:
        if held and not cuda.cuCtxPushCurrent(context)[0]:  # this may run amid another device's call
            cuda.cuMemHostUnregister(first)
            cuda.cuCtxPopCurrent()
        del _tried[first]

    with _lock:
        if array.nbytes >= LEAST_BYTES and first not in _tried:
            (refused,) = cuda.cuMemHostRegister(first, array.nbytes, cuda.CU_MEMHOSTREGISTER_PORTABLE)
            _tried[first] = weakref.ref(array), not refused
            weakref.finalize(array, unlock, not refused).atexit = False


def lines_of(part: np.ndarray) -> Lines | None:
    """A view's cells in C order, if they are long, evenly spaced lines of a locked array."""
    axes = [(extent, stride) for extent, stride in zip(part.shape, part.strides, strict=True) if extent != 1]
    width, count = part.itemsize, 1
    while axes and axes[-1][1] == width:
        width *= axes.pop()[0]
    pitch = axes[-1][1] if axes else width
    while axes and axes[-1][1] == pitch * count:
        count *= axes.pop()[0]
    if axes or width < _LEAST_LINE or (count > 1 and not width <= pitch <= _MOST_PITCH):
        return None
    first = part.ctypes.data
    for start, (reference, held) in list(_tried.items()):
        owner = reference()
        if held and owner is not None and start <= first <= start + owner.nbytes - (count - 1) * pitch - width:
            return Lines(owner, first, count, width, pitch)
    return None
