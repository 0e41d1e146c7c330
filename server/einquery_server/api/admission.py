"""Admission for both protocols: a bounded number of requests run, a bounded number wait, and the rest are refused."""

from __future__ import annotations

import contextlib
import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Protocol, TypeVar

from einquery_server.context import Context
from einquery_server.errors import RequestError
from einquery_server.memory import Account, Budget
from einquery_server.settings import Settings

logger = logging.getLogger(__name__)

WATCH_INTERVAL_S = 0.05


class Closeable(Protocol):
    def close(self) -> None: ...


C = TypeVar("C", bound=Closeable)


class Job:
    """An admitted request. It holds its place from `Gate.admit` until `close`, and a worker from `start`."""

    def __init__(self, gate: Gate, request_id: str, context: Context, has_left: Callable[[], bool] | None) -> None:
        self.id = request_id
        self.context = context
        self.urgent = False
        self.memory = Account(gate.memory, context)
        self._gate = gate
        self._has_left = has_left
        self._lock = threading.Lock()
        self._held: list[Closeable] = []
        self._waiting_since: float | None = None
        self._failure: RequestError | None = None
        self.closed_at: float | None = None

    def start(self) -> None:
        """Wait for a worker. Raises if the request is cancelled or times out first."""
        turn = threading.Lock()  # cheaper than an Event
        turn.acquire()
        self.on_turn(turn.release)
        turn.acquire()
        self.memory.attach()
        self.check()

    def on_turn(self, begin: Callable[[], object]) -> None:
        """Call `begin` once, on any thread, when the job has a worker or has failed. It must not block."""
        self._gate.enqueue(self, begin)

    def check(self) -> None:
        if self._failure is not None:
            raise RequestError(self._failure.code, self._failure.message, self._failure.status)
        self.context.check()

    def explain(self, error: RequestError) -> RequestError:
        """The engine knows only that it was cancelled; say why."""
        return self._failure if self._failure is not None and error.code == "cancelled" else error

    def cancel(self, why: RequestError | None = None) -> None:
        self._failure = self._failure or why or RequestError("cancelled", "the client left", 499)
        self.context.cancel()

    def hold(self, resource: C) -> C:
        """Close `resource` with the job."""
        with self._lock:
            if self.closed_at is None:
                self._held.append(resource)
                return resource
        resource.close()
        raise self._failure or RequestError("cancelled", "the request was cancelled", 499)

    def pause(self) -> None:
        """The job now waits on its client, and uses nothing that it holds. If that lasts too long, it is closed."""
        self._waiting_since = time.monotonic()

    def resume(self) -> None:
        with self._lock:
            self._waiting_since = None
        if self._failure is not None:
            self.check()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        self.pause()
        yield
        self.resume()

    def watch(self, idle_timeout_s: float) -> None:
        with self._lock:  # `has_left` must not be called once the job is closed: its Flight call may be gone
            if self.closed_at is not None:
                return
            since = self._waiting_since
            if since is not None and time.monotonic() - since > idle_timeout_s:
                self.cancel(stalled(idle_timeout_s))
            elif self._failure is not None or (self._has_left is not None and self._has_left()):
                self.cancel()  # again and again, since an interrupt between two statements is lost
            try:
                self.context.check()
                return
            except RequestError as error:
                self._failure = self._failure or error
        self._gate.dequeue(self)
        if since is not None and self._waiting_since is not None:
            self.close()

    def close(self) -> None:
        with self._lock:
            if self.closed_at is not None:
                return
            self.closed_at = time.monotonic()
        try:
            while self._held:
                self._held.pop().close()
        finally:
            self.memory.close()
            self._gate.release(self)


def stalled(idle_timeout_s: float) -> RequestError:
    return RequestError("stalled", f"the client moved no data for {idle_timeout_s:g} s (--idle-timeout-s)", 408)


class Gate:
    def __init__(self, settings: Settings, memory: Budget) -> None:
        self._settings = settings
        self.memory = memory
        self._lock = threading.Lock()
        self._jobs: set[Job] = set()
        self._running: set[Job] = set()
        self._queue: dict[Job, Callable[[], object]] = {}
        self._stopped = threading.Event()
        self.draining = False
        threading.Thread(target=self._watch, name="einquery-watch", daemon=True).start()

    @property
    def running(self) -> int:
        return len(self._running)

    @property
    def queued(self) -> int:
        with self._lock:
            return len(self._jobs) - len(self._running)

    def admit(
        self, request_id: str, context: Context, has_left: Callable[[], bool] | None = None, urgent: bool = False
    ) -> Job:
        """Take a place, without blocking. An `urgent` job does not wait for a worker."""
        settings = self._settings
        with self._lock:
            if self.draining:
                raise shutting_down()
            if len(self._jobs) >= settings.workers + settings.max_queue:
                message = f"the server is busy: {settings.workers} requests run and {settings.max_queue} wait"
                raise RequestError("busy", f"{message} (--workers, --max-queue); try again", 429)
            job = Job(self, request_id, context, has_left)
            job.urgent = urgent
            self._jobs.add(job)
        return job

    def enqueue(self, job: Job, begin: Callable[[], object]) -> None:
        with self._lock:
            admitted = job in self._jobs
            waits = admitted and not job.urgent and bool(self._queue or len(self._running) >= self._settings.workers)
            if waits:
                self._queue[job] = begin
            elif admitted:
                self._running.add(job)
        if waits:
            self._dispatch()
        else:
            begin()

    def dequeue(self, job: Job) -> None:
        """End a failed job's wait, with no worker."""
        with self._lock:
            begin = self._queue.pop(job, None)
        if begin is not None:
            begin()

    def release(self, job: Job) -> None:
        with self._lock:
            self._jobs.discard(job)
            self._running.discard(job)
            waiting = bool(self._queue)
        if waiting:
            self.dequeue(job)
            self._dispatch()

    def _dispatch(self) -> None:
        starting = []
        with self._lock:
            while self._queue and len(self._running) < self._settings.workers:
                job = next(iter(self._queue))
                starting.append(self._queue.pop(job))
                self._running.add(job)
        for begin in starting:
            begin()

    def find(self, request_id: str) -> Job | None:
        return next((job for job in self._snapshot() if job.id == request_id), None)

    def drain(self, deadline_s: float, hurry: threading.Event) -> bool:
        """Admit no more, let what is admitted finish until the deadline, then cancel it. True if all of it ended."""
        self.draining = True
        self._wait_idle(deadline_s, hurry)
        for job in self._snapshot():
            job.cancel(shutting_down())
        self._wait_idle(3, threading.Event())
        return not self._jobs

    def close(self) -> None:
        self._stopped.set()

    def _wait_idle(self, seconds: float, hurry: threading.Event) -> None:
        deadline = time.monotonic() + seconds
        while self._snapshot() and time.monotonic() < deadline and not hurry.wait(0.01):
            pass

    def _snapshot(self) -> list[Job]:
        with self._lock:
            return list(self._jobs)

    def _watch(self) -> None:
        while not self._stopped.wait(WATCH_INTERVAL_S):
            for job in self._snapshot():
                try:
                    job.watch(self._settings.idle_timeout_s)
                except Exception:
                    logger.exception("could not end a request", extra={"fields": {"request_id": job.id}})


def shutting_down() -> RequestError:
    return RequestError("shutting_down", "the server is shutting down", 503)
