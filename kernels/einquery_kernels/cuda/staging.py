"""Several small arrays in one block of pinned memory, so that they travel without a wait for each."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.driver import check
from einquery_kernels.cuda.memory import BufferPart, DeviceBuffer
from einquery_kernels.layout import Buffer, View, require_compact

MOST_STAGED_BYTES = 4 << 20  # of one array. A larger one is quicker on the lanes of a transfer

_ALIGNMENT = 256  # as of any buffer, so that the same kernels are chosen
_LEAST_BLOCK = 16 << 10


class _Staging:
    def __init__(self, device: CudaDevice, sizes: Sequence[int], dtypes: Sequence[np.dtype]) -> None:
        self._cuda = device.cuda
        self.starts, self.nbytes = [], 0
        for size, dtype in zip(sizes, dtypes, strict=True):
            self.starts.append(self.nbytes)
            self.nbytes += -(-max(size * dtype.itemsize, 1) // _ALIGNMENT) * _ALIGNMENT
        block = device.transfers.pinned.borrow(max(self.nbytes, _LEAST_BLOCK)) if sizes else None
        self.is_pinned = block is not None or not sizes
        if block is None:
            block = np.empty(self.nbytes, np.uint8)
        self.address = block.ctypes.data
        self.arrays = [
            block[start : start + size * dtype.itemsize].view(dtype)
            for start, size, dtype in zip(self.starts, sizes, dtypes, strict=True)
        ]


class Inbound(_Staging):
    """Room on the host and on the device for arrays like these. `buffers` has one for each."""

    def __init__(self, device: CudaDevice, like: Sequence[np.ndarray]) -> None:
        self._staged = [number for number, array in enumerate(like) if array.nbytes <= MOST_STAGED_BYTES]
        super().__init__(device, [like[n].size for n in self._staged], [like[n].dtype for n in self._staged])
        self._whole = whole = device.allocate(self.nbytes, np.uint8)
        parts: dict[int, Buffer] = {
            n: BufferPart(whole, start, like[n].size, like[n].dtype)
            for n, start in zip(self._staged, self.starts, strict=True)
        }
        self._large: dict[int, DeviceBuffer] = {
            n: device.allocate(array.size, array.dtype) for n, array in enumerate(like) if n not in parts
        }
        self.buffers = [parts.get(n) or self._large[n] for n in range(len(like))]

    def fill(self, device: CudaDevice, arrays: Sequence[np.ndarray]) -> None:
        """The small arrays are on the device only once `send` has run."""
        for staged, number in zip(self.arrays, self._staged, strict=True):
            staged[...] = arrays[number]
        for number, buffer in self._large.items():
            device.transfers.to_device(buffer.pointer, arrays[number])

    def send(self, stream: Any) -> None:
        if self.nbytes:
            check(self._cuda.cuMemcpyHtoDAsync(self._whole.pointer, self.address, self.nbytes, stream))


class Outbound(_Staging):
    """Room on the host for compact views. It does not hold their buffers."""

    def __init__(self, device: CudaDevice, views: Sequence[View]) -> None:
        for view in views:
            require_compact(view)
        super().__init__(device, [math.prod(view.shape) for view in views], [view.dtype for view in views])
        self._sources = [address(view) for view in views]

    def fetch(self, stream: Any) -> None:
        for start, array, source in zip(self.starts, self.arrays, self._sources, strict=True):
            if array.size:
                check(self._cuda.cuMemcpyDtoHAsync(self.address + start, source, array.nbytes, stream))

    def take(self, count: int) -> tuple[list[np.ndarray], bool]:
        """Once the copies have ended: the first `count` arrays, and whether any later one holds other than zero."""
        return [array.copy() for array in self.arrays[:count]], any(flag[0] for flag in self.arrays[count:])
