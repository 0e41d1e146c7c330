"""Every case of tests/cases under route=auto, at its own size and with 100x the rows, beside plain DuckDB.

A warm request over HTTP, with its Arrow result read, may take 1.2 times DuckDB's time in process, plus 10 ms.
The first three requests after the tables were made are shown too: `auto` may put off loading a table until a query
has been repeated. The server has run the earlier cases. Warm runs take turns with DuckDB's, so that a host whose
speed drifts slows both alike. A large result is also timed with `codecs=lz4` and through the Python client, into the
same Arrow table, and as many bytes through a bare socket; those times are shown, and the floor stays on plain HTTP.
To grow a case, the first two extents of each `range(...), range(...)` list are multiplied by 10, and a lone one
by 100. Its joins then grow up to 1,000 times, so each side has a cap on time and on memory. Both DuckDBs are given that
memory as their limit, and the server is also killed if its whole process exceeds it.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import re
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

import einquery
from benchmarks.harness import Bench, Row, median_ms
from benchmarks.suites._server import ARROW_LZ4, Http, MemoryWatch, Refused, plain_duckdb, ran_on, stats_of
from benchmarks.suites._socket import bare_socket_ms
from einquery_server.cli.launch import LocalServer, local_server

CASES = Path(__file__).parents[2] / "tests" / "cases"
CAP_S = 10
SETUP_CAP_S = 60
CAP_MB = 6000
LARGE_BYTES = 16 << 20
WARM_S = 8  # after this long, three runs of each side are enough
RANGE = r"range\((?:(\d+), )?(\d+)\)( \w+\(\w+\))"
CREATED = """
    SELECT 'VIEW', view_name FROM duckdb_views() WHERE NOT internal AND schema_name = 'main'
    UNION ALL SELECT 'TABLE', table_name FROM duckdb_tables() WHERE schema_name = 'main'
    UNION ALL SELECT 'MACRO', function_name FROM duckdb_functions() WHERE NOT internal
"""


class Capped(Exception):
    pass


@dataclass
class Side:
    """einquery or its peer. Once it has failed, it runs nothing more."""

    name: str
    ask: Callable[[str, float], pa.Table]
    answer: pa.Table | None = None
    failure: str = ""
    early_ms: list[float] = field(default_factory=list)  # the cold run, then those that warmed it
    warm_ms: list[float] = field(default_factory=list)

    def run(self, sql: str, cap_s: float) -> float:
        self.answer = None
        start = time.perf_counter()
        try:
            self.answer = None if self.failure else self.ask(sql, cap_s)
        except (Capped, Refused, duckdb.Error) as error:
            self.failure = f"{self.name}: {str(error).splitlines()[0]}"
        return (time.perf_counter() - start) * 1e3


def run(bench: Bench) -> Iterator[Row]:
    for scale in (1,) if bench.quick else (1, 100):
        named = ((f"x{scale} {path.parent.name}/{path.stem}", path) for path in sorted(CASES.glob("*/*.sql")))
        pending, rows = [(work, path) for work, path in named if bench.wants(work)], []
        while pending:
            with local_server("--device", bench.device, "--duckdb-memory", f"{CAP_MB}MB") as server:
                while pending and server.process.poll() is None:  # one that hits the cap on memory is killed
                    work, path = pending.pop(0)
                    setup, query = path.read_text().split("\n-- query\n")
                    rows.append(_compare(server, work, grown(setup) if scale > 1 else setup, query))
                    yield rows[-1]
        if ratios := [row.ratio for row in rows if row.ratio]:
            under = sum(row.under_floor for row in rows)
            note = f"{len(ratios)} of {len(rows)} have both times; {under} under the floor; least {min(ratios):.2f}"
            yield Row(f"x{scale}: geometric mean of the ratios", statistics.geometric_mean(ratios), "x", note=note)


def grown(setup: str) -> str:
    """The same tables with 100 times the rows."""

    def grow_list(ranges: re.Match[str]) -> str:
        factors = iter([100] if len(re.findall(RANGE, ranges[0])) == 1 else [10, 10])

        def grow(one: re.Match[str]) -> str:
            start = int(one[1] or 0)
            return f"range({start}, {start + (int(one[2]) - start) * next(factors, 1)}){one[3]}"

        return re.sub(RANGE, grow, ranges[0])

    return re.sub(rf"{RANGE}(?:,\s+{RANGE})*", grow_list, setup)


def _compare(server: LocalServer, work: str, setup: str, query: str) -> Row:
    peer = "1.2 x DuckDB + 10 ms"
    with (
        plain_duckdb(memory_limit=f"{CAP_MB}MB", temp_directory="") as plain,
        MemoryWatch(server, CAP_MB, every_s=0.05) as memory,
    ):
        theirs = Side("DuckDB", functools.partial(_on_duckdb, plain))
        ours = Side("einquery", functools.partial(_on_server, Http(server), memory))
        for kind, name in Http(server).query_json(CREATED)["rows"]:
            ours.run(f'DROP {kind} "{name}"', SETUP_CAP_S)
        for side, early in ((theirs, 1), (ours, 3)):
            for statement in duckdb.extract_statements(setup):
                side.run(statement.query, SETUP_CAP_S)
            side.early_ms = [side.run(query, CAP_S) for _ in range(early)]
        deadline = time.monotonic() + WARM_S
        while len(ours.warm_ms) < (7 if time.monotonic() < deadline else 3):
            for side in (theirs, ours):
                side.warm_ms.append(side.run(query, CAP_S))

    if ours.answer is None:
        note = "; ".join(filter(None, [ours.failure, theirs.failure]))
        return Row(work, None, "ms", peer, floor=None if theirs.failure else 1, note=note)
    our_ms, their_ms = statistics.median(ours.warm_ms), statistics.median(theirs.warm_ms)
    note = f"on {ran_on(stats_of(ours.answer))}; first runs {', '.join(f'{ms:.1f}' for ms in ours.early_ms)}"
    if theirs.answer is None:
        return Row(work, our_ms, "ms", peer, note=f"{note}; unchecked; {theirs.failure}")
    answers = [ours.answer]
    if ours.answer.nbytes >= LARGE_BYTES:
        with einquery.connect(server.flight_url, progress=False) as db:
            ways = {
                "with LZ4": functools.partial(Http(server).query, query, ARROW_LZ4),
                "by the Python client": lambda: db.sql(query).to_arrow(),
            }
            for way, fetch in ways.items():
                answers.append(fetch())
                note += f"; {way} {median_ms(fetch, repeats=7, warmups=0):.1f}"
        note += f"; bare socket {bare_socket_ms(ours.answer.nbytes):.1f}"
    if not all(same_rows(answer, theirs.answer) for answer in answers):
        return Row(work, None, "ms", peer, floor=1, note=f"WRONG ANSWER {note}")
    note += f"; DuckDB cold {theirs.early_ms[0]:.1f}, warm {their_ms:.1f}"
    return Row(work, our_ms, "ms", peer, 1.2 * their_ms + 10, floor=1, note=note)


def _on_duckdb(plain: duckdb.DuckDBPyConnection, sql: str, cap_s: float) -> pa.Table:
    timer = threading.Timer(cap_s, plain.interrupt)
    timer.start()
    try:
        relation = plain.sql(sql)
        return pa.table({}) if relation is None else relation.to_arrow_table()
    except duckdb.InterruptException:
        raise Capped(f"hit the cap of {cap_s} s") from None
    except duckdb.OutOfMemoryException:
        raise Capped(f"hit the cap of {CAP_MB} MB") from None
    finally:
        timer.cancel()


def _on_server(client: Http, memory: MemoryWatch, sql: str, cap_s: float) -> pa.Table:
    try:
        return client.query(sql, timeout_s=cap_s)
    except (OSError, http.client.HTTPException, pa.ArrowInvalid) as error:
        raise Capped(f"hit the cap of {CAP_MB} MB" if memory.capped else f"the reply broke off: {error!r}") from None


def same_rows(got: pa.Table, want: pa.Table) -> bool:
    """Whether the tables hold the same rows, in any order, floats to within rounding."""
    if got.schema.types != want.schema.types or got.num_rows != want.num_rows:
        return False
    floats = [pa.types.is_floating(kind) for kind in want.schema.types]
    # A float column that is equal as a set is a key. The others differ by rounding, so they must not decide the order.
    keys = [n for n, rounds in enumerate(floats) if not rounds or _equal_as_sets(got.column(n), want.column(n))]
    order = ", ".join(f"#{n + 1}" for n in [*keys, *(n for n in range(len(floats)) if n not in keys)])
    with contextlib.closing(plain_duckdb()) as sorter:
        got, want = (sorter.from_arrow(table).order(order).to_arrow_table() for table in (got, want))
    for ours, theirs, rounds in zip(got.columns, want.columns, floats, strict=True):
        if not (_close(ours, theirs) if rounds else ours.equals(theirs)):
            return False
    return True


def _equal_as_sets(ours: pa.ChunkedArray, theirs: pa.ChunkedArray) -> bool:
    return np.array_equal(np.unique(ours.to_numpy()), np.unique(theirs.to_numpy()), equal_nan=True)


def _close(ours: pa.ChunkedArray, theirs: pa.ChunkedArray) -> bool:
    got, want = ours.to_numpy(), theirs.to_numpy()
    sizes = np.abs(want[np.isfinite(want)])
    slack = 1e-5 * float(np.median(sizes)) if len(sizes) else 0.0
    return ours.is_null().equals(theirs.is_null()) and np.allclose(got, want, rtol=1e-5, atol=slack, equal_nan=True)
