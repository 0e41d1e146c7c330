"""One request's deadline, rights and cancellation."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator

import duckdb

from einquery_server.errors import RequestError

_POLL_S = 0.02


class Context:
    """Made for each request by its protocol. Any thread may cancel it or ask for its progress."""

    def __init__(
        self,
        timeout_s: float | None = None,
        read_only: bool = False,
        track_progress: bool = False,
        session: str | None = None,
    ) -> None:
        self.read_only = read_only
        self.track_progress = track_progress
        self.session = session  # the id of the session that the request runs in
        self.footnote: Callable[[], str] = str  # gives what to add to the message of any error that ends the request
        self.grace_s = 0.0  # how long a stopped request has to notice by itself, before DuckDB is interrupted
        self._stopped_at: float | None = None
        self.started = time.monotonic()
        self._timeout_s = timeout_s
        self._cancelled = False
        self._failure: RequestError | None = None
        self._cursor: duckdb.DuckDBPyConnection | None = None
        self._lock = threading.Lock()

    def limit(self, timeout_s: float | None) -> None:
        """Shorten the time allowed, counted from the start of the request."""
        if timeout_s is not None and (self._timeout_s is None or timeout_s < self._timeout_s):
            self._timeout_s = timeout_s
            if self._cursor is not None:
                _watchdog.watch(self)

    def cancel(self) -> None:
        self._cancelled = True
        self._interrupt()
        if self._cursor is not None:
            _watchdog.watch(self)

    def fail(self, error: RequestError) -> None:
        """End the request with an error that was met where it cannot be raised, such as inside a scan by DuckDB."""
        self._failure = self._failure or RequestError(error.code, error.message, error.status)

    @property
    def elapsed_s(self) -> float:
        return time.monotonic() - self.started

    @property
    def stopped(self) -> bool:
        return self._cancelled or (self._timeout_s is not None and self.elapsed_s > self._timeout_s)

    def check(self) -> None:
        if self._failure is not None:
            raise self._failure
        if self._cancelled:
            raise RequestError("cancelled", "the request was cancelled", 499)
        if self.stopped:
            raise RequestError("timeout", f"the request timed out: it ran past timeout_s, {self._timeout_s:g} s", 408)

    def progress(self) -> float | None:
        """The share of the running DuckDB statement that is done, from 0 to 1, if that is tracked and known.

        None for a finished one, which may be only a lookup made on the way to the user's statement.
        """
        with self._lock:
            percent = self._cursor.query_progress() if self._cursor is not None and self.track_progress else -1
        return percent / 100 if 0 <= percent < 100 else None

    def attach(self, cursor: duckdb.DuckDBPyConnection | None) -> None:
        """Name the cursor to interrupt when the request stops. Attach None before closing it."""
        with self._lock:
            self._cursor = cursor
        if cursor is not None and (self._cancelled or self._timeout_s is not None):
            _watchdog.watch(self)

    @contextlib.contextmanager
    def shielded(self) -> Iterator[None]:
        """Interrupt nothing meanwhile: a commit or a rollback must run to its end."""
        cursor = self._cursor
        self.attach(None)
        try:
            yield
        finally:
            self.attach(cursor)

    def _interrupt(self) -> None:
        with self._lock:
            self._stopped_at = self._stopped_at or time.monotonic()
            if self._cursor is not None and time.monotonic() - self._stopped_at >= self.grace_s:
                self._cursor.interrupt()


class _Watchdog:
    """Interrupts stopped requests until they let go of their cursor.

    Once would not do: DuckDB forgets an interrupt that arrives between two statements.
    """

    def __init__(self) -> None:
        self._watched: set[Context] = set()
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def watch(self, context: Context) -> None:
        with self._changed:
            self._watched.add(context)
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="einquery-watchdog", daemon=True)
                self._thread.start()
            self._changed.notify()

    def _run(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._watched)
                self._watched = {context for context in self._watched if context._cursor is not None}
                stopped = [context for context in self._watched if context.stopped]
            for context in stopped:
                context._interrupt()
            time.sleep(_POLL_S)


_watchdog = _Watchdog()
