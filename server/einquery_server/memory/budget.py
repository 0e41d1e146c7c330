"""Shares the host's memory among requests: who waits for it, for how long, and who is refused."""

from __future__ import annotations

import contextlib
import gc
import logging
import threading
import time
from collections.abc import Callable, Iterator

from einquery_server.context import Context
from einquery_server.errors import RequestError
from einquery_server.memory.allocators import resident_bytes
from einquery_server.memory.ledger import Cache, Ledger, Pool

logger = logging.getLogger(__name__)

WAIT_S = 30.0
_POLL_S = 0.05
_LEAVING_S = 0.25  # a request's last arrays go a moment after it has ended
_OVERTAKING_SHARE = 64  # a reservation under the limit divided by this does not queue behind larger ones


class NoMemory(RequestError):
    """A reservation was refused. Nothing is wrong with the server, and the request may go on by a cheaper way."""


class Budget:
    """A request is known by its Context. It is a *holder* from its first reservation until it `leave`s."""

    def __init__(self, limit: int, wait_s: float = WAIT_S, resident: Callable[[], int] = resident_bytes) -> None:
        self.limit = limit
        self.wait_s = wait_s
        self._waits = self._refusals = 0
        self._left_at = 0.0
        self._ledger = Ledger(limit, resident)
        self._resident = resident
        self._holders: set[Context] = set()
        self._waiters: set[Context] = set()
        self._changed = threading.Condition()
        self._closed = threading.Event()
        self._watcher = threading.Thread(target=self._watch, name="einquery-memory", daemon=True)

    @property
    def largest(self) -> int:
        """The most that one request could reserve on an idle server."""
        return self._ledger.largest

    def counters(self) -> dict[str, float]:
        return {
            "memory_limit_bytes": self.limit,
            "memory_reserved_bytes": self._ledger.reserved,
            "memory_waits_total": self._waits,
            "memory_refusals_total": self._refusals,
        }

    def add_cache(self, cache: Cache) -> None:
        self._ledger.caches.append(cache)

    def watch(self, pool: Pool) -> None:
        """From now until `close`, keep the pool's limit to what the rest of the process leaves."""
        self._ledger.pool = pool
        self._ledger.take(0)
        self._watcher.start()

    def close(self) -> None:
        self._closed.set()
        if self._watcher.is_alive():
            self._watcher.join()
        self._ledger.pool = None

    def take(self, context: Context, nbytes: int, what: str, patience_s: float) -> None:
        """Reserve memory, once the caches have given way or other requests have finished. Raises NoMemory."""
        if nbytes > self.largest:
            raise self._refusal(nbytes, what)
        if self._is_behind_another(context, nbytes) or not self._ledger.take(nbytes):
            with self._waiting(context):
                self._wait(context, nbytes, what, time.monotonic() + patience_s)
        self._holders.add(context)

    def take_if_free(self, nbytes: int) -> bool:
        return not self._waiters and self._ledger.take(nbytes)

    @contextlib.contextmanager
    def widened_pool(self, context: Context) -> Iterator[bool]:
        """For a request that found the pool too small. False, at no cost to the caches, if it could not be larger."""
        ledger, deadline = self._ledger, time.monotonic() + self.wait_s
        if not ledger.pool_could_have_more(since=context.started):
            yield False
            return
        with self._waiting(context):
            while (self._holders - self._waiters or self._pool_is_busy()) and time.monotonic() < deadline:
                context.check()
                self._pause()
        self._holders.add(context)
        with ledger.widened_pool():
            yield True

    def give_back(self, nbytes: int) -> None:
        self._ledger.give_back(nbytes)
        self._wake()

    def leave(self, context: Context) -> None:
        """The request has ended, and has let go of its memory."""
        if context in self._holders:
            self._left_at = time.monotonic()
            self._holders.discard(context)
            self._wake()

    def _wait(self, context: Context, nbytes: int, what: str, deadline: float) -> None:
        while self._is_behind_another(context, nbytes) or not self._ledger.take(nbytes):
            context.check()
            if self._is_hopeless(context, deadline):
                gc.collect()  # arrays that only a cycle holds
                if self._ledger.take(nbytes, last_try=True):
                    return
                if self._is_hopeless(context, deadline):  # unless another request has just taken what was freed
                    raise self._refusal(nbytes, what)
            self._pause()

    def _is_hopeless(self, context: Context, deadline: float) -> bool:
        now = time.monotonic()
        return now > deadline or not (now < self._left_at + _LEAVING_S or self._can_expect_memory(context))

    def _is_behind_another(self, context: Context, nbytes: int) -> bool:
        """Older requests go first, so that a large one is not starved. A holder must finish to free its memory."""
        if not self._waiters or context in self._holders or nbytes < self.limit // _OVERTAKING_SHARE:
            return False
        return any(other.started < context.started for other in self._waiters.copy())

    def _can_expect_memory(self, context: Context) -> bool:
        """If every holder is waiting, none will free anything, so the youngest gives up."""
        others = self._holders - {context}
        if others - self._waiters or self._pool_is_busy():
            return True
        if context in self._holders:
            return any(other.started > context.started for other in others)
        return bool(others) or any(other.started < context.started for other in self._waiters.copy())

    def _pool_is_busy(self) -> bool:
        return self._ledger.pool is not None and self._ledger.pool_working() > self._ledger.pool.floor // 2

    @contextlib.contextmanager
    def _waiting(self, context: Context) -> Iterator[None]:
        self._waits += 1
        self._waiters.add(context)
        try:
            yield
        finally:
            self._waiters.discard(context)
            self._wake()

    def _pause(self) -> None:
        with self._changed:
            self._changed.wait(_POLL_S)

    def _wake(self) -> None:
        if self._waiters:
            with self._changed:
                self._changed.notify_all()

    def _refusal(self, nbytes: int, what: str) -> NoMemory:
        self._refusals += 1
        needs, limit = f"{what} needs {_mebibytes(nbytes)}", f"the server's {_mebibytes(self.limit)} (--memory)"
        if nbytes > self.largest:
            return NoMemory("too_large", f"{needs}, and a request can have {_mebibytes(self.largest)} of {limit}", 413)
        return NoMemory("out_of_memory", f"{needs}, and too much of {limit} is in use; try again later", 503)

    def _watch(self) -> None:
        while not self._closed.wait(_POLL_S):
            try:
                self._ledger.rebalance(may_grow=not self._waiters)
            except Exception:
                logger.exception("could not measure the server's memory")


def _mebibytes(nbytes: int) -> str:
    return f"{round(nbytes / (1 << 20)):,} MiB"
