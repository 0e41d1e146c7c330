"""What happens around every HTTP request: its id, the access checks, errors as JSON, and its line in the log."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Mapping

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from einquery_server.api.http.connection import STATE_KEY
from einquery_server.api.json_rows import dumps
from einquery_server.api.service import RequestRecord, Service
from einquery_server.errors import RequestError

OPEN_PATHS = frozenset({"/healthz", "/readyz", "/", "/docs", "/openapi.json"})  # these hold no data
OPEN_PREFIX = "/console/"
RETRY_AFTER_S = 1

Endpoint = Callable[[Request], Awaitable[Response]]


class Guard:
    def __init__(self, app: ASGIApp, direct: Mapping[str, Endpoint], service: Service) -> None:
        self._direct = direct
        self._app = app
        self._service = service

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        scope["record"] = record = RequestRecord(self._service, "http", "other", headers.get("x-request-id"))
        status, connection = 0, scope["state"][STATE_KEY]
        connection.request_began()

        async def send_tagged(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                tags = [(b"x-request-id", record.id.encode()), (b"x-content-type-options", b"nosniff")]
                message["headers"] = [*message.get("headers", ()), *tags]
            await send(message)

        try:
            if scope["path"] not in OPEN_PATHS and not scope["path"].startswith(OPEN_PREFIX):
                self._service.access.check_site(headers)
                record.read_only = self._service.access.is_read_only(headers.get("authorization"))
                record.session = headers.get("einquery-session")
            if scope["method"] == "POST" and (endpoint := self._direct.get(scope["path"])):
                record.operation = endpoint.__name__
                await (await endpoint(Request(scope, receive)))(scope, receive, send_tagged)
            else:
                await self._app(scope, receive, send_tagged)
        except Exception as failure:
            error = record.fail(failure)
            # Once a body has begun, leaving it unfinished drops the connection, which every client sees as a failure.
            if not status:
                await error_response(error)(scope, receive, send_tagged)
        finally:
            connection.request_ended()
            record.operation = getattr(scope.get("route"), "name", record.operation)
            record.finish(status)


def error_response(error: RequestError, headers: dict[str, str] | None = None) -> Response:
    headers = dict(headers or {})
    if error.status in (429, 503):
        headers["Retry-After"] = str(RETRY_AFTER_S)
    if error.code == "stalled":
        headers["Connection"] = "close"
    if error.status == 401:
        headers["WWW-Authenticate"] = "Bearer"
    body = dumps({"error": {"code": error.code, "message": error.message}})
    return Response(body, error.status, headers, "application/json")
