"""Correlations, windows and subtotals under route=auto, warm over HTTP with Arrow, beside plain DuckDB in process."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from benchmarks.harness import Bench, Row, median_ms
from benchmarks.suites._server import Http, plain_duckdb, ran_on, stats_of
from benchmarks.suites.cases import same_rows
from einquery_server.cli.launch import local_server

TABLES = """
CREATE TABLE x AS SELECT i, t, hash(i, t) % 1000 / 500 - 1 AS v FROM range(250) a(i), range(1000) b(t) ORDER BY i, t;
CREATE TABLE gappy AS FROM x WHERE i < 100 AND hash(t, i, 1) % 10 > 0
"""
PAIRS = "FROM x a JOIN x b USING (t)"
ALONG = "OVER (PARTITION BY i ORDER BY t"
QUERIES = {
    "correlation matrix, 250 x 1,000": f"SELECT a.i, b.i AS j, corr(a.v, b.v) {PAIRS} GROUP BY ALL",
    "correlation matrix, 100 x 1,000 with gaps": (
        "SELECT a.i, b.i AS j, corr(a.v, b.v) FROM gappy a JOIN gappy b USING (t) GROUP BY ALL"
    ),
    "product with ROLLUP": f"SELECT a.i, b.i AS j, SUM(a.v * b.v) {PAIRS} GROUP BY ROLLUP (1, 2)",
    "moving mean of 7": f"SELECT i, t, AVG(v) {ALONG} ROWS 6 PRECEDING) FROM x",
    "running sum": f"SELECT i, t, SUM(v) {ALONG}) FROM x",
    "difference by lag": f"SELECT i, t, v - lag(v) {ALONG}) FROM x",
}


def run(bench: Bench) -> Iterator[Row]:
    with local_server("--device", bench.device) as server, plain_duckdb() as plain:
        client = Http(server)
        client.query(TABLES)
        plain.execute(TABLES)
        for work, sql in QUERIES.items():
            if bench.wants(work):
                ask, peer = functools.partial(client.query, sql), plain.sql(sql).to_arrow_table
                ours, theirs = median_ms(ask, repeats=7, warmups=3), median_ms(peer, repeats=3, warmups=0)
                if not same_rows(answer := ask(), peer()):
                    raise AssertionError(f"a wrong answer to {sql}")
                yield Row(work, ours, "ms", "DuckDB", theirs, note=f"on {ran_on(stats_of(answer))}")
