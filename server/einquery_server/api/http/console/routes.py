"""The console's routes. Those under /v1/console need the token, as all of /v1 does, and are no public interface."""

from __future__ import annotations

import time
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, Literal

from fastapi import APIRouter, FastAPI, Request, Response
from pydantic import Discriminator, Tag
from starlette.exceptions import HTTPException
from starlette.responses import FileResponse

from einquery_server.api.admission import Job
from einquery_server.api.encodings import JSON, Body
from einquery_server.api.http.bodies import admit_json
from einquery_server.api.http.console.downloads import MEDIA_TYPES, file_chunks
from einquery_server.api.http.console.preview import RecentResults, preview_json, read_preview
from einquery_server.api.http.work import Work, Workers
from einquery_server.api.json_rows import dumps
from einquery_server.api.service import Service
from einquery_server.errors import RequestError
from einquery_server.requests import EinsumRequest, Model, Options, QueryRequest
from einquery_server.results import Result
from einquery_server.stats import milliseconds_since

PAGES = Path(__file__).parents[3] / "console"
PAGE_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
PAGE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data:; base-uri 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


def _language(request: Any) -> str:
    return "einsum" if isinstance(request, dict) and "equation" in request else "sql"


class Task(Model):
    request: Annotated[
        Annotated[QueryRequest, Tag("sql")] | Annotated[EinsumRequest, Tag("einsum")], Discriminator(_language)
    ]
    result_id: str | None = None  # from an earlier run of this request

    @property
    def options(self) -> Options:
        return self.request.options


def add_console(app: FastAPI, service: Service, pool: Workers) -> None:
    router = APIRouter(include_in_schema=False)
    _add_pages(router)
    _add_tasks(router, service, pool)
    _add_jobs(router, service)
    app.include_router(router)


def _add_pages(router: APIRouter) -> None:
    pages = {path.name: path for path in PAGES.iterdir() if path.suffix in PAGE_TYPES}

    @router.get("/console/{name}")
    async def console(name: str) -> Response:
        if name not in pages:
            raise HTTPException(404)
        return FileResponse(pages[name], headers=PAGE_HEADERS, media_type=PAGE_TYPES[pages[name].suffix])

    @router.get("/", name="console")
    async def index() -> Response:
        return await console("index.html")


def _add_tasks(router: APIRouter, service: Service, pool: Workers) -> None:
    recent = RecentResults()
    service.engine.memory.add_cache(recent)

    async def start(request: Request, body: Callable[[Task, Job], Body], media_type: str = JSON) -> Response:
        task = await admit_json(request, service.settings, Task.model_validate, track_progress=True)
        return Work(pool, lambda job: body(task(), job), media_type)

    def run_again(task: Task, job: Job) -> Result:
        """With no right to write, so that timing or saving a result never repeats a change."""
        job.context.read_only = True
        try:
            return service.compute(task.request, job)
        except RequestError as error:
            if error.code != "read_only":
                raise
            message = "this would run the statement again, and its write would happen twice; run a SELECT by itself"
            raise RequestError(error.code, message, error.status) from None

    @router.post("/v1/console/run", name="console_run")
    async def run(request: Request) -> Response:
        """The start of a result, and the time that it took before any of it became JSON."""

        def body(task: Task, job: Job) -> Body:
            started = time.perf_counter()
            result = service.compute(task.request, job)
            preview = read_preview(result)
            facts = {"ms": milliseconds_since(started), "stats": result.stats.to_json()}
            result_id = recent.keep(result, preview.batches) if preview.complete else None
            pieces = preview_json(result, preview, {**facts, "result_id": result_id}, service.settings.max_json_bytes)
            return Body(pieces)

        return await start(request, body)

    @router.post("/v1/console/time", name="console_time")
    async def time_again(request: Request) -> Response:
        """The time to make every row of a result. None of them is sent."""

        def body(task: Task, job: Job) -> Body:
            started, rows = time.perf_counter(), 0
            result = run_again(task, job)
            for batch in result.batches():
                job.check()
                rows += batch.num_rows
            return Body([dumps({"ms": milliseconds_since(started), "stats": result.stats.to_json(), "count": rows})])

        return await start(request, body)

    @router.post("/v1/console/download/{kind}", name="console_download")
    async def download(request: Request, kind: Literal["csv", "parquet"]) -> Response:
        """A whole result as a file: the rows that were shown, if they are still kept, or else those of a new run."""

        def body(task: Task, job: Job) -> Body:
            return Body(file_chunks(recent.find(task.result_id) or run_again(task, job), kind))

        return await start(request, body, MEDIA_TYPES[kind])


def _add_jobs(router: APIRouter, service: Service) -> None:
    """The page sends each request with the id `console-KEY`, for a random key. Other clients' jobs are out of reach."""

    @router.get("/v1/console/jobs/{key}")
    async def progress(key: str) -> Response:
        job = service.gate.find(f"console-{key}")
        return Response(dumps({"done": job and job.context.progress()}), media_type=JSON)

    @router.delete("/v1/console/jobs/{key}", name="console_cancel")
    async def cancel(key: str) -> Response:
        """Unlike a closed connection, this lets the page hear how the job ended: its write may have committed."""
        if (job := service.gate.find(f"console-{key}")) is not None:
            job.cancel(RequestError("cancelled", "the request was cancelled", 499))
        return Response(dumps({"found": job is not None}), media_type=JSON)
