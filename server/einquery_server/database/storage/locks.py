"""Writers of one table take turns, where DuckDB alone would let the later one fail."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from einquery_server.context import Context

_POLL_S = 0.05


@dataclass(frozen=True, eq=False)
class Claim:
    names: frozenset[str] | None  # folded and unqualified; None claims every name

    def overlaps(self, other: Claim) -> bool:
        return self.names is None or other.names is None or not self.names.isdisjoint(other.names)


class WriteLocks:
    """A transaction claims all its names at once and is served in order, so none deadlocks or starves."""

    def __init__(self) -> None:
        self._queue: list[Claim] = []
        self._changed = threading.Condition()

    def acquire(self, names: frozenset[str] | None, context: Context) -> Claim:
        claim = Claim(names)
        with self._changed:
            self._queue.append(claim)
            try:
                while any(claim.overlaps(earlier) for earlier in self._queue[: self._queue.index(claim)]):
                    context.check()
                    self._changed.wait(_POLL_S)
            except BaseException:
                self.release(claim)
                raise
        return claim

    @contextlib.contextmanager
    def alone(self, context: Context) -> Iterator[None]:
        claim = self.acquire(None, context)
        try:
            yield
        finally:
            self.release(claim)

    def release(self, claim: Claim) -> None:
        with self._changed:
            self._queue.remove(claim)
            self._changed.notify_all()
