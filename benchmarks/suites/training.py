"""A step of examples/train_network.py beside plain DuckDB, both in memory."""

from __future__ import annotations

import statistics
import time
from collections.abc import Iterator

import numpy as np

import einquery
from benchmarks.harness import Bench, Row
from benchmarks.suites._server import plain_duckdb
from einquery_server.cli.launch import local_server
from examples import train_network


def run(bench: Bench) -> Iterator[Row]:
    with local_server("--device", bench.device) as server, einquery.connect(server.flight_url) as db:
        ours = train_network.train(db, 12, "auto")
    theirs = []
    with plain_duckdb() as plain:
        for name, table in train_network.initial_tables().items():
            plain.from_arrow(table).create(name)
        for _ in range(2 if bench.quick else 3):
            start = time.perf_counter()
            theirs.append((plain.execute(train_network.STEP).fetchall()[0][0], time.perf_counter() - start))
    np.testing.assert_allclose([loss for loss, _ in ours[: len(theirs)]], [loss for loss, _ in theirs], rtol=1e-9)
    warm, peer = statistics.median(seconds for _, seconds in ours[2:]), min(seconds for _, seconds in theirs)
    floor, aim = (10, 50) if bench.on_gpu else (5, 25)
    yield Row("784-196-32-10 on 700 samples, first step", ours[0][1] * 1e3, "ms", "DuckDB", theirs[0][1] * 1e3)
    yield Row("784-196-32-10 on 700 samples, a step", warm * 1e3, "ms", "DuckDB", peer * 1e3, floor, aim)
