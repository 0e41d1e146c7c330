"""Flight SQL's commands and actions.

A ticket is the command itself, and a prepared statement's handle is its SQL and its transaction's id, with the
parameters last bound to it. So the server keeps nothing for either, and a client that vanishes leaks neither.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import pyarrow as pa
from pyarrow import flight

from einquery import sizes
from einquery_server.api import uploads
from einquery_server.api.access import require_write
from einquery_server.api.admission import Job
from einquery_server.api.flight import catalogue, jdbc_types, messages, parameters, rows
from einquery_server.api.flight.calls import Call
from einquery_server.api.flight.connections import Connections
from einquery_server.api.flight.incoming import Incoming
from einquery_server.api.service import Service
from einquery_server.database import quote
from einquery_server.errors import RequestError
from einquery_server.requests import Mode, Options, QueryRequest

ACTIONS = {
    "CreatePreparedStatement": "Prepare a statement",
    "ClosePreparedStatement": "Forget a prepared statement",
    "BeginTransaction": "Begin a transaction",
    "EndTransaction": "Commit a transaction, or roll it back",
    "SetSessionOptions": "Set request options for the later calls of a connection",
    "GetSessionOptions": "A connection's options",
    "CloseSession": "Roll back a connection's transaction, and drop its temporary tables",
}

_CREATE_IF_MISSING = 1
_IF_EXISTS: dict[int, Mode] = {1: "create", 2: "append", 3: "replace"}
_COMMIT, _ROLLBACK = 1, 2
_INVALID_NAME, _INVALID_VALUE = 1, 2
_CLOSED = 1
_ROWS_AT_ONCE = 4096
_HAS_TRANSACTIONS = 8  # the one thing that ADBC asks as it connects
# JDBC takes a statement with no result schema for an update, and would drop its rows. It reads the real one later.
_SOME_ROWS = pa.schema([("result", pa.null())])


class _Statement(NamedTuple):
    sql: str
    transaction: bytes
    bound: list[Any]  # rows of parameters


class FlightSql:
    def __init__(self, service: Service) -> None:
        self._service, self._engine = service, service.engine
        self._connections = Connections(service)

    def info(self, call: Call, descriptor: flight.FlightDescriptor) -> flight.FlightInfo:
        """A query's info has no schema. That makes ADBC start it before `execute` returns, so no write is dropped."""
        name, command = messages.unpack(descriptor.command)
        self._connections.offer_cookie(call)
        schema = catalogue.schema_of(name, command) if name in catalogue.SCHEMAS else None
        return flight.FlightInfo(schema, descriptor, [flight.FlightEndpoint(descriptor.command, [])], -1, -1)

    def schema(self, call: Call, data: bytes) -> pa.Schema:
        name, command = messages.unpack(data)
        if name in catalogue.SCHEMAS:
            return catalogue.schema_of(name, command)
        sql, transaction, _ = self._statement(name, command)
        schema = self._engine.prepare(sql, self._connections.start_look(call, transaction).context).schema
        return _for_driver(call, schema or pa.schema([]))

    def get(self, call: Call, ticket: bytes) -> flight.FlightDataStream:
        name, command = messages.unpack(ticket)
        if name == "CommandGetSqlInfo" and list(command.info) == [_HAS_TRANSACTIONS]:
            self._connections.driver_connected(call)
        if name in catalogue.SCHEMAS:
            job = self._connections.start_look(call)
            table = catalogue.Catalogue(call, job).listing(name, command)
            return rows.stream(call, job, table.schema, table.to_batches())
        sql, transaction, bound = self._statement(name, command)
        job, options = self._connections.start(call, transaction, sql), self._connections.options(call)
        first, *others = (QueryRequest(sql=sql, params=params, options=options) for params in bound or [None])
        result = self._service.compute(first, job)
        schema = _for_driver(call, result.schema)
        if not others:
            return rows.result_stream(call, job, result, schema)

        def batches() -> Iterator[pa.RecordBatch]:
            """The statement runs once for each row of parameters, and the results follow one another."""
            for each in itertools.chain([result], (self._service.compute(request, job) for request in others)):
                with each:
                    for batch in each.batches():
                        try:
                            yield batch.cast(schema)
                        except (pa.ArrowException, ValueError) as error:
                            raise RequestError("invalid_request", f"the results differ in type: {error}") from None

        return rows.stream(call, job, schema, batches())

    def put(self, call: Call, data: bytes, reader: Any) -> bytes:
        name, command = messages.unpack(data)
        if name == "CommandStatementIngest":
            return messages.encode("DoPutUpdateResult", record_count=self._ingest(call, command, reader))
        statement = self._statement(name, command)
        if name == "CommandPreparedStatementQuery":
            handle = self._bind(call, statement, reader)
            return messages.encode("DoPutPreparedStatementResult", prepared_statement_handle=handle)
        job = self._connections.start(call, statement.transaction, statement.sql)
        if name == "CommandPreparedStatementUpdate":
            count = self._update_each(call, job, statement.sql, reader)
        else:
            count = self._update(call, job, statement.sql)
        return messages.encode("DoPutUpdateResult", record_count=count)

    def action(self, call: Call, kind: str, body: bytes) -> list[bytes]:
        connections = self._connections
        if kind == "ClosePreparedStatement":
            return []
        connections.offer_cookie(call)
        if kind == "CreatePreparedStatement":
            return [self._prepare(call, self._statement(*messages.unpack(body)))]
        if kind == "BeginTransaction":
            return [messages.pack("ActionBeginTransactionResult", transaction_id=connections.begin_transaction(call))]
        if kind == "EndTransaction":
            name, request = messages.unpack(body)
            if name != "ActionEndTransactionRequest" or request.action not in (_COMMIT, _ROLLBACK):
                raise RequestError("invalid_request", "EndTransaction must say whether to commit or to roll back")
            connections.end_transaction(call, request.transaction_id, request.action == _COMMIT)
            return []
        if kind == "SetSessionOptions":
            return [self._set_options(call, messages.decode("SetSessionOptionsRequest", body))]
        if kind == "GetSessionOptions":
            values = {**self._place(call), **connections.options(call).model_dump(exclude_none=True)}
            entries = [{"key": name, "value": {"string_value": str(value)}} for name, value in values.items()]
            return [messages.encode("GetSessionOptionsResult", session_options=entries)]
        connections.close(call)
        return [messages.encode("CloseSessionResult", status=_CLOSED)]

    def _statement(self, name: str, command: Any) -> _Statement:
        if hasattr(command, "query"):
            return _Statement(command.query, command.transaction_id, [])
        if not hasattr(command, "prepared_statement_handle"):
            raise messages.unsupported(f"{name}, in this call,")
        with uploads.parsing("the prepared statement's handle"), self._service.before_admission():
            bound = parameters.read_table(command.prepared_statement_handle, self._service.settings)
            facts = bound.schema.metadata or {}
            sql = facts.get(b"sql", b"").decode()
            return _Statement(sql, facts.get(b"transaction", b""), _parameter_rows(sql, bound))

    def _prepare(self, call: Call, statement: _Statement) -> bytes:
        job = self._connections.start_look(call, statement.transaction)
        returns_rows, schema, wanted = self._engine.prepare(statement.sql, job.context)
        if not call.is_adbc:
            schema = (jdbc_types.result_schema(schema) if schema else _SOME_ROWS) if returns_rows else None
            wanted = jdbc_types.parameter_schema(wanted)
        return messages.pack(
            "ActionCreatePreparedStatementResult",
            prepared_statement_handle=_handle(statement, pa.table({})),
            dataset_schema=None if schema is None else bytes(schema.serialize()),
            parameter_schema=bytes(wanted.serialize()),
        )

    def _bind(self, call: Call, statement: _Statement, reader: Any) -> bytes:
        settings, job = self._service.settings, self._connections.start_look(call, statement.transaction)
        with Incoming(call, job, reader, needs_commit=False) as incoming:
            batches, size = [], 0
            for batch in uploads.Meter(settings).rows(incoming.schema, incoming, "the parameters"):
                batches.append(batch)
                size += max(batch.get_total_buffer_size(), sizes.decoded_bytes(batch))
                parameters.check_size(size, settings)
            return _handle(statement, pa.Table.from_batches(batches, incoming.schema))

    def _update(self, call: Call, job: Job, sql: str, params: Any = None) -> int:
        """The number of rows changed. JDBC would take -1, for "unknown", as a query's answer, and run the SQL again."""
        request = QueryRequest(sql=sql, params=params, options=self._connections.options(call))
        result = self._service.compute(request, job)
        for _ in result.batches():
            pass
        return result.rows_changed

    def _update_each(self, call: Call, job: Job, sql: str, reader: Any) -> int:
        with Incoming(call, job, reader, needs_commit=False) as incoming:
            if not incoming.schema.names:
                return self._update(call, job, sql)
            batches = uploads.Meter(self._service.settings).rows(incoming.schema, incoming, "the parameters")
            each = (row for batch in batches for piece in self._pieces(batch) for row in _parameter_rows(sql, piece))
            head = list(itertools.islice(each, 2))
            if len(head) == 1:  # it may be a script, which a batch may not
                return self._update(call, job, sql, head[0])
            return self._engine.execute_many(
                sql, itertools.chain(head, each), self._connections.options(call), job.context
            )

    def _pieces(self, batch: pa.RecordBatch) -> Iterator[pa.RecordBatch]:
        """Python's values take many times the room of Arrow's, so only some rows of parameters are made at once."""
        for piece, size in sizes.pieces(batch):
            if piece.num_rows == 1:
                parameters.check_size(size, self._service.settings)
            parameters.expect_values(size * _ROWS_AT_ONCE // max(_ROWS_AT_ONCE, piece.num_rows))
            yield from (piece.slice(start, _ROWS_AT_ONCE) for start in range(0, piece.num_rows, _ROWS_AT_ONCE))

    def _ingest(self, call: Call, command: Any, reader: Any) -> int:
        require_write(call.record.read_only and not command.temporary)
        wanted = command.table_definition_options
        mode, may_create = _IF_EXISTS.get(wanted.if_exists, "create"), wanted.if_not_exist == _CREATE_IF_MISSING
        place = (command.catalog, command.schema or "main") if command.catalog else (command.schema or "main",)
        job = self._connections.start(call, command.transaction_id, None, command.temporary)
        with Incoming(call, job, reader, needs_commit=False) as incoming:
            data = uploads.Meter(self._service.settings).rows(incoming.schema, incoming, "the rows")
            if (mode == "append") == may_create and not self._exists(job, command, place):
                if not may_create:
                    raise RequestError("not_found", f"there is no table {command.table!r}", 404)
                mode = "create"
            return self._engine.upload((*place, command.table), data, mode, None, job.context, command.temporary)

    def _exists(self, job: Job, command: Any, place: tuple[str, ...]) -> bool:
        parts = ("temp", "main", command.table) if command.temporary else (*place, command.table)
        try:
            return self._engine.prepare(f"FROM {'.'.join(map(quote, parts))}", job.context).schema is not None
        except RequestError as error:
            if error.code != "unknown_name":
                raise
        return False

    def _place(self, call: Call) -> dict[str, str]:
        """Where names are looked up, which a connection cannot change."""
        return {"catalog": catalogue.Catalogue(call, call.start()).database(), "schema": "main"}

    def _set_options(self, call: Call, request: Any) -> bytes:
        place, errors, options = self._place(call), [], {}
        for entry in request.session_options:
            value = next((value for _, value in entry.value.ListFields()), None)
            if entry.key in Options.model_fields:
                options[entry.key] = value
            elif entry.key not in place or value not in (None, place[entry.key]):
                problem = _INVALID_VALUE if entry.key in place else _INVALID_NAME
                errors.append({"key": entry.key, "value": {"value": problem}})
        if options:
            self._connections.set_options(call, options)
        return messages.encode("SetSessionOptionsResult", errors=errors)


def _for_driver(call: Call, schema: pa.Schema) -> pa.Schema:
    return schema if call.is_adbc else jdbc_types.result_schema(schema)


def _handle(statement: _Statement, bound: pa.Table) -> bytes:
    sink, facts = pa.BufferOutputStream(), {"sql": statement.sql, "transaction": statement.transaction}
    with pa.ipc.new_stream(sink, bound.schema.with_metadata(facts)) as writer:
        writer.write_table(bound)
    return bytes(sink.getvalue())


def _parameter_rows(sql: str, batch: pa.Table | pa.RecordBatch) -> list[Any]:
    """Columns bind by position, unless each is named for a `$name` in the statement."""
    names = {name.lower() for name in re.findall(r"\$([^\W\d]\w*)", sql)}
    try:
        values = zip(*map(parameters.from_arrow, batch.columns, batch.schema), strict=True)
        if names and {name.lower() for name in batch.schema.names} <= names:
            return [dict(zip(batch.schema.names, row, strict=True)) for row in values]
        return [list(row) for row in values]
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise RequestError("invalid_request", f"cannot read the parameters: {error}") from None
