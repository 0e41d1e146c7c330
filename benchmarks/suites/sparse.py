"""A graph of 1M nodes and 16M edges times a vector and a matrix: kernels beside cuSPARSE, requests beside DuckDB.

Degrees are even, or follow a power law in which one node has 1% of the edges. Requests are timed at the Python client
with default options, and have a new parameter inside the sum on every call. DuckDB runs in the same server. The first
query loads and sorts the edges; its memory is the peak growth of the server's. On the CPU all is a tenth of the size.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

import einquery
from benchmarks.harness import Bench, Row, median_ms, once_ms
from benchmarks.suites._server import MemoryWatch, ran_on
from benchmarks.suites._sparse_kernels import kernel_rows
from einquery_server.cli.launch import LocalServer, local_server

NODES, DEGREE = 1_000_000, 16
POWERS = {"even": 1, "power law": 3}
VECTOR = """SELECT dst, sum(w * (v + $1)) AS s FROM edges JOIN x ON node = src GROUP BY dst
ORDER BY s DESC, dst LIMIT 10"""
MATRIX = """SELECT f, sum(s * s) AS s
FROM (SELECT dst, f, sum(w * (v + $1)) AS s FROM edges JOIN feats ON node = src GROUP BY ALL) GROUP BY f ORDER BY f"""


def run(bench: Bench) -> Iterator[Row]:
    for degrees, power in POWERS.items():
        yield from kernel_rows(bench, degrees, power)
        if bench.on_gpu:
            works = {"times a vector": (VECTOR, 12, 50), "times 32 columns": (MATRIX, 500, 3000)}
            yield from _requests(bench, bench.device, NODES, f"request, {degrees}", power, works)
        works = {"times 32 columns": (MATRIX, 5, 20)}
        yield from _requests(bench, "cpu", NODES // 10, f"request on the CPU, {degrees}", power, works)
    yield from _first_queries(bench, NODES if bench.on_gpu else NODES // 10)


@contextlib.contextmanager
def _serving(device: str) -> Iterator[tuple[LocalServer, einquery.Client]]:
    with local_server("--device", device) as server, einquery.connect(server.flight_url, progress=False) as db:
        yield server, db


def _create(db: einquery.Client, nodes: int, power: int, columns: int = 0) -> None:
    """Edges come in no order, and the nodes with the most of them are scattered among the others."""
    src, dst = (f"floor({nodes} * pow(hash(e, {end}) / 2 ** 64, {power}))::BIGINT * 7919 % {nodes}" for end in (1, 2))
    edges = f"({src})::INTEGER AS src, ({dst})::INTEGER AS dst, hash(e) / 2 ** 64 AS w"
    tables = {
        "edges": f"{edges} FROM range({DEGREE * nodes}) t(e)",
        "x": f"n::INTEGER AS node, sin(n) AS v FROM range({nodes}) t(n)",
        "feats": f"(n // 32)::INTEGER AS node, n % 32 AS f, hash(n) / 2 ** 64 AS v FROM range({columns * nodes}) t(n)",
    }
    for name, rows in tables.items():
        db.sql(f"CREATE OR REPLACE TABLE {name} AS SELECT {rows}", route="never")


def _requests(
    bench: Bench, device: str, nodes: int, title: str, power: int, works: dict[str, tuple[str, int, int]]
) -> Iterator[Row]:
    if wanted := {f"{title}: {name}": work for name, work in works.items() if bench.wants(f"{title}: {name}")}:
        with _serving(device) as (_, db):
            _create(db, nodes, power, 32)
            for name, (sql, floor, aim) in wanted.items():
                ours, peer, note = _race(db, sql)
                yield Row(name, ours, "ms", "DuckDB", peer, floor, aim, note)


def _race(db: einquery.Client, sql: str) -> tuple[float, float, str]:
    shifts, results = itertools.count(0.5, 0.001), dict[str, Any]()

    def ask(route: str, shift: float) -> None:
        results[route] = db.sql(sql, [shift], route=route)
        results[route].to_arrow()

    peer = once_ms(lambda: ask("never", 0.25))
    if peer < 1000:
        peer = median_ms(lambda: ask("never", 0.25), repeats=3, warmups=0)
    ask("always", 0.125)  # which loads the tables now, where `auto` might do so in the background
    ours = median_ms(lambda: ask("auto", next(shifts)), repeats=25, budget_s=2, warmups=3)
    ask("auto", 0.25)
    np.testing.assert_allclose(*(results[route].to_arrow()["s"] for route in ("auto", "never")), rtol=1e-9)
    return ours, peer, f"on {ran_on(results['auto'].stats)}"


def _first_queries(bench: Bench, nodes: int) -> Iterator[Row]:
    costs = []
    for size in (nodes,) if bench.quick else (nodes, 10 * nodes):
        if bench.wants(work := f"first query, {DEGREE * size:,} edges"):
            costs.append(_first_query(bench, size))
            yield Row(f"{work}: time", costs[-1][0], "ms")
            yield Row(f"{work}: peak extra memory", costs[-1][1], "MB")
    if len(costs) == 2:
        for name, unit, small, large in zip(("time", "memory"), ("ms", "MB"), *costs, strict=True):
            yield Row(f"first query at ten times the edges: {name}", large, unit, "10 x the smaller's", 10 * small)


def _first_query(bench: Bench, nodes: int) -> tuple[float, float]:
    with _serving(bench.device) as (server, db):
        _create(db, 10_000, POWERS["power law"])
        db.sql(VECTOR, [0.5], route="always")  # what a server pays once is not this table's cost
        _create(db, nodes, POWERS["power law"])
        results = []
        with MemoryWatch(server) as memory:
            elapsed = once_ms(lambda: results.append(db.sql(VECTOR, [0.5], route="always")))
        if ran_on(results[0].stats) != bench.device:
            raise AssertionError(f"no kernel ran: {results[0].stats['declined']}")
        top = results[0].to_arrow().to_pylist()[0]
        one = db.sql(VECTOR.replace("GROUP BY", "WHERE dst = $2 GROUP BY"), [0.5, top["dst"]], route="never")
        np.testing.assert_allclose(top["s"], one.to_arrow()["s"][0].as_py(), rtol=1e-9)
    return elapsed, memory.peak_mb - memory.start_mb
