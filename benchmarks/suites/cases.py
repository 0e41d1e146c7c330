"""`auto` beside the quicker of `always` and `never`, over the cases of tests/cases, at their size and 30 times it.

Times are at the Python client, and `auto`'s start at its third run. It goes first, so that it has learnt nothing from
the other two. A case with a result of 1 MB or more is left out: sending that takes as long on either route.
"""

from __future__ import annotations

import contextlib
import itertools
import json
import re
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa

import einquery
from benchmarks.harness import Bench, Row, median_ms
from benchmarks.suites._server import plain_duckdb, ran_on
from einquery_server.cli.launch import local_server

CASES = Path(__file__).parents[2] / "tests" / "cases"
CAP_S = 3
LARGE_BYTES = 1_000_000
RANGE = r"range\((?:(\d+), )?(\d+)\)( \w+\(\w+\))"
CREATED = """
    SELECT 'VIEW' AS kind, view_name AS name FROM duckdb_views() WHERE NOT internal AND schema_name = 'main'
    UNION ALL SELECT 'TABLE', table_name FROM duckdb_tables() WHERE schema_name = 'main'
    UNION ALL SELECT 'MACRO', function_name FROM duckdb_functions() WHERE NOT internal
"""
PEER = "the quicker route"


def run(bench: Bench) -> Iterator[Row]:
    for scale in (1,) if bench.quick else (1, 30):
        rows = []
        with local_server("--device", bench.device) as server, einquery.connect(server.flight_url) as db:
            for path in sorted(CASES.glob("*/*.sql")):
                if bench.wants(work := f"x{scale} {path.parent.name}/{path.stem}"):
                    setup, query = path.read_text().split("\n-- query\n")
                    rows.append(_compare(db, work, grown(setup) if scale > 1 else setup, query))
                    yield rows[-1]
        if timed := [row for row in rows if row.ratio]:
            ours, best = (statistics.geometric_mean(side) for side in zip(*map(_times, timed), strict=True))
            note = f"{len(timed)} of {len(rows)} cases"
            yield Row(f"x{scale}: geometric mean", ours, "ms", PEER, best, floor=1 / 1.2, note=note)
            worst = min(timed, key=lambda row: row.ratio)
            yield Row(f"x{scale}: the worst", worst.figure, "ms", PEER, worst.peer_figure, aim=1 / 1.5, note=worst.work)


def grown(setup: str) -> str:
    """The same tables with 30 times the rows."""

    def grow_list(ranges: re.Match[str]) -> str:
        factors = iter([30] if len(re.findall(RANGE, ranges[0])) == 1 else [6, 5])

        def grow(one: re.Match[str]) -> str:
            start = int(one[1] or 0)
            return f"range({start}, {start + (int(one[2]) - start) * next(factors, 1)}){one[3]}"

        return re.sub(RANGE, grow, ranges[0])

    return re.sub(rf"{RANGE}(?:,\s+{RANGE})*", grow_list, setup)


def _times(row: Row) -> tuple[float | None, float | None]:
    return row.figure, row.peer_figure


def _compare(db: einquery.Client, work: str, setup: str, query: str) -> Row:
    lists = re.search(r"^-- params: (.*)", setup, re.MULTILINE)
    choices = json.loads(lists[1]) if lists else [None]

    def time_route(route: str, warmups: int, cap_s: float) -> tuple[float, einquery.Result]:
        turns = itertools.cycle(choices)

        def ask(params: object) -> einquery.Result:
            return db.sql(query.partition("\n-- same as")[0], params, route=route, timeout_s=cap_s)

        start = time.perf_counter()
        result = ask(choices[0])
        if result.to_arrow().nbytes >= LARGE_BYTES:
            raise einquery.Error("its result is large")
        slow = route == "never" and time.perf_counter() - start > 0.1
        return median_ms(lambda: ask(next(turns)).to_arrow(), 11, 0.15, 0 if slow else warmups), ask(choices[0])

    try:
        for made in db.sql(CREATED).to_arrow().to_pylist():
            db.sql(f'DROP {made["kind"]} IF EXISTS "{made["name"]}"')
        db.sql(setup, timeout_s=2 * CAP_S)
        auto, answer = time_route("auto", 1, CAP_S)
        times = {"always": time_route("always", 2, CAP_S)}
    except einquery.Error as error:
        return Row(work, None, "ms", PEER, note=f"left out: {error.message.splitlines()[0][:80]}")
    with contextlib.suppress(einquery.Error):  # one that runs out of this much time is not the quicker
        times["never"] = time_route("never", 2, 0.2 + 3 * times["always"][0] / 1e3)
    if not all(same_rows(answer.to_arrow(), other.to_arrow()) for _, other in times.values()):
        return Row(work, None, "ms", PEER, floor=1, note="WRONG ANSWER")
    note = ", ".join(f"{route} {ms:.2f}" for route, (ms, _) in times.items())
    return Row(work, auto, "ms", PEER, min(ms for ms, _ in times.values()), note=f"on {ran_on(answer.stats)}; {note}")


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
