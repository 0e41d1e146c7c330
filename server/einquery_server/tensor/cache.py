"""What is kept in host memory between requests: tensors, and the plans that read them."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import Any

from einquery_server.database import TableName
from einquery_server.tensor.load import Tensors

_MAX_ENTRIES = 4096


@dataclass
class _Entry:
    value: Any
    tables: frozenset[TableName]
    nbytes: int


class Cache:
    """Least recently used entries go first. A plan goes with the tensors that it reads, since it keeps them alive."""

    def __init__(self, budget: int) -> None:
        self.budget = budget
        self.nbytes = 0
        self.evictions = 0
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()
        self._lock = threading.RLock()

    def tensors(self, table: TableName, version: int) -> Tensors:
        with self._lock:
            if (table, version) not in self._entries:
                self.put((table, version), Tensors(), [table], 0)
            found: Tensors = self.get((table, version)) or Tensors()
            return found

    def resident(self, table: TableName) -> Tensors | None:
        """The tensors of the newest version that has any."""
        with self._lock:
            found = [
                (key[1], entry.value)
                for key, entry in self._entries.items()
                if isinstance(key, tuple) and key[0] == table and entry.value.grids
            ]
        return max(found, key=lambda pair: pair[0])[1] if found else None

    def holds(self, key: Hashable) -> bool:
        return key in self._entries

    def get(self, key: Hashable, *also_used: Hashable) -> Any:
        with self._lock:
            if key not in self._entries:
                return None
            for used in filter(self._entries.__contains__, (*also_used, key)):
                self._entries.move_to_end(used)
            return self._entries[key].value

    def put(self, key: Hashable, value: Any, tables: Iterable[TableName], nbytes: int) -> None:
        """Add an entry, or note that it has grown. It may be evicted at once."""
        with self._lock:
            self._drop([key] if key in self._entries else [])
            self._entries[key] = _Entry(value, frozenset(tables), nbytes)
            self.nbytes += nbytes
            while self._entries and (self.nbytes > self.budget or len(self._entries) > _MAX_ENTRIES):
                oldest, entry = next(iter(self._entries.items()))
                self.evictions += 1
                if isinstance(entry.value, Tensors):
                    self.invalidate(entry.tables)
                else:
                    self._drop([oldest])

    def invalidate(self, tables: Iterable[TableName] | None) -> None:
        written = None if tables is None else frozenset(tables)
        with self._lock:
            self._drop([key for key, entry in self._entries.items() if written is None or entry.tables & written])

    def _drop(self, keys: list[Hashable]) -> None:
        for key in keys:
            self.nbytes -= self._entries.pop(key).nbytes
