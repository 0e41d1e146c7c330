"""Checkpoints, which fold the log into the file and free the blocks of replaced tables."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from pathlib import Path

import duckdb

from einquery_server.context import Context
from einquery_server.database.storage.locks import WriteLocks
from einquery_server.errors import RequestError

_LOG_BYTES = 32 << 20  # twice the size at which DuckDB would checkpoint by itself
_GROWTH_BYTES = 256 << 20
_PATIENCE_S = 2.0
_REST_S = 20.0


def checkpoint(
    cursor: duckdb.DuckDBPyConnection, sql: duckdb.Statement | str, context: Context, wait_s: float = 10
) -> None:
    """Run a CHECKPOINT while no writer is at work. Snapshots from before the last commit hold it up."""
    deadline = time.monotonic() + wait_s
    while True:
        try:
            cursor.execute(sql)
            return
        except duckdb.TransactionException:
            context.check()
            if time.monotonic() > deadline:
                message = "cannot checkpoint while a long query reads an older snapshot; try again when it ends"
                raise RequestError("busy", message, 409) from None
            time.sleep(0.01)


class Checkpointer:
    """DuckDB checkpoints only at a commit that overlaps no other transaction, and a busy server has none.

    The log, the file and the memory in use would then grow without end, so writers are held back to make room for one.
    """

    def __init__(self, file: Path | None, locks: WriteLocks, cursor: Callable[[], duckdb.DuckDBPyConnection]) -> None:
        self._file, self._locks, self._cursor = file, locks, cursor
        self._turn = threading.Lock()
        self._not_before = 0.0
        self._log_bytes = self._file_bytes = 0  # the log when last seen, and the file when the log last shrank

    def run_if_overdue(self) -> None:
        """Call it before a write begins. If a long upload or query is in the way, it gives up for a while."""
        if not self._turn.acquire(blocking=False):
            return
        try:
            if time.monotonic() >= self._not_before and self._is_overdue():
                with self._locks.alone(Context(_PATIENCE_S)), self._cursor() as cursor:
                    checkpoint(cursor, "CHECKPOINT", Context(), _PATIENCE_S)
                self._is_overdue()
        except RequestError:
            self._not_before = time.monotonic() + _REST_S
        finally:
            self._turn.release()

    def _is_overdue(self) -> bool:
        if self._file is None:
            return False
        log, file = _size(Path(f"{self._file}.wal")), _size(self._file)
        if log < self._log_bytes or not self._log_bytes:
            self._file_bytes = file
        self._log_bytes = log
        return log > _LOG_BYTES or file - self._file_bytes > max(_GROWTH_BYTES, self._file_bytes // 2)


def _size(path: Path) -> int:
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0
