"""What happens around every Flight call: its token, its job, errors with no traceback, and its line in the log."""

from __future__ import annotations

import contextlib
import queue
import threading
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from pyarrow import flight

from einquery import wire
from einquery_server.api.admission import WATCH_INTERVAL_S, Job, stalled
from einquery_server.api.json_rows import dumps
from einquery_server.api.service import Service, Visit
from einquery_server.api.uploads import cut_off
from einquery_server.errors import RequestError
from einquery_server.requests import Options

MAX_MESSAGE_BYTES = 1600  # an error travels three times over in the trailers, and gRPC drops those past 8 kB

_ERRORS = {
    401: flight.FlightUnauthenticatedError,
    403: flight.FlightUnauthorizedError,
    408: flight.FlightTimedOutError,
    429: flight.FlightUnavailableError,
    499: flight.FlightCancelledError,
    500: flight.FlightInternalError,
    503: flight.FlightUnavailableError,
}


class Call(flight.ServerMiddleware):
    def __init__(self, service: Service, operation: str, headers: dict[str, list[Any]]) -> None:
        self._headers = {name: values[0] for name, values in headers.items() if isinstance(values[0], str)}
        self.service = service
        self.visit = Visit(service, "flight", operation, self._headers.get("x-request-id"))
        self.visit.session = self._headers.get("einquery-session")
        self.context: Any = None

    def authenticate(self) -> None:
        self.visit.read_only = self.service.access.is_read_only(self._headers.get("authorization"))

    def options(self) -> Options:
        """Clients that send only SQL give their options as headers: `einquery-route`, `einquery-timeout-s`."""
        given = {name: self._headers.get("einquery-" + name.replace("_", "-")) for name in Options.model_fields}
        return Options.model_validate({name: value for name, value in given.items() if value is not None})

    def start(self, options: Options | None = None, track_progress: bool = False) -> Job:
        job = self.visit.admit(options, self.context.is_cancelled, track_progress)
        job.start()
        return job

    @contextlib.contextmanager
    def reporting(self) -> Iterator[None]:
        try:
            yield
        except Exception as failure:
            if self.context is not None and isinstance(failure, flight.FlightError | OSError | pa.ArrowException):
                failure = RequestError("cancelled", "the client left", 499) if self.context.is_cancelled() else failure
            raise _flight_error(self.visit.fail(failure)) from None

    def call_completed(self, exception: Any) -> None:
        """gRPC frees the call's context after this, so the job, which polls it, must be closed here at the latest."""
        self.context = None
        if self.visit.job is not None:
            self.visit.job.close()
        self.visit.finish(200 if exception is None else 499)


class Calls(flight.ServerMiddlewareFactory):
    def __init__(self, service: Service) -> None:
        self._service = service

    def start_call(self, info: flight.CallInfo, headers: dict[str, list[Any]]) -> Call:
        call = Call(self._service, info.method.name.lower(), headers)
        try:
            with call.reporting():
                call.authenticate()
        except flight.FlightError:
            call.visit.finish()
            raise
        return call


def _flight_error(error: RequestError) -> flight.FlightError:
    message, keep = error.message, MAX_MESSAGE_BYTES // 2
    while len(urllib.parse.quote(message, safe=" ")) > MAX_MESSAGE_BYTES:
        message, keep = f"{error.message[:keep]} ... {error.message[-keep // 4 :]}", keep * 3 // 4
    detail = dumps({"code": error.code, "message": message, "status": error.status})
    return _ERRORS.get(error.status, flight.FlightServerError)(message, detail)


class Incoming:
    """An upload's batches, read on a thread of their own.

    A server cannot interrupt a Flight read. If the engine made that read, a client that stalled would keep its worker
    and its transaction for ever.
    """

    def __init__(self, call: Call, job: Job, reader: flight.MetadataRecordBatchReader, needs_commit: bool) -> None:
        self._call, self._job, self._reader, self._needs_commit = call, job, reader, needs_commit
        self._arrived: queue.Queue[Any] = queue.Queue(2)
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._read, name="einquery-upload", daemon=True)
        self._schema: pa.Schema | None = None
        self._ended = False

    def __enter__(self) -> Incoming:
        self._thread.start()
        return self

    def __exit__(self, *failure: object) -> None:
        self._job.close()
        self._stopped.set()
        with contextlib.suppress(queue.Empty):
            while True:
                self._arrived.get_nowait()
        self._thread.join()  # the reader dies with the call, so the call must outlast the read

    @property
    def schema(self) -> pa.Schema:
        if self._schema is None:
            self._schema = self._take()
        return self._schema

    def __iter__(self) -> Incoming:
        return self

    def __next__(self) -> pa.RecordBatch:
        _ = self.schema
        batch = None if self._ended else self._take()
        if batch is None:
            self._ended = True
            raise StopIteration
        return batch

    def _take(self) -> Any:
        patience = self._call.service.settings.idle_timeout_s
        deadline = time.monotonic() + patience
        while time.monotonic() < deadline:
            self._job.check()
            with contextlib.suppress(queue.Empty):
                item = self._arrived.get(timeout=WATCH_INTERVAL_S)
                if isinstance(item, RequestError):
                    raise item
                return item
        raise stalled(patience)

    def _read(self) -> None:
        try:
            self._arrived.put(self._reader.schema)
            while not self._stopped.is_set():
                try:
                    batch, note = self._reader.read_chunk()
                except StopIteration:  # a call that the client aborted ends this way too
                    whole = not self._needs_commit and not self._call.context.is_cancelled()
                    self._arrived.put(None if whole else cut_off("the client did not finish it"))
                    return
                if batch is not None:
                    # gRPC's buffers are not aligned, which only a stream of bytes can bear.
                    self._arrived.put(batch if self._needs_commit else batch.copy_to(pa.default_cpu_memory_manager()))
                elif self._needs_commit and note is not None and note.to_pybytes() == wire.COMMIT:
                    self._arrived.put(None)
                    return
        except Exception as error:
            self._arrived.put(RequestError("invalid_upload", f"cannot read the upload: {error}"))
