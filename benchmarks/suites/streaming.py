"""Reductions, row formulas and transposes of 1 GB, beside a device copy"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Row
from benchmarks.suites._gpu import Card
from einquery_kernels.backend import Computed
from einquery_kernels.formula import EMPTY_REDUCTIONS, IDENTITY, Op, Reduction, formula_of
from einquery_kernels.ops.copy import copy
from einquery_kernels.ops.map import map_cells
from einquery_kernels.ops.reduce import reduce

BYTES = 1 << 30
SIZES = {"float64": 8, "float32": 4, "float16": 2, "bfloat16": 2}
TOLERANCES = {"float64": 1e-12, "float32": 1e-7}


def run(bench: Bench) -> Iterator[Row]:
    suite = _Suite(bench)
    yield from suite.reductions()
    yield from suite.formulas()
    yield from suite.transposes()


class _Suite:
    def __init__(self, bench: Bench) -> None:
        self.bench, self.card = bench, Card(bench)
        self.torch, self.backend = self.card.torch, self.card.backend
        source = self.card.random((BYTES // 8,), "float64")
        self.copy_rate = 2 * BYTES / self.card.seconds(partial(self.torch.empty_like(source).copy_, source)) / 1e9

    def reductions(self) -> Iterator[Row]:
        for dtype, size in SIZES.items():
            cells = BYTES // size
            square = self.card.random((cells // 16384, 16384), dtype)
            block = square.view(cells // 2**21, 64, 128, 256)
            mask = self.torch.rand(square.shape, device="cuda") < 0.9
            for axes in ((0,), (1,), (0, 1)):
                yield from self._reduction("sum", f"{dtype} 2-d", square, axes)
            for axis in range(4):
                yield from self._reduction("sum", f"{dtype} 4-d", block, (axis,))
            if self.bench.quick and dtype != "float64":
                continue
            for axis in range(2):
                yield from self._reduction("max", f"{dtype} 2-d", square, (axis,))
                yield from self._reduction("min", f"{dtype} 2-d masked", square, (axis,), mask)
                yield from self._reduction("sum", f"{dtype} 2-d masked", square, (axis,), mask)
            # Slices of larger arrays. The first starts off a 16-byte boundary, and has rows of an odd length.
            wide = self.card.random((cells // 16384, 20001), dtype)[:, 3:16386]
            for axis in range(2):
                yield from self._reduction("sum", f"{dtype} 2-d strided", wide, (axis,))
            del wide
            padded = self.card.random((cells // 2**21, 128, 128, 320), dtype)[:, ::2, :, :256].permute(2, 0, 3, 1)
            for axis in range(4):
                yield from self._reduction("sum", f"{dtype} 4-d strided", padded, (axis,))
            del padded
        mask = self.torch.randint(2, (BYTES // 32768, 32768), dtype=self.torch.bool, device="cuda")
        for axis in range(2):
            yield from self._reduction("sum", "bool 2-d", mask, (axis,))

    def _reduction(
        self, reduction: Reduction, name: str, x: Any, axes: tuple[int, ...], mask: Any = None
    ) -> Iterator[Row]:
        work = f"{reduction} of {name} over {'all' if len(axes) > 1 else f'axis {axes[0]}'}"
        if not self.bench.wants(work):
            return
        order = [axis for axis in range(x.ndim) if axis not in axes] + list(axes)
        inputs, empty = [x] if mask is None else [x, mask], EMPTY_REDUCTIONS[reduction]
        views = [self.card.view(tensor.permute(order)) for tensor in inputs]
        formula = IDENTITY if mask is None else formula_of((Op.SELECT, "1", "0", empty))
        values = x if mask is None else x.where(mask, math.inf if reduction == "min" else empty)
        if reduction == "sum":
            expected = values.sum(axes, dtype=self.torch.float64)
        else:
            expected = getattr(values, f"a{reduction}")(axes).double()
        call = partial(reduce, self.backend, reduction, formula, views, x.ndim - len(axes))
        yield self._row(work, call, inputs, expected, 1e-12, 0.75, 0.92)

    def formulas(self) -> Iterator[Row]:
        functional = self.torch.nn.functional
        # In SQL, these formulas over FLOAT give DOUBLE.
        for dtype, result in (("float64", "float64"), ("float32", "float64"), ("float32", "float32")):
            for n in (4096,) if self.bench.quick else (384, 1024, 4096, 8192, 32768):
                shape = (BYTES // SIZES[dtype] // n, n)
                x, weight, bias = (self.card.random(part, dtype) for part in (shape, (n,), (n,)))
                shifted = (Op.EXP, (Op.SUB, "0", (Op.ROW_MAX, "0")))
                centred = (Op.SUB, "0", (Op.DIV, (Op.ROW_SUM, "0"), n))

                def normalised(value: Any, n: int = n) -> Any:
                    mean_square = (Op.DIV, (Op.ROW_SUM, (Op.MUL, value, value)), n)
                    return (Op.MUL, (Op.DIV, value, (Op.SQRT, (Op.ADD, mean_square, 1e-5))), "1")

                cases = [
                    ("softmax", (Op.DIV, shifted, (Op.ROW_SUM, shifted)), [x], lambda x: x.softmax(1)),
                    ("RMS norm", normalised("0"), [x, weight], lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5)),
                    (
                        "layer norm",
                        (Op.ADD, normalised(centred), "2"),
                        [x, weight, bias],
                        lambda x, w, b: functional.layer_norm(x, w.shape, w, b, 1e-5),
                    ),
                ]
                if n == 4096:
                    gated = (Op.MUL, (Op.DIV, "0", (Op.ADD, 1, (Op.EXP, (Op.NEG, "0")))), "1")
                    cases.append(
                        ("SwiGLU", gated, [x, self.card.random(shape, dtype)], lambda x, y: functional.silu(x) * y)
                    )
                for name, tree, inputs, reference in cases:
                    if self.bench.wants(work := f"{name}, {dtype} to {result}, rows of {n}"):
                        views = [self.card.view(tensor.expand(shape)) for tensor in inputs]
                        call = partial(map_cells, self.backend, formula_of(tree), views, np.dtype(result), 1)
                        expected = reference(*(tensor.double() for tensor in inputs))
                        yield self._row(work, call, inputs, expected, TOLERANCES[result], 0.7, 0.9)

    def transposes(self) -> Iterator[Row]:
        for dtype in ("float64", "float32", "bfloat16"):
            x = self.card.random((BYTES // SIZES[dtype] // 2**21, 64, 128, 256), dtype)
            for name, moved in (
                ("2-d", x.view(-1, 16384).T),
                ("4-d", x.permute(3, 1, 0, 2)),
                ("outer", x.transpose(0, 2)),
            ):
                if self.bench.wants(work := f"transpose {dtype} {name}"):
                    view = self.card.view(moved)
                    yield self._row(work, partial(copy, self.backend, view, view.dtype), [x], moved.double(), 0)

    def _row(
        self,
        work: str,
        call: Callable[[], Computed],
        inputs: list[Any],
        expected: Any,
        tolerance: float,
        *targets: float,
    ) -> Row:
        result = call()
        out = self.card.tensor(result.view)
        if not (error := self.card.error(out, expected)) <= tolerance:
            raise AssertionError(f"{work} is off by {error:.2g}")
        moved = sum(tensor.numel() * tensor.element_size() for tensor in (*inputs, out))
        rate = moved / self.card.seconds(call) / 1e9
        return Row(work, rate, "GB/s", "device copy", self.copy_rate, *targets, note=result.kernel)
