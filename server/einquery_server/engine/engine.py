"""The engine's methods, one for each kind of request. They block, and any thread may call them."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterable, Iterator
from typing import Any, BinaryIO, TypeVar

import pyarrow as pa

from einquery.dense import Dense
from einquery_server.context import Context
from einquery_server.database import Database, Session
from einquery_server.database.catalog import lookup
from einquery_server.database.catalog.lookup import Name
from einquery_server.database.catalog.versions import Changes, State
from einquery_server.database.failures import DUCKDB_ERRORS, read_only, request_error
from einquery_server.database.sql import policy
from einquery_server.database.sql.names import fold
from einquery_server.database.sql.parameters import Params
from einquery_server.database.sql.writes import with_triggered
from einquery_server.database.storage.backup import write_backup
from einquery_server.database.storage.ingest import store
from einquery_server.engine import tables
from einquery_server.engine.explain import column_types, explain_sql, result_schema
from einquery_server.engine.repeats import Repeats, key_of
from einquery_server.engine.route import Router
from einquery_server.engine.script import Script
from einquery_server.requests import EinsumRequest, Mode, Options, QueryRequest, TableOperand
from einquery_server.results import Result
from einquery_server.settings import Settings
from einquery_server.stats import Stats

log = logging.getLogger(__name__)
R = TypeVar("R", QueryRequest, EinsumRequest)


class Engine:
    def __init__(self, settings: Settings) -> None:
        self._database = Database(settings)
        self._repeats = Repeats(self._database.versions.state)
        self._counts: tables.Counts = {}
        try:
            self._router = Router(settings)
        except BaseException:
            self._database.close()
            raise

    def query(self, request: QueryRequest, context: Context) -> Result:
        return self._repeated(request, context, self._query)

    def einsum(self, request: EinsumRequest, context: Context) -> Result:
        return self._repeated(request, context, self._einsum)

    def execute_many(self, sql: str, rows: Iterable[Params], context: Context) -> int:
        """Run one statement for each row of parameters, all in one transaction. Returns the rows changed."""
        with self._session(context) as session:
            return Script(session, self._router, Options(timeout_s=None), Stats()).run_many(sql, rows)

    def explain(self, request: QueryRequest | EinsumRequest, context: Context) -> dict[str, Any]:
        stats = Stats()
        with self._session(context, request.options) as session:
            if isinstance(request, QueryRequest):
                columns = explain_sql(session, self._router, request, stats)
            else:
                session.begin()
                columns = column_types(session, self._contract(session, request, stats, explain=True).schema)
        return {**stats.to_json(), "columns": columns}

    def prepare(self, sql: str, context: Context) -> tuple[pa.Schema | None, int]:
        """The result's schema, if it can be known before the parameters are, and the number of parameters."""
        with self._session(context) as session:
            return result_schema(session, self._router, sql)

    def upload(
        self, name: Name, data: Dense | pa.RecordBatchReader, mode: Mode, dims: list[str] | None, context: Context
    ) -> int:
        with self._session(context) as session:
            session.begin(writable=True, claims=with_triggered(session, lookup.claims(name)))
            count = store(session, lookup.target(session, name), data, mode, dims)
            session.commit()
            return count

    def upload_all(
        self,
        schema: str,
        members: list[str],
        uploads: Iterable[tuple[Dense | pa.RecordBatchReader, list[str] | None]],
        mode: Mode,
        context: Context,
    ) -> int:
        """Store several tables in one schema, which is made if need be: all of them, or none."""
        with self._session(context) as session:
            session.begin(writable=True, claims=frozenset(map(fold, [schema, *members])))
            lookup.ensure_schema(session, schema)
            count = sum(
                store(session, lookup.target(session, (schema, member)), data, mode, dims)
                for member, (data, dims) in zip(members, uploads, strict=True)
            )
            session.commit()
            return count

    def tables(self) -> list[dict[str, Any]]:
        with self._session(Context()) as session:
            session.begin()
            return tables.listing(session, self._router, self._counts)

    def describe(self, name: Name, context: Context) -> dict[str, Any]:
        with self._session(context) as session:
            session.begin()
            return tables.describe(session, self._router, name)

    def drop(self, name: Name, context: Context) -> None:
        with self._session(context) as session:
            session.begin()
            sql = tables.drop_statement(session, name)
            session.rollback()
            Script(session, self._router, Options(timeout_s=None), Stats()).run(sql, None)

    def backup(self, context: Context) -> BinaryIO:
        """A DuckDB file that holds one snapshot of the whole database. It is deleted when it is closed."""
        if context.read_only:
            raise read_only()
        with self._session(context) as session:
            return write_backup(session)

    def devices(self) -> list[dict[str, Any]]:
        return self._router.devices()

    def readiness(self) -> dict[str, Any]:
        readiness = self._router.readiness()
        if self._database.failure is not None:
            return {**readiness, "ready": False, "reason": self._database.failure}
        return readiness

    def stamp(self) -> object:
        """While this stays equal, a request costs about what it did before: nothing is written, loaded or evicted."""
        return self._database.versions.state, self._router.stamp()

    def counters(self) -> dict[str, float]:
        return self._router.counters()

    def close(self) -> None:
        try:
            self._router.close()
        finally:
            self._database.close()

    def _repeated(self, request: R, context: Context, run: Callable[[R, Context, Stats], Result]) -> Result:
        stats, key, repeats, versions = Stats(), key_of(request), self._repeats, self._database.versions
        context.limit(request.options.timeout_s)
        if repeats.state is not (state := versions.state):
            repeats = self._repeats = Repeats(state)
        if self._database.failure is None and (result := repeats.run(key, context, stats)):
            return result
        result = run(request, context, stats)
        if versions.state is state:
            repeats.remember(key, result)
        return result

    def _query(self, request: QueryRequest, context: Context, stats: Stats) -> Result:
        session = self._open(context, request.options)
        try:
            with self._failures(context, session):
                result = Script(session, self._router, request.options, stats).run(request.sql, request.params)
        except BaseException:
            session.close()
            raise
        if session.streaming:
            result.on_close(session.close)
        else:
            session.close()
        return result

    def _einsum(self, request: EinsumRequest, context: Context, stats: Stats) -> Result:
        with self._session(context, request.options) as session:
            if request.into is None:
                session.begin()
                return self._contract(session, request, stats)
            session.begin(writable=True, claims=lookup.claims(request.into))
            table, answer = lookup.target(session, request.into), self._contract(session, request, stats).answer
            assert answer is not None
            count = store(session, table, answer.whole(), "replace", None)
            session.commit()
            return Result.of_count(count, stats)

    def _contract(self, session: Session, request: EinsumRequest, stats: Stats, explain: bool = False) -> Result:
        for operand in request.operands if session.part("views") else ():
            if isinstance(operand, str | TableOperand):
                name = operand if isinstance(operand, str) else operand.table
                policy.check_table(session, lookup.find(session, name).name)
        return self._router.einsum(session, request, stats, explain=explain)

    def _open(self, context: Context, options: Options | None) -> Session:
        if options is not None:
            context.limit(options.timeout_s)
        with self._failures(context):
            return Session(self._database, context, "UTC" if options is None else options.timezone, self._committed)

    @contextlib.contextmanager
    def _session(self, context: Context, options: Options | None = None) -> Iterator[Session]:
        with self._open(context, options) as session, self._failures(context, session):
            yield session

    @contextlib.contextmanager
    def _failures(self, context: Context, session: Session | None = None) -> Iterator[None]:
        try:
            yield
        except DUCKDB_ERRORS as error:
            self._database.note_error(error, writing=session is not None and session.writable)
            raise request_error(error, context) from error

    def _committed(self, changes: Changes, state: State) -> None:
        """Versions alone keep the cache right. This frees its memory early, and saves a scan of a new table."""
        try:
            if changes.tables or changes.everything:
                self._router.invalidate(None if changes.everything else list(changes.tables.values()))
            for key, dense in changes.stored.items():
                if (version := state.version(key)) is not None:
                    self._router.stored(changes.tables[key], version, dense)
        except Exception:  # the write is committed, so it must be acknowledged
            log.exception("could not update the tensor cache after a commit")
