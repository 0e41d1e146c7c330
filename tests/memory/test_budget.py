"""The budget's rules, over a pretend process whose resident size the tests set."""

import contextlib
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from einquery_server import memory
from einquery_server.context import Context
from einquery_server.errors import RequestError
from einquery_server.memory import Account, Budget, NoMemory, Usage
from support.servers import eventually

MiB = 1 << 20


class Pool:
    floor, ceiling = 200 * MiB, 700 * MiB

    def __init__(self):
        self.limit, self.cached, self.working = self.ceiling, 0, 0

    def usage(self):
        return Usage(self.cached + self.working, self.working)

    def resize(self, limit):
        if limit >= self.working:
            self.limit, self.cached = limit, min(self.cached, limit - self.working)


class Cache:
    def __init__(self):
        self.entries = []

    @property
    def nbytes(self):
        return sum(self.entries)

    def evict(self):
        return bool(self.entries and self.entries.pop(0))


class Process:
    """Of its 1,024 MiB, 896 are usable. It starts with 96, and its pool keeps 200, so a request can have 600."""

    def __init__(self, wait_s=10):
        self.pool, self.cache, self.arrays = Pool(), Cache(), []
        self.budget = Budget(1024 * MiB, wait_s, self.resident)
        self.budget.add_cache(self.cache)
        self.budget.watch(self.pool)

    def resident(self):
        return 96 * MiB + self.pool.usage().total + self.cache.nbytes + sum(self.arrays)

    @contextlib.contextmanager
    def request(self, context=None):
        """Gives a function that allocates so many MiB, until the request ends."""
        own = []

        def allocate(size):
            with memory.reserve(size * MiB, "an array"):
                own.append(size * MiB)
                self.arrays.append(size * MiB)
                assert self.resident() + self.pool.limit - self.pool.usage().total <= 896 * MiB

        with Account(self.budget, context or Context()):
            try:
                yield allocate
            finally:
                for size in own:
                    self.arrays.remove(size)

    def run(self, *sizes, context=None):
        with self.request(context) as allocate:
            for size in sizes:
                allocate(size)

    def wait_for(self, waits):
        eventually(lambda: self.budget.counters()["memory_waits_total"] >= waits)


@pytest.fixture
def process():
    made = Process()
    yield made
    made.budget.close()
    assert made.budget.counters()["memory_reserved_bytes"] == 0


@pytest.fixture
def threads():
    with ThreadPoolExecutor(8) as pool:
        yield pool


def test_what_could_never_fit_is_refused_at_once_and_costs_the_caches_nothing(process):
    process.cache.entries = [100 * MiB]
    with pytest.raises(NoMemory, match=r"array needs 601 MiB.* 600 MiB of the server's 1,024 MiB \(--memory\)") as no:
        process.run(601)
    assert (no.value.code, no.value.status, process.cache.entries) == ("too_large", 413, [100 * MiB])


def test_the_pool_gives_way_before_the_caches_and_they_only_as_far_as_needed(process):
    process.pool.cached, process.cache.entries = 400 * MiB, [100 * MiB] * 3
    process.run(250)
    assert len(process.cache.entries) == 3
    assert process.pool.cached < 400 * MiB
    process.run(450)
    assert len(process.cache.entries) == 1


def test_the_pools_limit_follows_memory_that_nobody_reserved(process):
    process.arrays.append(500 * MiB)
    eventually(lambda: process.pool.limit <= 300 * MiB)
    process.arrays.clear()
    eventually(lambda: process.pool.limit == Pool.ceiling)


def test_a_request_waits_for_the_one_that_holds_the_memory(process, threads):
    with process.request() as allocate:
        allocate(400)
        second = threads.submit(process.run, 400)
        process.wait_for(1)
        process.run(10)
        assert not second.done()
    second.result()


def test_memory_that_is_reserved_counts_before_it_is_touched(process, threads):
    with process.request():
        memory.expect(400 * MiB, "planning")
        memory.expect(50 * MiB, "a part of that")
        second = threads.submit(process.run, 300)
        process.wait_for(1)
        memory.settle()
        second.result()


def test_a_running_statement_keeps_its_memory_and_is_waited_for(process, threads):
    process.pool.working = 500 * MiB
    waiting = threads.submit(process.run, 400)
    process.wait_for(1)
    assert process.pool.limit >= 500 * MiB
    process.pool.working = 0
    waiting.result()


def test_a_large_request_is_not_starved_by_later_ones(process, threads):
    with process.request() as allocate:
        allocate(300)
        large = threads.submit(process.run, 550)
        process.wait_for(1)
        later = threads.submit(process.run, 200)
        process.wait_for(2)
        allocate(100)
        assert not (large.done() or later.done())
    large.result()
    later.result()


def test_of_two_requests_that_wait_for_each_other_the_younger_gives_up(process, threads):
    both = threading.Barrier(2)

    def work(context):
        with process.request(context) as allocate:
            allocate(250)
            both.wait()
            allocate(250)

    older, younger = Context(), Context()
    younger.started += 1
    first, second = threads.submit(work, older), threads.submit(work, younger)
    first.result(timeout=5)
    assert (second.exception().code, second.exception().status) == ("out_of_memory", 503)


def test_a_request_does_not_wait_for_its_own_memory(process, threads):
    assert threads.submit(process.run, 400, 400).exception(timeout=5).code == "out_of_memory"


def test_a_wait_ends_with_its_time_or_its_request(process, threads):
    def impatient():
        with process.request() as allocate, memory.waiting_at_most(0.1):
            allocate(400)

    with process.request() as allocate:
        allocate(400)
        assert threads.submit(impatient).exception(timeout=5).code == "out_of_memory"
        timed_out = threads.submit(process.run, 400, context=Context(0.1)).exception(timeout=5)
    assert isinstance(timed_out, RequestError)
    assert timed_out.code == "timeout"


def test_a_statement_that_ran_out_gets_what_the_caches_held(process):
    with process.request(), memory.more_for_duckdb() as has_more:
        assert not has_more
    process.cache.entries = [100 * MiB] * 4
    eventually(lambda: process.pool.limit <= 400 * MiB)
    with process.request(), memory.more_for_duckdb() as has_more:
        assert has_more
        assert process.pool.limit == Pool.ceiling


def test_many_requests_never_hold_more_than_there_is(process, threads):
    def work(number):
        with process.request() as allocate:
            allocate(20 + number * 37 % 300)
            time.sleep(0.002)

    list(threads.map(work, range(60)))
