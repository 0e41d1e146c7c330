"""What HTTP and Flight share: the engine, the gate in front of it, and the record of each request."""

from __future__ import annotations

import functools
import importlib.metadata
import logging
import random
import re
import time
from collections.abc import Callable
from typing import Any

from pydantic import ValidationError

from einquery_server import memory
from einquery_server.api.access import Access
from einquery_server.api.admission import Gate, Job
from einquery_server.api.metrics import Metrics
from einquery_server.context import Context
from einquery_server.engine import Engine
from einquery_server.errors import RequestError
from einquery_server.requests import EinsumRequest, Options, QueryRequest
from einquery_server.results import Result
from einquery_server.settings import Settings

logger = logging.getLogger("einquery_server.request")

_ids = random.Random()
_REQUEST_ID = re.compile(r"[\w.-]{1,64}", re.ASCII)
_QUIET = ("healthz", "readyz", "metrics", "progress", "share")


class Service:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self.settings = settings
        self.engine = engine
        self.access = Access(settings)
        self.gate = Gate(settings, engine.memory)
        self.metrics = Metrics(engine, self.gate)

    def compute(self, request: QueryRequest | EinsumRequest, job: Job) -> Result:
        """Run a request. Its result is closed with the job."""
        if isinstance(request, QueryRequest):
            return job.hold(self.engine.query(request, job.context))
        return job.hold(self.engine.einsum(request, job.context))

    def before_admission(self) -> memory.Account:
        """For the memory that it takes to learn what a request asks."""
        return memory.Account(self.engine.memory, Context())

    def end_session(self, session: str | None, read_only: bool) -> None:
        """It takes no worker, since the session's own request may hold the last one."""
        self.engine.end_session(Context(self.settings.idle_timeout_s, read_only, session=session))

    def readiness(self) -> dict[str, Any]:
        if self.gate.draining:
            return {"ready": False, "reason": "the server is shutting down"}
        return self.engine.readiness()


class RequestRecord:
    """One request, from its arrival to its line in the log."""

    def __init__(self, service: Service, protocol: str, operation: str, offered_id: str | None = None) -> None:
        self.service = service
        self.protocol = protocol
        self.operation = operation
        self.id = offered_id if offered_id and _REQUEST_ID.fullmatch(offered_id) else f"{_ids.getrandbits(64):016x}"
        self.read_only = True
        self.session: str | None = None
        self.job: Job | None = None
        self.error: RequestError | None = None
        self._started = time.perf_counter()

    def admit(
        self, options: Options | None = None, has_left: Callable[[], bool] | None = None, track_progress: bool = False
    ) -> Job:
        """A place at the gate. A request with `options` is a query, which the server's own time limit binds too."""
        limits = [] if options is None else [options.timeout_s, self.service.settings.timeout_s]
        context = Context(min(filter(None, limits), default=None), self.read_only, track_progress, self.session)
        # Every worker may be waiting for the tables of an open transaction, which needs one more to finish.
        session = None if self.session is None else self.service.engine.peek_session(context)
        urgent = session is not None and session.spans_requests and session.in_transaction
        self.job = self.service.gate.admit(self.id, context, has_left, urgent)
        return self.job

    def fail(self, error: BaseException) -> RequestError:
        """What to tell the client. The cause of an error that is not the client's goes only to the log."""
        if isinstance(error, ValidationError):
            error = invalid(error.errors(include_url=False, include_input=False))
        if isinstance(error, MemoryError):
            error = RequestError("out_of_memory", "the server has too little memory for this request", 503)
        if not isinstance(error, RequestError):
            logger.error("internal error", exc_info=error, extra={"fields": {"request_id": self.id}})
            error = RequestError("internal", f"the server failed; its log has the cause, under request {self.id}", 500)
        told = error if self.job is None else self.job.explain(error)
        footnote = "" if self.job is None else self.job.context.footnote()
        message = f"{told.message}\n\n{footnote}" if footnote else told.message
        # A copy has no traceback, which would keep the request's arrays alive until the next collection.
        self.error = RequestError(told.code, message.encode(errors="replace").decode(), told.status)
        return self.error

    def finish(self, status: int = 200) -> None:
        seconds = time.perf_counter() - self._started
        status = status if self.error is None else self.error.status
        self.service.metrics.count_request(self.protocol, self.operation, status, seconds)
        level = logging.DEBUG if self.operation in _QUIET else logging.INFO
        if logger.isEnabledFor(level):
            fields = {"request_id": self.id, "protocol": self.protocol, "operation": self.operation, "status": status}
            fields |= {"ms": round(seconds * 1e3, 2)} | ({} if self.error is None else {"error": self.error.code})
            # As `logger.log` would, but without its search of the stack for the caller.
            logger.handle(logger.makeRecord(logger.name, level, "", 0, "request", (), None, extra={"fields": fields}))


def invalid(problems: Any) -> RequestError:
    """An error for what pydantic found wrong."""
    lines = [": ".join(filter(None, [".".join(map(str, p["loc"]))[:200], p["msg"]])) for p in problems[:5]]
    return RequestError("invalid_request", "; ".join(lines), 400)


def too_large(what: str, settings: Settings, limit: str) -> RequestError:
    """A refusal that names the setting `limit`."""
    unit = " bytes" if limit.endswith("_bytes") else ""
    message = f"{what} is over the limit of {getattr(settings, limit):,}{unit} (--{limit.replace('_', '-')})"
    return RequestError("too_large", message, 413)


@functools.cache
def version() -> str:
    try:
        return importlib.metadata.version("einquery")
    except importlib.metadata.PackageNotFoundError:  # run from a checkout
        return "unknown"
