"""A connection to a server, and what it can be asked."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Literal, Self, overload

import numpy as np
import orjson
import pyarrow as pa
from numpy.typing import DTypeLike
from pyarrow import flight

from einquery import calendars, parameters, sources, wire
from einquery.dense import Dense
from einquery.display import Description, Listing, Plan
from einquery.einsum import FIELDS, Casting, Einsum
from einquery.errors import Error, reported
from einquery.parameters import Params
from einquery.parts import Part, Rows
from einquery.progress import Bar, is_interactive
from einquery.result import Result
from einquery.transport import CONNECT_TIMEOUT_S, Call, Transport, read_batches

DEFAULT_URL = "grpc://127.0.0.1:8815"
DEFAULT_STREAMS = max(1, min(6, (os.cpu_count() or 1) // 2))

Mode = Literal["create", "replace", "append"]


def connect(
    url: str = DEFAULT_URL,
    token: str | None = None,
    *,
    tls_ca: str | os.PathLike[str] | None = None,
    progress: bool | None = None,
    streams: int = DEFAULT_STREAMS,
) -> Client:
    """Connect to a server by its Flight address (grpc://, grpc+tls://) or its HTTP one.

    `tls_ca` is a PEM file of certificates to trust. `progress` turns bars on or off; by default they show in a terminal
    or a notebook. `streams` is how many connections a large dense result may come over.
    """
    with reported(f"connect to {url}"):
        transport = Transport(url, token, tls_ca)
        try:
            transport.action("einquery.hello", {}, CONNECT_TIMEOUT_S)
        except BaseException:
            transport.close()
            raise
    return Client(transport, is_interactive() if progress is None else progress, streams)


class Client:
    """Made by `connect`. Threads may share one."""

    def __init__(self, transport: Transport, progress: bool, streams: int) -> None:
        self._transport = transport
        self._session_id: str | None = None
        self._sessions: weakref.WeakSet[Session] = weakref.WeakSet()
        self._progress = progress
        self._streams = streams

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *failure: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<einquery.Client to {self._transport.url}>"

    def close(self) -> None:
        """Close the connection, and end its sessions."""
        for session in list(self._sessions):
            session.close()
        self._transport.close()

    def session(self) -> Session:
        """Open a session, whose temporary tables, variables and transactions last from one call to the next."""
        with reported("open a session"):
            session = Session(self, self._transport.action("einquery.open_session", {}, CONNECT_TIMEOUT_S)["id"])
        self._sessions.add(session)
        return session

    def sql(self, sql: str, params: Params = None, **options: Any) -> Result:
        """Run a statement or a script. The options are `route`, `precision`, `timeout_s` and `timezone`."""
        with reported("run the query"):
            command, segments = _query(sql, params, options)
            return self._compute({"op": "query", **command}, segments)

    @overload
    def einsum(self, equation: Any, *operands: Any, out: None = None, **keywords: Any) -> Result: ...

    @overload
    def einsum(self, equation: Any, *operands: Any, out: np.ndarray, **keywords: Any) -> np.ndarray: ...

    def einsum(
        self,
        equation: Any,
        *operands: Any,
        into: str | None = None,
        align: Literal["exact", "inner", "outer"] = "exact",
        alpha: float = 1,
        beta: float = 0,
        optimize: Any = None,
        dtype: DTypeLike | None = None,
        casting: Casting = "safe",
        order: Literal["K", "A", "C", "F"] | None = "K",
        out: np.ndarray | None = None,
        **options: Any,
    ) -> Result | np.ndarray:
        """Evaluate an equation. An operand is a table's name, `{"table", "dims", "value"}`, or an array.

        It takes the arguments of `numpy.einsum`, the interleaved form too. With `out`, it fills and returns that array.
        """
        with reported("run the einsum"):
            np.array(0, order=order)  # raises for an unknown order
            fields = dict(zip(FIELDS, (into, align, alpha, beta, optimize, dtype, casting), strict=True))
            call = Einsum(equation, operands, fields, out)
            command, segments = call.command(wire.plain_fields(options))
            result = self._compute({"op": "einsum", **command}, segments)
            return result if out is None else call.fill_out(result.to_numpy())

    def explain(self, query: Any, *operands: Any, params: Params = None, **options: Any) -> Plan:
        """The steps that SQL, or an equation with its operands, would take. Runs nothing."""
        with reported("explain the query"):
            if len(operands) == 1 and params is None and isinstance(query, str) and _takes_parameters(query):
                params, operands = operands[0], ()
            if not operands:
                command, segments = _query(query, params, options)
                return Plan(self._ask({"op": "explain_query", **command}, segments))
            fields = {name: options.pop(name) for name in list(options) if name in FIELDS}
            command, segments = Einsum(query, operands, fields).command(wire.plain_fields(options))
            return Plan(self._ask({"op": "explain_einsum", **command}, segments))

    def upload(
        self,
        name: str,
        data: Any,
        dims: Sequence[str] | None = None,
        mode: Mode = "create",
        *,
        keep_nan: bool = False,
        temporary: bool = False,
        vector: str | None = None,
    ) -> int:
        """Store `data` as a table, all of it or nothing, and return the number of rows.

        `dims` names an array's axes, or a table's key columns. An xarray Dataset whose variables differ in their
        dimensions becomes a schema, with a table for each tuple. Its NaNs become NULL, unless `keep_nan`.
        A `temporary` table belongs to the session that uploads it. With `vector`, an array's last axis is stored as an
        ARRAY column of that name, and `dims` names the others.
        """
        with reported(f"upload {name}"):
            names = (dims,) if isinstance(dims, str) else None if dims is None else tuple(dims)
            parts = sources.tables(data, names, keep_nan) if vector is None else [sources.vectors(data, names, vector)]
            return self._upload(name, parts, mode, temporary)

    def attach(
        self,
        name: str,
        location: str | os.PathLike[str],
        group: str | None = None,
        *,
        raw_times: bool = False,
        fill_as: Literal["data", "null"] | None = None,
        ignore_valid_range: bool = False,
    ) -> dict[str, Any]:
        """Make read-only tables of a Zarr store, a NetCDF file or a glob of them, which are read where they lie.

        `location` is a path or a URL as the server sees it, under its `--read-dirs`. The reply has the `tables` made,
        their `rows`, and `notes` on what was assumed.
        """
        with reported(f"attach {name}"):
            decoding = {"raw_times": raw_times, "fill_as": fill_as, "ignore_valid_range": ignore_valid_range}
            request = {"name": name, "location": os.fspath(location), "group": group, **decoding}
            return dict(self._ask({"op": "attach", "request": request}))

    def tables(self) -> Listing:
        with reported("list the tables"):
            return Listing(Description(table) for table in self._ask({"op": "tables"}))

    def describe(self, name: str) -> Description:
        """A table's columns, rows, axes, layout and density, and where it is resident."""
        with reported(f"describe {name}"):
            return Description(self._ask({"op": "describe", "name": name}))

    def drop(self, name: str) -> None:
        with reported(f"drop {name}"):
            self._ask({"op": "drop", "name": name})

    def devices(self) -> list[dict[str, Any]]:
        with reported("list the devices"):
            return list(self._ask({"op": "devices"}))

    def _ask(self, command: dict[str, Any], segments: Sequence[np.ndarray] = ()) -> Any:
        call = Call(self._session_id)

        def work() -> Any:
            writer, reader = self._transport.exchange(call, command)
            _send_arrays(writer, segments)
            return orjson.loads(_read_message(reader))

        return self._transport.run(call, work)

    def _compute(self, command: dict[str, Any], segments: Sequence[np.ndarray]) -> Result:
        call = Call(self._session_id)

        def work() -> Result:
            delivery = {"streams": self._streams, "progress": self._progress}
            writer, reader = self._transport.exchange(call, command | delivery)
            _send_arrays(writer, segments)
            header, _, rest = _read_message(reader).partition(b"\n")
            reply = orjson.loads(header)
            data = self._receive(call, reader, reply, rest)
            return Result(data, reply["stats"], reply["sources"], command["op"] == "einsum")

        bar = Bar("query", "%", lambda: self._query_progress(call)) if self._progress else None
        return self._transport.run(call, work, bar)

    def _receive(self, call: Call, reader: flight.FlightStreamReader, reply: Any, rest: bytes) -> Dense | pa.Table:
        """With no `tickets`, all of the result is in `rest`."""
        if "dense" not in reply:
            if "tickets" not in reply:
                return pa.ipc.open_stream(rest).read_all()
            return pa.Table.from_batches(list(read_batches(reader)), reader.schema)
        layout = wire.DenseLayout(reply["dense"])
        segments = layout.allocate()
        if "tickets" in reply:
            self._transport.gather(call, reader, reply["tickets"], wire.pieces(segments, reply["piece_bytes"]))
        else:
            wire.fill_from(segments, rest)
        return layout.unpack(segments)

    def _query_progress(self, call: Call) -> tuple[float, float | None]:
        with contextlib.suppress(Error):
            if (fraction := self._transport.action("einquery.progress", {"id": call.id}, 1)) is not None:
                return 100 * fraction, 100
        return 0, None

    def _upload(self, name: str, parts: list[Part], mode: str, temporary: bool = False) -> int:
        """The tables follow the request one after another, as bytes: the dense form, or an Arrow IPC stream."""
        if any(part.has_calendar for part in parts):
            self.sql(calendars.macros(temporary))
        call = Call(self._session_id)
        packed = [wire.pack(part.data) if isinstance(part.data, Dense) else (None, []) for part in parts]
        tables = [{"member": p.member, "dims": p.dims, "dense": m} for p, (m, _) in zip(parts, packed, strict=True)]
        counts = [part.data.num_rows for part in parts]

        def work() -> int:
            command = {"op": "upload", "name": name, "mode": mode, "temporary": temporary, "tables": tables}
            writer, reader = self._transport.exchange(call, command)
            writer.begin(wire.SCHEMA)
            for part, (_, segments) in zip(parts, packed, strict=True):
                for batch, rows in _pieces(part.data, segments):
                    call.check()
                    writer.write_batch(batch)
                    call.rows_sent += rows
            writer.write_metadata(wire.COMMIT)
            return int(_read_message(reader))

        total = None if None in counts else sum(filter(None, counts))
        bar = Bar(name, " rows", lambda: (call.rows_sent, total)) if self._progress else None
        return self._transport.run(call, work, bar)


class Session(Client):
    """Made by `Client.session`, and has every call of the client. It serves one call at a time."""

    def __init__(self, client: Client, session_id: str) -> None:
        super().__init__(client._transport, client._progress, client._streams)
        self._session_id, self._sessions = session_id, client._sessions
        self._end = weakref.finalize(self, _end_session, client._transport, session_id, os.getpid())

    def __repr__(self) -> str:
        return f"<einquery.Session on {self._transport.url}>"

    def close(self) -> None:
        """End the session: roll back its open transaction, and drop its temporary tables."""
        self._end()


def _end_session(transport: Transport, session_id: str, owner_pid: int) -> None:
    if os.getpid() == owner_pid:  # a forked child that exits must leave its parent's session alone
        with contextlib.suppress(Error):  # it has ended already, or will once it has been idle for long enough
            transport.action("einquery.end_session", {"id": session_id}, CONNECT_TIMEOUT_S)


def _query(sql: str, params: Params, options: dict[str, Any]) -> tuple[dict[str, Any], list[np.ndarray]]:
    """The command, and the numbers that are too many to go inside it, where gRPC would copy them several times."""
    body: dict[str, Any] = {"sql": sql, "options": wire.plain_fields(options)} if options else {"sql": sql}
    if params is None:
        return {"request": body}, []
    body["params"], typed, vectors, numbers = parameters.pack(params)
    command = {"request": body, "typed": typed, "vectors": vectors}
    if sum(segment.size for segment in numbers) > wire.MOST_INLINE_BYTES:
        return command | {"streamed": True}, numbers
    return command | {"numbers": numbers}, []


def _takes_parameters(query: str) -> bool:
    return "?" in query or "$" in query


def _send_arrays(writer: flight.FlightStreamWriter, segments: Sequence[np.ndarray]) -> None:
    if any(segment.size for segment in segments):
        writer.begin(wire.SCHEMA)
        for batch in wire.batches(segments):
            writer.write_batch(batch)


def _pieces(data: Dense | Rows, segments: Sequence[np.ndarray]) -> Iterator[tuple[pa.RecordBatch, float]]:
    """Batches of bytes, each with the number of rows that it stands for."""
    if isinstance(data, Dense):
        rows_per_byte = data.num_rows / max(1, sum(segment.size for segment in segments))
        yield from ((batch, batch.num_rows * rows_per_byte) for batch in wire.batches(segments))
        return
    pieces = (piece for batch in data.batches for piece in wire.slices(batch))
    for buffers, rows in wire.ipc_stream(data.schema, pieces):
        encoded = np.frombuffer(b"".join(buffers), np.uint8)
        yield from ((batch, rows * batch.num_rows / encoded.size) for batch in wire.batches([encoded]))


def _read_message(reader: flight.FlightStreamReader) -> bytes:
    try:
        return bytes(reader.read_chunk().app_metadata.to_pybytes())
    except StopIteration:
        raise Error("the server ended the call with no answer", "protocol") from None
