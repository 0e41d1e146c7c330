"""Ties together the calls of an ADBC connection that keeps no cookies, by the socket that they come over.

ADBC names its transaction only in queries and updates. An ingest, a listing, the start of the next transaction and the
closing of the connection name none.
"""

from __future__ import annotations

import enum
import threading

from cachetools import LRUCache


class _Doubt(enum.Enum):
    NEW = "a driver has just connected, so whatever used the socket's address before is not that driver"
    SHARED = "several connections use the socket, as they may behind a proxy"


class Sockets:
    """The key of the connection on each socket. A peer of None stands for a socket that must not be trusted."""

    def __init__(self, most: int) -> None:
        self._owners: LRUCache[str, str | _Doubt] = LRUCache(most)
        self._lock = threading.Lock()

    def owner(self, peer: str | None) -> str | None:
        with self._lock:
            owner = None if peer is None else self._owners.get(peer)
        return owner if isinstance(owner, str) else None

    def driver_connected(self, peer: str | None) -> None:
        with self._lock:
            if peer is not None and isinstance(self._owners.get(peer), str):
                self._owners[peer] = _Doubt.NEW

    def used_by(self, peer: str | None, key: str, for_the_first_time: bool = False) -> None:
        if peer is not None:
            with self._lock:
                owner = self._owners.get(peer, key)
                alone = owner == key or (for_the_first_time and owner is _Doubt.NEW)
                self._owners[peer] = key if alone else _Doubt.SHARED

    def closed(self, peer: str | None) -> None:
        with self._lock:
            if peer is not None and self._owners.get(peer) is not _Doubt.SHARED:
                self._owners.pop(peer, None)
