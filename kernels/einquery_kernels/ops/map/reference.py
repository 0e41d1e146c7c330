"""Map in NumPy, a block at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from einquery_kernels.axes import common_axes, with_output
from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.cpu.blocks import BLOCK_CELLS, Tiling, Workers, block_shape, part_of, readers, short_axis
from einquery_kernels.formula import Formula, simplified
from einquery_kernels.layout import View
from einquery_kernels.ops.interpreter.reference import Evaluator
from einquery_kernels.ops.map.rows import reduce_rows_first
from einquery_kernels.ops.reduce.reference import reduce

_LONGEST_ROW = 4 * BLOCK_CELLS  # a longer one is reduced in a pass of its own, to keep temporaries small


def map_cells(host: CpuBackend, formula: Formula, inputs: Sequence[View], dtype: np.dtype, row_modes: int) -> Computed:
    shape = inputs[0].shape
    out, result = host.empty(shape, dtype)
    if out.size:
        if math.prod(shape[len(shape) - row_modes :]) > _LONGEST_ROW:
            formula, inputs = reduce_rows_first(partial(reduce, host), formula, inputs, row_modes)
            row_modes = 0
        _map_into(out, simplified(formula), inputs, row_modes, host.workers)
    return Computed(result, "numpy_map")


def _map_into(out: np.ndarray, formula: Formula, inputs: Sequence[View], row_modes: int, workers: Workers) -> None:
    outer = len(inputs[0].modes) - row_modes
    row = common_axes([view.modes[outer:] for view in inputs])
    axes = common_axes([view.modes[:outer] for view in inputs]) + row
    extents = [axis.extent for axis in axes]
    sources = readers(inputs, axes)
    target = out.reshape(extents)
    tiling = Tiling(extents, block_shape(with_output(axes), whole=len(row)))

    def work(tasks: range) -> None:
        evaluate = Evaluator(formula, sources, len(row), short_axis(axes))
        for block in map(tiling.block, tasks):
            evaluate(block, part_of(target, block))

    workers.run(work, tiling.count, out.size)
