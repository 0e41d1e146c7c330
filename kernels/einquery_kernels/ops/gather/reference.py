"""Gather in NumPy. Positions that vary along one mode alone, as a window's do, only make another view of the source."""

from __future__ import annotations

import numpy as np

from einquery_kernels.axes import common_axes, with_output
from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.cpu.blocks import Tiling, block_shape, part_of, readers
from einquery_kernels.cpu.memory import cells_of
from einquery_kernels.layout import Mode, Strided, Tabled, View, is_broadcast, is_compact, row_major
from einquery_kernels.ops.copy.reference import copy


def gather(host: CpuBackend, source: View, positions: View) -> Computed:
    if 0 in source.shape:
        out, result = host.empty(positions.shape, source.dtype)
        out.fill(0)
        return Computed(result, "numpy_gather")
    moving = [number for number, mode in enumerate(positions.modes) if not is_broadcast(mode)]
    is_lookup = len(positions.shape) == 1 and source.shape[-1] < positions.shape[0]  # in a short table
    if len(moving) > 1 or is_lookup:
        return _cell_by_cell(host, source, positions)
    line = positions.modes[moving[0]].offsets() if moving else np.zeros(1, np.int64)
    offsets, modes = _offsets_at(source, cells_of(positions.buffer)[positions.offset + line]), list(source.modes[:-1])
    for number in moving:
        offsets = offsets + modes[number].offsets()
        modes[number] = _mode_of(offsets - offsets[0])
    window = View(source.buffer, tuple(modes), source.offset + int(offsets[0]))
    if is_compact(window):
        return Computed(View(host.share(window), row_major(window.shape)), "numpy_window")
    return Computed(copy(host, window, window.dtype).view, "numpy_gather")


def _offsets_at(source: View, positions: np.ndarray) -> np.ndarray:
    last = source.modes[-1]
    return last.offsets_at(np.minimum(np.maximum(positions, 0), last.extent - 1))


def _mode_of(offsets: np.ndarray) -> Mode:
    """For offsets that start at 0."""
    stride = int(offsets[:2].sum())
    return Strided((len(offsets),), (stride,)) if (offsets[1:] - offsets[:-1] == stride).all() else Tabled(offsets)


def _cell_by_cell(host: CpuBackend, source: View, positions: View) -> Computed:
    out, result = host.empty(positions.shape, source.dtype)
    axes = common_axes([positions.modes, source.modes[:-1]])
    extents, cells = [axis.extent for axis in axes], cells_of(source.buffer)
    (reader,), target = readers([positions], axes), out.reshape(extents)
    tiling = Tiling(extents, block_shape(with_output(axes)))

    def work(tasks: range) -> None:
        for block in map(tiling.block, tasks):
            lines = [
                step[part] if isinstance(step, np.ndarray) else np.arange(part.start, part.stop) * step
                for (_, (_, step)), part in zip(axes, block, strict=True)
            ]
            offsets = sum(np.ix_(*lines), source.offset + _offsets_at(source, reader.read(block)))
            part_of(target, block)[...] = cells[offsets]

    host.workers.run(work, tiling.count, out.size)
    return Computed(result, "numpy_gather")
