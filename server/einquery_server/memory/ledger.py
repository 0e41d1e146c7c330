"""How much host memory is free, and how more is freed."""

from __future__ import annotations

import contextlib
import threading
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from einquery_server.memory import allocators

_TRIM_EVERY_S = 0.2


class Cache(Protocol):
    """Memory that can be given up. Any thread may ask, so reserve nothing while holding a lock that `evict` takes."""

    @property
    def nbytes(self) -> int: ...

    def evict(self) -> bool:
        """Drop the least recently used entry. False if there was none."""


class Usage(NamedTuple):
    total: int
    working: int  # the part that running statements hold, which cannot be taken from them


class Pool(Protocol):
    """Memory that grows to a limit without asking, as DuckDB's does. The limit moves between `floor` and `ceiling`."""

    limit: int
    floor: int
    ceiling: int

    def usage(self) -> Usage: ...

    def resize(self, limit: int) -> None:
        """Also returns freed pages to the system. The limit stays as it was if too much is in use."""


class Ledger:
    """Free memory is what remains beside the resident size, the reservations and the pool's unspent limit.

    Measuring takes a millisecond, so reservations are drawn from the last measurement until that is used up.
    """

    def __init__(self, limit: int, resident: Callable[[], int]) -> None:
        # The rest is for allocations too small to reserve, and for what grows between two measurements.
        self.usable = limit - min(limit // 8, (256 << 20) + limit // 32)
        self.reserved = 0
        self.pool: Pool | None = None
        self.caches: list[Cache] = []
        self.least_resident = resident()
        self._resident = resident
        self._slack = limit // 16  # kept from the pool, so that most reservations need not lower its limit
        self._known_free = -1  # nothing is, until the first measurement
        self._given_back = 0  # since then. It may be free, or resident
        self._measured = self.least_resident, 0  # the resident and the reserved bytes, at the last measurement
        self._trimmed_at = self._pool_lowered_at = 0.0
        self._widened = 0  # how many requests need the pool's limit to stay as it is
        self._counting = threading.Lock()
        self._measuring = threading.Lock()

    @property
    def largest(self) -> int:
        """The most that could be reserved on an idle server."""
        return max(0, self.usable - self.least_resident - (self.pool.floor if self.pool else 0))

    @property
    def cached(self) -> int:
        return sum(cache.nbytes for cache in self.caches)

    def take(self, nbytes: int, last_try: bool = False) -> bool:
        """Reserve memory if it is free, or can be freed at once. A `last_try` frees all that it can."""
        if self._draw(nbytes):
            return True
        with self._measuring:
            if last_try:
                self._trim()
            return self._free_up(nbytes, insist=last_try) and self._draw(nbytes)

    def give_back(self, nbytes: int) -> None:
        with self._counting:
            self.reserved -= nbytes
            self._given_back += nbytes

    def rebalance(self, may_grow: bool) -> None:
        """If much has changed, make up for what grew unreserved, or let the pool have what is spare."""
        resident, reserved = self._measured
        has_changed = abs(self._resident() - resident) + abs(self.reserved - reserved) > self._slack // 4
        maybe_free = self._known_free + self._given_back
        has_spare = self.pool and self.pool.limit < self.pool.ceiling and maybe_free > 2 * self._slack
        if has_changed or (has_spare and may_grow):
            with self._measuring:
                # Reserved memory may be resident already. Counting it twice is no reason to evict anything.
                if self._free_up(-self.reserved, insist=True) and may_grow:
                    self._grow_pool()

    def pool_working(self) -> int:
        with self._measuring:
            return self.pool.usage().working if self.pool else 0

    def pool_could_have_more(self, since: float) -> bool:
        """Whether a statement that began then had much less of the pool than it would on an idle server."""
        if self.pool is None:
            return False
        most = min(self.pool.ceiling, self.usable - self.least_resident - self._slack)
        return self._pool_lowered_at > since or self.pool.limit - self.pool_working() < 0.85 * most

    @contextlib.contextmanager
    def widened_pool(self) -> Iterator[None]:
        """Give the pool all that the caches and the allocators hold, and take none of it back meanwhile."""
        with self._measuring:
            self._trim()
            while self.pool and self._measure()[0] - self._slack < self.pool.ceiling - self.pool.limit:
                if not self._evict(self._slack):
                    break
                self._trim()
            self._grow_pool()
            self._widened += 1
        try:
            yield
        finally:
            with self._measuring:
                self._widened -= 1

    def _draw(self, nbytes: int) -> bool:
        with self._counting:
            if nbytes > self._known_free:
                return False
            self._known_free -= nbytes
            self.reserved += nbytes
            return True

    def _measure(self) -> tuple[int, Usage]:
        """The free bytes, which may be negative. Of two readings that race with other threads, the worse counts."""
        reserved, resident = self.reserved, self._resident()
        usage = self.pool.usage() if self.pool else Usage(0, 0)
        unspent = max(0, self.pool.limit - usage.total) if self.pool else 0
        resident = max(resident, self._resident())
        with self._counting:
            free = self._known_free = self.usable - resident - max(reserved, self.reserved) - unspent
            self._given_back = max(0, reserved - self.reserved)
        self.least_resident = min(self.least_resident, resident)
        self._measured = resident, reserved
        return free, usage

    def _free_up(self, nbytes: int, insist: bool) -> bool:
        """What is cheapest to lose goes first. Unless it must `insist`, nothing goes if all would be too little."""
        free, usage = self._measure()
        if free >= nbytes:
            return True
        least = max(self.pool.limit if self._widened else self.pool.floor, usage.working * 5 // 4) if self.pool else 0
        unspent = self._pool_above(max(least, usage.total))
        if unspent < nbytes - free and time.monotonic() > self._trimmed_at + _TRIM_EVERY_S:
            self._trim()
            free, usage = self._measure()
        if self._pool_above(least) + self.cached < nbytes - free and not insist:
            return False
        if self.pool and free < nbytes and self._pool_above(least):
            self.pool.resize(max(least, self.pool.limit - (nbytes - free) - self._slack // 2))
            self._pool_lowered_at = time.monotonic()
            free, _ = self._measure()
        while free < nbytes and (nbytes > 0 or self._resident() > self.usable) and self._evict(nbytes - free):
            self._trim()
            free, _ = self._measure()
        return free >= nbytes

    def _pool_above(self, least: int) -> int:
        return max(0, self.pool.limit - least) if self.pool else 0

    def _grow_pool(self) -> None:
        if self.pool is None or self.pool.limit == self.pool.ceiling:
            return
        untouched = self._measure()[1].working // 4  # at a guess. It looks spent, and has yet to become resident
        with self._counting:
            gain = max(0, min(self._known_free - self._slack - untouched, self.pool.ceiling - self.pool.limit))
            self._known_free -= gain
        if gain:
            self.pool.resize(self.pool.limit + gain)

    def _evict(self, nbytes: int) -> bool:
        """About so many bytes, from the largest cache. False if the caches are empty."""
        target, evicted = self.cached - nbytes, False
        while self.cached > max(0, target) and max(self.caches, key=lambda cache: cache.nbytes).evict():
            evicted = True
        return evicted

    def _trim(self) -> None:
        allocators.return_freed()
        if self.pool:
            self.pool.resize(self.pool.limit)
        self._trimmed_at = time.monotonic()
