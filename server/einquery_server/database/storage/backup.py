"""A copy of one committed state of a running database, as a DuckDB file."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

import duckdb

from einquery_server.context import Context
from einquery_server.database.session import Session
from einquery_server.database.sql.names import BACKUP_CATALOG, literal, quote
from einquery_server.database.storage.connection import BACKUP_PREFIX, Database
from einquery_server.errors import RequestError

_HEADER_BYTES = 3 * 4096  # each checkpoint ends by rewriting one of the file's headers
_COPY_BYTES = 8 << 20


def write_backup(session: Session) -> BinaryIO:
    """Returns the file, open and already unlinked."""
    database = session.database
    # An export ends in a checkpoint, which no writer may overlap. A file's copy keeps only other backups waiting.
    locks = database.locks if database.file is None else database.backups
    try:
        database.spill.mkdir(exist_ok=True)  # the one folder where the locked DuckDB may write
        with locks.alone(session.context), tempfile.TemporaryDirectory(None, BACKUP_PREFIX, database.spill) as folder:
            path = Path(folder, "memory.duckdb" if database.file is None else database.file.name)
            if database.file is None:
                _export(session, path)
            else:
                _copy(database, path, session.context)
            return path.open("rb")
    except OSError as error:
        raise RequestError("disk_error", f"cannot write the backup: {error}", 507) from None


def _copy(database: Database, path: Path, context: Context) -> None:
    """Copy the file and its log, as a crash would leave them, and let DuckDB recover that copy.

    Between checkpoints DuckDB overwrites no block that the file's header or the log refers to. So commits may go on
    while the file is copied. Only if a checkpoint gets in the way is the copy made again with commits held back.
    """
    for hold_commits in (False, True, True, True):
        with contextlib.ExitStack() as paused:
            paused.enter_context(database.versions.commits_paused(context))
            header = _read(database, 0, _HEADER_BYTES)
            Path(f"{path}.wal").unlink(missing_ok=True)
            with contextlib.suppress(FileNotFoundError):
                shutil.copyfile(f"{database.file}.wal", f"{path}.wal")
            if os.path.exists(f"{database.file}.wal.checkpoint"):  # a checkpoint is under way, with a second log
                continue
            if not hold_commits:
                paused.close()
            with path.open("wb") as copy:
                while piece := _read(database, copy.tell(), _COPY_BYTES):
                    context.check()
                    copy.write(piece)
            if _read(database, 0, _HEADER_BYTES) == header:
                break
    else:
        raise RequestError("busy", "CHECKPOINT statements kept changing the database file; try the backup again", 409)
    with duckdb.connect(path, config={"autoinstall_known_extensions": False}) as recovered:
        recovered.execute("CHECKPOINT")


def _read(database: Database, offset: int, size: int) -> bytes:
    assert database.raw_file is not None
    database.raw_file.seek(offset)
    return database.raw_file.read(size)


def _export(session: Session, path: Path) -> None:
    """A database in memory has no file to copy, so DuckDB copies its contents. It leaves out triggers."""
    cursor, catalog = session.cursor, session.database.catalog
    cursor.execute(f"ATTACH {literal(str(path))} AS {BACKUP_CATALOG}")
    try:
        cursor.execute(f"BEGIN; COPY FROM DATABASE {quote(catalog)} TO {BACKUP_CATALOG}")
        triggers = cursor.execute("SELECT sql FROM system.main.duckdb_triggers()").fetchall()
        cursor.execute(f"USE {BACKUP_CATALOG}")
        for (sql,) in triggers:
            cursor.execute(sql)
        cursor.execute("COMMIT")
        session.checkpoint(f"CHECKPOINT {BACKUP_CATALOG}")
    finally:
        with session.context.shielded():
            with contextlib.suppress(duckdb.TransactionException):
                cursor.execute("ROLLBACK")
            cursor.execute(f"USE {quote(catalog)}; DETACH {BACKUP_CATALOG}")
