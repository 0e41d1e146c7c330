"""Frees the Flight calls whose requests have ended, but whose threads still wait on a client that has stopped.

pyarrow gives a server no way to cancel a call, so each would keep its thread and its arrays for as long as the client
stayed connected. Shutting the socket down ends them. That waits until every call on the socket is stuck.
"""

from __future__ import annotations

import contextlib
import os
import socket
import threading
import time
import urllib.parse
from collections import defaultdict
from typing import Protocol

from einquery_server.api.admission import Job

_DESCRIPTORS = "/dev/fd"
_LEAST_GRACE_S = 2  # a client that comes back in time gets the reason, where later it finds only a closed socket


class Watched(Protocol):
    @property
    def job(self) -> Job | None: ...


class StuckCalls:
    def __init__(self, idle_timeout_s: float) -> None:
        self._grace_s = max(idle_timeout_s, _LEAST_GRACE_S)
        self._peers: dict[Watched, str] = {}  # as gRPC spells them: ipv4:127.0.0.1:5000, or ipv6:%5B::1%5D:5000
        self._stopped = threading.Event()

    def start(self, port: int) -> None:
        threading.Thread(target=self._watch, args=(port,), name="einquery-stuck", daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def add(self, call: Watched, peer: str) -> None:
        self._peers[call] = peer

    def discard(self, call: Watched) -> None:
        self._peers.pop(call, None)

    def _watch(self, port: int) -> None:
        while not self._stopped.wait(self._grace_s / 8):
            before, stuck = time.monotonic() - self._grace_s, defaultdict(list)
            for call, peer in self._peers.copy().items():
                job = call.job
                stuck[peer].append(job is not None and job.closed_at is not None and job.closed_at < before)
            if peers := {_address(peer) for peer, calls in stuck.items() if all(calls)}:
                _shut_down(peers, port)


def _address(peer: str) -> tuple[str, str]:
    host, _, port = urllib.parse.unquote(peer).partition(":")[2].rpartition(":")
    return host.strip("[]"), port


def _shut_down(peers: set[tuple[str, str]], port: int) -> None:
    """gRPC does not hand out its sockets, so they are found among the process's descriptors."""
    for name in os.listdir(_DESCRIPTORS) if os.path.isdir(_DESCRIPTORS) else ():
        with contextlib.suppress(OSError):  # it is no socket, or has been closed
            # Not a duplicate: closing one would drop the process's lock on the database file.
            borrowed = socket.socket(fileno=int(name))
            try:
                if borrowed.family in (socket.AF_INET, socket.AF_INET6) and borrowed.getsockname()[1] == port:
                    host, their_port = borrowed.getpeername()[:2]
                    if (host.removeprefix("::ffff:"), str(their_port)) in peers:
                        borrowed.shutdown(socket.SHUT_RDWR)
            finally:
                borrowed.detach()
