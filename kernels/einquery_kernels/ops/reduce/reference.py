"""Reduce in NumPy, a block at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from einquery_kernels.axes import common_axes, varies
from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.cpu.blocks import Tiling, Workers, block_shape, readers, short_axis
from einquery_kernels.formula import EMPTY_REDUCTIONS, Formula, Reduction, simplified
from einquery_kernels.layout import View
from einquery_kernels.ops.interpreter.reference import COMBINE, Evaluator, reduce_axes

_REDUCE_TASKS = 16  # fixed, so that the order of a sum does not depend on the machine


def reduce(host: CpuBackend, reduction: Reduction, formula: Formula, inputs: Sequence[View], kept: int) -> Computed:
    out, result = host.empty(inputs[0].shape[:kept], np.dtype(np.float64))
    if out.size:
        _reduce_into(out, reduction, simplified(formula), inputs, kept, host.workers)
    return Computed(result, "numpy_reduce")


def _reduce_into(
    out: np.ndarray, reduction: Reduction, formula: Formula, inputs: Sequence[View], kept: int, workers: Workers
) -> None:
    if 0 in inputs[0].shape[kept:]:
        out.fill(EMPTY_REDUCTIONS[reduction])
        return
    outer = common_axes([view.modes[:kept] for view in inputs])
    inner = common_axes([view.modes[kept:] for view in inputs])
    target = out.reshape([axis.extent for axis in outer])
    # An axis along which no input moves is visited once.
    repeats = math.prod(axis.extent for axis in inner if not any(map(varies, axis.steps)))
    axes = [axis if any(map(varies, axis.steps)) else axis._replace(extent=1) for axis in outer + inner]
    extents, shape, rank = [axis.extent for axis in axes], block_shape(axes), len(outer)
    groups, cells = Tiling(extents[:rank], shape[:rank]), Tiling(extents[rank:], shape[rank:])
    splits = min(cells.count, -(-_REDUCE_TASKS // groups.count))
    direct = splits == 1 and list(target.shape) == extents[:rank]
    partials = target[np.newaxis] if direct else np.empty((splits, *extents[:rank]))
    sources, combine = readers(inputs, axes), COMBINE[reduction]

    def work(tasks: range) -> None:
        evaluate = Evaluator(formula, sources, short_axis=short_axis(axes))
        for task in tasks:
            number, split = divmod(task, splits)
            group, total = groups.block(number), None
            for position in range(cells.count * split // splits, cells.count * (split + 1) // splits):
                block = group + cells.block(position)
                part = reduce_axes(reduction, evaluate(block), block, rank)
                total = part if total is None else combine(total, part)
            partials[split, ...][group] = np.reshape(total, np.shape(total)[:rank])  # type: ignore[arg-type]

    workers.run(work, groups.count * splits, math.prod(extents))
    with np.errstate(all="ignore"):
        if not direct:
            target[...] = combine.reduce(partials, axis=0)
        if reduction == "sum" and repeats > 1:
            target *= float(repeats)
