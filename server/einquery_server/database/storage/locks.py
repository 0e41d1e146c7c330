"""Writers of one table take turns, where DuckDB alone would let the later one fail."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from einquery_server.context import Context
from einquery_server.errors import RequestError

Names = frozenset[str] | None  # folded and unqualified; None stands for every name

_POLL_S = 0.05
_ROLLBACK_S = 0.5  # beyond a time limit, for the rollback of an idle holder to be noticed


@dataclass(eq=False)
class Claim:
    """One transaction's right to write some names."""

    wanted: Names  # what it holds, and what it is waiting for
    timeout_s: float | None = None  # how long it may keep another writer waiting; None if it ends with its request
    held: Names = frozenset()
    granted: bool = False
    waiting: bool = True
    for_checkpoint: bool = False


class WriteLocks:
    """A request claims all its names at once and is served in order, so none deadlocks or starves.

    A transaction that spans requests cannot know its names in advance. It extends its claim as it goes, so it can
    deadlock, which is detected, and it can keep others waiting, which has a time limit.
    """

    def __init__(self) -> None:
        self._queue: list[Claim] = []
        self._changed = threading.Condition()

    def acquire(self, names: Names, context: Context, timeout_s: float | None = None) -> Claim:
        claim = Claim(names, timeout_s)
        with self._changed:
            self._queue.append(claim)
            try:
                self._wait(claim, context)
            except BaseException:
                self.release(claim)
                raise
        return claim

    def extend(self, claim: Claim, names: Names, context: Context) -> None:
        with self._changed:
            claim.wanted = None if names is None or claim.held is None else claim.held | names
            claim.waiting = True
            try:
                self._wait(claim, context)
            finally:
                claim.wanted, claim.waiting = claim.held, False

    @contextlib.contextmanager
    def alone(self, context: Context) -> Iterator[None]:
        """No writer is at work meanwhile, as a checkpoint requires."""
        claim = self.acquire(None, context)
        claim.for_checkpoint = True
        try:
            yield
        finally:
            self.release(claim)

    def release(self, claim: Claim) -> None:
        with self._changed:
            self._queue.remove(claim)
            self._changed.notify_all()

    def is_awaited(self, claim: Claim) -> bool:
        with self._changed:
            return any(claim in self._blockers(other) for other in self._queue if other.waiting)

    @property
    def checkpointing(self) -> bool:
        with self._changed:
            return any(claim.for_checkpoint for claim in self._queue)

    def _wait(self, claim: Claim, context: Context) -> None:
        deadlines: dict[Claim, float] = {}
        while blockers := self._blockers(claim):
            context.check()
            if claim.granted and self._is_deadlocked(claim):
                message = "two transactions each wait for a table that the other has written; run this one again"
                raise RequestError("write_conflict", message, 409)
            now = time.monotonic()
            for other in blockers:
                limit_s = other.timeout_s if other.granted else None
                if limit_s is not None and now > deadlines.setdefault(other, now + limit_s + _ROLLBACK_S):
                    message = f"another session's transaction has kept this write waiting for {limit_s:g} s"
                    raise RequestError("busy", f"{message} (--lock-timeout-s); try again", 409)
            self._changed.wait(_POLL_S)
        claim.held, claim.granted, claim.waiting = claim.wanted, True, False

    def _blockers(self, claim: Claim) -> list[Claim]:
        """An extension does not queue, since those ahead of it may be waiting for what it already holds."""
        ahead = [] if claim.granted else self._queue[: self._queue.index(claim)]
        holders = [other for other in self._queue if other.granted and other is not claim]
        return [other for other in ahead if _overlap(claim.wanted, other.wanted)] + [
            other for other in holders if _overlap(claim.wanted, other.held)
        ]

    def _is_deadlocked(self, claim: Claim) -> bool:
        seen: set[Claim] = set()
        pending = [claim]
        while pending:
            blockers = {other for other in self._blockers(pending.pop()) if other.waiting} - seen
            seen |= blockers
            pending += blockers
        return claim in seen


def _overlap(first: Names, second: Names) -> bool:
    return first is None or second is None or not first.isdisjoint(second)
