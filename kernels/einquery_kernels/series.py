"""Buffers that grow: each starts with all the cells of the one before, and takes over what was derived from those."""

from __future__ import annotations

import threading
import weakref
from dataclasses import dataclass
from typing import Any

from einquery_kernels.layout import Buffer

_SPARE_SHARE = 8
_lock = threading.Lock()
_series: weakref.WeakKeyDictionary[Buffer, Series] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Series:
    size: int  # of its last buffer
    capacity: int  # the greatest size that a later one can have
    memory: Any = None  # that they all lie in, if the backend owns it

    @classmethod
    def starting_at(cls, size: int) -> Series:
        return cls(size, size + size // _SPARE_SHARE)

    def add(self, buffer: Buffer) -> Buffer:
        with _lock:
            _series[buffer] = self
        return buffer


def series_of(buffer: Buffer) -> Series | None:
    with _lock:
        return _series.get(buffer)


def continued(buffer: Buffer, size: int) -> Series | None:
    """A buffer's series, if that is its last and one of this size fits. The caller must add that one."""
    with _lock:
        series = _series.get(buffer)
        if series is None or series.size != buffer.size or not buffer.size < size <= series.capacity:
            return None
        series.size = size
        return series
