"""A request's error as the exception that gives a Flight call its status."""

from __future__ import annotations

import urllib.parse
from typing import NoReturn

from pyarrow import flight

from einquery_server.api.json_rows import dumps
from einquery_server.errors import RequestError

MAX_MESSAGE_BYTES = 1600  # an error travels three times over in the trailers, and gRPC drops those past 8 kB

_BY_STATUS = {
    401: flight.FlightUnauthenticatedError,
    403: flight.FlightUnauthorizedError,
    408: flight.FlightTimedOutError,
    429: flight.FlightUnavailableError,
    499: flight.FlightCancelledError,
    500: flight.FlightInternalError,
    503: flight.FlightUnavailableError,
}
_WORTH_RETRYING = frozenset({"busy", "write_conflict", "transaction_aborted", "unknown_session"})


class _Untraced(Exception):
    """pyarrow has no Flight error for the statuses below, and derives them from Python's own exceptions.

    It sends the client the traceback of such an exception, with the server's paths. If the traceback cannot be
    formatted, it sends only the name of the class.
    """

    def __str__(self) -> str:
        return str(self.args[0])

    @property
    def __suppress_context__(self) -> NoReturn:  # type: ignore[override]
        raise TypeError("this exception's traceback is not for the client")


class InvalidArgument(_Untraced, ValueError):
    pass


class NotFound(_Untraced, KeyError):
    pass


class Unimplemented(_Untraced, NotImplementedError):
    pass


def flight_error(error: RequestError) -> flight.FlightError:
    """Its details hold the error as JSON."""
    message = _shortened(error.message)
    detail = dumps({"code": error.code, "message": message, "status": error.status})
    return _BY_STATUS.get(error.status, flight.FlightServerError)(message, detail)


def driver_error(error: RequestError) -> Exception:
    """For a Flight SQL driver, which picks the class of its own exception by the status alone."""
    if error.code in _WORTH_RETRYING:
        return flight_error(RequestError(error.code, error.message, 503))
    if error.code in ("unsupported", "not_supported"):
        return Unimplemented(_shortened(error.message))
    if error.code in ("unknown_name", "not_found"):
        return NotFound(_shortened(error.message))
    return InvalidArgument(_shortened(error.message)) if error.status in (400, 409, 413) else flight_error(error)


def _shortened(whole: str) -> str:
    message, keep = whole, MAX_MESSAGE_BYTES // 2
    while len(urllib.parse.quote(message, safe=" ")) > MAX_MESSAGE_BYTES:
        message, keep = f"{whole[:keep]} ... {whole[-keep // 4 :]}", keep * 3 // 4
    return message
