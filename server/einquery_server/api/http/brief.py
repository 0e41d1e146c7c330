"""Answer on the event loop itself a request that kernels have proved to answer briefly.

Handing such a request to a worker and back takes longer than running it, and workers that compete for the interpreter
lock get less done than the loop does alone. It runs afresh each time: only the knowledge that it is brief is kept.
What DuckDB answers stays with the workers, since it lets go of that lock.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Hashable

from einquery_server.api.admission import Job
from einquery_server.api.encodings import Body
from einquery_server.api.service import Service, Visit
from einquery_server.requests import Options

BRIEF_S = 0.008
GIVE_UP_S = 0.03  # it is then cancelled, and a worker runs it again
LONGEST_REQUEST = 1 << 14
_TURN_S = 0.01  # of such work, before the loop reads its sockets again
_PROOFS = 2  # the second run of a query may be the one that loads its tables
_KEPT = 4096


class Briefs:
    """Only the loop's thread uses it."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._stamp: object = None
        self._proofs: dict[Hashable, float] = {}
        self._spent = 0.0

    def stamp(self) -> object:
        """What was learnt holds for as long as this does."""
        if (stamp := self._service.engine.stamp()) != self._stamp:
            self._proofs.clear()
        self._stamp = stamp
        return stamp

    def knows(self, key: Hashable) -> bool:
        return self._proofs.get(key, 0) >= _PROOFS

    def note(self, key: Hashable, stamp: object, job: Job, seconds: float) -> None:
        """A run that began under `stamp` has succeeded."""
        if self.stamp() == stamp:
            if len(self._proofs) >= _KEPT:
                self._proofs.clear()
            proofs = self._proofs.get(key, 0)
            self._proofs[key] = min(proofs + 1, _PROOFS) if job.by_kernels and seconds <= BRIEF_S else min(proofs, 0)

    async def run(self, key: Hashable, visit: Visit, options: Options, body: Callable[[Job], Body]) -> bytes | None:
        """The whole body, or None if a worker must make it. The attempt cannot write, so it is safe to repeat."""
        while self._spent > _TURN_S:
            await asyncio.sleep(0)
        stamp, started = self.stamp(), time.perf_counter()
        if not self.knows(key):
            return None
        job = visit.admit(options, lambda: time.perf_counter() > started + GIVE_UP_S)
        job.context.read_only = True
        try:
            if not self._service.gate.start_alone(job):
                return None
            pieces = []
            for piece in body(job).pieces:
                job.check()
                pieces.append(piece)
        except Exception:
            self._proofs[key] = -float("inf")
            return None
        finally:
            job.close()
            visit.job = None
            self._spend(time.perf_counter() - started)
        self.note(key, stamp, job, time.perf_counter() - started)
        return b"".join(pieces)

    def _spend(self, seconds: float) -> None:
        if not self._spent:
            asyncio.get_running_loop().call_soon(setattr, self, "_spent", 0.0)
        self._spent += seconds
