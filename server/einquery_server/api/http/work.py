"""Between the event loop, which must never block, and the threads that do a request's work."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from concurrent import futures
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from einquery_server.api.admission import Job
from einquery_server.api.encodings import Body

FLUSH_BYTES = 2 << 20  # a shorter body is sent whole, so a failure anywhere in it is still a proper error
FLUSHES_AHEAD = 4  # with fewer, the socket idles while the worker wakes and makes the next
SMALL_BYTES = 1 << 16
WATCH_AFTER_S = 0.05


class Workers:
    """Threads for the requests that the gate lets through."""

    def __init__(self, most: int) -> None:
        self._pool = futures.ThreadPoolExecutor(most, "einquery-http")
        self._own = threading.local()

    def submit(self, work: Callable[[], None]) -> None:
        """A worker submits only as it ends a request. It then takes the next itself, sooner than another could wake."""
        if getattr(self._own, "next", work) is None:
            self._own.next = work
        else:
            self._pool.submit(self._run, work)

    def close(self) -> None:
        self._pool.shutdown(wait=False)

    def _run(self, work: Callable[[], None] | None) -> None:
        while work is not None:
            self._own.next = None
            work()
            work = self._own.next


class Work(Response):
    """A response whose body a worker makes, and sends no faster than the client reads it."""

    def __init__(
        self,
        pool: Workers,
        body: Callable[[Job], Body],
        media_type: str = "application/json",
        headers: dict[str, str] | None = None,
    ) -> None:
        self.background = None
        self._pool, self._body = pool, body
        content_type = f"{media_type}; charset=utf-8" if media_type.startswith("text/") else media_type
        named = {"content-type": content_type, **(headers or {})}
        self.raw_headers = [(name.encode(), value.encode()) for name, value in named.items()]
        self._length: int | None = None
        self._begun = False
        self._turn = asyncio.Lock()  # which is granted in order

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        job = scope["record"].job or scope["record"].admit()
        loop = asyncio.get_running_loop()
        watchers: list[asyncio.Task[None]] = []  # most requests end before they need one
        timer = loop.call_later(WATCH_AFTER_S, lambda: watchers.append(loop.create_task(_watch_client(receive, job))))
        ended: asyncio.Future[bytes] = loop.create_future()

        def work() -> None:
            try:
                loop.call_soon_threadsafe(_settle, ended, ended.set_result, self._produce(job, loop, send))
            except Exception as error:
                loop.call_soon_threadsafe(_settle, ended, ended.set_exception, error)

        job.on_turn(lambda: self._pool.submit(work))
        try:
            rest = await ended
        except asyncio.CancelledError:
            job.cancel()
            raise
        finally:
            timer.cancel()
            for watcher in watchers:
                watcher.cancel()
        if not self._begun:
            self._length = len(rest)
        await self._send(send, [rest], more=False)

    def _produce(self, job: Job, loop: asyncio.AbstractEventLoop, send: Send) -> bytes:
        """Send all of the body but its end, and return that. The worker is free before the client has the answer."""
        sending: deque[futures.Future[Any]] = deque()
        try:
            job.memory.attach()
            job.check()
            pieces, self._length = self._body(job)
            pending: list[Any] = []
            size = 0
            for piece in pieces:
                pending.append(piece)
                size += len(piece)
                if size < FLUSH_BYTES:
                    continue
                _await(job, sending, FLUSHES_AHEAD - 1)
                sending.append(asyncio.run_coroutine_threadsafe(self._send(send, _merged(pending)), loop))
                pending, size = [], 0
            _await(job, sending, 0)
            return b"".join(pending)
        finally:
            for flush in reversed(sending):  # no flush may follow one that was cut short
                flush.cancel()
            job.close()

    async def _send(self, send: Send, pieces: list[Any], more: bool = True) -> None:
        async with self._turn:
            if not self._begun:
                self._begun = True
                if self._length is not None:
                    self.raw_headers.append((b"content-length", b"%d" % self._length))
                await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            for piece in pieces:
                await send({"type": "http.response.body", "body": piece, "more_body": more})


def _await(job: Job, sending: deque[futures.Future[Any]], left: int) -> None:
    """Until no more than `left` calls are on their way."""
    while len(sending) > left:
        with job.waiting():
            while not futures.wait([sending[0]], 0.1).done:
                job.check()
        sending.popleft().result()


def _settle(future: asyncio.Future[bytes], setter: Callable[[Any], None], outcome: Any) -> None:
    if not future.cancelled():
        setter(outcome)


async def _watch_client(receive: Receive, job: Job) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
    job.cancel()


def _merged(pieces: list[Any]) -> list[Any]:
    """Small pieces joined, to save system calls, and large ones as views, to save copies."""
    merged: list[Any] = [bytearray()]
    for piece in pieces:
        if len(piece) < SMALL_BYTES:
            merged[-1] += piece
        else:
            view = memoryview(piece).cast("B")
            merged += [*(view[at : at + FLUSH_BYTES] for at in range(0, len(view), FLUSH_BYTES)), bytearray()]
    return [piece for piece in merged if piece]
