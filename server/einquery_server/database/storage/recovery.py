"""Opens a database file. If its write-ahead log cannot be replayed to its end, keeps the log and says what is lost.

By itself DuckDB takes a damaged length or header for the end of the log, and drops every later commit in silence.
"""

from __future__ import annotations

import contextlib
import logging
import mmap
import os
import re
import shlex
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb

from einquery_server.database.storage import wal
from einquery_server.errors import StartupError

log = logging.getLogger(__name__)

_BAD_CHECKSUM = re.compile(r"entry at byte position (\d+) computed checksum")


def open_and_recover(file: Path, config: dict[str, Any]) -> duckdb.DuckDBPyConnection:
    """The configuration must make DuckDB raise an error, where it would stop its replay early."""
    try:
        return duckdb.connect(file, config=config)
    except duckdb.Error as error:
        if "while replaying WAL" not in str(error):
            raise
        try:
            _cut_log(file, error)
        except OSError as failure:
            message = f"the log {file}.wal cannot be replayed to its end, and it cannot be kept aside: {failure}"
            raise StartupError(message) from None
    return duckdb.connect(file, config=config)


def _cut_log(file: Path, error: duckdb.Error) -> None:
    """Keep the log, and end it at its last intact commit. Refuses if DuckDB itself would not have dropped the rest."""
    path, second = Path(f"{file}.wal"), Path(f"{file}.wal.checkpoint")  # the second takes commits during a checkpoint
    cause = str(error).partition("\n")[0]
    bad_checksum = _BAD_CHECKSUM.search(cause)
    fault = int(bad_checksum[1]) - wal.PREFIX_BYTES if bad_checksum else None
    with _mapped(path) as first_log, _mapped(second) as second_log:
        rest, size = wal.remainder(first_log, fault), len(first_log)
        later_commits, later_tables = wal.contents(second_log)
    if rest.offset == size or not (bad_checksum or isinstance(error, duckdb.SerializationException)):
        raise StartupError(f"cannot open the database {file}, so its log is left as it is. {cause}")

    if rest.unfinished and not later_commits:
        kept = shutil.copy(path, f"{path}.unfinished")
        log.info("left out a write that a crash had cut short; the log is kept as %s", kept)
    else:
        damage = f"the log {path} is damaged between bytes {rest.offset} and {size}"
        lost = _in_words(rest.commits + later_commits, rest.tables | later_tables)
        if bad_checksum:
            raise StartupError(
                f"{damage}, which hold {lost}. Nothing was dropped. Restore a backup, or copy the database and its "
                f"log aside and give that part up with: truncate -s {rest.offset} {shlex.quote(str(path))}"
            )
        folder = _keep([file, path, *filter(Path.exists, [second])], path)
        log.error("%s. Dropped %s. The database and its log are kept, as they were found, in %s", damage, lost, folder)
        second.unlink(missing_ok=True)
    os.truncate(path, rest.offset)


def _in_words(commits: int, tables: frozenset[str]) -> str:
    count = f"at least {commits} commit{'s' * (commits > 1)}" if commits else "an unknown number of commits"
    return f"{count}, with writes to {', '.join(sorted(tables))}" if tables else count


def _keep(files: list[Path], beside: Path) -> Path:
    """The database is kept too: a log refers to its blocks, and fits it only until the next checkpoint."""
    stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    folder = Path(tempfile.mkdtemp(None, f"{beside.name}.damaged-{stamp}-", beside.parent))
    try:
        for file in files:
            with open(shutil.copy2(file, folder), "rb") as copy:
                os.fsync(copy.fileno())
    except OSError:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    return folder


@contextlib.contextmanager
def _mapped(path: Path) -> Iterator[wal.Log]:
    if not path.exists() or not path.stat().st_size:
        yield b""
        return
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        yield mapped
