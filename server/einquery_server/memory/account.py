"""One request's reservations, and the functions that reach them from wherever its thread allocates."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar

import pyarrow as pa

from einquery_server.context import Context
from einquery_server.memory.budget import Budget, NoMemory

SMALL_BYTES = 1 << 20  # the budget leaves room for allocations under this size

_NOTHING = contextlib.nullcontext()
_current: ContextVar[Account | None] = ContextVar("account", default=None)


class Account:
    """What one request has reserved. Close it once the request has let go of its data."""

    def __init__(self, budget: Budget, context: Context) -> None:
        self.budget, self.context = budget, context
        self.closed = False
        self.wait_s = budget.wait_s
        self._outer: Account | None = None
        self._expected = 0
        self._waited_s = 0.0  # in vain, since it last got memory. A request that tries another way does not wait anew

    def __enter__(self) -> Account:
        self._outer = _current.get()
        self.attach()
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
        _current.set(self._outer)

    def attach(self) -> None:
        """From now on, this thread's calls of `reserve` and `expect` are for this request."""
        _current.set(self)

    def close(self) -> None:
        self.closed = True
        self.settle()
        self.budget.leave(self.context)

    @contextlib.contextmanager
    def reserve(self, nbytes: int, what: str) -> Iterator[None]:
        self._take(nbytes, what)
        try:
            yield
        finally:
            self.budget.give_back(nbytes)

    def expect(self, nbytes: int, what: str) -> None:
        """A larger expectation may not have been met yet, so it stands too, if there is room for it."""
        earlier = self._expected
        self._take(nbytes, what)
        self._expected = earlier if earlier > nbytes and self.budget.take_if_free(earlier - nbytes) else nbytes

    def settle(self) -> None:
        expected, self._expected = self._expected, 0
        if expected:
            self.budget.give_back(expected)

    def _take(self, nbytes: int, what: str) -> None:
        self.settle()
        started = time.monotonic()
        try:
            self.budget.take(self.context, nbytes, what, self.wait_s - self._waited_s)
        except NoMemory:
            self._waited_s += time.monotonic() - started
            raise
        self._waited_s = 0


def reserve(nbytes: int, what: str) -> AbstractContextManager[None]:
    """Hold memory for a block that allocates up to `nbytes`. It may wait, and raises NoMemory, which names `what`.

    Fill the arrays inside the block: pages that were never written are not resident, and would be counted nowhere.
    """
    return account.reserve(nbytes, what) if nbytes >= SMALL_BYTES and (account := _account()) else _NOTHING


def expect(nbytes: int, what: str) -> None:
    """The same for code with no block to wrap: the request is about to allocate up to `nbytes` beyond what it has.

    The memory is held until the request's next `reserve` or `settle`, or its end.
    """
    if nbytes >= SMALL_BYTES and (account := _account()):
        account.expect(nbytes, what)


def settle() -> None:
    """What was expected has been allocated."""
    if account := _account():
        account.settle()


def gather(batches: Iterable[pa.RecordBatch], what: str) -> Iterator[pa.RecordBatch]:
    """For batches that the caller keeps, of unknown number: each is passed on once there is room for more like it."""
    ahead = SMALL_BYTES
    for batch in batches:
        ahead -= (size := batch.get_total_buffer_size())
        if ahead < size:
            expect(ahead := max(2 * size, 4 * SMALL_BYTES), what)
        yield batch
    settle()


@contextlib.contextmanager
def waiting_at_most(seconds: float) -> Iterator[None]:
    """For work that can be done another way, which is soon better than waiting."""
    if (account := _account()) is None:
        yield
        return
    before, account.wait_s = account.wait_s, min(seconds, account.budget.wait_s)
    try:
        yield
    finally:
        account.wait_s = before


def more_for_duckdb() -> AbstractContextManager[bool]:
    """After DuckDB has run out of memory. True if it now has more, which it keeps until the block ends."""
    settle()
    return account.budget.widened_pool(account.context) if (account := _account()) else contextlib.nullcontext(False)


def _account() -> Account | None:
    account = _current.get()
    return None if account is None or account.closed else account
