"""Memory: the peak of a server on a 1.5 GiB machine, while eight clients send it requests that each take much of that.

The server is told its machine's size with `--memory`, and has no other memory flag. The figure is the high-water mark
of its resident size. Every answer is checked, and every refusal must name the limit.
"""

from __future__ import annotations

import contextlib
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import einquery
from benchmarks.harness import Bench, Row, Skip
from benchmarks.suites._heavy_requests import Client, make_tables, require
from benchmarks.suites._server import peak_mb
from einquery_server.cli.launch import LocalServer, local_server

LIMIT = 1536 << 20
CLIENTS = 8


def run(bench: Bench) -> Iterator[Row]:
    if not Path("/proc/self/status").exists():
        raise Skip("measuring memory needs Linux's /proc")
    if bench.wants(work := "planning groups of 16M pairs, peak"):
        with _server(bench) as server, einquery.connect(server.flight_url, progress=False) as db:
            db.sql("CREATE TABLE x AS SELECT range AS i, 1::DOUBLE AS v FROM range(4000)")
            sums = db.sql("SELECT (a.i * b.i) % 7, sum(a.v * b.v) FROM x a, x b GROUP BY 1", route="always").to_arrow()
            require(sum(sums[1].to_pylist()) == 4000**2, "groups of a computed key")
            yield _peak(work, server)
    for seed in range(1 if bench.quick else 4):
        if bench.wants(work := f"{CLIENTS} clients, seed {seed}, peak"):
            with _server(bench) as server:
                yield _peak(work, server, _mix(server, seed, 30 if bench.quick else 120))


@contextlib.contextmanager
def _server(bench: Bench) -> Iterator[LocalServer]:
    with (
        tempfile.TemporaryDirectory() as folder,
        local_server("--device", bench.device, "--memory", str(LIMIT), database=f"{folder}/server.duckdb") as server,
    ):
        yield server


def _peak(work: str, server: LocalServer, note: str = "") -> Row:
    return Row(work, peak_mb(server.process.pid), "MB", "the limit", LIMIT / 1e6, floor=1, note=note)


def _mix(server: LocalServer, seed: int, seconds: float) -> str:
    with einquery.connect(server.flight_url, progress=False) as db:
        make_tables(db)
    deadline = time.monotonic() + seconds

    def work(number: int) -> Counter[str]:
        outcomes = Counter[str]()
        with Client(server, number, seed) as client:
            while time.monotonic() < deadline:
                try:
                    client.any_request()()
                    outcomes["answered"] += 1
                except einquery.Error as error:
                    if error.code not in ("too_large", "out_of_memory") or "memory" not in error.message:
                        raise
                    outcomes[error.code] += 1
        return outcomes

    with ThreadPoolExecutor(CLIENTS) as pool:
        outcomes = sum(pool.map(work, range(CLIENTS)), Counter[str]())
    require(outcomes["answered"] > outcomes.total() / 2, f"most requests were refused: {outcomes}")
    return ", ".join(f"{count} {outcome}" for outcome, count in outcomes.most_common())
