"""16-bit, float32 and int8 products and attention on tensor cores, with packing and splitting in the time."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Row
from benchmarks.suites._gpu import Card
from einquery_kernels.ops.attention import attention
from einquery_kernels.ops.contract import contract
from einquery_kernels.ops.contract.contraction import Contraction

ROWS_BY_ROWS, ROWS_BY_COLUMNS = "ik,kj->ij", "ik,jk->ij"
HALF_ERRORS = {"bfloat16": 2.5e-3, "float16": 3e-4}  # a little over what rounding the result costs


def run(bench: Bench) -> Iterator[Row]:
    card = Card(bench)
    for size in (4096,) if bench.quick else (4096, 8192):
        square = (size, size)
        for dtype in HALF_ERRORS:
            if bench.wants(work := f"{dtype} {size}^3"):
                yield _half(card, work, ROWS_BY_ROWS, square, square, dtype, 0.9, 1.02)
        if bench.wants(work := f"float32 {size}^3"):
            yield from _float32(card, work, size)
        for equation, note in ((ROWS_BY_ROWS, "row-major"), (ROWS_BY_COLUMNS, "column-major")):
            if bench.wants(work := f"int8 {size}^3, {note} B"):
                yield _int8(card, work, equation, size)
    square, batched = (4096, 4096), (32, 1024, 1024)
    for equation, a_shape, b_shape in [
        (ROWS_BY_COLUMNS, square, square),
        ("ki,kj->ij", square, square),
        ("ki,jk->ij", square, square),
        ("bik,bkj->bij", batched, batched),
        ("apbq,npq->abn", (128, 64, 128, 64), (256, 64, 64)),
        (ROWS_BY_ROWS, (4093, 4099), (4099, 4091)),
    ]:
        if not bench.quick and bench.wants(work := f"bfloat16 {equation} {'x'.join(map(str, a_shape))}"):
            yield _half(card, work, equation, a_shape, b_shape, "bfloat16")
    for precision in ("float32", "bfloat16"):
        if bench.wants(work := f"float64 4096^3 at precision {precision}"):
            yield _lowered(card, work, precision)
    for shape in ((1, 65536, 64), (16, 8192, 128)):
        if bench.wants(work := "bfloat16 causal attention, {} heads of {} tokens of {}".format(*shape)):
            yield _attention(card, work, shape)


def _half(
    card: Card,
    work: str,
    equation: str,
    a_shape: tuple[int, ...],
    b_shape: tuple[int, ...],
    dtype: str,
    floor: float | None = None,
    aim: float | None = None,
) -> Row:
    a, b = card.random(a_shape, dtype), card.random(b_shape, dtype)
    contraction = card.contraction(equation, a, b)
    _check(card, work, contraction, card.torch.einsum(equation, a.double(), b.double()), HALF_ERRORS[dtype])
    row = _race(card, work, contraction, lambda: card.torch.einsum(equation, a, b))
    return dataclasses.replace(row, floor=floor, aim=aim)


def _float32(card: Card, work: str, size: int) -> Iterator[Row]:
    for data, draw in (("all-positive", card.torch.rand), ("normal", card.torch.randn)):
        a, b = draw((2, size, size), dtype=card.torch.float64, device="cuda").float()
        contraction, reference = card.contraction(ROWS_BY_ROWS, a, b), a.double() @ b.double()
        error = _check(card, work, contraction, reference, 1e-5)
        yield Row(f"{work}, {data} data", error, "error", "cuBLAS", card.error(a @ b, reference), floor=0.5)
    row = _race(card, work, contraction, lambda: a @ b)
    yield dataclasses.replace(row, peer="cuBLAS, TF32 off", floor=2, aim=3.5)


def _int8(card: Card, work: str, equation: str, size: int) -> Row:
    a, b = card.torch.randint(-128, 128, (2, size, size), dtype=card.torch.int8, device="cuda")
    contraction, right = card.contraction(equation, a, b, np.int64), b if equation == ROWS_BY_ROWS else b.T
    _check(card, work, contraction, a.double() @ right.double(), 0)
    row = _race(card, work, contraction, lambda: card.torch._int_mm(a, right))
    note = f"{row.note}; our result is int64, and the peer's int32"
    return dataclasses.replace(row, unit="TOP/s", peer="torch._int_mm", floor=1, aim=1.5, note=note)


def _lowered(card: Card, work: str, precision: Any) -> Row:
    a, b = card.random((2, 4096, 4096), "float64")
    contraction = dataclasses.replace(card.contraction(ROWS_BY_ROWS, a, b), precision=precision)
    _check(card, work, contraction, a @ b, 1e-6 if precision == "float32" else 4e-3)
    return dataclasses.replace(_race(card, work, contraction, lambda: a @ b), peer="cuBLAS in float64")


def _check(card: Card, work: str, contraction: Contraction, reference: Any, allowed: float) -> float:
    error = card.error(card.tensor(contract(card.backend, contraction).view), reference)
    if not error <= allowed:
        raise AssertionError(f"{work}: the error is {error:.2g}, and at most {allowed:.2g} is allowed")
    return error


def _race(card: Card, work: str, contraction: Contraction, peer: Callable[[], object]) -> Row:
    indices, shape = contraction.a_indices + contraction.b_indices, contraction.a.shape + contraction.b.shape
    operations = 2e-12 * math.prod(dict(zip(indices, shape, strict=True)).values())
    ours, theirs = card.race(lambda: contract(card.backend, contraction), peer, rounds=7, repeats=5)
    kernel = contract(card.backend, contraction).kernel
    return Row(work, operations / ours, "TFLOP/s", "cuBLAS", operations / theirs, note=kernel)


def _attention(card: Card, work: str, shape: tuple[int, int, int]) -> Row:
    (heads, tokens, width), torch = shape, card.torch
    q, k, v = card.random((3, *shape), "bfloat16")
    arguments = (card.view(q), card.view(k), card.view(v), width**-0.5, np.arange(tokens) + 1)
    view, kernel = attention(card.backend, *arguments, "bfloat16")
    rows, positions = torch.arange(0, tokens, 61, device="cuda"), torch.arange(tokens, device="cuda")
    scores = (q[:, rows].double() @ k.double().mT * width**-0.5).masked_fill(positions > rows[:, None], -math.inf)
    if not (error := card.error(card.tensor(view)[:, rows], scores.softmax(-1) @ v.double())) < 3e-3:
        raise AssertionError(f"{work}: the error is {error:.2g}")
    with card.backend.submit(optimistic=True) as submission:  # as in a warm run, flags are read at the end
        ours, theirs = card.race(
            lambda: attention(card.backend, *arguments, "bfloat16"),
            lambda: torch.nn.functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True),
            rounds=8,
            repeats=9,
        )
        if submission.finish([]).refused:
            raise AssertionError(f"{work}: {kernel} refused the data")
    operations = 2e-12 * heads * tokens**2 * width
    return Row(work, operations / ours, "TFLOP/s", "scaled_dot_product_attention", operations / theirs, 0.85, 1, kernel)
