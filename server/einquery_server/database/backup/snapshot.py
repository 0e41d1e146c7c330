"""Copies the file of a running database, block for block. The copy still holds what was deleted."""

from __future__ import annotations

import contextlib
import os
import shutil
from pathlib import Path

from einquery_server.context import Context
from einquery_server.database.storage.connection import Database
from einquery_server.errors import RequestError

_HEADER_BYTES = 3 * 4096  # each checkpoint ends by rewriting one of the file's headers
_COPY_BYTES = 8 << 20


def copy_file(database: Database, path: Path, context: Context) -> None:
    """Copy the file and its log, as a crash would leave them.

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
                return
    raise RequestError("busy", "CHECKPOINT statements kept changing the database file; try the backup again", 409)


def _read(database: Database, offset: int, size: int) -> bytes:
    assert database.raw_file is not None
    database.raw_file.seek(offset)
    return database.raw_file.read(size)
