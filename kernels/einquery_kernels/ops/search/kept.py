"""Where sketches wait for the next search."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

from einquery_kernels.layout import Buffer, View
from einquery_kernels.ops.search.problem import Metric

T = TypeVar("T")

_MOST_OF_A_BUFFER = 4


class Kept(Generic[T]):
    """A buffer never changes, so what is derived from a view of it holds until the buffer goes, and goes with it."""

    def __init__(self) -> None:
        self._entries: weakref.WeakKeyDictionary[Buffer, LRUCache[Hashable, T]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def get(self, rows: View, base: Metric) -> T | None:
        with self._lock:
            own = self._entries.get(rows.buffer)
            return None if own is None else own.get((rows.modes, rows.offset, base))

    def put(self, rows: View, base: Metric, sketch: T) -> None:
        with self._lock:
            self._entries.setdefault(rows.buffer, LRUCache(_MOST_OF_A_BUFFER))[rows.modes, rows.offset, base] = sketch

    def clear(self) -> None:
        with self._lock:
            self._entries.clear()
