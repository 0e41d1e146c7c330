"""Recursive CTEs and a session's table, with new values on each call, beside PyTorch in process."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

import einquery
from benchmarks.harness import Bench, Row, Skip, median_ms
from benchmarks.suites._server import ran_on
from einquery_server.cli.launch import local_server

POWERS = """
WITH RECURSIVE x(step, k, v) AS (
    SELECT 0, k, v + $1 FROM start
    UNION ALL SELECT step + 1, i, SUM(m.v * x.v) FROM x JOIN m USING (k) WHERE step < {rounds} GROUP BY step, i)
SELECT k, v FROM x WHERE step = {rounds}"""
PAGERANK = """
WITH RECURSIVE degree AS (SELECT src, count(*) AS links FROM edges GROUP BY src), ranks(step, id, rank) AS (
    SELECT 0, id, $1::DOUBLE FROM nodes
    UNION ALL SELECT step + 1, dst, 0.15 + 0.85 * SUM(rank / links)
    FROM ranks JOIN edges ON src = id JOIN degree USING (src) WHERE step < 20 GROUP BY step, dst)
SELECT id, rank AS v FROM ranks WHERE step = 20 ORDER BY rank DESC, id LIMIT 10"""
DIFFUSION = """
WITH RECURSIVE heat(step, y, x, v) AS (
    SELECT 0, y, x, v * $1 FROM plate
    UNION ALL SELECT c.step + 1, c.y, c.x, c.v + 0.2 * (n.v + s.v + e.v + w.v - 4 * c.v)
    FROM heat c
    JOIN heat n ON n.y = (c.y + 1) % {side} AND n.x = c.x
    JOIN heat s ON s.y = (c.y + {side} - 1) % {side} AND s.x = c.x
    JOIN heat e ON e.y = c.y AND e.x = (c.x + 1) % {side}
    JOIN heat w ON w.y = c.y AND w.x = (c.x + {side} - 1) % {side}
    WHERE c.step < {rounds})
SELECT y, x, v FROM heat WHERE step = {rounds}"""
PRODUCT = (
    "CREATE OR REPLACE TEMP TABLE c AS SELECT i, j, $1 * SUM(a.v * b.v) AS v FROM a JOIN b USING (k) GROUP BY i, j"
)
RANDOM = np.random.default_rng(0)


def run(bench: Bench) -> Iterator[Row]:
    if (torch := bench.torch()) is None:
        raise Skip("needs PyTorch as the peer")
    with local_server("--device", bench.device) as server, einquery.connect(server.flight_url, progress=False) as db:
        race = _Race(bench, db, torch)
        rounds, side = (1000, 2048) if bench.on_gpu else (100, 512)
        if bench.wants(work := f"{rounds:,} rounds of a {side}^2 matrix times a vector"):
            yield race.powers(work, rounds, side)
        if bench.wants(work := f"{rounds:,} diffusion steps on {side // 2}^2"):
            yield race.diffusion(work, rounds, side // 2)
        if bench.wants(work := f"storing a {2 * side}^3 product as a session table"):
            yield race.product(work, 2 * side)
        if bench.wants(work := f"20 rounds of PageRank over {side**2 * 4 >> 20}M edges"):
            yield race.pagerank(work, side**2 // 4)


class _Race:
    def __init__(self, bench: Bench, db: einquery.Client, torch: Any) -> None:
        self._bench, self._db, self._torch = bench, db, torch
        self._starts = (1 + n / 64 for n in itertools.count())

    def powers(self, work: str, rounds: int, side: int) -> Row:
        matrix, vector = self._torch.linalg.qr(self._tensor(RANDOM.normal(size=(side, side))))[0], RANDOM.random(side)
        self._db.upload("m", matrix.cpu().numpy(), dims=("i", "k"))
        self._db.upload("start", vector, dims=("k",))
        first, matrix = self._tensor(vector), matrix.contiguous()

        def peer(start: float) -> Any:
            x = first + start
            for _ in range(rounds):
                x = matrix @ x
            return x

        return self._loop(work, POWERS.format(rounds=rounds), peer, 0.7, 2)

    def pagerank(self, work: str, nodes: int) -> Row:
        """A node with no link in has no row, so each round must also work out which rows it has."""
        torch, edges = self._torch, 16 * nodes
        src, dst = RANDOM.integers(nodes, size=edges), (nodes * RANDOM.random(edges) ** 2).astype(np.int64)
        self._db.upload("edges", pa.table({"src": src.astype(np.int32), "dst": dst.astype(np.int32)}))
        self._db.upload("nodes", pa.table({"id": np.arange(nodes, dtype=np.int32)}))
        shares = self._tensor(1 / np.bincount(src, minlength=nodes)[src])
        matrix = torch.sparse_coo_tensor(self._tensor(np.stack([dst, src])), shares, (nodes, nodes)).coalesce()
        matrix = matrix.to_sparse_csr()

        def peer(start: float) -> Any:
            ranks = torch.full((nodes,), start, dtype=torch.float64, device=self._bench.device)
            for _ in range(20):
                flow = matrix @ ranks
                ranks = torch.where(flow > 0, 0.15 + 0.85 * flow, 0)
            return ranks.topk(10).values

        return self._loop(work, PAGERANK, peer, 0.3, 1)

    def diffusion(self, work: str, rounds: int, side: int) -> Row:
        self._db.upload("plate", plate := RANDOM.random((side, side)), dims=("y", "x"))
        first = self._tensor(plate)

        def peer(start: float) -> Any:
            v = first * start
            for _ in range(rounds):
                v = v + 0.2 * (v.roll(-1, 0) + v.roll(1, 0) + v.roll(-1, 1) + v.roll(1, 1) - 4 * v)
            return v

        return self._loop(work, DIFFUSION.format(rounds=rounds, side=side), peer, 1, 4)

    def product(self, work: str, side: int) -> Row:
        a, b = RANDOM.random((2, side, side))
        self._db.upload("a", a, dims=("i", "k"))
        self._db.upload("b", b, dims=("k", "j"))
        left, right = self._tensor(a), self._tensor(b)
        with self._db.session() as session:
            ours = median_ms(lambda: session.sql(PRODUCT, [next(self._starts)]).to_arrow(), warmups=4)
            note = ran_on(session.sql(PRODUCT, [3.0]).stats)
            sums = session.sql("SELECT i, SUM(v) AS v FROM c GROUP BY i ORDER BY i").to_arrow()["v"].to_numpy()
        np.testing.assert_allclose(sums, 3 * a @ b.sum(1), rtol=1e-10)
        return self._row(work, ours, median_ms(lambda: (left @ right)[0, 0].item()), 0.3, 0.7, note)

    def _loop(self, work: str, sql: str, peer: Callable[[float], Any], floor: float, aim: float) -> Row:
        first = median_ms(lambda: self._db.sql(sql, [0.5]).to_numpy(), repeats=1, warmups=0)
        ours = median_ms(lambda: self._db.sql(sql, [next(self._starts)]).to_numpy(), warmups=4)
        result = self._db.sql(sql, [start := next(self._starts)])
        np.testing.assert_allclose(result.to_arrow()["v"], peer(start).cpu().numpy().ravel(), rtol=1e-9, atol=1e-9)
        theirs = median_ms(lambda: peer(next(self._starts)).cpu(), repeats=7)
        loop = next((step for step in result.stats["steps"] if step["op"] == "loop"), {"elapsed_ms": 0, "body": ()})
        note = f"{ran_on(result.stats)}; {loop['elapsed_ms']:.1f} ms in rounds of {len(loop['body'])} steps"
        return self._row(work, ours, theirs, floor, aim, f"{note}; the first call took {first:,.0f} ms")

    def _row(self, work: str, ours: float, theirs: float, floor: float, aim: float, note: str) -> Row:
        targets = (floor, aim) if self._bench.on_gpu else (None, None)
        return Row(work, ours, "ms", "PyTorch", theirs, *targets, note)

    def _tensor(self, array: np.ndarray) -> Any:
        return self._torch.from_numpy(array).to(self._bench.device)
