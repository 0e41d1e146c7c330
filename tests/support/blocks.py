"""What the tests of blocks share: reading stats, running the SQL cases, and a stand-in for a card."""

import contextlib
from pathlib import Path

import duckdb
import numpy as np

import einquery
from einquery_kernels.backend import DeviceFailed
from einquery_kernels.cpu import CpuBackend
from einquery_kernels.ops.contract import CONTRACT
from einquery_server.engine.route.select import PLANNER_FAULT
from generate.compare import assert_same
from support.servers import start

CASES = Path(__file__).parents[1] / "cases"
PRODUCT = "ik,kj->ij"


@contextlib.contextmanager
def serving(**settings):
    with start(**settings) as server, einquery.connect(server.flight_url, progress=False) as db:
        yield server, db


def steps(stats, op):
    return [step for step in stats["steps"] if step["op"] == op]


def shipped(stats):
    return sum(step.get("bytes", 0) for step in steps(stats, "load"))


def upload_product(db, m, k, n, dtype=np.float64, seed=0):
    random = np.random.default_rng(seed)
    a, b = (random.standard_normal(shape).astype(dtype) for shape in ((m, k), (k, n)))
    db.upload("a", a, dims=("i", "k"), mode="replace")
    db.upload("b", b, dims=("k", "j"), mode="replace")
    return a, b


def check_case(db, name, **options):
    """The stats of a case whose answer is DuckDB's, and which ran where it was first meant to."""
    setup, query = (CASES / f"{name}.sql").read_text().split("\n-- query\n")
    oracle = duckdb.connect()
    for table in db.tables():
        db.drop(table["name"])
    oracle.execute(setup)
    db.sql(setup, route="never")
    result = db.sql(query, route="always", **options)
    ordered = query.rstrip().splitlines()[-1].startswith(("ORDER BY", "LIMIT"))
    assert_same(result.to_arrow(), oracle.sql(query).to_arrow_table(), ordered, 1e-5 if "FLOAT" in setup else 1e-9)
    assert not [reason for reason in result.stats["declined"] if PLANNER_FAULT in reason or reason.startswith("ran ")]
    return result.stats


class MockCard(CpuBackend):
    """NumPy under a GPU's name. `before_launch` runs ahead of each contraction."""

    def __init__(self, index, kernel_dir, memory_budget, tuning):
        super().__init__(memory_budget)
        self.name = f"cuda:{index}"
        self.broken = False
        self.launches = 0
        self.before_launch = lambda: None

    def run(self, operation, *arguments):
        if operation is CONTRACT:
            self.launches += 1
            self.before_launch()
            self.synchronize()
        return super().run(operation, *arguments)

    def record(self, work, arrays, buffers, limit):
        return MockReplay(self, work, arrays, buffers)

    def synchronize(self):
        if self.broken:
            raise DeviceFailed("the CUDA driver reported CUDA_ERROR_ILLEGAL_ADDRESS")


class MockReplay:
    """Does the work again on each run. Like a graph, it reads the buffers that it was recorded with."""

    nbytes = 4096
    is_current = True

    def __init__(self, card, work, arrays, buffers):
        self._card, self._work = card, work
        self._memory = card.upload(np.empty(self.nbytes, np.uint8))
        self.run(arrays, buffers)

    def run(self, arrays, buffers):
        with self._card.submit(True) as submission:
            fetched, kept = self._work(submission.upload(arrays), buffers, submission.lap)
            return submission.finish(fetched), kept
