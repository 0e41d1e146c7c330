"""Top-k, float64 attention and distances, beside PyTorch"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Row
from benchmarks.suites._gpu import Card
from einquery_kernels.backend import Computed
from einquery_kernels.formula import Op, formula_of
from einquery_kernels.ops.attention import attention
from einquery_kernels.ops.reduce import reduce
from einquery_kernels.ops.top_k import top_k

TOP_K = [(1000, 10**6, 10), (1, 2**28, 10), (1000, 10**6, 100), (10**6, 256, 5)]
TOP_K += [(1000, 10**4, 1000), (1, 2**24, 10**4), (100, 10**5, 5000)]


def run(bench: Bench) -> Iterator[Row]:
    card = Card(bench)
    for rows, length, k in TOP_K:
        if bench.wants(work := f"top {k:,} of {rows:,} x {length:,}, float32"):
            yield _top_k(card, work, card.random((rows, length), "float32"), k)
    for heads, tokens in ((1, 4096), (12, 512), (1, 16384)):
        if bench.wants(work := f"causal attention, {heads} x {tokens:,} tokens of 64, float64"):
            yield _attention(card, work, heads, tokens)
    for dtype in ("float64", "float32"):
        if bench.wants(work := f"squared distances, 1,000 x 100,000 of 128, {dtype}"):
            yield _distances(card, work, card.random((1000, 128), dtype), card.random((100_000, 128), dtype))


def _top_k(card: Card, work: str, x: Any, k: int) -> Row:
    view = card.view(x)
    chosen = card.tensor(top_k(card.backend, view, k, True).view)
    if not x.gather(1, chosen).equal(x.topk(k).values):
        raise AssertionError(f"{work} chose the wrong cells")
    return _row(card, work, lambda: top_k(card.backend, view, k, True), "torch.topk", lambda: x.topk(k))


def _attention(card: Card, work: str, heads: int, tokens: int) -> Row:
    q, k, v = (card.random((heads, tokens, 64), "float64") for _ in range(3))
    views, limits = [card.view(tensor) for tensor in (q, k, v)], np.arange(tokens) + 1

    def ours() -> Computed:
        return attention(card.backend, *views, 0.125, limits)

    def peer() -> Any:
        return card.torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)

    _check(card, work, ours(), peer(), 1e-13)
    return _row(card, work, ours, "PyTorch's attention", peer)


def _distances(card: Card, work: str, a: Any, b: Any) -> Row:
    shape = (len(a), *b.shape)
    views = [card.view(a[:, None].expand(shape)), card.view(b.expand(shape))]
    difference: Any = (Op.SUB, "0", "1")
    formula = formula_of((Op.POW, difference if a.element_size() == 8 else (Op.TO_FLOAT32, difference), 2))

    def ours() -> Computed:
        return reduce(card.backend, "sum", formula, views, 2)

    _check(card, work, ours(), card.torch.cdist(a.double(), b.double()) ** 2, 1e-13 if a.element_size() == 8 else 1e-7)
    return _row(card, work, ours, "torch.cdist, by GEMM", lambda: card.torch.cdist(a, b))


def _check(card: Card, work: str, result: Computed, expected: Any, tolerance: float) -> None:
    if not (error := card.error(card.tensor(result.view), expected)) <= tolerance:
        raise AssertionError(f"{work} is off by {error:.2g}")


def _row(card: Card, work: str, ours: Callable[[], Computed], peer: str, theirs: Callable[[], Any]) -> Row:
    times = card.race(ours, theirs, rounds=1)
    return Row(work, times[0] * 1e3, "ms", peer, times[1] * 1e3, note=ours().kernel)
