"""The routes."""

import asyncio
import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import pydantic_core
from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse
from starlette.types import ASGIApp

from einquery_server.api import encodings
from einquery_server.api.access import require_write
from einquery_server.api.admission import Job
from einquery_server.api.encodings import Body
from einquery_server.api.http import files, openapi
from einquery_server.api.http.brief import LONGEST_REQUEST, Briefs
from einquery_server.api.http.guard import RETRY_AFTER_S, Endpoint, Guard, error_response
from einquery_server.api.http.work import FLUSH_BYTES, Work, Workers, body_chunks
from einquery_server.api.json_rows import dumps
from einquery_server.api.service import Service, invalid, version
from einquery_server.errors import RequestError
from einquery_server.requests import EinsumRequest, QueryRequest

CONSOLE = Path(__file__).parents[2] / "console"
CONSOLE_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
CONSOLE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def create_app(service: Service, pool: Workers, flight_port: int) -> ASGIApp:
    app = FastAPI(title="einquery", version=version(), redoc_url=None, responses=openapi.FAILURES)
    direct = _add_queries(app, service, pool)
    _add_tables(app, service, pool)
    _add_probes(app, service, flight_port)
    _add_console(app)
    app.add_exception_handler(HTTPException, _routing_error)
    app.add_exception_handler(Exception, _any_error)
    app.add_exception_handler(RequestValidationError, _parameter_error)
    openapi.describe(app, service.settings.token is not None)
    return Guard(app, direct, service)


def _add_queries(app: FastAPI, service: Service, pool: Workers) -> dict[str, Endpoint]:
    """Returns the busiest routes. They use nothing of FastAPI's, and are quicker when called directly."""

    briefs = Briefs(service)

    async def read_body(request: Request) -> bytes:
        chunks = body_chunks(request, service.settings, "the request", "max_request_bytes")
        return b"".join([chunk async for chunk in chunks])

    async def compute(request: Request, kind: type[QueryRequest | EinsumRequest]) -> Response:
        text = await read_body(request)
        asked = kind.model_validate(_parsed(text))
        media_type = encodings.negotiate(request.headers.get("accept", ""))
        spreadsheet_safe = media_type == encodings.CSV and _flag(request, "spreadsheet_safe")

        def body(job: Job) -> Body:
            result = service.compute(asked, job)
            job.by_kernels = result.answer is not None
            return encodings.encode(result, media_type, job, service.settings, spreadsheet_safe)

        if len(text) > LONGEST_REQUEST:
            return Work(pool, body, media_type, asked.options)
        key, visit = (text, media_type), request.scope["visit"]
        if briefs.knows(key) and (whole := await briefs.run(key, visit, asked.options, body)) is not None:
            return Response(whole, media_type=media_type)
        job = visit.admit(asked.options)
        job.brief = briefs.knows(key)
        return Work(pool, body, media_type, timed=functools.partial(briefs.note, key, briefs.stamp(), job))

    @app.post("/v1/query", responses=openapi.RESULT, openapi_extra=openapi.json_body(QueryRequest) | openapi.CSV_FLAG)
    async def query(request: Request) -> Response:
        """Run a statement, or a script. A script gives its last result."""
        return await compute(request, QueryRequest)

    @app.post("/v1/einsum", responses=openapi.RESULT, openapi_extra=openapi.json_body(EinsumRequest) | openapi.CSV_FLAG)
    async def einsum(request: Request) -> Response:
        """Evaluate an equation over tables and inline arrays."""
        return await compute(request, EinsumRequest)

    @app.post("/v1/explain", openapi_extra=openapi.json_body(QueryRequest, EinsumRequest))
    async def explain(request: Request) -> Response:
        """The steps, layouts and declines of either kind of request, without running it."""
        body = _parsed(await read_body(request))
        asked = (EinsumRequest if isinstance(body, dict) and "equation" in body else QueryRequest).model_validate(body)
        return Work(pool, lambda job: Body([dumps(service.engine.explain(asked, job.context))]), options=asked.options)

    return {"/v1/query": query, "/v1/einsum": einsum}


def _add_tables(app: FastAPI, service: Service, pool: Workers) -> None:
    engine, settings = service.engine, service.settings

    def answer(work: Callable[[Job], Any]) -> Response:
        return Work(pool, lambda job: Body([dumps(work(job))]))

    @app.get("/v1/tables")
    async def tables() -> Response:
        """Every table and view."""
        return answer(lambda job: {"tables": engine.tables()})

    @app.get("/v1/tables/{name:path}")
    async def describe(name: str) -> Response:
        """A table's columns, rows, axes, layout and density, and where it is resident."""
        return answer(lambda job: engine.describe(name, job.context))

    @app.put("/v1/tables/{name:path}", openapi_extra=openapi.FILE_BODY)
    async def upload(request: Request, name: str, parameters: Annotated[files.Parameters, Query()]) -> Response:
        """Store a file as a table: all of it, or nothing."""
        visit = request.scope["visit"]
        require_write(visit.read_only)
        upload = files.Upload(request, parameters)
        job = visit.admit()
        try:
            spooled = await files.spool(request, job, settings)
        except BaseException:
            job.close()
            raise

        def store(job: Job) -> dict[str, Any]:
            data = files.read(spooled, upload, job, settings)
            rows = engine.upload(name, data, upload.mode, upload.dims, job.context)
            return {"name": name, "rows": rows, "notes": upload.notes}

        return answer(store)

    @app.delete("/v1/tables/{name:path}")
    async def drop(request: Request, name: str) -> Response:
        """Drop a table, and free its tensors."""
        require_write(request.scope["visit"].read_only)

        def work(job: Job) -> dict[str, Any]:
            engine.drop(name, job.context)
            return {"name": name}

        return answer(work)

    @app.get("/v1/backup", response_class=Response, responses={200: {"content": {"application/octet-stream": {}}}})
    async def backup(request: Request) -> Response:
        """A consistent copy of the database, as a DuckDB file."""
        require_write(request.scope["visit"].read_only)

        def body(job: Job) -> Body:
            file = job.hold(engine.backup(job.context))
            return Body(iter(functools.partial(file.read, FLUSH_BYTES), b""), os.fstat(file.fileno()).st_size)

        headers = {"content-disposition": 'attachment; filename="einquery-backup.duckdb"'}
        return Work(pool, body, "application/octet-stream", headers=headers)


def _add_probes(app: FastAPI, service: Service, flight_port: int) -> None:
    """These take no worker, so they answer however busy the server is."""

    @app.get("/v1/devices")
    async def devices() -> Response:
        """The devices, their memory and their loaded kernels."""
        return _json({"devices": await asyncio.to_thread(service.engine.devices)})

    @app.get("/healthz", openapi_extra={"security": []})
    async def healthz() -> Response:
        """The process is alive."""
        return _json({"alive": True})

    @app.get("/readyz", openapi_extra={"security": []}, responses={503: {"description": "Not ready, and why"}})
    async def readyz() -> Response:
        """The server can take requests."""
        state = {**await asyncio.to_thread(service.readiness), "flight_port": flight_port}
        return _json(state) if state["ready"] else _json(state, 503, {"Retry-After": str(RETRY_AFTER_S)})

    @app.get("/metrics", response_class=Response, responses={200: {"content": {"text/plain": {}}}})
    async def metrics() -> Response:
        """Prometheus text."""
        return Response(await asyncio.to_thread(service.metrics.text), media_type=CONTENT_TYPE_LATEST)


def _add_console(app: FastAPI) -> None:
    assets = {path.name: path for path in CONSOLE.iterdir() if path.suffix in CONSOLE_TYPES}

    @app.get("/console/{name}", include_in_schema=False)
    async def console(name: str) -> Response:
        if name not in assets:
            raise HTTPException(404)
        return FileResponse(assets[name], headers=CONSOLE_HEADERS, media_type=CONSOLE_TYPES[assets[name].suffix])

    @app.get("/", include_in_schema=False, name="console")
    async def index() -> Response:
        return await console("index.html")


def _parsed(text: bytes) -> Any:
    try:
        return pydantic_core.from_json(text)  # keeps large integers exact
    except ValueError as error:
        raise RequestError("invalid_request", f"the body is not JSON: {error}") from None


def _flag(request: Request, name: str) -> bool:
    given = request.query_params.get(name, "false").lower()
    if given not in ("true", "false", "1", "0"):
        raise RequestError("invalid_request", f"{name} must be true or false")
    return given in ("true", "1")


def _json(value: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(dumps(value), status, headers, encodings.JSON)


async def _routing_error(request: Request, error: Any) -> Response:
    code = "method_not_allowed" if error.status_code == 405 else "not_found"
    message = f"there is no route {request.method} {request.scope['path'][:200]}; /docs lists them"
    return error_response(request.scope["visit"].fail(RequestError(code, message, error.status_code)), error.headers)


async def _any_error(request: Request, error: Exception) -> Response:
    raise error  # to the guard, in place of Starlette's own 500 page


async def _parameter_error(request: Request, error: Any) -> Response:
    return error_response(request.scope["visit"].fail(invalid(error.errors())))
