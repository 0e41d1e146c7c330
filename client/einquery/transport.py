"""Flight connections to one server: calls that Ctrl-C can cancel, parallel streams, and errors as Error."""

from __future__ import annotations

import contextlib
import http.client
import ipaddress
import json
import os
import queue
import re
import ssl
import threading
import urllib.parse
from collections.abc import Callable, Iterator
from concurrent import futures
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import pyarrow as pa
from pyarrow import flight

from einquery import wire
from einquery.errors import Error
from einquery.progress import Bar

T = TypeVar("T")

CONNECT_TIMEOUT_S = 10
TICK_S = 0.2


class Call:
    """One request, which may use several streams. `cancel` ends them all, from any thread."""

    def __init__(self, session: str | None) -> None:
        self.session = session
        self.id = os.urandom(8).hex()
        self.rows_sent = 0.0
        self.writer: flight.FlightStreamWriter | None = None
        self._cancelled = False
        self._readers: list[flight.FlightStreamReader] = []

    def track(self, reader: flight.FlightStreamReader) -> flight.FlightStreamReader:
        self._readers.append(reader)
        if self._cancelled:
            reader.cancel()
        return reader

    def check(self) -> None:
        if self._cancelled:
            raise Error("the call was cancelled", "cancelled")

    def cancel(self) -> None:
        self._cancelled = True
        for reader in list(self._readers):
            reader.cancel()

    def close(self) -> None:
        if self.writer is not None:
            with contextlib.suppress(Exception):
                self.writer.close()


class Transport:
    def __init__(self, url: str, token: str | None, tls_ca: str | os.PathLike[str] | None) -> None:
        if token is not None and not re.fullmatch(r"[!-~]+", token):
            raise Error("a token must be printable ASCII with no spaces")
        self._roots = None if tls_ca is None else Path(tls_ca).read_bytes()
        self.url = _flight_url(url, tls_ca)
        self._headers = [] if token is None else [(b"authorization", f"Bearer {token}".encode())]
        self._options = self._call_options(None)
        self._clients: dict[int, flight.FlightClient] = {}
        self._lock = threading.RLock()  # a session that is collected as garbage ends itself, on any thread
        self._closed = False
        self._pool = futures.ThreadPoolExecutor(64, "einquery-client")

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._clients.clear()  # a call in progress keeps its own connection until it ends
        self._pool.shutdown(wait=False)

    def run(self, call: Call, work: Callable[[], T], bar: Bar | None = None) -> T:
        """Do `work`. On the main thread it is done elsewhere, since a blocked Flight call does not see Ctrl-C."""
        try:
            if threading.current_thread() is threading.main_thread():
                return self._run_elsewhere(call, work, bar)
            try:
                answer = work()
            except BaseException:
                call.cancel()  # closing alone would look like a finished upload
                call.close()
                raise
            try:
                self._pool.submit(call.close)  # the answer is whole, so the caller need not wait for the trailers
            except RuntimeError:  # the client was closed meanwhile
                call.close()
            return answer
        except (flight.FlightError, wire.WireError) as error:
            raise self._translate(error) from None
        finally:
            if bar is not None:
                bar.close()

    def exchange(
        self, call: Call, command: dict[str, Any]
    ) -> tuple[flight.FlightStreamWriter, flight.FlightStreamReader]:
        """Start the call's exchange. Use it inside `run`, which ends it."""
        fields = {"einquery": wire.VERSION, "id": call.id, **command}
        numbers = fields.pop("numbers", ())
        body = b"".join([json.dumps(fields).encode(), b"\0", *numbers]) if numbers else json.dumps(fields).encode()
        options = self._options if call.session is None else self._call_options(call.session)
        call.writer, reader = self._client().do_exchange(flight.FlightDescriptor.for_command(body), options)
        return call.writer, call.track(reader)

    def action(self, name: str, body: dict[str, Any], timeout_s: float) -> Any:
        options = flight.FlightCallOptions(timeout=timeout_s, headers=self._headers)
        try:
            (reply,) = self._client().do_action(flight.Action(name, json.dumps(body).encode()), options)
        except flight.FlightError as error:
            raise self._translate(error) from None
        return json.loads(reply.body.to_pybytes())

    def gather(
        self, call: Call, first: flight.FlightStreamReader, tickets: list[str], pieces: list[np.ndarray]
    ) -> None:
        """Fill the pieces from `first` and from a stream for each ticket, each over its own connection."""
        missing = {b"%d" % number: piece for number, piece in enumerate(pieces)}

        def take(reader: flight.FlightStreamReader) -> None:
            with contextlib.suppress(StopIteration):
                while (chunk := reader.read_chunk()).data is not None:
                    wire.place(missing, bytes(chunk.app_metadata or b""), chunk.data)

        def fetch(index: int, ticket: str) -> None:
            take(call.track(self._client(index).do_get(flight.Ticket(wire.SHARE + ticket.encode()), self._options)))

        others = [self._pool.submit(fetch, index, ticket) for index, ticket in enumerate(tickets, 1)]
        take(first)
        for other in others:
            other.result()
        if missing:
            raise wire.WireError("the streams ended before all the bytes of the dense form had arrived")

    def _run_elsewhere(self, call: Call, work: Callable[[], T], bar: Bar | None) -> T:
        outcomes: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

        def task() -> None:
            try:
                outcomes.put((work(), None))
            except BaseException as error:
                call.cancel()
                outcomes.put((None, error))
            call.close()

        self._client()  # raises if the connection is closed
        try:
            self._pool.submit(task)
            while True:
                try:
                    answer, error = outcomes.get(timeout=TICK_S)
                    break
                except queue.Empty:
                    if bar is not None:
                        bar.tick()
        except BaseException:
            call.cancel()
            raise
        if error is not None:
            raise error
        return cast(T, answer)

    def _call_options(self, session: str | None) -> flight.FlightCallOptions:
        headers = self._headers if session is None else [*self._headers, (b"einquery-session", session.encode())]
        aligned = pa.ipc.IpcReadOptions(ensure_alignment=pa.ipc.Alignment.DataTypeSpecific)  # gRPC's buffers are not
        return flight.FlightCallOptions(headers=headers, read_options=aligned)

    def _client(self, index: int = 0) -> flight.FlightClient:
        with self._lock:
            if self._closed:
                raise Error("the connection is closed", "closed")
            if index not in self._clients:
                # Without a pool of their own, gRPC channels to one address share a single TCP connection.
                options = [("grpc.use_local_subchannel_pool", 1), ("grpc.max_reconnect_backoff_ms", 1000)]
                if _is_loopback(urllib.parse.urlsplit(self.url).hostname or ""):
                    options.append(("grpc.enable_http_proxy", 0))
                self._clients[index] = flight.FlightClient(
                    self.url, tls_root_certs=self._roots, generic_options=options
                )
            return self._clients[index]

    def _translate(self, error: flight.FlightError | wire.WireError) -> Error:
        if isinstance(error, wire.WireError):
            return Error(str(error), "protocol")
        with contextlib.suppress(ValueError, TypeError, KeyError):
            told = json.loads(error.extra_info)
            return Error(told["message"], told["code"], told["status"])
        message = re.split(r"\. (?:Detail:|gRPC client debug context)", str(error))[0]
        message = re.sub(r"^Flight (?:returned .*?|cancelled call), with message: ", "", message)
        if isinstance(error, flight.FlightUnauthenticatedError):
            return Error(message, "unauthorized", 401)
        if isinstance(error, flight.FlightUnavailableError | flight.FlightTimedOutError):
            return Error(f"cannot reach a Flight server at {self.url}: {message}", "unreachable")
        return Error(message, "cancelled" if isinstance(error, flight.FlightCancelledError) else "protocol")


def read_batches(reader: flight.MetadataRecordBatchReader) -> Iterator[pa.RecordBatch]:
    while True:
        try:
            batch = reader.read_chunk().data
        except StopIteration:
            return
        if batch is not None:
            yield batch


def _flight_url(url: str, tls_ca: str | os.PathLike[str] | None) -> str:
    """The Flight address for `url`. Given the HTTP address, ask the server which port that is."""
    parts = urllib.parse.urlsplit(url if "://" in url else f"grpc://{url}")
    if not parts.hostname or parts.scheme not in ("grpc", "grpc+tcp", "grpc+tls", "http", "https"):
        raise Error(f"{url!r} is not a server's address, such as grpc://127.0.0.1:8815 or http://127.0.0.1:8000")
    host = f"[{parts.hostname}]" if ":" in parts.hostname else parts.hostname
    if parts.scheme.startswith("grpc"):
        return f"{parts.scheme}://{host}:{parts.port or 8815}"
    if parts.scheme == "https":
        context = ssl.create_default_context(cafile=tls_ca)
        link: http.client.HTTPConnection = http.client.HTTPSConnection(
            parts.netloc, timeout=CONNECT_TIMEOUT_S, context=context
        )
    else:
        link = http.client.HTTPConnection(parts.netloc, timeout=CONNECT_TIMEOUT_S)
    try:
        with contextlib.closing(link):
            link.request("GET", parts.path.rstrip("/") + "/readyz")
            port = int(json.load(link.getresponse())["flight_port"])
    except (OSError, http.client.HTTPException, ValueError, KeyError, TypeError) as error:
        raise Error(f"cannot reach an einquery server at {url}: {error}", "unreachable") from None
    return f"{'grpc+tls' if parts.scheme == 'https' else 'grpc'}://{host}:{port}"


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
