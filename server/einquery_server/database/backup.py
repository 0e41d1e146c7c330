"""A copy of one snapshot of a running database, as a DuckDB file."""

from __future__ import annotations

import contextlib
import shutil
import uuid
from typing import BinaryIO

import duckdb

from .names import BACKUP_CATALOG, literal, quote
from .session import Session


def write_backup(session: Session) -> BinaryIO:
    """Returns the file, open and already unlinked. Other requests, writes included, carry on meanwhile."""
    database, cursor = session.database, session.cursor
    claim = database.locks.acquire(frozenset({BACKUP_CATALOG}), session.context)
    folder = database.spill / f"backup-{uuid.uuid4().hex}"  # the one place where the locked DuckDB may write
    try:
        folder.mkdir(parents=True)
        path = folder / "backup.duckdb"
        cursor.execute(f"ATTACH {literal(str(path))} AS {BACKUP_CATALOG}")
        try:
            cursor.execute("BEGIN")
            cursor.execute(f"COPY FROM DATABASE {quote(database.catalog)} TO {BACKUP_CATALOG}")
            cursor.execute("COMMIT")
        finally:
            with session.context.shielded():
                with contextlib.suppress(duckdb.TransactionException):
                    cursor.execute("ROLLBACK")
                cursor.execute(f"DETACH {BACKUP_CATALOG}")
        return path.open("rb")
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        database.locks.release(claim)
