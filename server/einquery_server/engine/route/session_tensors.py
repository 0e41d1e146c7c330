"""The tensors of sessions' temporary tables.

One whose rows DuckDB has is cached like any other table's. One whose rows are deferred is the only copy, so its session
holds it, and the cache cannot evict it.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass, replace

from einquery.dense import Cells, Dense
from einquery_server import memory
from einquery_server.database import Session, TableName
from einquery_server.database.temporaries import Temporaries
from einquery_server.errors import RequestError
from einquery_server.runtime.device import TensorLost
from einquery_server.tensor.adopt import cell_bytes, grid_of
from einquery_server.tensor.cache import Cache, Key
from einquery_server.tensor.load import Tensors


@dataclass(frozen=True, eq=False)
class SessionTensor:
    """A temporary table's `DeferredRows`."""

    table: TableName
    columns: Hashable
    count: int
    tensors: Tensors
    _dense: Dense
    _owner: SessionTensors

    def dense(self) -> Dense:
        try:
            columns = (Cells(c.values, c.valid) if isinstance(c, Cells) else c for c in self._dense.columns)
            return replace(self._dense, columns=tuple(columns))
        except TensorLost as error:
            message = f"the temporary table {self.table.name!r} must be made again: {error}"
            raise RequestError("table_lost", message, 410) from None

    def on_delivery(self, session: Session) -> None:
        self._owner.cache.put(self._owner.key(session, self.table), self.tensors)


class SessionTensors:
    def __init__(self, cache: Cache, budget: int) -> None:
        """The budget is for deferred tables, wherever they lie, so that the host has room for all that are evicted."""
        self.cache = cache
        self._budget = budget
        self._keys: weakref.WeakKeyDictionary[Temporaries, dict[TableName, Key]] = weakref.WeakKeyDictionary()
        self._sizes: weakref.WeakKeyDictionary[SessionTensor, int] = weakref.WeakKeyDictionary()
        self._lock = threading.RLock()

    @property
    def nbytes(self) -> int:
        with self._lock:
            return sum(self._sizes.values())

    def key(self, session: Session, table: TableName) -> Key:
        """A temporary table's place in the cache, which it leaves when it changes or its session ends."""
        if (keys := self._keys.get(session.temporaries)) is None:
            keys = self._keys[session.temporaries] = {}
            session.on_close.append(lambda: self.cache.drop(keys.values()))
        old, keys[table] = keys.get(table), (table, session.temporary_version(table))
        self.cache.drop([old] if old and old != keys[table] else [])
        return keys[table]

    def of(self, table: TableName, dense: Dense, columns: Hashable) -> SessionTensor | None:
        """None if DuckDB must have the rows now: it can spill them to disk, or might store other values."""
        size = cell_bytes(dense)
        if size > self._budget:
            return None
        try:
            with memory.reserve(0 if dense.present is None else size, f"keeping {table.name}"):
                grid = grid_of(table.name, dense)
        except memory.NoMemory:
            return None
        with self._lock:
            if grid is None or self.nbytes + size > self._budget:
                return None
            tensors = Tensors()
            tensors.grids, tensors.rows = [grid], grid.rows
            made = SessionTensor(table, columns, grid.rows, tensors, dense, self)
            self._sizes[made] = size
            return made
