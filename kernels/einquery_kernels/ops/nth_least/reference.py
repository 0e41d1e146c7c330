"""Order statistics in NumPy, a block of rows at a time."""

from __future__ import annotations

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.cpu.blocks import BLOCK_CELLS
from einquery_kernels.layout import View
from einquery_kernels.ops.copy.reference import as_array
from einquery_kernels.ops.nth_least.sizes import read_as


def nth_least(host: CpuBackend, values: View, ranks: View) -> Computed:
    out, result = host.empty((*ranks.shape, 2), np.dtype(np.float64))
    length = values.shape[-1]
    rows, pairs = as_array(host, values).reshape(-1, length), out.reshape(-1, 2)
    wanted = np.clip(np.clip(as_array(host, ranks).reshape(-1, 1), -1, length) + np.arange(2), 0, length - 1)
    height = max(1, BLOCK_CELLS // length)

    def work(tasks: range) -> None:
        for part in (slice(task * height, (task + 1) * height) for task in tasks):
            block, (first, second) = np.asarray(rows[part], read_as(values.dtype)), wanted[part][0]
            if first < second and (wanted[part] == (first, second)).all():
                split = np.partition(block, first, axis=1)
                pairs[part, 0], pairs[part, 1] = split[:, first], np.fmin.reduce(split[:, second:], axis=1)
            else:
                pairs[part] = np.take_along_axis(np.sort(block, axis=1), wanted[part], axis=1)

    host.workers.run(work, -(-len(rows) // height), rows.size)
    return Computed(result, "numpy_nth_least")
