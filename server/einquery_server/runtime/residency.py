"""Copies that are kept somewhere for as long as their original lives and there is room."""

from __future__ import annotations

import threading
import weakref
from collections import OrderedDict
from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T")


class Residency(Generic[T]):
    """Each copy is of one part of an object that is known by its identity. The part None is all of it.

    Dropping a copy only lets go of a reference, so one that is in use outlives its eviction.
    """

    def __init__(self) -> None:
        self.nbytes = 0
        self.evictions = 0
        # Each copy with its bytes and its original, least recently used first.
        self._copies: OrderedDict[tuple[int, Hashable], tuple[T, int, weakref.ref[object]]] = OrderedDict()
        self._parts: dict[int, set[Hashable]] = {}
        self._lock = threading.RLock()  # the collector may finalise an original on a thread that holds it

    def __len__(self) -> int:
        return len(self._copies)

    @property
    def part_bytes(self) -> int:
        """Of the copies that are not of all of their original."""
        with self._lock:
            return sum(nbytes for (_, part), (_, nbytes, _) in list(self._copies.items()) if part is not None)

    def holds(self, original: object, part: Hashable = None) -> bool:
        return (id(original), part) in self._copies

    def holds_some(self, original: object) -> bool:
        return bool(self._parts.get(id(original)))

    def get(self, original: object, part: Hashable = None) -> T | None:
        key = id(original), part
        with self._lock:
            if (found := self._copies.get(key)) is None:
                return None
            self._copies.move_to_end(key)
        return found[0]

    def put(self, original: object, part: Hashable, copy: T, nbytes: int) -> None:
        identity = id(original)
        with self._lock:
            if identity not in self._parts:
                self._parts[identity] = set()
                weakref.finalize(original, _forget, weakref.ref(self), identity).atexit = False
            self._drop(identity, part)
            self._parts[identity].add(part)
            self._copies[identity, part] = copy, nbytes, weakref.ref(original)
            self.nbytes += nbytes

    def evict(self) -> weakref.ref[object] | None:
        """Drop the least recently used copy, if there is any, and give a reference to its original."""
        with self._lock:
            if not self._copies:
                return None
            (identity, part), (_, nbytes, original) = self._copies.popitem(last=False)
            self._parts.get(identity, set()).discard(part)
            self.nbytes -= nbytes
            self.evictions += 1
        return original

    def drop(self, original: object) -> None:
        """Drop the copy of all of an original, if there is one."""
        with self._lock:
            self._drop(id(original), None)
            self._parts.get(id(original), set()).discard(None)

    def forget(self, identity: int) -> None:
        with self._lock:
            for part in self._parts.pop(identity, ()):
                self._drop(identity, part)

    def _drop(self, identity: int, part: Hashable) -> None:
        if (found := self._copies.pop((identity, part), None)) is not None:
            self.nbytes -= found[1]


def _forget(reference: weakref.ref[Residency], identity: int) -> None:
    if (residency := reference()) is not None:
        residency.forget(identity)
