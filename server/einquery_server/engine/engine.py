"""The engine's methods, one for each kind of request. They block, and any thread may call them."""

from __future__ import annotations

import contextlib
import functools
import logging
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO

import pyarrow as pa

from einquery.dense import Dense
from einquery_server.context import Context
from einquery_server.database import Database, Session, lookup
from einquery_server.database.analysis import policy
from einquery_server.database.analysis.signature import Signature, signature
from einquery_server.database.analysis.writes import is_private, with_triggered
from einquery_server.database.backup import write_backup
from einquery_server.database.catalog.versions import Changes, State
from einquery_server.database.failures import DUCKDB_ERRORS, read_only, request_error
from einquery_server.database.ingest.deferred import deliver_reached
from einquery_server.database.ingest.uploads import store
from einquery_server.database.lookup import Name
from einquery_server.database.sql.names import fold
from einquery_server.database.sql.parameters import Params
from einquery_server.database.sql.statements import Statement
from einquery_server.engine import tables
from einquery_server.engine.attach import attach
from einquery_server.engine.explain import column_types, explain_sql
from einquery_server.engine.route import Router
from einquery_server.engine.script import Script, parse
from einquery_server.engine.sessions import Sessions
from einquery_server.engine.streams import SessionStream
from einquery_server.errors import RequestError
from einquery_server.memory import Budget
from einquery_server.requests import AttachRequest, EinsumRequest, Mode, Options, QueryRequest, TableOperand
from einquery_server.results import Result
from einquery_server.settings import Settings
from einquery_server.stats import Stats

log = logging.getLogger(__name__)

# Interrupting DuckDB ends the transaction, which a client that only stops reading a result does not mean to do.
_GRACE_S = 1.0


class Engine:
    def __init__(self, settings: Settings) -> None:
        self._database = Database(settings)
        self._sessions = Sessions(settings, self._connect)
        self._counts: tables.Counts = {}
        self.memory = Budget(settings.memory)
        try:
            self._router = Router(settings, self.memory)
        except BaseException:
            self._database.close()
            raise
        self.memory.add_cache(self._database.archives)
        self.memory.watch(self._database.memory_limit)

    def query(self, request: QueryRequest, context: Context) -> Result:
        return self._from_resident(request, context) or self._query(request, context, Stats())

    def einsum(self, request: EinsumRequest, context: Context) -> Result:
        return self._from_resident(request, context) or self._einsum(request, context, Stats())

    def execute_many(self, sql: str, rows: Iterable[Params], options: Options, context: Context) -> int:
        """Run one statement for each row of parameters, all in one transaction. Returns the rows changed."""
        with self._session(context, options) as session:
            return Script(session, self._router, options, Stats()).run_many(sql, rows)

    def explain(self, request: QueryRequest | EinsumRequest, context: Context) -> dict[str, Any]:
        stats = Stats()
        with self._session(context, request.options) as session:
            if isinstance(request, QueryRequest):
                columns = explain_sql(session, self._router, request, stats)
            else:
                session.begin()
                columns = column_types(session, self._contract(session, request, stats, explain=True).schema)
        return {**stats.to_json(), "columns": columns}

    def parse(self, sql: str, context: Context) -> tuple[Statement, ...]:
        with self._session(context) as session:
            return parse(session, sql)

    def prepare(self, sql: str, context: Context) -> Signature:
        with self._session(context) as session:
            return signature(session, parse(session, sql))

    def upload(
        self,
        name: Name,
        data: Dense | pa.RecordBatchReader,
        mode: Mode,
        dims: list[str] | None,
        context: Context,
        temporary: bool = False,
    ) -> int:
        """Without `temporary`, only an append can reach a temporary table, as only INSERT can in SQL."""
        if temporary and context.session is None:
            raise RequestError("invalid_request", "a temporary table needs a session, or it would end with its upload")
        with self._session(context) as session:
            private = temporary and (mode != "append" or "triggers" not in session.temporaries.parts)
            claims = frozenset() if private else with_triggered(session, lookup.claims(name))
            session.begin(writable=not (temporary and context.read_only), claims=claims)
            table = tables.upload_target(session, name, temporary, appends=mode == "append")
            if mode == "append" and session.temporaries.all_deferred:
                deliver_reached(session, policy.check_table(session, table, append=True))
            count = store(session, table, data, mode, dims, self._router.session_tensor)
            session.autocommit()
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
            session.autocommit()
            return count

    def attach(self, request: AttachRequest, context: Context) -> dict[str, Any]:
        with self._session(context) as session:
            return attach(session, request)

    def tables(self, context: Context | None = None) -> list[dict[str, Any]]:
        with self._session(context or Context(), only_looks=True) as session:
            session.begin()
            return tables.listing(session, self._router, self._counts)

    def describe(self, name: Name, context: Context) -> dict[str, Any]:
        with self._session(context, only_looks=True) as session:
            session.begin()
            return tables.describe(session, self._router, name)

    def drop(self, name: Name, context: Context) -> None:
        with self._session(context) as session:
            with session.snapshot():
                sql = tables.drop_statement(session, name)
            Script(session, self._router, Options(timeout_s=None), Stats()).run(sql, None)

    def backup(self, context: Context) -> BinaryIO:
        """A DuckDB file that holds one snapshot of the whole database. It is deleted when it is closed."""
        if context.read_only:
            raise read_only()
        context.session = None  # it copies what is committed, whatever a session holds
        with self._session(context) as session:
            return write_backup(session)

    def open_session(self, context: Context) -> str:
        """Returns the id that later requests give as `Context.session`."""
        with self._failures(context):
            return self._sessions.open(context)

    def end_session(self, context: Context) -> None:
        self._sessions.end(context)

    def peek_session(self, context: Context) -> Session | None:
        """The request's session, whose state may be read. Another request may be using it."""
        return self._sessions.peek(context)

    def devices(self) -> list[dict[str, Any]]:
        return self._router.devices()

    def readiness(self) -> dict[str, Any]:
        readiness = self._router.readiness()
        if self._database.failure is not None:
            return {**readiness, "ready": False, "reason": self._database.failure}
        return readiness

    def counters(self) -> dict[str, float]:
        return {**self._router.counters(), **self.memory.counters(), "sessions": len(self._sessions)}

    def close(self) -> None:
        try:
            self.memory.close()
            self._sessions.close()
            self._router.close()
        finally:
            self._database.close()

    def _from_resident(self, request: QueryRequest | EinsumRequest, context: Context) -> Result | None:
        """Not in a session, whose names may mean other tables, and whose snapshot may be older."""
        context.limit(request.options.timeout_s)
        state = self._database.versions.state
        usable = context.session is None and state.settled and self._database.failure is None
        return self._router.from_resident(state, request, context) if usable else None

    def _query(self, request: QueryRequest, context: Context, stats: Stats) -> Result:
        session = self._open(context, request.options)
        try:
            with self._failures(context, session):
                result = Script(session, self._router, request.options, stats).run(request.sql, request.params)
        except BaseException:
            self._release(session, failed=True)
            raise
        release = functools.partial(self._release, session)
        if session.stream is None:
            release()
        elif context.session is None:
            result.on_close(release)
        else:
            context.grace_s = _GRACE_S if session.spans_requests else 0
            stream = result.read_through(lambda batches: SessionStream(batches, release))
            result.on_close(stream.close)
            self._sessions.streaming(session, stream)
        return result

    def _einsum(self, request: EinsumRequest, context: Context, stats: Stats) -> Result:
        with self._session(context, request.options) as session:
            if request.into is None:
                session.begin()
                return self._contract(session, request, stats)
            private = is_private(session, (request.into,))
            claims = frozenset() if private else lookup.claims(request.into)
            session.begin(writable=not (private and context.read_only), claims=claims)
            table = lookup.target(session, request.into)
            answer = self._contract(session, request, stats, download=not table.temporary).answer
            assert answer is not None
            count = store(session, table, answer, "replace", None, self._router.session_tensor)
            session.autocommit()
            return Result.of_count(count, stats)

    def _contract(
        self, session: Session, request: EinsumRequest, stats: Stats, explain: bool = False, download: bool = True
    ) -> Result:
        names: set[str] = set()
        for operand in request.operands if session.part("views") else ():
            if isinstance(operand, str | TableOperand):
                name = operand if isinstance(operand, str) else operand.table
                names |= policy.check_table(session, lookup.find(session, name).name).names
        session.reach_attached(names)
        session.attached.start(session.context, stats.chunks)
        return self._router.einsum(session, request, stats, explain, download)

    def _connect(self, context: Context, timezone: str = "UTC") -> Session:
        return Session(self._database, context, timezone, self._committed)

    def _open(self, context: Context, options: Options | None) -> Session:
        """The request's session, or one of its own. Pass it to `_release`."""
        timezone = "UTC" if options is None else options.timezone
        if options is not None:
            context.limit(options.timeout_s)
        with self._failures(context):
            if context.session is None:
                return self._connect(context, timezone)
            self._database.check()
            return self._sessions.lend(context, timezone)

    def _release(self, session: Session, failed: bool = False) -> None:
        if session.context.session is None:
            session.close()
        else:
            self._sessions.give_back(session, failed)

    @contextlib.contextmanager
    def _session(self, context: Context, options: Options | None = None, only_looks: bool = False) -> Iterator[Session]:
        """A failure ends the user's transaction, as in DuckDB, unless the request `only_looks` at the tables."""
        session, failed = self._open(context, options), not only_looks
        try:
            with self._failures(context, session):
                yield session
            failed = False
        finally:
            self._release(session, failed)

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
                lost = [table for key, table in changes.tables.items() if not self._database.versions.can_follow(key)]
                self._router.invalidate(None if changes.everything else lost)
            for key, dense in changes.stored.items():
                if (version := state.version(key)) is not None:
                    self._router.stored(changes.tables[key], version, dense)
        except Exception:  # the write is committed, so it must be acknowledged
            log.exception("could not update the tensor cache after a commit")
