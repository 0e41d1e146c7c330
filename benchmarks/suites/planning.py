"""Long statements: their first run over tiny tables beside DuckDB, and how planning grows with a chain of products."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

import numpy as np

import einquery
from benchmarks.harness import Bench, Row, median_ms, once_ms
from benchmarks.suites._server import plain_duckdb
from benchmarks.suites.cases import same_rows
from einquery_server.cli.launch import local_server

LINK = "t{} AS (SELECT x.i, y.k, SUM(x.v * y.v) AS v FROM t{} x JOIN t0 y ON x.k = y.i GROUP BY ALL)"

TINY = "CREATE TABLE tiny AS SELECT i, k, sin(i + 7 * k) AS v FROM range(8) a(i), range(8) b(k)"


def run(bench: Bench) -> Iterator[Row]:
    turn = np.linalg.qr(np.random.default_rng(0).standard_normal((16, 16)))[0]
    with local_server("--device", bench.device) as server, einquery.connect(server.flight_url) as db:
        yield from _first_runs(db)
        db.upload("t0", turn, dims=("i", "k"))
        for length in (2, 50, 500):
            sql = f"WITH {', '.join(LINK.format(n + 1, n) for n in range(length))} FROM t{length}"

            def ask(sql: str = sql) -> einquery.Result:
                return db.sql(sql, route="always")

            cold, warm = once_ms(ask), median_ms(ask, repeats=3, warmups=0)
            np.testing.assert_allclose(ask().to_numpy(), np.linalg.matrix_power(turn, length + 1), atol=1e-9)
            if length > 2:  # the first also loads the table and the catalogue
                yield Row(
                    f"{length} CTEs, planning for each", (cold - warm) / length, "ms", note=f"{cold:.0f} ms in all"
                )
                yield Row(f"{length} CTEs, warm, for each", warm / length, "ms")


def _first_runs(db: einquery.Client) -> Iterator[Row]:
    """Each try has names of its own, so that it is a statement that the server has not seen."""

    def ctes(name: str) -> str:
        links = (f"{name}{n + 1} AS (SELECT i, k, v * 0.5 + {n} AS v FROM {name}{n})" for n in range(899))
        return f"WITH {name}0 AS (FROM tiny), {', '.join(links)} SELECT i, SUM(v) FROM {name}899 GROUP BY i"

    def arms(name: str) -> str:
        cases = " ".join(f"WHEN v < {n / 500 - 1} THEN v * {n}" for n in range(1000))
        return f"SELECT i, SUM(CASE {cases} ELSE 0 END) AS {name} FROM tiny GROUP BY i"

    with plain_duckdb() as plain:
        plain.execute(TINY)
        db.sql(TINY)
        db.sql("SELECT i, SUM(v) FROM tiny GROUP BY i")
        for work, write in (("900 CTEs", ctes), ("1,000 CASE arms", arms)):
            times = []
            for sql in map(write, "abc"):
                got, want = [], []
                ours = once_ms(lambda sql=sql, got=got: got.append(db.sql(sql).to_arrow()))
                times.append((ours, once_ms(lambda sql=sql, want=want: want.append(plain.sql(sql).to_arrow_table()))))
                if not same_rows(got[0], want[0]):
                    raise AssertionError(f"{work} differ from DuckDB's answer")
            ours, theirs = map(statistics.median, zip(*times, strict=True))
            yield Row(f"{work}, first run", ours, "ms", "2 x DuckDB + 100 ms", 2 * theirs + 100, floor=1)
            yield Row(f"{work}, first run", ours, "ms", "DuckDB", theirs, aim=1 / 1.2)
