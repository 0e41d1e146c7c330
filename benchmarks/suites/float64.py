"""float64 products on int8 tensor cores, beside cuBLAS and beside the native kernels.

The operands are converted on every call, unless a row says that their residues are kept.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Row
from benchmarks.suites._gpu import Card
from einquery_kernels.ops.contract import contract
from einquery_kernels.ops.contract.contraction import Contraction
from einquery_kernels.ops.contract.selection import Selector

EQUATION = "ik,kj->ij"
LARGE = {8192: (6, 1.15, 1.5), 16384: (2, 1.3, 1.7)}  # rounds, floor, aim
SMALL = (512, 1024, 2048, 3072, 4096)
SAMPLED = 48  # rows and columns whose error is measured


def run(bench: Bench) -> Iterator[Row]:
    card = Card(bench, tuning="on")
    for size in SMALL:
        if bench.wants(work := f"float64 {size}^3"):
            yield _beside_native(card, work, size)
    for size in (8192,) if bench.quick else LARGE:
        if bench.wants(work := f"float64 {size}^3"):
            yield from _beside_cublas(card, work, size)
    for data, draw in ("normal", card.torch.randn), ("all-positive", card.torch.rand):
        if bench.wants(work := f"float64 8192^3, {data} data"):
            yield _error(card, work, *draw((2, 8192, 8192), dtype=card.torch.float64, device="cuda"))


def _checked(card: Card, a: Any, b: Any) -> tuple[Contraction, str]:
    contraction = dataclasses.replace(card.contraction(EQUATION, a, b), tune=False)
    view, kernel = contract(card.backend, contraction)
    if not (error := card.error(card.tensor(view), a @ b)) < 1e-14:
        raise AssertionError(f"{kernel} is off by {error:.1e}")
    return contraction, kernel


def _beside_native(card: Card, work: str, size: int) -> Row:
    contraction, kernel = _checked(card, *card.random((2, size, size), "float64"))
    with card.backend.device as device:
        choice = device.part(Selector).choice(contraction)
    native = next(plan for plan in choice.plans if not plan.name.startswith("ozaki"))

    def by(name: str) -> None:
        choice.prefer([name])
        contract(card.backend, contraction)

    ours, theirs = card.race(partial(by, kernel), partial(by, native.name), 16, 9)
    teraflops = 2 * size**3 / 1e12
    return Row(work, teraflops / ours, "TFLOP/s", native.name, teraflops / theirs, 0.97, 1.15, kernel)


def _beside_cublas(card: Card, work: str, size: int) -> Iterator[Row]:
    (a, b), (rounds, *targets) = card.random((2, size, size), "float64"), LARGE[size]
    (contraction, kernel), teraflops = _checked(card, a, b), 2 * size**3 / 1e12
    for name, keep, wanted in (work, False, targets), (f"{work}, residues kept", True, (None, None)):
        work_on = partial(contract, card.backend, dataclasses.replace(contraction, keep=keep))
        ours, peer = card.race(work_on, lambda: a @ b, rounds)
        yield Row(name, teraflops / ours, "TFLOP/s", "cuBLAS", teraflops / peer, *wanted, note=kernel)


def _error(card: Card, work: str, a: Any, b: Any) -> Row:
    """The norm of the error over that of the result, in a corner, against a reference with 64 bits."""
    view, kernel = contract(card.backend, card.contraction(EQUATION, a, b))
    rows, columns = (x.cpu().numpy().astype(np.longdouble) for x in (a[:SAMPLED], b[:, :SAMPLED].T.contiguous()))
    reference = np.array([(row * columns).sum(axis=1) for row in rows])
    ours, peer = (
        float(np.linalg.norm(x[:SAMPLED, :SAMPLED].cpu().numpy() - reference) / np.linalg.norm(reference))
        for x in (card.tensor(view), a @ b)
    )
    return Row(work, ours, "error", "cuBLAS", peer, note=kernel)
