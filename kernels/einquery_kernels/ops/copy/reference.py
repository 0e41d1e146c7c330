"""Copy in NumPy, a block at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from einquery_kernels.axes import common_axes, with_output
from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.cpu.blocks import Tiling, block_shape, readers
from einquery_kernels.cpu.memory import cells_of
from einquery_kernels.layout import Buffer, View, is_compact


def copy(host: CpuBackend, view: View, dtype: np.dtype) -> Computed:
    out, result = host.empty(view.shape, dtype)
    if out.size:
        axes = common_axes([view.modes])
        extents = [axis.extent for axis in axes]
        (reader,) = readers([view], axes)
        target = out.reshape(extents)
        tiling = Tiling(extents, block_shape(with_output(axes)))

        def work(tasks: range) -> None:
            for block in map(tiling.block, tasks):
                target[block] = reader.read(block)

        host.workers.run(work, tiling.count, out.size)
    return Computed(result, "numpy_copy")


def stack(host: CpuBackend, buffers: Sequence[Buffer], size: int) -> Computed:
    out, result = host.empty((len(buffers), size), buffers[0].dtype)
    for row, buffer in zip(out.reshape(len(buffers), size), buffers, strict=True):
        row[: buffer.size] = cells_of(buffer)[:size]
    return Computed(result, "numpy_stack")


def as_array(host: CpuBackend, view: View) -> np.ndarray:
    """A view's cells in C order, copied only if they do not lie so."""
    return host.download(view if is_compact(view) else copy(host, view, view.dtype).view)
