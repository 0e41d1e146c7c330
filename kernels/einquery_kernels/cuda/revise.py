"""A buffer made from another, with only the cells that differ sent from the host."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.memory import BufferPart
from einquery_kernels.layout import Buffer, View
from einquery_kernels.series import Series, continued


def revise(device: CudaDevice, buffer: Buffer, array: np.ndarray, changed: Sequence[slice]) -> Buffer:
    """New cells go after the old buffer's own, where no kernel that reads it looks. Other changes need a copy."""
    series = None if changed else continued(buffer, array.size)
    if series is None:
        series = Series.starting_at(array.size)
        series.memory = device.pool.allocate(series.capacity, array.dtype)
        device.copy_bytes(series.memory.pointer, address(View(buffer, ())), buffer.nbytes)
    for run in (*changed, slice(buffer.size, array.size)):
        device.transfers.to_device(series.memory.pointer + run.start * array.itemsize, array[run])
    return series.add(BufferPart(series.memory, 0, array.size, array.dtype))
