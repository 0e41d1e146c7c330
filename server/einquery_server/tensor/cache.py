"""The tensors that are kept in host memory between requests."""

from __future__ import annotations

import threading
from collections.abc import Iterable

from cachetools import LRUCache

from einquery_server.database import TableName
from einquery_server.tensor.load import Tensors

Key = tuple[TableName, int]  # a table and one of its versions
_OVERHEAD = 1024  # bytes; a table of which only the row count is known takes room too


class Cache:
    """The least recently used table goes first."""

    def __init__(self, budget: int) -> None:
        self.evictions = 0
        self._entries: LRUCache[Key, Tensors] = LRUCache(budget, lambda tensors: tensors.nbytes + _OVERHEAD)
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        return int(self._entries.currsize) - _OVERHEAD * len(self._entries)

    def evict(self) -> bool:
        with self._lock:
            self.evictions += (found := bool(self._entries and self._entries.popitem()))
        return found

    def tensors(self, key: Key) -> Tensors:
        with self._lock:
            if (found := self._entries.get(key)) is None:
                self.put(key, found := Tensors())
            return found

    def resident(self, table: TableName) -> Tensors | None:
        """The tensors of a stored table's newest version that has any."""
        with self._lock:
            newest = sorted((key for key in self._entries if key[0] == table), key=lambda key: -key[1])
            return next((self._entries[key] for key in newest if self._entries[key].grids), None)

    def put(self, key: Key, tensors: Tensors) -> None:
        """Add an entry, or note that it has grown. One that is over the budget is not kept."""
        size = self._entries.getsizeof(tensors)  # it may download, and so reserve memory, which needs the lock
        with self._lock:
            self._entries.pop(key, None)
            before = len(self._entries)
            if size <= self._entries.maxsize:
                self._entries[key] = tensors
            self.evictions += before + 1 - len(self._entries)

    def drop(self, keys: Iterable[Key]) -> None:
        with self._lock:
            for key in list(keys):
                self._entries.pop(key, None)

    def invalidate(self, tables: Iterable[TableName] | None) -> None:
        """Drop every version of these tables; of all tables, if None."""
        written = None if tables is None else frozenset(tables)
        with self._lock:
            self.drop(key for key in self._entries if written is None or key[0] in written)
