"""Runs a request's statements in order: transactions, the policy, the router, then DuckDB."""

from __future__ import annotations

import itertools
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

import duckdb
import pyarrow as pa

from einquery.dense import Dense
from einquery_server import memory
from einquery_server.context import Context
from einquery_server.database import Session
from einquery_server.database.analysis import policy, writes
from einquery_server.database.analysis.edits import recording_rows
from einquery_server.database.analysis.read_only import as_stored
from einquery_server.database.analysis.writes import BEGIN_VERBS, COMMIT_VERBS, ROLLBACK_VERBS, TRANSACTION_VERBS
from einquery_server.database.failures import DUCKDB_ERRORS, is_out_of_memory, read_only, request_error
from einquery_server.database.ingest.deferred import deliver, deliver_for, needed_committed
from einquery_server.database.reading import Rows, batch_rows, start_reading
from einquery_server.database.sql.footprint import running_bytes
from einquery_server.database.sql.parameters import Params, deal, split
from einquery_server.database.sql.statements import Statement
from einquery_server.engine import temporary_tables
from einquery_server.engine.commit_log import CommitLog
from einquery_server.engine.provenance import inherit, sources_for, sources_of
from einquery_server.engine.route import Route, Router
from einquery_server.errors import RequestError
from einquery_server.requests import Options
from einquery_server.results import Result
from einquery_server.stats import Stats, milliseconds_since

_CONFLICT_RETRIES = 8
_AGGREGATES = frozenset({"sum", "avg", "mean", "count", "min", "max"})


class Script:
    def __init__(self, session: Session, router: Router, options: Options, stats: Stats) -> None:
        self._session, self._router, self._options, self._stats = session, router, options, stats
        self._rows_changed = 0

    def run(self, sql: str, params: Params) -> Result:
        """Outside BEGIN and COMMIT each statement commits by itself.

        The result is the one that DuckDB gives: that of the last statement to return rows, else the last statement's.
        """
        session = self._session
        parser = partial(session.database.parser.parse, session.cursor, sql, runs_now=True)
        statements = _screened(session, self._router.parse(sql, parser))
        dealt = deal(statements, params)
        last_query = max((index for index, each in enumerate(statements) if each.is_select), default=-1)
        result, rows, log = Result.empty(self._stats), None, CommitLog(len(statements))
        if len(statements) > 1:
            session.context.footnote = log.describe
        for index, (statement, values) in enumerate(zip(statements, dealt, strict=True)):
            if index and writes.returns_rows(session, statements[index - 1]):
                rows = self._set_aside(result) if index > last_query else None
            if session.stream is not None:
                self._drain(result)
            if session.in_transaction:
                session.autocommit()
            log.start(wrote=writes.may_write(session, statement) and statement.wrapper in ("", "analyze"))
            if statement.verb in TRANSACTION_VERBS:
                result = self._control(statement, statements[index + 1 :])
            elif session.in_user_transaction:
                result = self._in_transaction(statement, values)
            else:
                result = self._with_memory(partial(self._autocommit, statement, values))
            if not session.in_user_transaction:
                log.settle(committed=statement.verb not in ROLLBACK_VERBS)
        if session.in_user_transaction and not session.spans_requests:
            raise RequestError(
                "open_transaction",
                "the request ended inside a transaction, so the transaction was rolled back; "
                "send BEGIN and COMMIT in the same request, or use a session",
            )
        if rows is not None and not writes.returns_rows(session, statements[-1]):
            result = rows
        result.rows_changed = self._rows_changed
        return result

    def run_many(self, sql: str, rows: Iterable[Params]) -> int:
        session = self._session
        statement = only_statement(session, sql, "a batch of parameters")
        if statement.verb in TRANSACTION_VERBS:
            raise RequestError("transaction_error", f"{statement.verb.upper()} takes no batch of parameters")
        self._begin([statement], writable=True)
        session.in_user_transaction = True
        for row in rows:
            session.context.check()
            (values,) = deal([statement], row)
            self._drain(self._execute(statement, values, policy.check(session, statement, values)))
        if not session.spans_requests:
            session.commit()
        return self._rows_changed

    def _set_aside(self, result: Result) -> Result:
        """The same rows, free of the cursor, which the statements after them need."""
        if self._session.stream is None:
            return result
        spool = tempfile.TemporaryFile()  # noqa: SIM115, the result closes it
        with pa.ipc.new_stream(spool, result.schema) as writer:
            for batch in result.batches():
                writer.write_batch(batch)
        self._session.end_stream()
        spool.seek(0)
        kept = Result(result.schema, pa.ipc.open_stream(spool), self._stats, types=result.types)
        kept.sources = result.sources
        kept.on_close(spool.close)
        return kept

    def _drain(self, result: Result) -> None:
        """A query's errors count even when its rows are not wanted."""
        for _ in result.batches():
            pass
        self._session.end_stream()

    def _control(self, statement: Statement, later: Sequence[Statement]) -> Result:
        session = self._session
        if statement.wrapper:
            raise RequestError("not_supported", f"{statement.verb.upper()} cannot be explained or prepared")
        if statement.verb in BEGIN_VERBS:
            session.check_not_aborted()
            if session.in_user_transaction:
                raise RequestError("transaction_error", "cannot start a transaction within a transaction")
            inside = list(itertools.takewhile(lambda each: each.verb not in COMMIT_VERBS + ROLLBACK_VERBS, later))
            writable = "only" not in statement.words
            if len(inside) == len(later) and session.context.session is not None:
                session.begin_spanning(writable)
            else:
                self._begin(inside, writable)
                session.in_user_transaction = True
        elif not session.in_user_transaction:
            raise RequestError("transaction_error", f"cannot {statement.verb}: no transaction is active")
        elif statement.verb in COMMIT_VERBS:
            session.commit()
        else:
            session.rollback()
        return Result.empty(self._stats)

    def _in_transaction(self, statement: Statement, params: Params) -> Result:
        session = self._session
        if session.spans_requests:
            self._begin([statement], writes.may_write(session, statement))
        reach = policy.check(session, statement, params)
        if session.spans_requests and writes.advances_sequence(reach):
            self._begin([statement], writable=True)
        return self._execute(statement, params, reach)

    def _begin(self, statements: Sequence[Statement], writable: bool) -> None:
        """A read-only token may still make temporary tables. DuckDB refuses it every other write."""
        if writable and not self._session.context.read_only:
            self._session.begin(writable=True, claims=writes.claimed_names(self._session, statements))
        else:
            self._session.begin()

    def _with_memory(self, run: Callable[[], Result]) -> Result:
        """A statement that ran out of memory runs once more, if other requests or the caches held much of it."""
        steps, changed = len(self._stats.steps), self._rows_changed
        try:
            return run()
        except DUCKDB_ERRORS as error:
            if not is_out_of_memory(error):
                raise
            self._session.rollback()
            with memory.more_for_duckdb() as has_more:
                if not has_more:
                    raise
                del self._stats.steps[steps:]
                self._rows_changed = changed
                return run()

    def _autocommit(self, statement: Statement, params: Params) -> Result:
        session = self._session
        writable = writes.may_write(session, statement)
        if not writable:
            session.begin()
            reach = policy.check(session, statement, params)
            if statement.verb in ("checkpoint", "force") and not statement.wrapper:
                session.rollback()
                with session.database.locks.alone(session.context):
                    session.checkpoint(statement.parsed)
                self._stats.step("sql", "duckdb")
                return Result.empty(self._stats)
            if self._committed_deferred_rows(reach):
                return self._autocommit(statement, params)
            if not writes.advances_sequence(reach):
                return self._execute(statement, params, reach)
            session.rollback()
        for attempt in range(_CONFLICT_RETRIES):
            try:
                return self._write(statement, params)
            except duckdb.Error as error:  # with a writer that the claims did not foresee, such as a foreign key's
                if request_error(error, session.context).code != "write_conflict":
                    raise
                session.rollback()
                time.sleep(0.005 * 2**attempt)
        return self._write(statement, params)

    def _write(self, statement: Statement, params: Params) -> Result:
        self._begin([statement], writable=True)
        reach = policy.check(self._session, statement, params)
        if self._committed_deferred_rows(reach):
            return self._write(statement, params)
        result = self._execute(statement, params, reach)
        self._session.commit()
        return result

    def _committed_deferred_rows(self, reach: policy.Reach) -> bool:
        """Whether the open transaction had to be spent on giving DuckDB the rows of some temporary tables."""
        if tables := needed_committed(self._session, reach):
            deliver(self._session, tables)
            self._session.commit()
        return bool(tables)

    def _execute(self, statement: Statement, params: Params, reach: policy.Reach) -> Result:
        """Run a statement inside the open transaction: to its end, if it writes."""
        with (
            memory.reserve(running_bytes(statement.text, params), "binding the statement and its parameters"),
            recording_rows(self._session, statement, params, self._router.cached),
        ):
            return self._dispatch(statement, params, reach)

    def _dispatch(self, statement: Statement, params: Params, reach: policy.Reach) -> Result:
        session = self._session
        session.context.check()
        fires_triggers = not statement.is_select and bool(session.attached.reached and session.part("triggers"))
        session.attached.start(session.context, self._stats.chunks, may_narrow=not fires_triggers)
        statement = as_stored(session, statement)
        reads = not (writes.advances_sequence(reach) or writes.may_write(session, statement))
        if reads and statement.is_select:
            return self._select(statement, params, reach)
        if statement.embedded is None:
            if statement.mentions.calls & _AGGREGATES and self._options.route != "never" and statement.verb != "create":
                self._stats.decline("only SELECT, CREATE TABLE AS and INSERT ... SELECT can run on kernels")
            deliver_for(session, statement, reach)
            with writes.recording(session, statement, reach):
                return self._run(statement.parsed, params, statement, stream=reads)
        inner, outer = split(statement, params)
        download = temporary_tables.made_by(statement) is None
        route = self._router.select(
            session, statement.embedded.query, inner, self._options, self._stats, download=download
        )
        try:
            return self._write_routed(statement, route, params if route.sql is None else outer, reach)
        except DUCKDB_ERRORS as error:
            if route.sql is None:
                raise
            route = self._fall_back(error, statement.embedded.query, inner)
        reach = policy.check(session, statement, params)
        return self._write_routed(statement, route, params if route.sql is None else outer, reach)

    def _write_routed(self, statement: Statement, route: Route, params: Params, reach: policy.Reach) -> Result:
        session, embedded, definition = self._session, statement.embedded, statement.definition
        assert embedded is not None
        fills = definition if embedded.fills_new_table and definition and not definition.if_clause else None
        sources = sources_for(session, fills.name[-1], reach.names, embedded.query) if fills and fills.name else []
        if count := temporary_tables.keep(session, self._router, statement, reach, route):
            self._rows_changed += count
            result = Result.of_count(count, self._stats)
        else:
            deliver_for(session, statement, reach, is_routed=route.sql is not None)
            with writes.recording(session, statement, reach):
                result = self._run(embedded.around(route.sql()) if route.sql else statement.parsed, params, statement)
        route.finished()
        if fills and (sources or isinstance(route.answer, Dense)) and (table := session.resolve(fills.name)):
            inherit(session, table, sources)
            if isinstance(route.answer, Dense) and not table.temporary and table.key in session.changes.tables:
                session.changes.stored[table.key] = route.answer
        return result

    def _select(self, statement: Statement, params: Params, reach: policy.Reach) -> Result:
        sources = sources_of(self._session, reach.names, statement.text)  # first: it would end the cursor's stream
        route = self._router.select(self._session, statement.text, params, self._options, self._stats, sources=sources)
        try:
            result = self._answer(route, statement, params, reach)
        except DUCKDB_ERRORS as error:
            if route.sql is None:
                raise
            route = self._fall_back(error, statement.text, params)
            policy.check(self._session, statement, params)
            result = self._answer(route, statement, params, reach)
        result.sources = sources
        return result

    def _answer(self, route: Route, statement: Statement, params: Params, reach: policy.Reach) -> Result:
        if route.answer is not None:
            route.finished()
            self._stats.step("emit", "cpu", rows=route.answer.num_rows)
            return Result.of_answer(route.answer, self._stats)
        started, step = time.perf_counter(), self._stats.step("sql", "duckdb")
        if route.sql is None:
            deliver_for(self._session, statement, reach)
        sql, params = (route.sql(), None) if route.sql else (statement.parsed, params)
        rows = start_reading(self._session.cursor, sql, self._session.database.batch_bytes, params)
        result = self._read(rows, ended=route.finished)
        step["elapsed_ms"] = milliseconds_since(started)
        return result

    def _fall_back(self, error: BaseException, sql: str, params: Params) -> Route:
        """DuckDB failed over the kernels' result. Let it run the statement as written, to give its own answer."""
        if self._session.in_user_transaction:
            raise error
        self._session.recover()
        self._stats.decline(f"DuckDB reran the statement, which failed over the kernels' result: {str(error)[:200]}")
        never = self._options.model_copy(update={"route": "never"})
        return self._router.select(self._session, sql, params, never, self._stats)

    def _read(self, rows: Rows, stream: bool = True, ended: Callable[[], None] = lambda: None) -> Result:
        """Read as far as the second batch, so that early errors come before any rows do."""
        types, reader = rows
        head = list(itertools.islice(reader, 2) if stream else memory.gather(reader, "the rows that a write returns"))
        if not stream or len(head) < 2:
            ended()
            return Result(reader.schema, head, self._stats, types=types)
        self._session.stream = reader
        return Result(reader.schema, _rest(head, reader, self._session.context, ended), self._stats, types=types)

    def _run(self, sql: duckdb.Statement | str, params: Params, statement: Statement, stream: bool = False) -> Result:
        started, step = time.perf_counter(), self._stats.step("sql", "duckdb")
        cursor = self._session.cursor.execute(sql, params)
        columns = cursor.description or []
        names = [column[0] for column in columns]
        if names in (["Count"], ["Success"]) and not writes.returns_rows(self._session, statement):
            rows = cursor.fetchall()
            self._rows_changed += rows[0][0] if rows else 0
            result = Result.of_count(rows[0][0], self._stats) if rows else Result.empty(self._stats)
        else:
            kinds = [column[1] for column in columns]
            types = list(map(str, kinds))
            reader = cursor.to_arrow_reader(batch_rows(kinds, self._session.database.batch_bytes))
            result = self._read(Rows(types, reader), stream)
            if not (stream or statement.wrapper) and writes.executed(self._session, statement).mentions.targets:
                result = Result.of_table(table := result.to_table(), self._stats, types)
                self._rows_changed += table.num_rows  # those of RETURNING
        step["elapsed_ms"] = milliseconds_since(started)
        return result


def parse(session: Session, sql: str) -> tuple[Statement, ...]:
    return _screened(session, session.database.parser.parse(session.cursor, sql))


def _screened(session: Session, statements: tuple[Statement, ...]) -> tuple[Statement, ...]:
    """The whole script is parsed and screened before any of it runs."""
    for statement in statements:
        policy.check_statement(statement)
        if session.context.read_only and writes.checkpoints(statement):
            raise read_only()
    return statements


def only_statement(session: Session, sql: str, purpose: str) -> Statement:
    statements = parse(session, sql)
    if len(statements) != 1:
        raise RequestError("invalid_request", f"{purpose} takes one statement, and the SQL has {len(statements)}")
    return statements[0]


def _rest(
    head: list[pa.RecordBatch], reader: pa.RecordBatchReader, context: Context, ended: Callable[[], None]
) -> Iterator[pa.RecordBatch]:
    try:
        while head:
            yield head.pop(0)
        for batch in reader:
            context.check()
            yield batch
        context.check()
        ended()
    except DUCKDB_ERRORS as error:
        raise request_error(error, context) from error
