"""The routes."""

import asyncio
import functools
import os
from collections.abc import Callable
from typing import Annotated, Any

from fastapi import FastAPI, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import Field
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp

from einquery_server.api import encodings
from einquery_server.api.access import require_write
from einquery_server.api.admission import Job
from einquery_server.api.encodings import Body
from einquery_server.api.http import files, openapi
from einquery_server.api.http.bodies import admit_json, body_chunks, spool
from einquery_server.api.http.console import add_console
from einquery_server.api.http.guard import RETRY_AFTER_S, Endpoint, Guard, error_response
from einquery_server.api.http.work import FLUSH_BYTES, Work, Workers
from einquery_server.api.json_rows import dumps
from einquery_server.api.service import Service, invalid, version
from einquery_server.errors import RequestError
from einquery_server.requests import AttachRequest, EinsumRequest, QueryRequest


class UploadParameters(files.Parameters):
    temporary: bool = Field(False, description="Make a temporary table of the request's session")


def create_app(service: Service, pool: Workers, flight_port: int) -> ASGIApp:
    app = FastAPI(title="einquery", version=version(), redoc_url=None, responses=openapi.FAILURES)
    direct = _add_queries(app, service, pool)
    _add_tables(app, service, pool)
    _add_sessions(app, service, pool)
    _add_probes(app, service, flight_port)
    add_console(app, service, pool)
    app.add_exception_handler(HTTPException, _routing_error)
    app.add_exception_handler(Exception, _any_error)
    app.add_exception_handler(RequestValidationError, _parameter_error)
    openapi.describe(app, service.settings.token is not None)
    return Guard(app, direct, service)


def _add_queries(app: FastAPI, service: Service, pool: Workers) -> dict[str, Endpoint]:
    """Returns the busiest routes. They use nothing of FastAPI's, and are quicker when called directly."""

    async def compute(request: Request, kind: type[QueryRequest | EinsumRequest]) -> Response:
        media_type = encodings.negotiate(request.headers.get("accept", ""))
        spreadsheet_safe = media_type == encodings.CSV and _flag(request, "spreadsheet_safe")
        asked: Callable[[], Any] = await admit_json(request, service.settings, kind.model_validate)

        def body(job: Job) -> Body:
            return encodings.encode(service.compute(asked(), job), media_type, job, service.settings, spreadsheet_safe)

        return Work(pool, body, media_type)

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
        asked = await admit_json(request, service.settings, _either_request)
        return Work(pool, lambda job: Body([dumps(service.engine.explain(asked(), job.context))]))

    return {"/v1/query": query, "/v1/einsum": einsum}


def _add_tables(app: FastAPI, service: Service, pool: Workers) -> None:
    engine, settings = service.engine, service.settings

    def answer(work: Callable[[Job], Any]) -> Response:
        return Work(pool, lambda job: Body([dumps(work(job))]))

    @app.get("/v1/tables")
    async def tables() -> Response:
        """Every table and view."""
        return answer(lambda job: {"tables": engine.tables(job.context)})

    @app.get("/v1/tables/{name:path}")
    async def describe(name: str) -> Response:
        """A table's columns, rows, axes, layout and density, and where it is resident."""
        return answer(lambda job: engine.describe(name, job.context))

    @app.put("/v1/tables/{name:path}", openapi_extra=openapi.FILE_BODY)
    async def upload(request: Request, name: str, parameters: Annotated[UploadParameters, Query()]) -> Response:
        """Store a file as a table: all of it, or nothing."""
        record = request.scope["record"]
        require_write(record.read_only and not parameters.temporary)
        upload = files.Upload(request, parameters)
        spooled = await spool(body_chunks(request, settings, "the upload", "max_upload_bytes"), record.admit())

        def store(job: Job) -> dict[str, Any]:
            data = files.read(spooled, upload, job, settings)
            rows = engine.upload(name, data, upload.mode, upload.dims, job.context, parameters.temporary)
            return {"name": name, "rows": rows, "notes": upload.notes}

        return answer(store)

    @app.post("/v1/attach", openapi_extra=openapi.json_body(AttachRequest))
    async def attach(request: Request) -> Response:
        """Make read-only tables of a Zarr store or NetCDF files, which are then read where they lie."""
        require_write(request.scope["record"].read_only)
        asked = await admit_json(request, settings, AttachRequest.model_validate)
        return answer(lambda job: engine.attach(asked(), job.context))

    @app.delete("/v1/tables/{name:path}")
    async def drop(request: Request, name: str) -> Response:
        """Drop a table, and free its tensors."""
        record = request.scope["record"]
        require_write(record.read_only and record.session is None)

        def work(job: Job) -> dict[str, Any]:
            engine.drop(name, job.context)
            return {"name": name}

        return answer(work)

    @app.get("/v1/backup", response_class=Response, responses={200: {"content": {"application/octet-stream": {}}}})
    async def backup(request: Request) -> Response:
        """A consistent copy of the database, as a DuckDB file."""
        require_write(request.scope["record"].read_only)

        def body(job: Job) -> Body:
            file = job.hold(engine.backup(job.context))
            return Body(iter(functools.partial(file.read, FLUSH_BYTES), b""), os.fstat(file.fileno()).st_size)

        headers = {"content-disposition": 'attachment; filename="einquery-backup.duckdb"'}
        return Work(pool, body, "application/octet-stream", headers=headers)


def _add_sessions(app: FastAPI, service: Service, pool: Workers) -> None:
    @app.post("/v1/sessions")
    async def open_session() -> Response:
        """Open a session. A request runs in it if its header `Einquery-Session` holds the id."""
        return Work(pool, lambda job: Body([dumps({"id": service.engine.open_session(job.context)})]))

    @app.delete("/v1/sessions/{id}")
    async def end_session(request: Request, id: str) -> Response:
        """End a session: roll its transaction back, and drop its temporary tables."""
        await asyncio.to_thread(service.end_session, id, request.scope["record"].read_only)
        return _json({"id": id})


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


def _either_request(body: Any) -> QueryRequest | EinsumRequest:
    return (EinsumRequest if isinstance(body, dict) and "equation" in body else QueryRequest).model_validate(body)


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
    return error_response(request.scope["record"].fail(RequestError(code, message, error.status_code)), error.headers)


async def _any_error(request: Request, error: Exception) -> Response:
    raise error  # to the guard, in place of Starlette's own 500 page


async def _parameter_error(request: Request, error: Any) -> Response:
    return error_response(request.scope["record"].fail(invalid(error.errors())))
