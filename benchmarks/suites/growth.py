"""A write and then a query, beside the same two statements on DuckDB, on a table of vectors and on a cube.

Times are at the Python client, with default options and new rows and probes in each round. The tables start resident.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

import einquery
from benchmarks.harness import Bench, Row
from benchmarks.suites._server import plain_duckdb, ran_on
from einquery_server.cli.launch import local_server

ROUNDS, WARMUPS = 5, 2
INSERTED = 1000
_CHUNK = 20_000

Write = pa.Table | str  # rows to append, or a statement


class Sides:
    """One table, in the server and in plain DuckDB."""

    def __init__(self, db: einquery.Client, name: str, rows: pa.Table, upload: Callable[[], object]) -> None:
        self._db, self._name, self._duck = db, name, plain_duckdb()
        with ThreadPoolExecutor() as threads:
            uploaded = threads.submit(upload)
            self._duck.from_arrow(rows.to_reader(_CHUNK)).create(name)
        uploaded.result()

    def compare(
        self,
        work: str,
        write: Callable[[], Write],
        sql: str,
        params: Callable[[], list] = list,
        floor: float | None = None,
    ) -> Row:
        """The last column of the answer is a float, and the others are keys."""
        ours, theirs, writing, loads = [], [], [], 0
        for number in range(WARMUPS + ROUNDS):
            rows, values, started = write(), params(), time.perf_counter()
            self._db.sql(rows) if isinstance(rows, str) else self._db.upload(self._name, rows, mode="append")
            written = time.perf_counter()
            got = (result := self._db.sql(sql, values)).to_arrow()
            answered = time.perf_counter()
            self._duck.execute(rows) if isinstance(rows, str) else self._duck.from_arrow(rows).insert_into(self._name)
            want = self._duck.sql(sql, params=values).to_arrow_table()
            if number >= WARMUPS:
                theirs.append(time.perf_counter() - answered)
                ours.append(answered - started)
                writing.append(written - started)
                loads += any(step["device"] == "duckdb" and "axes" in step for step in result.stats["steps"])
            _check(got, want)
        figure, peer, write_ms = (1e3 * statistics.median(each) for each in (ours, theirs, writing))
        note = f"{ran_on(result.stats)}; the write takes {write_ms:.1f} ms; {loads} whole loads"
        return Row(work, figure, "ms", "DuckDB", peer, floor, floor and 15, note)


def run(bench: Bench) -> Iterator[Row]:
    with local_server("--device", bench.device) as server, einquery.connect(server.flight_url, progress=False) as db:
        for work, name in (_vectors, "vectors"), (_cube, "cube"):
            if bench.wants(name):
                yield from work(bench, db)


def _vectors(bench: Bench, db: einquery.Client) -> Iterator[Row]:
    (count, length), random = (1_000_000, 384) if bench.on_gpu else (200_000, 128), np.random.default_rng(0)

    def documents(first: int, size: int, random: np.random.Generator) -> pa.Table:
        ids, cells = pa.array(np.arange(first, first + size)), random.random(size * length, np.float32) - 0.5
        categories = pa.array(["news", "blog", "paper", "book"]).take(random.integers(4, size=size))
        vectors = pa.FixedSizeListArray.from_arrays(cells, length)
        return pa.table({"id": ids, "title": ids.cast(pa.string()), "category": categories, "emb": vectors})

    def probe() -> list:
        return [(random.random(length, np.float32) - 0.5).tolist(), "news"]

    with ThreadPoolExecutor() as threads:
        starts = range(0, count, _CHUNK)
        rows = pa.concat_tables(threads.map(documents, starts, [_CHUNK] * len(starts), random.spawn(len(starts))))
    sql = f"""SELECT id, title, array_cosine_similarity(emb, $1::FLOAT[{length}]) AS score FROM docs
        WHERE category = $2 ORDER BY score DESC LIMIT 10"""
    sides = Sides(db, "docs", rows, lambda: (db.upload("docs", rows), db.sql(sql, probe(), route="always")))
    firsts, size = iter(range(count, 2 * count, INSERTED)), f"{count:,} x {length}"
    yield sides.compare(
        f"vectors, {size}: insert {INSERTED:,} rows, then search",
        *(lambda: documents(next(firsts), INSERTED, random), sql, probe),
        floor=3 if bench.on_gpu else None,
    )
    yield sides.compare(
        f"vectors, {size}: delete a row, then search",
        *(lambda: f"DELETE FROM docs WHERE id = {random.integers(count)}", sql, probe),
    )


def _cube(bench: Bench, db: einquery.Client) -> Iterator[Row]:
    (days, *plane), random = (365, 360, 720) if bench.on_gpu else (365, 90, 180), np.random.default_rng(0)
    lat, lon = (pa.array(each.ravel()) for each in np.indices(plane))

    def day(number: int, cells: np.ndarray) -> pa.Table:
        return pa.table({"day": np.full(cells.size, number), "lat": lat, "lon": lon, "v": cells.ravel()})

    cube, later = random.random((days, *plane), np.float32), iter(range(days, 2 * days))
    rows = pa.concat_tables(map(day, range(days), cube))
    sides = Sides(db, "cube", rows, lambda: db.upload("cube", cube, dims=("day", "lat", "lon")))
    size, means = " x ".join(map(str, cube.shape)), "SELECT lat, lon, avg(v) FROM cube GROUP BY lat, lon"

    def next_day() -> pa.Table:
        return day(next(later), random.random(plane, np.float32))

    def one_cell() -> str:
        return f"UPDATE cube SET v = 0.5 WHERE day = {random.integers(days)} AND lat = 7 AND lon = 9"

    floor = 3 if bench.on_gpu else None
    yield sides.compare(f"cube, {size}: append a day, then take the mean over days", next_day, means, floor=floor)
    yield sides.compare(f"cube, {size}: update a cell, then take the mean over days", one_cell, means)


def _check(got: pa.Table, want: pa.Table) -> None:
    """DuckDB scores FLOAT vectors in FLOAT."""
    keys = want.column_names[:-1]
    got, want = (table.sort_by([(key, "ascending") for key in keys]) for table in (got, want))
    assert all(got[key].equals(want[key]) for key in keys)
    np.testing.assert_allclose(got.columns[-1], want.columns[-1], rtol=1e-5)
