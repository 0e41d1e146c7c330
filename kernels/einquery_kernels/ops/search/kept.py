"""Where sketches wait for the next search."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

from einquery_kernels.layout import View, is_compact
from einquery_kernels.ops.search.problem import Metric
from einquery_kernels.series import Series, series_of

T = TypeVar("T")

_MOST_OF_A_BUFFER = 4


class Kept(Generic[T]):
    """A buffer never changes, so what is derived from a view of it holds until the buffer goes, and goes with it.

    What is derived from all the rows of a buffer in a series is kept for the series, and may be of fewer rows or more.
    """

    def __init__(self) -> None:
        self._entries: weakref.WeakKeyDictionary[object, LRUCache[Hashable, T]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def get(self, rows: View, base: Metric) -> T | None:
        owner, part = _place(rows)
        with self._lock:
            own = self._entries.get(owner)
            return None if own is None else own.get((part, base))

    def put(self, rows: View, base: Metric, sketch: T) -> None:
        owner, part = _place(rows)
        with self._lock:
            self._entries.setdefault(owner, LRUCache(_MOST_OF_A_BUFFER))[part, base] = sketch

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()


def most_rows(rows: View) -> int:
    """How many a sketch of these rows may come to hold."""
    owner = _place(rows)[0]
    return owner.capacity // rows.shape[1] if isinstance(owner, Series) else rows.shape[0]


def _place(rows: View) -> tuple[object, Hashable]:
    (count, length), series = rows.shape, series_of(rows.buffer)
    if series and count * length == rows.buffer.size and is_compact(rows):
        return series, length
    return rows.buffer, (rows.modes, rows.offset)
