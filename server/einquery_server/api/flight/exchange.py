"""The protocol of the project's own client: one DoExchange for each request, described in docs/api.md."""

from __future__ import annotations

import base64
import contextlib
import dataclasses
import math
import secrets
import struct
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, Literal

import numpy as np
import pyarrow as pa
from pyarrow import flight
from pydantic import BaseModel, Field

from einquery import wire
from einquery.dense import Cells, Dense, Labels
from einquery.transport import read_batches
from einquery_server import memory
from einquery_server.api import uploads
from einquery_server.api.access import require_write
from einquery_server.api.admission import Job
from einquery_server.api.encodings import arrow_stream
from einquery_server.api.flight import parameters
from einquery_server.api.flight.calls import Call
from einquery_server.api.flight.incoming import Incoming
from einquery_server.api.json_requests import SMALL_BYTES, parse_json
from einquery_server.api.json_rows import dumps
from einquery_server.api.service import RequestRecord, Service, too_large
from einquery_server.api.small_results import WHOLE_BYTES, peek
from einquery_server.errors import RequestError
from einquery_server.requests import AttachRequest, Count, EinsumRequest, Mode, Options, QueryRequest
from einquery_server.results import Result
from einquery_server.settings import Settings

MAX_STREAMS = 16

VectorType = Annotated[str, Field(pattern=r"^(\|b1|[<|][iu][1248]|<f[248])$")]
VectorShape = Annotated[list[Count], Field(max_length=wire.VECTOR_RANK)]
Shape = Annotated[list[Annotated[int, Field(ge=0, lt=1 << 63)]], Field(max_length=wire.MAX_RANK)]
Numbered = tuple[pa.RecordBatch, bytes]


class Table(BaseModel):
    member: str | None = None
    dims: list[str] | None = None
    dense: wire.Manifest | None = None


class Command(BaseModel):
    einquery: Literal[1]
    op: Literal[
        "query",
        "einsum",
        "explain_query",
        "explain_einsum",
        "upload",
        "tables",
        "describe",
        "drop",
        "devices",
        "attach",
    ]
    id: Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$")] | None = None
    request: dict[str, Any] = Field(default_factory=dict)
    typed: list[tuple[int | str, str]] = Field(default_factory=list)
    vectors: list[tuple[int | str, VectorType, VectorShape]] = Field(default_factory=list)
    arrays: list[wire.Manifest] = Field(default_factory=list)
    small: list[tuple[list[int], str, Shape]] = Field(default_factory=list)  # operands that come as raw numbers
    streams: int = Field(1, ge=1)
    progress: bool = False
    name: str = ""
    mode: Mode = "create"
    temporary: bool = False
    tables: list[Table] = Field(default_factory=list)
    numbers: bytes = b""  # those of `vectors` or `small`, which follow the JSON after a zero byte
    streamed: bool = False  # whether they follow the command instead, as batches of bytes


class Exchanges:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._shares: dict[bytes, tuple[Job, Iterator[Numbered]]] = {}  # by ticket, while the result's own call lasts

    def serve(self, call: Call, descriptor: flight.FlightDescriptor, reader: Any, writer: Any) -> None:
        command = self._parse(descriptor.command or b"", call.record)
        if command.op == "upload":
            writer.write_metadata(dumps(self._upload(call, command, reader)))
        elif command.op in ("query", "einsum"):
            job, request = self._receive(call, command, reader)
            self._send(self._service.compute(request, job), job, command.streams, reader, writer)
        else:
            answer = dumps(self._answer(call, command, reader))
            if call.record.job is not None:
                call.record.job.close()
            writer.write_metadata(answer)

    def share(self, call: Call, ticket: bytes) -> flight.FlightDataStream:
        call.parent_job, batches = self._shares.pop(ticket, (None, None))
        if batches is None:
            raise RequestError("not_found", "that part of a result was already fetched, or its call has ended", 404)
        return flight.GeneratorStream(wire.SCHEMA, batches)

    def _parse(self, text: bytes, record: RequestRecord) -> Command:
        if len(text) > self._service.settings.max_request_bytes:
            raise too_large("the request", self._service.settings, "max_request_bytes")
        text, _, numbers = text.partition(b"\0")
        with self._service.before_admission() if len(text) > SMALL_BYTES else contextlib.nullcontext():
            command = Command.model_validate(parse_json(text, "the command"))
        command.numbers = numbers
        record.operation, record.id = command.op.partition("_")[0], command.id or record.id
        return command

    def _answer(self, call: Call, command: Command, reader: Any) -> Any:
        engine = self._service.engine
        if command.op == "devices":
            return engine.devices()
        if command.op.startswith("explain"):
            job, request = self._receive(call, command, reader)
            return engine.explain(request, job.context)
        context = call.start().context
        if command.op == "attach":
            require_write(call.record.read_only)
            return engine.attach(AttachRequest.model_validate(command.request), context)
        if command.op == "drop":
            require_write(call.record.read_only and context.session is None)
            return engine.drop(command.name, context)
        return engine.tables(context) if command.op == "tables" else engine.describe(command.name, context)

    def _receive(self, call: Call, command: Command, reader: Any) -> tuple[Job, QueryRequest | EinsumRequest]:
        if command.op.endswith("query"):
            query = QueryRequest.model_validate(command.request)
            job = call.start(query.options, command.progress)
            arriving = _patiently(read_batches(reader), job)
            return job, _with_params(query, command, arriving, self._service.settings)
        settings = self._service.settings
        named = command.request.get("operands")
        count = len(command.arrays) + sum(max(len(numbers), 1) for numbers, _, _ in command.small)
        if max(count, len(named) if isinstance(named, list) else 0) > settings.max_einsum_operands:
            raise too_large("the number of operands", settings, "max_einsum_operands")
        with uploads.parsing("the arrays"):
            small = wire.SmallLayout(command.small)
        layouts = [uploads.read_layout(manifest, settings) for manifest in command.arrays]
        if small.cells + sum(max(layout.cells, *layout.shape, 0) for layout in layouts) > settings.max_inline_cells:
            raise too_large("the number of cells sent with the einsum", settings, "max_inline_cells")
        if small.nbytes + sum(layout.nbytes for layout in layouts) > settings.max_dense_bytes:
            raise too_large("the size of the arrays sent with the einsum", settings, "max_dense_bytes")
        job = call.start(Options.model_validate(command.request.get("options", {})))
        arriving = _patiently(read_batches(reader), job)
        sent = _receive_small(command, small, arriving)
        arrays = [_operand(uploads.receive_dense(layout, arriving)) for layout in layouts]
        if isinstance(named, list):
            named = [_with_array(at, operand, sent, arrays) for at, operand in enumerate(named)]
        return job, EinsumRequest.model_validate({**command.request, "operands": named})

    def _send(self, result: Result, job: Job, streams: int, reader: Any, writer: Any) -> None:
        """First a reply, with the stats. A small result comes inside it; a larger one follows as batches."""

        def reply(**fields: Any) -> bytes:
            return dumps({"stats": result.stats.to_json(), "sources": result.sources, **fields}) + b"\n"

        def send_whole(header: bytes, pieces: Iterable[Any]) -> None:
            message = b"".join([header, *pieces])
            job.close()
            writer.write_metadata(message)

        def begin(header: bytes, schema: pa.Schema) -> None:
            with job.waiting():
                writer.write_metadata(header)
                writer.begin(schema)

        if result.answer is None:
            rows = peek(result)
            if isinstance(rows, list):
                return send_whole(reply(), arrow_stream(result.schema, rows))
            begin(reply(tickets=[]), result.schema)
            for piece in (piece for batch in rows for piece in wire.slices(batch)):
                with job.waiting():
                    writer.write_batch(piece)
            return job.close()
        manifest, segments = wire.pack(result.answer)
        size = sum(segment.size for segment in segments)
        if size <= WHOLE_BYTES:
            return send_whole(reply(dense=manifest), (segment.data for segment in segments))
        shares = max(1, min(streams, MAX_STREAMS, size // wire.STREAM_BYTES))
        own, *others = _shares(segments, shares)
        parked = {secrets.token_hex(16): batches for batches in others}
        self._shares.update({ticket.encode(): (job, batches) for ticket, batches in parked.items()})
        try:
            begin(reply(dense=manifest, tickets=list(parked), piece_bytes=wire.STREAM_BYTES), wire.SCHEMA)
            for batch, number in own:
                with job.waiting():
                    writer.write_with_metadata(batch, number)
            if parked:
                with job.waiting():
                    writer.write_metadata(b"end")
                    next(read_batches(reader), None)  # the client closes its side once it has every share
            job.close()
        finally:
            for ticket in parked:
                self._shares.pop(ticket.encode(), None)

    def _upload(self, call: Call, command: Command, reader: Any) -> int:
        require_write(call.record.read_only and not command.temporary)
        members = [table.member for table in command.tables if table.member is not None]
        if len(command.tables) != max(1, len(members)):
            raise RequestError("invalid_request", "an upload is one table, or several that are each a named member")
        if members and command.temporary:
            message = "variables with different dimensions need a schema, which cannot be temporary; upload each alone"
            raise RequestError("invalid_request", message)
        engine, settings = self._service.engine, self._service.settings
        meter = uploads.Meter(settings)
        layouts = [None if t.dense is None else uploads.read_layout(t.dense, settings) for t in command.tables]
        meter.add(sum(layout.nbytes for layout in layouts if layout))
        job = call.start()
        with Incoming(call, job, reader, needs_commit=True) as incoming:
            tables = (
                (_receive_table(layout, incoming, meter, table is command.tables[-1]), table.dims)
                for table, layout in zip(command.tables, layouts, strict=True)
            )
            if members:
                return engine.upload_all(command.name, members, tables, command.mode, job.context)
            data, dims = next(tables)
            return engine.upload(command.name, data, command.mode, dims, job.context, command.temporary)


def _shares(segments: list[np.ndarray], count: int) -> list[Iterator[Numbered]]:
    """Streams that take turns at the pieces of a result."""
    unsent = enumerate(wire.pieces(segments, wire.STREAM_BYTES))

    def share() -> Iterator[Numbered]:
        for number, piece in unsent:
            yield wire.batch_of(piece), b"%d" % number

    return [share() for _ in range(count)]


def _receive_table(
    layout: wire.DenseLayout | None, incoming: Incoming, meter: uploads.Meter, is_last: bool
) -> Dense | pa.RecordBatchReader:
    def finish() -> None:
        if is_last and next(incoming, None) is not None:  # which raises unless the client has committed
            raise RequestError("invalid_upload", "more bytes arrived than the upload declared")

    if layout is not None:
        dense = uploads.receive_dense(layout, incoming)
        finish()
        if uploads.has_distinct_labels(dense):
            return dense
        return pa.RecordBatchReader.from_batches(dense.schema, dense.batches())
    rows = meter.stream(_Bytes(incoming).read)

    def batches() -> Iterator[pa.RecordBatch]:
        yield from rows
        finish()

    return meter.rows(rows.schema, batches(), "the rows")


class _Bytes:
    """Batches of bytes as a file, for which running out is an error."""

    def __init__(self, incoming: Incoming) -> None:
        self._incoming = incoming
        self._rest = np.empty(0, np.uint8)

    def read(self, size: int) -> bytes:
        pieces = []
        while size > 0:
            if not self._rest.size:
                batch = next(self._incoming, None)
                if batch is None:
                    raise uploads.cut_off("the rows have no end marker")
                self._rest = wire.bytes_of(batch)
            pieces.append(self._rest[:size].data)
            self._rest, size = self._rest[size:], size - len(pieces[-1])
        return b"".join(pieces)


def _patiently(batches: Iterator[pa.RecordBatch], job: Job) -> Iterator[pa.RecordBatch]:
    while True:
        with job.waiting():
            batch = next(batches, None)
        if batch is None:
            return
        yield batch


def _receive_small(
    command: Command, layout: wire.SmallLayout, arriving: Iterator[pa.RecordBatch]
) -> dict[int, np.ndarray]:
    with uploads.parsing("the arrays"), memory.reserve(layout.nbytes, "the arrays"):
        if not command.streamed:
            return layout.unpack(np.frombuffer(command.numbers, np.uint8))
        wire.fill([numbers := np.empty(layout.nbytes, np.uint8)], arriving)
        return layout.unpack(numbers)


def _with_array(at: int, operand: Any, small: dict[int, np.ndarray], arrays: list[Dense | np.ndarray]) -> Any:
    """An operand of the command, with the array that it stands for."""
    if at in small:
        return {"array": small[at]}
    if not (isinstance(operand, dict) and "array" in operand):
        return operand
    if type(number := operand["array"]) is not int or not 0 <= number < len(arrays):
        raise RequestError("invalid_request", f"operand {at} refers to an array that was not sent")
    return operand | {"array": arrays[number]}


def _operand(dense: Dense) -> Dense | np.ndarray:
    """A bare array where that says it all."""
    cells = [column for column in dense.columns if isinstance(column, Cells)]
    if len(cells) != 1:
        raise RequestError("invalid_request", "an operand must have exactly one value column")
    if not uploads.has_distinct_labels(dense):
        raise RequestError("invalid_request", "an operand's labels repeat, or hold NULL or NaN; upload it as a table")
    labelled = any(isinstance(column, Labels) and not column.positional for column in dense.columns)
    if labelled or cells[0].valid is not None or dense.present is not None:
        return dataclasses.replace(dense, schema=dense.schema.remove_metadata())
    return cells[0].values


def _with_params(
    request: QueryRequest, command: Command, arriving: Iterator[pa.RecordBatch], settings: Settings
) -> QueryRequest:
    """Puts in place the parameters that came as Arrow, or as raw numbers."""
    params: Any = request.params
    start = 0
    try:
        for key, encoded in command.typed:
            (column,) = parameters.read_table(base64.b64decode(encoded), settings).columns
            (params[key],) = parameters.from_arrow(column)
        for key, dtype, shape in command.vectors:
            size = math.prod(shape) * np.dtype(dtype).itemsize
            if command.streamed:
                parameters.check_size(start + size, settings)
                memory.expect(size, "the parameters")
                wire.fill([numbers := np.empty(size, np.uint8)], arriving)
            else:
                numbers = np.frombuffer(command.numbers, np.uint8, size, start)
            params[key], start = parameters.from_array(numbers.view(dtype).reshape(shape)), start + size
    except (pa.ArrowException, OSError, ValueError, TypeError, LookupError, OverflowError, struct.error) as error:
        raise RequestError("invalid_request", f"cannot read parameter {key}: {error}") from None
    return request
