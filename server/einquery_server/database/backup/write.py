"""Writes a backup: takes a snapshot, and inserts what it holds into a new file.

A copy of the database's blocks would keep deleted data: in free blocks, in rows that are only marked as deleted, in
indexes and in statistics.
"""

from __future__ import annotations

import contextlib
import tempfile
from pathlib import Path
from typing import BinaryIO

import duckdb

from einquery_server import memory
from einquery_server.database.backup import objects
from einquery_server.database.backup.rows import copy_rows
from einquery_server.database.backup.snapshot import copy_file
from einquery_server.database.failures import is_out_of_memory, request_error
from einquery_server.database.session import Session
from einquery_server.database.sql.names import BACKUP_CATALOG, PRIVATE_SCHEMA, literal, quote
from einquery_server.database.storage.connection import BACKUP_PREFIX, CONFIG
from einquery_server.errors import RequestError

_SNAPSHOT = "_einquery_snapshot"
_LEAST_MEMORY_BYTES = 64 << 20
_INSTANCE_BYTES = 32 << 20  # what a DuckDB takes beside its limit
_THREAD_BYTES = 256 << 20  # each thread buffers a row group of its own


def write_backup(session: Session) -> BinaryIO:
    """Returns the file, open and already unlinked."""
    database = session.database
    # An export from memory ends in a checkpoint, which no writer may overlap. That of a file holds up only backups.
    locks = database.locks if database.file is None else database.backups
    try:
        database.spill.mkdir(exist_ok=True)  # the one folder where the locked DuckDB may write
        with locks.alone(session.context), tempfile.TemporaryDirectory(None, BACKUP_PREFIX, database.spill) as folder:
            path = Path(folder, "backup.duckdb")
            if database.file is None:
                _export_memory(session, path)
            else:
                _export_file(session, path)
            return path.open("rb")
    except OSError as error:
        raise RequestError("disk_error", f"cannot write the backup: {error}", 507) from None


def _export_file(session: Session, path: Path) -> None:
    """A second DuckDB exports a snapshot, so that the server's own keeps no transaction open and cannot be harmed.

    It fills whatever memory it is given, so it gets a small share, and more only if indexes or wide rows need it.
    """
    ((threads,),) = session.cursor.execute("SELECT current_setting('threads')").fetchall()
    most = session.database.memory_limit.ceiling
    limit = min(most, max(most // 8, _LEAST_MEMORY_BYTES))
    snapshot = path.with_name("snapshot.duckdb")
    while True:
        copy_file(session.database, snapshot, session.context)
        config = {**CONFIG, "memory_limit": f"{limit}B", "threads": min(threads, 1 + limit // _THREAD_BYTES)}
        try:
            with (
                memory.reserve(limit + _INSTANCE_BYTES, "the backup"),
                duckdb.connect(config={**config, "temp_directory": str(path.with_name("spill"))}) as cursor,
            ):
                try:
                    return _export_snapshot(session, cursor, snapshot, path)
                finally:
                    session.context.attach(session.cursor)
        except duckdb.Error as error:  # not for the engine to see, which would take it for a fault of its own DuckDB
            if limit == most or not is_out_of_memory(error):
                raise request_error(error, session.context) from error
        limit = min(most, 2 * limit)
        for written in path.parent.glob(f"{path.name}*"):
            written.unlink()


def _export_snapshot(session: Session, cursor: duckdb.DuckDBPyConnection, snapshot: Path, path: Path) -> None:
    catalog = session.database.catalog  # the copy takes the same name, which a definition may spell out
    session.context.attach(cursor)
    cursor.execute(
        f"""PRAGMA disable_checkpoint_on_shutdown;
        ATTACH {literal(str(snapshot))} AS {_SNAPSHOT}; USE {_SNAPSHOT}; DETACH memory;
        ATTACH {literal(str(path))} AS {quote(catalog)};
        SET GLOBAL TimeZone = 'UTC';
        SET allowed_directories = [{", ".join(literal(str(folder)) for folder in session.database.read_dirs)}];
        SET enable_external_access = false"""
    )
    copier = cursor.cursor()  # its transaction goes on seeing the objects that copy_objects drops from the snapshot
    copier.execute(f"USE {quote(catalog)}.main; BEGIN; FROM {_SNAPSHOT}.{PRIVATE_SCHEMA}.format").fetchall()
    objects.copy_objects(cursor, _SNAPSHOT, catalog, by_sql=objects.uncopyable(cursor, _SNAPSHOT))
    session.context.attach(copier)
    _fill(copier, _SNAPSHOT, catalog)
    copier.execute(f"CHECKPOINT {quote(catalog)}")


def _export_memory(session: Session, path: Path) -> None:
    """A database in memory has no file to copy, so the server's own DuckDB exports it."""
    cursor, catalog = session.cursor, session.database.catalog
    cursor.execute(f"ATTACH {literal(str(path))} AS {BACKUP_CATALOG}")
    try:
        doubtful = objects.uncopyable(cursor, catalog)
        cursor.execute("BEGIN")
        try:
            objects.copy_objects(cursor, catalog, BACKUP_CATALOG)
        except (duckdb.CatalogException, duckdb.InternalException):
            if not doubtful:
                raise
            names = ", ".join(definition.name for definition in doubtful)
            message = f"DuckDB cannot export {names} from a :memory: database; keep the database in a file"
            raise RequestError("not_supported", message) from None
        _fill(cursor, catalog, BACKUP_CATALOG)
        session.checkpoint(f"CHECKPOINT {BACKUP_CATALOG}")
    finally:
        with session.context.shielded():
            with contextlib.suppress(duckdb.TransactionException):
                cursor.execute("ROLLBACK")
            cursor.execute(f"USE {quote(catalog)}; DETACH {BACKUP_CATALOG}")


def _fill(cursor: duckdb.DuckDBPyConnection, source: str, target: str) -> None:
    """Add rows and triggers to a target that has every other object, and commit the cursor's transaction."""
    copy_rows(cursor, source, target)
    objects.copy_triggers(cursor, source)
    if missing := objects.missing_objects(cursor, source, target):
        raise RequestError("database_error", f"the backup would lack {', '.join(missing)}", 500)
    cursor.execute("COMMIT")
