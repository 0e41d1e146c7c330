"""What the server adds to a query with no aggregate, beyond the bare HTTP round trip and DuckDB's own time."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from benchmarks.harness import Bench, Row, once_ms
from benchmarks.suites._server import Http, plain_duckdb
from einquery_server.cli.launch import local_server

SETUP = """
CREATE TABLE reading AS SELECT i AS id, i % 100 AS site, sin(i) AS v FROM range(100000) r(i);
CREATE TABLE site AS SELECT i AS site, 'site ' || i AS name FROM range(100) r(i);
"""

# {n} makes each request's text new, so that no cache of plans can answer for it.
QUERIES = {
    "a constant": "SELECT 1 AS one",
    "a point look-up": "SELECT * FROM reading WHERE id = 4242",
    "a point look-up, new text each time": "SELECT * FROM reading WHERE id = {n}",
    "a join, sorted, 100 rows": "SELECT id, name, v FROM reading JOIN site USING (site) WHERE id < 100 ORDER BY v",
}


def run(bench: Bench) -> Iterator[Row]:
    with local_server("--device", bench.device) as server, plain_duckdb() as plain:
        http = Http(server)
        http.query(SETUP)
        plain.execute(SETUP)
        for name, template in QUERIES.items():
            if not bench.wants(name):
                continue
            first = template.format(n=0)
            if not http.query(first).equals(plain.sql(first).to_arrow_table()):
                raise AssertionError(f"{first} differs from DuckDB's answer")
            samples = [
                (
                    once_ms(lambda sql=sql: http.query(sql)),
                    once_ms(http.ping),
                    once_ms(lambda sql=sql: plain.sql(sql).to_arrow_table()),
                )
                for sql in (template.format(n=n + 1) for n in range(50 if bench.quick else 200))
            ]
            request, trip, duckdb = map(statistics.median, zip(*samples, strict=True))
            note = f"request {request:.2f}, round trip {trip:.2f}, DuckDB {duckdb:.2f} ms"
            yield Row(f"added to {name}", request - trip - duckdb, "ms", floor=2, note=note)
