"""Launches that are written down instead of being started, with the memory that they will run in."""

from __future__ import annotations

import bisect
from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np

from einquery_kernels.backend import CannotRecord
from einquery_kernels.cuda.memory import DeviceBuffer, DevicePool

Command = Callable[[Any], object]
"""Gives some work to a stream."""

_BYTE = np.dtype(np.uint8)


class Tape:
    """It plans buffers as they are asked for: a new one takes the smallest block that an earlier one has left."""

    def __init__(self, pool: DevicePool, limit: int) -> None:
        self.commands: list[Command] = []
        self.held: list[object] = []  # whatever else the commands point into
        self.nbytes = 0
        self._pool, self._limit = pool, limit
        self._blocks: dict[int, DeviceBuffer] = {}  # by address
        self._free: list[tuple[int, int]] = []  # (bytes, address), smallest first
        self._dropped: deque[tuple[int, int]] = deque()

    def allocate(self, size: int, dtype: np.dtype) -> DeviceBuffer:
        while self._dropped:
            pointer, _ = self._dropped.popleft()
            bisect.insort(self._free, (self._blocks[pointer].nbytes, pointer))
        nbytes = size * dtype.itemsize
        # A small buffer that lives long would make a large block useless to the buffers that come after it.
        at = bisect.bisect_left(self._free, (nbytes, 0))
        if at < len(self._free) and self._free[at][0] <= 4 * nbytes + 4096:
            return DeviceBuffer(self._free.pop(at)[1], size, dtype, self._dropped)
        if self.nbytes + nbytes > self._limit:
            raise CannotRecord(f"its buffers take more than {self._limit:,} bytes")
        block = self._pool.allocate(nbytes, _BYTE)
        self._blocks[block.pointer] = block
        self.nbytes += nbytes
        return DeviceBuffer(block.pointer, size, dtype, self._dropped)
