"""Pieces of models as SQL requests, timed at a client, beside DuckDB or PyTorch in this process.

Each request ends in a small result, which is checked against float64. The figure is the time over HTTP, into an Arrow
table. The note gives the time through the Python client, over Flight.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import ml_dtypes
import numpy as np

import einquery
from benchmarks.harness import Bench, Row, Skip, median_ms, once_ms
from benchmarks.suites._server import Http, kernel_steps, plain_duckdb
from einquery_server.cli.launch import local_server

ATTENTION = """
WITH score AS (SELECT i, j, SUM(q.v * k.v) / 8 AS s FROM q JOIN k ON k.d = q.d AND j <= i GROUP BY i, j),
peak AS (SELECT i, MAX(s) AS top FROM score GROUP BY i),
mixed AS (
    SELECT i, e, SUM(exp(s - top) * val.v) / SUM(exp(s - top)) AS v
    FROM score JOIN peak USING (i) JOIN val USING (j) GROUP BY i, e)
SELECT e, SUM(v * v) AS v FROM mixed GROUP BY e ORDER BY e
"""
CONVOLUTION = """
WITH maps AS (
    SELECT n, o, oy, ox, SUM(image.v * taps.v) AS v
    FROM range(56) a(oy), range(56) b(ox), taps JOIN image USING (c)
    WHERE y = oy + p - 1 AND x = ox + q - 1 GROUP BY ALL)
SELECT o, MAX(v) AS v FROM maps GROUP BY o ORDER BY o
"""
LAYER = """
WITH z AS (SELECT i, j, SUM(a.v * b.v) AS v FROM a JOIN b USING (k) GROUP BY i, j)
SELECT i, MAX(tanh(z.v + bias.v)) AS v FROM z JOIN bias USING (j) GROUP BY i ORDER BY i
"""
NEAREST = """
SELECT q, n, SUM(probe.v * item.v) AS score FROM probe JOIN item USING (d) GROUP BY q, n
QUALIFY row_number() OVER (PARTITION BY q ORDER BY score DESC, n) <= 10
"""


def run(bench: Bench) -> Iterator[Row]:
    bench.require_gpu()
    if (torch := bench.torch()) is None:
        raise Skip("needs PyTorch as the peer")
    torch.backends.cuda.matmul.allow_tf32 = False
    torch.manual_seed(0)
    with local_server("--device", bench.device) as server, einquery.connect(server.flight_url) as db:
        models = _Models(db, Http(server), torch, bench)
        for work in (models.attention, models.long_attention, models.convolution, models.layer, models.nearest):
            if bench.wants(work.__name__):
                yield work()
                for table in db.tables():
                    db.drop(table["name"])
                torch.cuda.empty_cache()


class _Models:
    def __init__(self, db: einquery.Client, http: Http, torch: ModuleType, bench: Bench) -> None:
        self.db, self.http, self.torch, self.bench = db, http, torch, bench

    def table(self, name: str, dtype: str = "float64", scale: float = 1, **extents: int) -> Any:
        tensor = self.torch.randn(*extents.values(), device=self.bench.device).mul(scale).to(getattr(self.torch, dtype))
        array = tensor.float().cpu().numpy().astype(ml_dtypes.bfloat16) if dtype == "bfloat16" else tensor.cpu().numpy()
        self.db.upload(name, array, dims=tuple(extents))
        return tensor

    def request(self, sql: str, **options: Any) -> tuple[einquery.Result, float, str]:
        """The result, the warm time, and what it was spent on."""
        flight_ms = median_ms(lambda: self.db.sql(sql, **options).to_arrow(), repeats=41, budget_s=0.5, warmups=3)
        ms = median_ms(lambda: self.http.query(sql, **options), repeats=41, budget_s=0.5, warmups=3)
        result = self.db.sql(sql, **options)
        steps = kernel_steps(result.stats)
        if {step["device"] for step in steps} != {self.bench.device}:
            raise AssertionError(f"it did not run on {self.bench.device}: {result.stats['declined']}")
        kernels = ", ".join(f"{step['kernel']} {step['elapsed_ms']:.2f}" for step in steps)
        return result, ms, f"over Flight {flight_ms:.2f}; {kernels}"

    def peer_ms(self, work: Callable[[], Any]) -> float:
        return median_ms(lambda: work().cpu(), repeats=41, budget_s=0.5, warmups=3)

    def attend(self, q: Any, k: Any, v: Any) -> np.ndarray:
        """The float64 answer, a few rows at a time."""
        torch, total = self.torch, 0
        q, k, v = q.double(), k.double(), v.double()
        for start in range(0, len(q), 4096):
            stop = start + 4096
            scores = q[start:stop] @ k[:stop].T / 8
            scores[:, start:].masked_fill_(torch.ones(4096, 4096, dtype=torch.bool, device=q.device).triu(1), -np.inf)
            total += (scores.softmax(1) @ v[:stop]).square().sum(0)
        return total.cpu().numpy()

    def attention(self) -> Row:
        tensors = self.table("q", i=4096, d=64), self.table("k", j=4096, d=64), self.table("val", j=4096, e=64)
        result, ms, note = self.request(ATTENTION)
        np.testing.assert_allclose(result.to_numpy(), self.attend(*tensors), rtol=1e-9)
        if self.bench.quick:
            return Row("causal attention, 4,096 tokens, DOUBLE", ms, "ms", note=note)
        with plain_duckdb() as plain:
            for name in ("q", "k", "val"):
                plain.from_arrow(self.db.sql(f"FROM {name}").to_arrow()).create(name)
            peer = once_ms(lambda: plain.sql(ATTENTION).fetchall())
        return Row("causal attention, 4,096 tokens, DOUBLE", ms, "ms", "DuckDB", peer, 500, 2500, note)

    def long_attention(self) -> Row:
        shapes = {"q": {"i": 65536, "d": 64}, "k": {"j": 65536, "d": 64}, "val": {"j": 65536, "e": 64}}
        tensors = [self.table(name, "bfloat16", **extents) for name, extents in shapes.items()]
        result, ms, note = self.request(ATTENTION, precision="bfloat16")
        np.testing.assert_allclose(result.to_numpy(), self.attend(*tensors), rtol=1e-2)
        steps = result.stats["steps"]
        made = sum(np.prod(step["shape"]) * np.dtype(step["dtype"]).itemsize for step in steps if "shape" in step)
        held = (made + self.db.devices()[0]["memory_used"]) / 1e6
        if held > 1000:
            raise AssertionError(f"it takes {held:.0f} MB")
        fused = self.torch.nn.functional.scaled_dot_product_attention
        peer = self.peer_ms(lambda: fused(*(t[None, None] for t in tensors), is_causal=True).float().square().sum(2))
        return Row(
            "causal attention, 65,536 tokens, bfloat16", ms, "ms", "PyTorch", peer, 0.4, 0.9, f"{held:.0f} MB; {note}"
        )

    def convolution(self) -> Row:
        image, taps = self.table("image", n=64, c=128, y=56, x=56), self.table("taps", o=128, c=128, p=3, q=3)
        result, ms, note = self.request(CONVOLUTION)

        def peer() -> Any:
            return self.torch.nn.functional.conv2d(image, taps, padding=1).amax((0, 2, 3))

        np.testing.assert_allclose(result.to_numpy(), peer().cpu().numpy(), rtol=1e-9)
        return Row("3x3 convolution, 64x128x56x56, DOUBLE", ms, "ms", "PyTorch", self.peer_ms(peer), 0.6, 1, note)

    def layer(self) -> Row:
        a, b = self.table("a", scale=2e-3, i=8192, k=8192), self.table("b", k=8192, j=8192)
        bias = self.table("bias", scale=0.1, j=8192)
        result, ms, note = self.request(LAYER)

        def peer() -> Any:
            return self.torch.addmm(bias, a, b).tanh().amax(1)

        np.testing.assert_allclose(result.to_numpy(), peer().cpu().numpy(), rtol=1e-9)
        return Row("8192^3 DOUBLE, bias, tanh, row maximum", ms, "ms", "PyTorch", self.peer_ms(peer), 0.7, 1, note)

    def nearest(self) -> Row:
        probe, item = self.table("probe", "float32", q=1000, d=128), self.table("item", "float32", n=1_000_000, d=128)
        result, ms, note = self.request(NEAREST, precision="float32")
        found = result.to_arrow().sort_by([("q", "ascending"), ("score", "descending")])
        scores = probe.double() @ item.double().T
        chosen = scores.gather(1, self.torch.tensor(found["n"].to_numpy().reshape(-1, 10), device=scores.device))
        for ours in (found["score"].to_numpy().reshape(-1, 10), chosen.cpu().numpy()):
            np.testing.assert_allclose(ours, scores.topk(10).values.cpu().numpy(), rtol=1e-5)
        del scores
        peer = self.peer_ms(lambda: (probe @ item.T).topk(10).indices)
        return Row("10 nearest of 1M x 128 for 1,000, float32", ms, "ms", "PyTorch", peer, 0.7, 1.5, note)
