"""Percentiles, peaks, windows and histograms of a loaded daily record, and the median kernel beside PyTorch.

Queries are timed at the Python client, as far as an xarray object, with default options. The record is a session's
temporary table, which is far quicker to upload than a stored one.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import einquery
from benchmarks.harness import Bench, Row, median_ms, once_ms
from benchmarks.suites._gpu import Card
from benchmarks.suites._server import ran_on
from einquery_kernels.ops.nth_least import nth_least
from einquery_server.cli.launch import local_server

PERCENTILE = "SELECT lat, lon, quantile_cont(t, 0.9) AS t FROM sst {} GROUP BY lat, lon"
ALONG = "OVER (PARTITION BY lat, lon ORDER BY time"
# Each has an oracle that takes one latitude's (time, lon) cells.
OTHERS: dict[str, tuple[str, Callable[[np.ndarray], Any]]] = {
    "the day of each cell's peak": (
        "SELECT lat, lon, arg_max(time::DATE - DATE '2001-01-01', t) AS t FROM sst GROUP BY ALL",
        lambda cells: cells.argmax(0),
    ),
    "each cell's warmest 90 days": (
        f"SELECT lat, lon, max(s) AS t FROM (SELECT *, sum(t) {ALONG} ROWS 89 PRECEDING) AS s FROM sst) GROUP BY ALL",
        lambda cells: np.lib.stride_tricks.sliding_window_view(cells, 90, 0).sum(-1, np.float64).max(0),
    ),
    "a histogram for each latitude": (
        "SELECT lat, floor(t)::INTEGER AS bin, count(*) AS t FROM sst GROUP BY ALL",
        lambda cells: np.unique(np.floor(cells), return_counts=True)[1],
    ),
    "the median of each latitude": ("SELECT lat, median(t) AS t FROM sst GROUP BY lat", np.median),
}
MEDIANS = {"over time, of 1460 x 360 x 720": ((1460, 259_200), 0), "of 259,200 rows of 1,460": ((259_200, 1460), 1)}
MEDIANS |= {"of 1,460 rows of 259,200": ((1460, 259_200), 1)}


def run(bench: Bench) -> Iterator[Row]:
    if bench.on_gpu and bench.torch():
        card = Card(bench)
        for name, (shape, along) in MEDIANS.items():
            if bench.wants(work := f"the median kernel alone, {name}"):
                yield _median(card, work, card.random(shape, "float32") * 6 + 288, along)
    if any(map(bench.wants, ["a 90th percentile of each cell", *OTHERS])):
        yield from _queries(bench)


def _median(card: Card, work: str, cells: Any, along: int) -> Row:
    rows = cells.movedim(along, -1)
    ranks = card.torch.tensor((rows.shape[-1] - 1) // 2, device="cuda").expand(len(rows))
    views = card.view(rows), card.view(ranks)
    view, kernel = nth_least(card.backend, *views)
    if not card.tensor(view)[:, 0].equal(cells.median(along).values.double()):
        raise AssertionError(f"{work} is wrong")
    ours, peer = card.race(lambda: nth_least(card.backend, *views), lambda: cells.median(along), rounds=2)
    return Row(work, ours * 1e3, "ms", "torch.median", peer * 1e3, floor=0.6, aim=1.5, note=kernel)


def _queries(bench: Bench) -> Iterator[Row]:
    import xarray

    random, shape = np.random.default_rng(0), (1460, 360, 720) if bench.on_gpu else (1460, 36, 72)
    cells = random.random(shape, np.float32)
    cells *= 4
    cells += (286 + 6 * np.sin(np.arange(shape[0], dtype=np.float32) / 58.1))[:, None, None]
    days = np.datetime64("2001-01-01", "ns") + np.arange(shape[0]) * np.timedelta64(1, "D")
    labels = {"time": days, "lat": 89.75 - np.arange(shape[1]) / 2, "lon": np.arange(shape[2]) / 2}
    record, targets = xarray.DataArray(cells, labels, name="t"), (50, 300) if bench.on_gpu else (None, None)
    with (
        local_server("--device", bench.device) as server,
        einquery.connect(server.flight_url, progress=False) as client,
        client.session() as db,
    ):
        db.upload("sst", record.to_dataset(), temporary=True)

        def timed(sql: str, params: Callable[[], Any] = lambda: None) -> tuple[float, str]:
            figure = median_ms(lambda: db.sql(sql, params()).to_xarray(), repeats=9, budget_s=1, warmups=3)
            return figure, f"on {ran_on(db.sql(sql, params()).stats)}"

        if bench.wants(work := "a 90th percentile of each cell"):
            answers = [db.sql(PERCENTILE.format("")).to_xarray()]
            peer = once_ms(lambda: answers.append(record.quantile(0.9, "time")))
            np.testing.assert_allclose(*answers, rtol=1e-6)
            figure, note = timed(PERCENTILE.format(""))
            yield Row(f"{work}, warm", figure, "ms", "xarray in memory", peer, *targets, note=note)

            def dates() -> list[Any]:
                return days[[random.integers(30), -1 - random.integers(30)]].astype("M8[us]").tolist()

            sql, (first, last) = PERCENTILE.format("WHERE time BETWEEN $1 AND $2"), dates()
            expected = record[:, 0].sel(time=slice(first, last)).quantile(0.9, "time")
            np.testing.assert_allclose(db.sql(sql, [first, last]).to_xarray()[0], expected, rtol=1e-6)
            figure, note = timed(sql, dates)
            yield Row(f"{work}, over a new range of dates", figure, "ms", "xarray in memory", peer, *targets, note=note)
        for work, (sql, oracle) in OTHERS.items():
            if bench.wants(work):
                first_latitude = np.atleast_1d(db.sql(sql).to_xarray(value="t")[0])
                np.testing.assert_allclose(first_latitude[first_latitude > -1], oracle(cells[:, 0]), rtol=1e-6)
                figure, note = timed(sql)
                yield Row(work, figure, "ms", note=note)
