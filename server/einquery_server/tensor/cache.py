"""The tensors that are kept in host memory between requests."""

from __future__ import annotations

import math
import threading
import weakref
from collections.abc import Collection, Iterable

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
        self._turns: weakref.WeakValueDictionary[TableName, threading.Lock] = weakref.WeakValueDictionary()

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
                found, older = Tensors(), self._before(key)
                found.requests = max((tensors.requests for tensors in older.values()), default=0)
                self.drop((key[0], version) for version, own in older.items() if not (own.grids or own.loading))
                self.put(key, found)
            return found

    def resident(self, table: TableName) -> dict[int, Tensors]:
        """By version, oldest first, a table's tensors that have been loaded or are being."""
        with self._lock:
            return {v: own for v, own in self._before((table, math.inf)).items() if own.grids or own.loading}

    def turn(self, table: TableName) -> threading.Lock:
        """To be held while one of a table's versions is made from another."""
        with self._lock:
            return self._turns.setdefault(table, threading.Lock())

    def supersede(self, key: Key, tensors: Tensors, in_use: Collection[int]) -> None:
        """Put an entry in place of the earlier versions. One that a snapshot may still need stays if there is room."""
        size = self._entries.getsizeof(tensors)
        with self._lock:
            older = [version for version in self.resident(key[0]) if version < key[1]]
            needed = {max((v for v in older if v <= seen), default=None) for seen in in_use if seen < key[1]}
            has_room = self._entries.currsize + size <= self._entries.maxsize
            self.drop((key[0], version) for version in older if not (has_room and version in needed))
            self.put(key, tensors)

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

    def _before(self, key: tuple[TableName, float]) -> dict[int, Tensors]:
        keys = sorted((own for own in self._entries if own[0] == key[0] and own[1] < key[1]), key=lambda own: own[1])
        return {own[1]: self._entries[own] for own in keys}
