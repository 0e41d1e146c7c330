"""The one DuckDB database of a server, opened and locked down."""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile
import threading
import warnings
from pathlib import Path

import duckdb

from einquery_server.archives import Archives
from einquery_server.database.catalog.entries import Builtins, read_builtins
from einquery_server.database.catalog.meta import prepare_database
from einquery_server.database.catalog.versions import Versions
from einquery_server.database.sql.names import literal, quote
from einquery_server.database.sql.statements import Parser
from einquery_server.database.storage.checkpoints import Checkpointer
from einquery_server.database.storage.locks import WriteLocks
from einquery_server.database.storage.memory_limit import MemoryLimit, highest_limit
from einquery_server.database.storage.recovery import open_and_recover
from einquery_server.errors import RequestError, StartupError
from einquery_server.settings import Settings

# Only a statement that is not a query is read that way, and its result is small.
warnings.filterwarnings("ignore", message="Arrow output on a DB-API result makes an extra copy")

BACKUP_PREFIX = "backup-"
_EMPTY_CATALOG = "_einquery_empty"

CONFIG: dict[str, str | bool | int | float | list[str]] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_community_extensions": False,
    "allow_persistent_secrets": False,
    "python_enable_replacements": False,
    "disable_database_invalidation": True,  # see Database.note_error
    "debug_abort_on_wal_failure": True,  # or a damaged log would lose commits in silence; see open_and_recover
    "allocator_background_threads": True,  # or an idle server keeps much of what its last large query freed
}
_LEAST_EXPRESSION_DEPTH = 1000  # DuckDB's default, which the server's own queries may need
_SET_BY_THE_SERVER = ["TimeZone", "enable_progress_bar", "enable_progress_bar_print", "memory_limit"]


class Database:
    def __init__(self, settings: Settings) -> None:
        path = settings.database
        self.read_dirs = tuple(
            Path(os.path.realpath(folder)) for folder in settings.read_dirs if isinstance(folder, Path)
        )
        for folder in self.read_dirs:
            if not folder.is_dir():
                raise StartupError(f"--read-dirs names {folder}, which is not a folder")
        self.file = None if path == ":memory:" else Path(os.path.realpath(os.path.expanduser(path)))
        self.parser = Parser(settings.max_sql_bytes, settings.max_sql_depth)
        self.batch_bytes = settings.batch_bytes
        self.archives = Archives(settings, self.owns)
        self.versions = Versions()
        self.locks = WriteLocks()
        self.checkpointer = Checkpointer(self.file, self.locks, self.cursor)
        self.backups = WriteLocks()
        self.failure: str | None = None  # why the database was given up, if it has been
        self._root_lock = threading.Lock()
        self._root = self._connect(settings)
        # For backups. It stays open, because closing any handle on a file drops the process's lock on that file.
        self.raw_file = None if self.file is None else self.file.open("rb", buffering=0)
        self.spill = Path(tempfile.mkdtemp(prefix="einquery-") if self.file is None else f"{self.file}.tmp")
        for unfinished in self.spill.glob(f"{BACKUP_PREFIX}*"):
            shutil.rmtree(unfinished, ignore_errors=True)
        try:
            self.catalog: str = self._root.execute("SELECT current_database()").fetchall()[0][0]
            # A stored macro may hide any built-in function, so these queries are run from an empty catalogue.
            self._root.execute(f"ATTACH ':memory:' AS {_EMPTY_CATALOG}; USE {_EMPTY_CATALOG}")
            prepare_database(self._root, self.catalog, path)
            self.builtins: Builtins = read_builtins(self._root)
            self._root.execute(f"USE {quote(self.catalog)}.main; DETACH {_EMPTY_CATALOG}")
            self.memory_limit = MemoryLimit(self._root.cursor(), settings)
            self._lock_down(settings.max_sql_depth)
        except BaseException as error:
            self.close()
            if isinstance(error, duckdb.Error):
                raise StartupError(f"cannot use the database {path}: {error}") from None
            raise
        self.begin, self.begin_read_only, self.commit, self.rollback = self._root.extract_statements(
            "BEGIN; BEGIN READ ONLY; COMMIT; ROLLBACK"
        )

    def cursor(self) -> duckdb.DuckDBPyConnection:
        with self._root_lock:  # a connection that is busy refuses a second caller
            return self._root.cursor()

    def note_error(self, error: BaseException, writing: bool) -> None:
        """Give the database up if the error may have damaged what DuckDB holds in memory.

        DuckDB would do so after any failed assertion. One in a read harms nothing, and must not stop a shared server.
        """
        if isinstance(error, duckdb.FatalException) or (writing and isinstance(error, duckdb.InternalException)):
            cause = str(error).partition("\n")[0]
            self.failure = f"DuckDB has failed, so the server must be restarted; committed data is safe. {cause}"

    def check(self) -> None:
        if self.failure is not None:
            raise RequestError("database_failed", self.failure, 503)

    def owns(self, path: Path) -> bool:
        """Whether a resolved path is the database, its log or its spill folder, which DuckDB lets SQL open."""
        beside = self.file is not None and (path == self.file or str(path).startswith(f"{self.file}.wal"))
        return beside or path.is_relative_to(self.spill)

    @property
    def passing_files(self) -> list[str]:
        """Typical names of the files that DuckDB makes as it goes."""
        logs = [f"{self.file}.wal{suffix}" for suffix in ("", ".checkpoint", ".recovery")] if self.file else []
        return [*logs, f"{self.spill}/duckdb_temp_storage_DEFAULT-0.tmp", f"{self.spill}/duckdb_temp_block-0.block"]

    def close(self) -> None:
        with self._root_lock:
            if self.failure is None and self.file is not None:
                with contextlib.suppress(duckdb.Error):  # the log then stays, and is replayed at the next start
                    self._root.execute("CHECKPOINT")
            self._root.close()
        if self.raw_file is not None:
            self.raw_file.close()
        else:
            shutil.rmtree(self.spill, ignore_errors=True)

    def _connect(self, settings: Settings) -> duckdb.DuckDBPyConnection:
        if self.file is not None and self.file.is_file() and not _is_duckdb_file(self.file):
            raise StartupError(f"{self.file} is not a DuckDB database; `einquery load` reads data files")
        config = {**CONFIG, "memory_limit": f"{highest_limit(settings)}B"}
        if settings.duckdb_threads:
            config["threads"] = settings.duckdb_threads
        try:
            return duckdb.connect(config=config) if self.file is None else open_and_recover(self.file, config)
        except duckdb.Error as error:
            if is_in_use(error):
                raise StartupError(f"the database {self.file} is in use by another program: {error}") from None
            raise StartupError(f"cannot open the database {self.file}: {error}") from None

    def _lock_down(self, max_sql_depth: int) -> None:
        self._root.execute(
            f"""SET GLOBAL TimeZone = 'UTC';
            SET GLOBAL immediate_transaction_mode = true; -- BEGIN takes the snapshot
            SET GLOBAL max_expression_depth = {max(max_sql_depth, _LEAST_EXPRESSION_DEPTH)};
            PRAGMA disable_checkpoint_on_shutdown; -- close() decides
            SET temp_directory = {literal(str(self.spill))};
            SET allowed_directories = [{", ".join(literal(str(folder)) for folder in self.read_dirs)}];
            SET allowed_configs = [{", ".join(map(literal, _SET_BY_THE_SERVER))}];
            SET enable_external_access = false;
            SET lock_configuration = true"""
        )


def is_in_use(error: duckdb.Error) -> bool:
    """Whether a database failed to open because another program, or another connection, has it open."""
    return any(words in str(error) for words in ("set lock", "same database file", "already attached"))


def _is_duckdb_file(path: Path) -> bool:
    """DuckDB would open a CSV or Parquet file as a view in memory, and every write would then be lost."""
    return path.suffix.lower() not in (".csv", ".tsv", ".parquet", ".json", ".jsonl", ".ndjson", ".gz", ".zst")
