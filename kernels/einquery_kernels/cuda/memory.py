"""Device memory: a stream-ordered pool under a budget."""

from __future__ import annotations

import threading
from collections import deque
from typing import Any

import numpy as np

from einquery_kernels.backend import OutOfMemory
from einquery_kernels.cuda import driver
from einquery_kernels.cuda.driver import check


class DeviceBuffer:
    """A flat array on the device, aligned to 256 bytes. It may be dropped as soon as its last kernel is launched."""

    __slots__ = ("__weakref__", "_dropped", "dtype", "nbytes", "pointer", "size")

    def __init__(self, pointer: int, size: int, dtype: np.dtype, dropped: deque[tuple[int, int]]) -> None:
        self.pointer = pointer
        self.size = size
        self.dtype = dtype
        self.nbytes = size * dtype.itemsize
        self._dropped = dropped

    def __del__(self) -> None:
        # This may run on any thread, inside any lock and under another device's context, so it only leaves a note.
        self._dropped.append((self.pointer, self.nbytes))


class BufferPart:
    """A run of another buffer's bytes, which it keeps alive."""

    __slots__ = ("__weakref__", "_owner", "dtype", "nbytes", "pointer", "size")

    def __init__(self, owner: DeviceBuffer, start: int, size: int, dtype: np.dtype) -> None:
        self.pointer = owner.pointer + start
        self.size = size
        self.dtype = dtype
        self.nbytes = size * dtype.itemsize
        self._owner = owner


class DevicePool:
    """Every method needs the device's context to be current."""

    def __init__(self, index: int, stream: Any, budget: int) -> None:
        self._cuda = cuda = driver.load()
        self._stream = stream
        self.budget = budget
        self.peak = 0  # the most bytes that were ever live
        self._used = 0
        self._lock = threading.Lock()
        self._dropped: deque[tuple[int, int]] = deque()
        properties = cuda.CUmemPoolProps()
        properties.allocType = cuda.CUmemAllocationType.CU_MEM_ALLOCATION_TYPE_PINNED
        properties.location.type = cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        properties.location.id = index
        self._pool = check(cuda.cuMemPoolCreate(properties))
        threshold = cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
        check(cuda.cuMemPoolSetAttribute(self._pool, threshold, cuda.cuuint64_t(budget)))

    def allocate(self, size: int, dtype: np.dtype) -> DeviceBuffer:
        nbytes = size * dtype.itemsize
        with self._lock:
            self._free_dropped()
            if self._used + nbytes > self.budget:
                raise OutOfMemory(
                    f"{nbytes:,} bytes do not fit the device's budget of {self.budget:,}, with {self._used:,} in use"
                )
            padded = -(-max(nbytes, 1) // 16) * 16  # kernels may read the whole of a buffer's last 16-byte vector
            pointer = check(self._cuda.cuMemAllocFromPoolAsync(padded, self._pool, self._stream))
            self._used += nbytes
            self.peak = max(self.peak, self._used)
        return DeviceBuffer(int(pointer), size, dtype, self._dropped)

    def used(self) -> int:
        """The bytes of live buffers. It makes no driver call, so it works on a failed device too."""
        with self._lock:
            return self._used - sum(nbytes for _, nbytes in self._dropped.copy())

    def share_with(self, index: int) -> None:
        """Let another card read this pool's memory directly."""
        access = self._cuda.CUmemAccessDesc()
        access.location.type = self._cuda.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE
        access.location.id = index
        access.flags = self._cuda.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
        check(self._cuda.cuMemPoolSetAccess(self._pool, [access], 1))

    def reclaim(self) -> None:
        """Free the dropped buffers now, which would otherwise fall to the next allocation."""
        with self._lock:
            self._free_dropped()

    def trim(self) -> None:
        """Hand unused memory back to the driver."""
        self.reclaim()
        check(self._cuda.cuStreamSynchronize(self._stream))
        check(self._cuda.cuMemPoolTrimTo(self._pool, 0))

    def _free_dropped(self) -> None:
        while self._dropped:
            pointer, nbytes = self._dropped.popleft()
            self._used -= nbytes
            check(self._cuda.cuMemFreeAsync(pointer, self._stream))
