"""The Flight service, which hands each call to the protocol that it belongs to."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyarrow import flight

from einquery import wire
from einquery_server.api import uploads
from einquery_server.api.access import require_write
from einquery_server.api.flight import messages, rows, sql
from einquery_server.api.flight.calls import Call, Calls, Handshake
from einquery_server.api.flight.exchange import Exchanges
from einquery_server.api.flight.incoming import Incoming
from einquery_server.api.flight.stuck import StuckCalls
from einquery_server.api.json_rows import dumps
from einquery_server.api.service import Service, version
from einquery_server.database import quote
from einquery_server.errors import RequestError
from einquery_server.requests import QueryRequest

ACTIONS = {
    "einquery.hello": "The server's version and HTTP port",
    "einquery.open_session": "Open a session, which a call names in the header einquery-session",
    "einquery.end_session": "End a session",
    "einquery.progress": "How much of a running query is done, from 0 to 1",
    **sql.ACTIONS,
}


class FlightServer(flight.FlightServerBase):
    def __init__(
        self, service: Service, location: str, certificates: list[tuple[bytes, bytes]], http_port: int
    ) -> None:
        self._service = service
        self._http_port = http_port
        self._exchanges = Exchanges(service)
        self._sql = sql.FlightSql(service)
        self._stuck = StuckCalls(service.settings.idle_timeout_s)
        super().__init__(location, Handshake(), certificates or None, middleware={"call": Calls(service, self._stuck)})
        self._stuck.start(self.port)

    def shutdown(self) -> None:
        super().shutdown()
        self._stuck.stop()

    def do_exchange(self, context: Any, descriptor: flight.FlightDescriptor, reader: Any, writer: Any) -> None:
        with _serving(context) as call:
            self._exchanges.serve(call, descriptor, reader, writer)

    def do_get(self, context: Any, ticket: flight.Ticket) -> flight.FlightDataStream:
        with _serving(context) as call:
            data = ticket.ticket
            if data.startswith(wire.SHARE):
                call.record.operation = "share"
                return self._exchanges.share(call, data.removeprefix(wire.SHARE))
            if _is_flight_sql(call, data):
                return self._sql.get(call, data)
            request = QueryRequest(sql=_text(data, "the ticket"), options=call.options())
            job = call.start(request.options)
            result = self._service.compute(request, job)
            return rows.result_stream(call, job, result, result.schema)

    def do_put(self, context: Any, descriptor: flight.FlightDescriptor, reader: Any, writer: Any) -> None:
        with _serving(context) as call:
            if descriptor.path is None:
                _is_flight_sql(call, descriptor.command)
                return writer.write(self._sql.put(call, descriptor.command or b"", reader))
            require_write(call.record.read_only)
            name, job = _table_name(descriptor), call.start()
            with Incoming(call, job, reader, needs_commit=False) as incoming:
                data = uploads.Meter(self._service.settings).rows(incoming.schema, incoming, "the rows")
                self._service.engine.upload(name, data, "create", None, job.context)

    def get_flight_info(self, context: Any, descriptor: flight.FlightDescriptor) -> flight.FlightInfo:
        with _serving(context) as call:
            if _is_flight_sql(call, descriptor.command):
                return self._sql.info(call, descriptor)
            statement, schema = self._prepare(call, descriptor)
            return flight.FlightInfo(schema, descriptor, [flight.FlightEndpoint(statement, [])], -1, -1)

    def get_schema(self, context: Any, descriptor: flight.FlightDescriptor) -> flight.SchemaResult:
        with _serving(context) as call:
            if _is_flight_sql(call, descriptor.command):
                return flight.SchemaResult(self._sql.schema(call, descriptor.command))
            return flight.SchemaResult(self._prepare(call, descriptor)[1])

    def list_flights(self, context: Any, criteria: bytes) -> list[flight.FlightInfo]:
        with _serving(context) as call:
            job, found = call.start(), []
            for table in self._service.engine.tables(job.context):
                schema_name = table["schema"]
                bare = table["name"].removeprefix("" if schema_name == "main" else f"{schema_name}.")
                statement = f"FROM {quote(schema_name)}.{quote(bare)}"
                with contextlib.suppress(RequestError):  # a view over a table that is gone
                    schema = self._service.engine.prepare(statement, job.context).schema
                    path, endpoint = (
                        flight.FlightDescriptor.for_path(table["name"]),
                        flight.FlightEndpoint(statement, []),
                    )
                    found.append(flight.FlightInfo(schema, path, [endpoint], table["rows"], -1))
                job.check()
            return found

    def list_actions(self, context: Any) -> list[tuple[str, str]]:
        return list(ACTIONS.items())

    def do_action(self, context: Any, action: flight.Action) -> Iterator[bytes]:
        with _serving(context) as call:
            body = action.body.to_pybytes()
            if action.type in sql.ACTIONS:
                call.is_flight_sql = True
                return iter(self._sql.action(call, action.type, body))
            if action.type not in ACTIONS:
                raise RequestError("unsupported", f"there is no action {action.type[:100]!r}")
            call.record.operation = action.type.removeprefix("einquery.")
            return iter([dumps(self._act(call, call.record.operation, body))])

    def _act(self, call: Call, action: str, body: bytes) -> Any:
        service = self._service
        if action == "hello":
            return {"version": version(), "http_port": self._http_port}
        if action == "open_session":
            return {"id": service.engine.open_session(call.record.admit().context)}
        try:
            given = str(json.loads(body)["id"])
        except (ValueError, TypeError, KeyError, RecursionError):
            raise RequestError("invalid_request", 'the body must be {"id": ...}') from None
        if action == "end_session":
            service.end_session(given, call.record.read_only)
            return {"id": given}
        job = service.gate.find(given)
        return job and job.context.progress()

    def _prepare(self, call: Call, descriptor: flight.FlightDescriptor) -> tuple[str, pa.Schema]:
        """The SQL that a plain descriptor stands for (a path is a table, a command is SQL), and its schema."""
        engine, job = self._service.engine, call.start(call.options())
        if descriptor.path is None:
            statement = _text(descriptor.command, "the command")
        else:
            statement = f"FROM {engine.describe(_table_name(descriptor), job.context)['sql']}"
        return statement, engine.prepare(statement, job.context).schema or pa.schema([])


def _serving(context: Any) -> Call:
    call: Call = context.get_middleware("call")
    call.attach(context)
    return call


def _is_flight_sql(call: Call, data: bytes | None) -> bool:
    call.is_flight_sql = data is not None and messages.is_flight_sql(data)
    return call.is_flight_sql


def _table_name(descriptor: flight.FlightDescriptor) -> Any:
    parts = tuple(_text(part, "the path") for part in descriptor.path)
    if not 1 <= len(parts) <= 2:
        raise RequestError("invalid_request", "a path is a table's name, or a schema's and a table's")
    return parts[0] if len(parts) == 1 else parts


def _text(data: bytes, what: str) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        raise RequestError("invalid_request", f"{what} is not UTF-8 text") from None
