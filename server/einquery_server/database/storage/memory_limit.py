"""DuckDB's memory limit, as a pool that the server's budget raises and lowers."""

from __future__ import annotations

import contextlib

import duckdb

from einquery_kernels.host import CORES
from einquery_server.memory import Usage
from einquery_server.settings import MiB, Settings

_USAGE = "SELECT tag, memory_usage_bytes FROM system.main.duckdb_memory()"
_EVICTABLE = frozenset({"BASE_TABLE", "IN_MEMORY_TABLE", "OVERFLOW_STRINGS", "EXTERNAL_FILE_CACHE", "OBJECT_CACHE"})
_THREAD_BYTES = 128 * MiB  # DuckDB's own advice for the least that a thread needs


def highest_limit(settings: Settings) -> int:
    return settings.duckdb_memory or settings.memory * 4 // 5


class MemoryLimit:
    """The budget calls it from one thread at a time."""

    def __init__(self, cursor: duckdb.DuckDBPyConnection, settings: Settings) -> None:
        self.limit = self.ceiling = highest_limit(settings)
        threads = max(4, settings.duckdb_threads or CORES)
        self.floor = min(self.ceiling, settings.memory // 4, threads * _THREAD_BYTES)
        self._cursor = cursor
        cursor.execute("SET SESSION immediate_transaction_mode = false")  # or it would hold checkpoints up

    def usage(self) -> Usage:
        try:
            used = self._cursor.execute(_USAGE).fetchall()
        except duckdb.Error:  # it cannot run even this, so it has nothing to spare
            return Usage(self.limit, self.limit)
        return Usage(sum(size for _, size in used), sum(size for tag, size in used if tag not in _EVICTABLE))

    def resize(self, limit: int) -> None:
        with contextlib.suppress(duckdb.Error):
            self._cursor.execute(f"SET memory_limit = '{limit}B'")
            self.limit = limit
