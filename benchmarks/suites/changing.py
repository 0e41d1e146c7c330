"""Statements that get a new key, range, factor or vector on each call, beside their own time with a repeated value.

The value goes as a parameter, and then as a literal in the text. Times are at the Python client, with default options.
"""

from __future__ import annotations

import itertools
import statistics
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

import einquery
from benchmarks.harness import Bench, Row, once_ms
from benchmarks.suites._server import ran_on
from einquery_server.cli.launch import local_server

WIDTH = 128
PEER = "a repeated value"


class Work(NamedTuple):
    sql: str  # with {} where each value goes
    values: Callable[[], list[Any]]
    expected: Callable[..., np.ndarray]  # the last column


def run(bench: Bench) -> Iterator[Row]:
    random, rows = np.random.default_rng(0), 200_000 if bench.on_gpu else 20_000
    cells, weights = random.standard_normal((rows, WIDTH)), random.standard_normal(WIDTH)
    floors = (1 / 1.5, 1 / 3) if bench.on_gpu else (None, None)
    with local_server("--device", bench.device) as server, einquery.connect(server.flight_url) as db:
        db.upload("cells", cells, dims=("id", "d"))
        db.upload("weights", weights, dims=("d",))
        for name, work in _works(cells, weights, random).items():
            if bench.wants(name):
                yield from _measure(db, name, work, floors, 15 if bench.quick else 60)
        if bench.wants(name := "a new inline einsum array"):
            np.testing.assert_allclose(db.einsum("nd,d->", "cells", weights).to_numpy(), (cells @ weights).sum())
            calls = [
                lambda: db.einsum("nd,d->", "cells", weights),
                lambda: db.einsum("nd,d->", "cells", random.standard_normal(WIDTH)),
            ]
            same, new = _in_turns(calls, 60)
            yield Row(name, new, "ms", PEER, same, floors[0], 1 / 1.1)


def _works(cells: np.ndarray, weights: np.ndarray, random: np.random.Generator) -> dict[str, Work]:
    def best(scores: np.ndarray) -> np.ndarray:
        return -np.sort(-scores)[:10]

    def span() -> list[int]:
        first = int(random.integers(len(cells) // 4))
        return [first, first + int(random.integers(len(cells) // 2, 3 * len(cells) // 4))]

    return {
        "a new key": Work(
            "SELECT b.id, SUM(a.v * b.v) AS s FROM cells a JOIN cells b USING (d) WHERE a.id = {}"
            " GROUP BY b.id ORDER BY s DESC LIMIT 10",
            lambda: [int(random.integers(len(cells)))],
            lambda key: best(cells @ cells[key]),
        ),
        "a new range": Work(
            "SELECT d, AVG(v) FROM cells WHERE id BETWEEN {} AND {} GROUP BY d ORDER BY d",
            span,
            lambda first, last: cells[first : last + 1].mean(0),
        ),
        "a new factor": Work(
            "SELECT d, MAX(abs(c.v * {} + w.v)) FROM cells c JOIN weights w USING (d) GROUP BY d ORDER BY d",
            lambda: [round(random.uniform(1, 2), 6)],
            lambda factor: np.abs(cells * factor + weights).max(0),
        ),
        "a new vector": Work(
            "WITH q AS (SELECT generate_subscripts(l, 1) - 1 AS d, unnest(l) AS v FROM (SELECT {}::DOUBLE[] AS l))"
            " SELECT id, SUM(c.v * q.v) AS s FROM cells c JOIN q USING (d) GROUP BY id ORDER BY s DESC LIMIT 10",
            lambda: [random.standard_normal(WIDTH).tolist()],
            lambda vector: best(cells @ vector),
        ),
    }


def _measure(db: einquery.Client, name: str, work: Work, floors: tuple, rounds: int) -> Iterator[Row]:
    def bound(values: list[Any]) -> einquery.Result:
        return db.sql(work.sql.format(*itertools.repeat("?", len(values))), values)

    def written(values: list[Any]) -> einquery.Result:
        return db.sql(work.sql.format(*values))

    fixed = work.values()
    db.sql(work.sql.format(*fixed), route="always")  # loads the tables
    calls = [lambda: bound(fixed), lambda: bound(work.values()), lambda: written(work.values())]
    same, new, literal = _in_turns(calls, rounds)
    places = []
    for ask in (bound, written):
        result = ask(values := work.values())
        np.testing.assert_allclose(result.to_arrow().columns[-1], work.expected(*values), rtol=1e-9, atol=1e-12)
        places.append(f"on {ran_on(result.stats)}")
    yield Row(f"{name}, as a parameter", new, "ms", PEER, same, floors[0], 1 / 1.1, places[0])
    yield Row(f"{name}, as a literal", literal, "ms", PEER, same, floors[1], 1 / 1.5, places[1])


def _in_turns(calls: list[Callable[[], object]], rounds: int) -> list[float]:
    """Each one's median time. They take turns, five calls at a time, so that a host whose speed drifts slows all."""
    times = [[[once_ms(call) for _ in range(5)] for call in calls] for _ in range(1 + rounds // 5)]
    return [statistics.median(itertools.chain(*own)) for own in zip(*times[1:], strict=True)]
