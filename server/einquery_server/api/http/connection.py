"""Closes the HTTP connections whose clients have stopped, wherever in a request that was."""

from __future__ import annotations

import asyncio
import time
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

STATE_KEY = "connection"  # in each request's `scope["state"]`


class Connection(HttpToolsProtocol):
    """uvicorn has no time limit for a request's head, the rest of a refused body, or a response that is never read.

    Only asyncio's own callbacks are overridden. While the application serves a request, it keeps the time itself.
    """

    def __init__(self, idle_timeout_s: float, app_state: dict[str, Any], **others: Any) -> None:
        super().__init__(app_state={**app_state, STATE_KEY: self}, **others)
        self._idle_timeout_s = idle_timeout_s
        self._in_service = 0  # requests
        self._unsent = 0  # bytes, when they were last looked at
        self._moved_at = time.monotonic()

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._look(transport)

    def connection_lost(self, exc: Exception | None) -> None:
        self._next_look.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._moved_at = time.monotonic()
        super().resume_writing()

    def request_began(self) -> None:
        self._in_service += 1

    def request_ended(self) -> None:
        self._in_service -= 1
        self._moved_at = time.monotonic()

    def _look(self, transport: asyncio.Transport) -> None:
        now, unsent = time.monotonic(), transport.get_write_buffer_size()
        if unsent != self._unsent or (self._in_service and not unsent):
            self._unsent, self._moved_at = unsent, now
        self._next_look = asyncio.get_running_loop().call_later(self._idle_timeout_s / 8, self._look, transport)
        if now - self._moved_at > self._idle_timeout_s:
            transport.abort()
