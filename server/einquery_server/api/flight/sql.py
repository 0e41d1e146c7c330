"""Flight SQL.

The server keeps nothing between calls. A ticket is the command itself, and a prepared statement's handle is its SQL
with the parameters last bound to it, so a client that vanishes leaks nothing.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyarrow import flight

from einquery_server.api import uploads
from einquery_server.api.access import require_write
from einquery_server.api.admission import Job
from einquery_server.api.flight import catalogue, messages, rows
from einquery_server.api.flight.calls import Call, Incoming
from einquery_server.api.service import too_large
from einquery_server.database import quote
from einquery_server.errors import RequestError
from einquery_server.requests import Mode, QueryRequest

ACTIONS = {"CreatePreparedStatement": "Prepare a statement", "ClosePreparedStatement": "Forget a prepared statement"}

_CREATE_IF_MISSING = 1
_IF_EXISTS: dict[int, Mode] = {1: "create", 2: "append", 3: "replace"}


def info(descriptor: flight.FlightDescriptor) -> flight.FlightInfo:
    """A query's info has no schema. That makes ADBC start it before `execute` returns, so a write is never dropped."""
    name, command = messages.unpack(descriptor.command)
    schema = catalogue.schema_of(name, command) if name in catalogue.SCHEMAS else None
    return flight.FlightInfo(schema, descriptor, [flight.FlightEndpoint(descriptor.command, [])], -1, -1)


def schema(call: Call, data: bytes) -> pa.Schema:
    name, command = messages.unpack(data)
    if name in catalogue.SCHEMAS:
        return catalogue.schema_of(name, command)
    sql, _ = _statement(name, command)
    return call.service.engine.prepare(sql, call.start(call.options()).context).schema or pa.schema([])


def get(call: Call, ticket: bytes) -> flight.FlightDataStream:
    name, command = messages.unpack(ticket)
    if name in catalogue.SCHEMAS:
        job = call.start()
        table = catalogue.listing(call.service, job, name, command)
        return rows.stream(call, job, table.schema, table.to_batches())
    sql, bound = _statement(name, command)
    requests = [QueryRequest(sql=sql, params=params, options=call.options()) for params in bound or [None]]
    if len(requests) == 1:
        return rows.query_stream(call, requests[0])
    job = call.start(requests[0].options)
    first = call.service.compute(requests[0], job)

    def batches() -> Iterator[pa.RecordBatch]:
        """The statement runs once for each row of parameters, and the results follow one another."""
        for result in itertools.chain([first], (call.service.compute(request, job) for request in requests[1:])):
            with result:
                for batch in result.batches():
                    try:
                        yield batch.cast(first.schema)
                    except (pa.ArrowException, ValueError) as error:
                        raise RequestError("invalid_request", f"the results differ in type: {error}") from None

    return rows.stream(call, job, first.schema, batches())


def put(call: Call, data: bytes, reader: Any) -> bytes:
    name, command = messages.unpack(data)
    if name == "CommandPreparedStatementQuery":
        handle = _bind(call, _statement(name, command)[0], reader)
        return messages.encode("DoPutPreparedStatementResult", prepared_statement_handle=handle)
    if name == "CommandStatementIngest":
        count = _ingest(call, command, reader)
    elif name == "CommandPreparedStatementUpdate":
        count = _update_each(call, _statement(name, command)[0], reader)
    else:
        count = _update(call, call.start(call.options()), _statement(name, command)[0])
    return messages.encode("DoPutUpdateResult", record_count=count)


def action(call: Call, kind: str, body: bytes) -> list[bytes]:
    if kind == "ClosePreparedStatement":
        return []
    sql, _ = _statement(*messages.unpack(body))
    _, result, parameters = call.service.engine.prepare(sql, call.start(call.options()).context)
    reply = messages.pack(
        "ActionCreatePreparedStatementResult",
        prepared_statement_handle=_handle(sql, pa.table({})),
        dataset_schema=None if result is None else bytes(result.serialize()),
        parameter_schema=bytes(parameters.serialize()),
    )
    return [reply]


def _handle(sql: str, parameters: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, parameters.schema.with_metadata({"sql": sql})) as writer:
        writer.write_table(parameters)
    return bytes(sink.getvalue())


def _statement(name: str, command: Any) -> tuple[str, list[Any]]:
    """A command's SQL, and the rows of parameters that are bound to it."""
    if hasattr(command, "query"):
        return command.query, []
    if not hasattr(command, "prepared_statement_handle"):
        raise messages.unsupported(f"{name}, in this call,")
    with uploads.parsing("the prepared statement's handle"):
        bound = pa.ipc.open_stream(command.prepared_statement_handle).read_all()
        bound.validate(full=True)
        sql = (bound.schema.metadata or {}).get(b"sql", b"").decode()
        return sql, _parameter_rows(sql, bound)


def _parameter_rows(sql: str, batch: pa.Table | pa.RecordBatch) -> list[Any]:
    """Columns bind by position, unless each is named for a `$name` in the statement."""
    names = {name.lower() for name in re.findall(r"\$([^\W\d]\w*)", sql)}
    try:
        if names and {name.lower() for name in batch.schema.names} <= names:
            return list(batch.to_pylist())
        return [list(row) for row in zip(*(column.to_pylist() for column in batch.columns), strict=True)]
    except (ValueError, OverflowError, pa.ArrowException) as error:
        raise RequestError("invalid_request", f"cannot read the parameters: {error}") from None


def _bind(call: Call, sql: str, reader: Any) -> bytes:
    settings = call.service.settings
    with Incoming(call, call.start(), reader, needs_commit=False) as incoming:
        batches, size = [], 0
        for batch in uploads.Meter(settings).rows(incoming.schema, incoming, "the parameters"):
            batches.append(batch)
            size += max(batch.nbytes, batch.num_rows * batch.num_columns)
            if size > settings.max_request_bytes:
                raise too_large("the size of the parameters", settings, "max_request_bytes")
        return _handle(sql, pa.Table.from_batches(batches, incoming.schema))


def _update(call: Call, job: Job, sql: str) -> int:
    """The number of rows changed. JDBC would take -1, for "unknown", as a query's answer, and run the SQL again."""
    result = call.service.compute(QueryRequest(sql=sql, options=call.options()), job)
    for _ in result.batches():
        pass
    return result.rows_changed


def _update_each(call: Call, sql: str, reader: Any) -> int:
    job = call.start(call.options())
    with Incoming(call, job, reader, needs_commit=False) as incoming:
        if not incoming.schema.names:
            return _update(call, job, sql)
        batches = uploads.Meter(call.service.settings).rows(incoming.schema, incoming, "the parameters")
        each = (row for batch in batches for row in _parameter_rows(sql, batch))
        return call.service.engine.execute_many(sql, each, job.context)


def _ingest(call: Call, command: Any, reader: Any) -> int:
    require_write(call.visit.read_only)
    if command.temporary:
        raise messages.unsupported("A temporary table, which would last only this call,")
    wanted = command.table_definition_options
    mode, may_create = _IF_EXISTS.get(wanted.if_exists, "create"), wanted.if_not_exist == _CREATE_IF_MISSING
    place = (command.catalog, command.schema or "main") if command.catalog else (command.schema or "main",)
    name = (*place, command.table)
    engine, job = call.service.engine, call.start()
    with Incoming(call, job, reader, needs_commit=False) as incoming:
        data = uploads.Meter(call.service.settings).rows(incoming.schema, incoming, "the rows")
        if mode != "append" and not may_create:
            engine.prepare(f"FROM {'.'.join(map(quote, name))}", job.context)  # raises if there is no such table
        try:
            return engine.upload(name, data, mode, None, job.context)
        except RequestError as error:
            if not (mode == "append" and may_create and error.code == "not_found"):
                raise
        return engine.upload(name, data, "create", None, job.context)
