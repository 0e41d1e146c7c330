"""What happens around every Flight call: its token, its job, errors with no traceback, and its line in the log."""

from __future__ import annotations

import base64
from collections.abc import Callable, Mapping
from types import TracebackType
from typing import Any, Self

import pyarrow as pa
from pyarrow import flight

from einquery_server.api.admission import Job
from einquery_server.api.flight.errors import driver_error, flight_error
from einquery_server.api.flight.stuck import StuckCalls
from einquery_server.api.service import RequestRecord, Service
from einquery_server.errors import RequestError
from einquery_server.requests import Options

_OPTION_HEADERS = {name: "einquery-" + name.replace("_", "-") for name in Options.model_fields}
_PROXY_HEADERS = ("forwarded", "via", "x-forwarded-for", "x-forwarded-proto")


class Call(flight.ServerMiddleware):
    """As a context manager, it turns any exception into the error that the client gets."""

    def __init__(self, service: Service, stuck: StuckCalls, operation: str, headers: dict[str, list[Any]]) -> None:
        self._stuck = stuck
        self._headers = {name: values[0] for name, values in headers.items() if isinstance(values[0], str)}
        self._cookies = headers.get("cookie", ())
        self._reply_headers: dict[str, str] | None = None
        self.service = service
        self.record = RequestRecord(service, "flight", operation, self._headers.get("x-request-id"))
        self.record.session = self._headers.get("einquery-session")
        self.context: Any = None
        self.is_flight_sql = False
        self.on_completion: Callable[[], None] | None = None
        self.parent_job: Job | None = None  # of the request whose result this call carries a share of

    @property
    def job(self) -> Job | None:
        return self.record.job or self.parent_job

    def attach(self, context: Any) -> None:
        self.context = context
        self._stuck.add(self, context.peer())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, failure: BaseException | None, traceback: TracebackType | None) -> None:
        if failure is None or isinstance(failure, GeneratorExit):
            return
        if self.context is not None and isinstance(failure, flight.FlightError | OSError | pa.ArrowException):
            failure = RequestError("cancelled", "the client left", 499) if self.context.is_cancelled() else failure
        error = self.record.fail(failure)
        if not self.is_flight_sql:
            raise flight_error(error) from None
        if self.context is not None:
            self.context.add_trailer("einquery-error-code", error.code)
        raise driver_error(error) from None

    @property
    def is_adbc(self) -> bool:
        """ADBC takes Arrow's types as they are. Any other Flight SQL driver is given those that suit JDBC."""
        return "ADBC" in self._headers.get("user-agent", "")

    @property
    def peer(self) -> str | None:
        """The client's end of the socket. None behind a proxy, which may send many clients' calls over one."""
        return None if any(name in self._headers for name in _PROXY_HEADERS) else str(self.context.peer())

    def cookie(self, name: str) -> str | None:
        pairs = (pair.strip().partition("=") for header in self._cookies for pair in header.split(";"))
        return next((value.strip('"')[:64] for key, _, value in pairs if key == name), None)

    def authenticate(self) -> None:
        """A handshake may give the token as a password, with any user name. It is given back as a bearer token."""
        authorization = self._headers.get("authorization")
        scheme, _, credentials = (authorization or "").partition(" ")
        if self.record.operation == "handshake" and scheme.lower() == "basic":
            authorization = f"Bearer {_password(credentials) if self.service.settings.token else 'none'}"
            self._reply_headers = {"authorization": authorization}
        self.record.read_only = self.service.access.is_read_only(authorization)

    def options(self, defaults: Mapping[str, Any] = {}) -> Options:
        """Clients that send only SQL give their options as headers: `einquery-route`, `einquery-timeout-s`."""
        given = {name: self._headers[header] for name, header in _OPTION_HEADERS.items() if header in self._headers}
        return Options.model_validate({**defaults, **given})

    def start(self, options: Options | None = None, track_progress: bool = False) -> Job:
        job = self.record.admit(options, self.context.is_cancelled, track_progress)
        job.start()
        return job

    def sending_headers(self) -> dict[str, str] | None:
        return self._reply_headers

    def call_completed(self, exception: Any) -> None:
        """gRPC frees the call's context after this, so the job, which polls it, must be closed here at the latest."""
        self.context = None
        self._stuck.discard(self)
        if self.record.job is not None:
            self.record.job.close()
        if self.on_completion is not None:
            self.on_completion()
        self.record.finish(200 if exception is None else 499)


class Calls(flight.ServerMiddlewareFactory):
    def __init__(self, service: Service, stuck: StuckCalls) -> None:
        self._service, self._stuck = service, stuck

    def start_call(self, info: flight.CallInfo, headers: dict[str, list[Any]]) -> Call:
        call = Call(self._service, self._stuck, info.method.name.lower(), headers)
        try:
            with call:
                call.authenticate()
        except flight.FlightError:
            call.record.finish()
            raise
        return call


class Handshake(flight.ServerAuthHandler):
    """Lets a handshake succeed. Its token, like that of every call, has been checked by `Calls`."""

    def authenticate(self, outgoing: Any, incoming: Any) -> None:
        pass

    def is_valid(self, token: bytes) -> bytes:
        return b""


def _password(credentials: str) -> str:
    try:
        return base64.b64decode(credentials + "==").decode().partition(":")[2].strip()
    except ValueError:
        return ""
