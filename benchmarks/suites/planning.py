"""How planning time grows with a chain of CTEs, each a small matrix product."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

import einquery
from benchmarks.harness import Bench, Row, median_ms, once_ms
from einquery_server.cli.launch import local_server

LINK = "t{} AS (SELECT x.i, y.k, SUM(x.v * y.v) AS v FROM t{} x JOIN t0 y ON x.k = y.i GROUP BY ALL)"


def run(bench: Bench) -> Iterator[Row]:
    turn = np.linalg.qr(np.random.default_rng(0).standard_normal((16, 16)))[0]
    with local_server("--device", bench.device) as server, einquery.connect(server.flight_url) as db:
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
