"""Every case of tests/cases under route=auto, at its own size and with 100x the rows, beside plain DuckDB.

A warm request over HTTP, with its Arrow result read, may take 1.2 times DuckDB's time in process, plus 10 ms.
The first three requests after the tables were made are shown too: `auto` may put off loading a table until a query
has been repeated. The server has run the earlier cases.
To grow a case, the first two extents of each `range(...), range(...)` list are multiplied by 10, and a lone one
by 100. Its joins then grow up to 1,000 times, so each side has a cap on time and on memory.
"""

from __future__ import annotations

import contextlib
import http.client
import re
import statistics
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
import pyarrow as pa

from benchmarks.harness import Bench, Row, median_ms
from benchmarks.suites._server import Http, MemoryWatch, Refused, plain_duckdb, ran_on, stats_of
from einquery_server.cli.launch import LocalServer, local_server

CASES = Path(__file__).parents[2] / "tests" / "cases"
CAP_S = 10
SETUP_CAP_S = 60
CAP_MB = 6000
RANGE = r"range\((?:(\d+), )?(\d+)\)( \w+\(\w+\))"
CREATED = """
    SELECT 'VIEW', view_name FROM duckdb_views() WHERE NOT internal AND schema_name = 'main'
    UNION ALL SELECT 'TABLE', table_name FROM duckdb_tables() WHERE schema_name = 'main'
    UNION ALL SELECT 'MACRO', function_name FROM duckdb_functions() WHERE NOT internal
"""


class Capped(Exception):
    pass


@dataclass(frozen=True)
class Timing:
    answer: pa.Table
    early_ms: list[float]  # the cold run, then those that warmed it
    warm_ms: float


def run(bench: Bench) -> Iterator[Row]:
    for scale in (1,) if bench.quick else (1, 100):
        named = ((f"x{scale} {path.parent.name}/{path.stem}", path) for path in sorted(CASES.glob("*/*.sql")))
        pending, rows = [(work, path) for work, path in named if bench.wants(work)], []
        while pending:
            with local_server("--device", bench.device) as server:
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
    theirs, their_failure = None, ""
    try:
        theirs = _on_duckdb(setup, query)
    except (Capped, duckdb.Error) as error:
        their_failure = f"DuckDB: {str(error).splitlines()[0]}"
    try:
        ours = _on_server(server, setup, query)
    except (Capped, Refused) as error:
        note = "; ".join(filter(None, [f"einquery: {str(error).splitlines()[0]}", their_failure]))
        return Row(work, None, "ms", peer, floor=1 if theirs else None, note=note)

    note = f"on {ran_on(stats_of(ours.answer))}; first runs {', '.join(f'{ms:.1f}' for ms in ours.early_ms)}"
    if theirs is None:
        return Row(work, ours.warm_ms, "ms", peer, note=f"{note}; unchecked; {their_failure}")
    if not same_rows(ours.answer, theirs.answer):
        return Row(work, None, "ms", peer, floor=1, note=f"WRONG ANSWER {note}")
    note += f"; DuckDB cold {theirs.early_ms[0]:.1f}, warm {theirs.warm_ms:.1f}"
    return Row(work, ours.warm_ms, "ms", peer, 1.2 * theirs.warm_ms + 10, floor=1, note=note)


def _time(ask: Callable[[], pa.Table], warmups: int) -> Timing:
    early_ms = []
    for _ in range(1 + warmups):
        start = time.perf_counter()
        ask()
        early_ms.append((time.perf_counter() - start) * 1e3)
    last: deque[pa.Table] = deque(maxlen=1)
    warm_ms = median_ms(lambda: (last.clear(), last.append(ask())), repeats=7, budget_s=1, warmups=0)
    return Timing(last[0], early_ms, warm_ms)


def _on_duckdb(setup: str, query: str) -> Timing:
    with plain_duckdb(memory_limit=f"{CAP_MB}MB", temp_directory="") as plain:

        def capped(sql: str, cap_s: float) -> pa.Table:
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

        for statement in plain.extract_statements(setup):
            capped(statement.query, SETUP_CAP_S)
        return _time(lambda: capped(query, CAP_S), warmups=0)


def _on_server(server: LocalServer, setup: str, query: str) -> Timing:
    client = Http(server)
    with MemoryWatch(server, CAP_MB, every_s=0.05) as memory:
        try:
            for kind, name in client.query_json(CREATED)["rows"]:
                client.query(f'DROP {kind} "{name}"')
            for statement in duckdb.extract_statements(setup):
                client.query(statement.query, timeout_s=SETUP_CAP_S)
            return _time(lambda: client.query(query, timeout_s=CAP_S), warmups=2)
        except (OSError, http.client.HTTPException, pa.ArrowInvalid) as error:
            raise Capped(
                f"hit the cap of {CAP_MB} MB" if memory.capped else f"the reply broke off: {error!r}"
            ) from None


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
