"""Lets the worker that makes a large body write it to the socket itself.

The event loop copies each chunk to frame it, keeps the interpreter's lock while the kernel copies it again, and comes
back to a full socket late. Over a fast link the client would wait for all three.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
import itertools
import os
import select
import socket
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle

PIECES = max(16, os.sysconf("SC_IOV_MAX")) if os.name == "posix" else 0  # in one system call
CHECK_EVERY_MS = 100
BUFFER_BYTES = 8 << 20  # with half of this, a fast reader drains the socket while the worker wakes

_CYCLE = "einquery.cycle"


class Connection(HttpToolsProtocol):
    def on_headers_complete(self) -> None:
        super().on_headers_complete()
        if self.cycle is not None and self.cycle.scope is self.scope:
            cast(Scope, self.scope)[_CYCLE] = weakref.ref(self.cycle)


class Loan:
    """A connection's socket, for part of a body whose head has been sent. The loop must write nothing meanwhile."""

    def __init__(self, cycle: RequestResponseCycle) -> None:
        self._cycle = cycle
        # The transport may close its descriptor at any time, and the number would go to another connection.
        self._socket = cycle.transport.get_extra_info("socket").dup()
        self._writable = select.poll()
        self._writable.register(self._socket, select.POLLOUT)
        if asked := _buffer_to_ask():
            with contextlib.suppress(OSError):
                self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, asked)

    def write(self, pieces: list[Any], check: Callable[[], None]) -> None:
        """All of them, unless `check` raises while the socket is full. Raises OSError if the client has left."""
        size = sum(map(len, pieces))
        if not self._cycle.chunked_encoding:
            if size > self._cycle.expected_content_length:
                raise RuntimeError("a body is longer than its Content-Length")
            self._cycle.expected_content_length -= size
        elif size:
            pieces = [b"%x\r\n" % size, *pieces, b"\r\n"]
        for at in range(0, len(pieces), PIECES):
            rest = pieces[at : at + PIECES]
            while rest := self._unsent(rest):
                self._writable.poll(CHECK_EVERY_MS)
                check()

    def close(self) -> None:
        self._socket.close()

    def _unsent(self, pieces: list[Any]) -> list[Any]:
        try:
            sent = os.writev(self._socket.fileno(), pieces)
        except BlockingIOError:
            return pieces
        if sent == sum(map(len, pieces)):
            return []
        ends = list(itertools.accumulate(map(len, pieces)))
        at = bisect.bisect_right(ends, sent)
        return [memoryview(pieces[at])[sent - ends[at] :], *pieces[at + 1 :]]


def borrow(scope: Scope) -> Loan | None:
    """Call it on the loop. None under TLS, and while the transport still holds bytes that must go first."""
    cycle = scope[_CYCLE]() if PIECES and _CYCLE in scope else None
    if cycle is None or cycle.transport.get_extra_info("sslcontext") is not None:
        return None
    if cycle.disconnected or cycle.transport.is_closing() or cycle.transport.get_write_buffer_size():
        return None
    try:
        return Loan(cycle)
    except OSError:  # there is no descriptor to spare
        return None


@functools.cache
def _buffer_to_ask(limits: Path = Path("/proc/sys/net")) -> int:
    """0 if Linux would grow a socket's buffer as far by itself, which it stops doing once it is asked for a size."""
    try:
        allowed = int((limits / "core/wmem_max").read_text())
        grown = int((limits / "ipv4/tcp_wmem").read_text().split()[-1])
    except (OSError, ValueError):
        return 0
    asked = min(allowed, BUFFER_BYTES // 2)  # it grants twice that
    return asked if 2 * asked > grown else 0
