"""Host buffers, counted against a budget."""

from __future__ import annotations

import threading
from typing import cast

import numpy as np

from einquery_kernels.backend import OutOfMemory
from einquery_kernels.host import MEMORY
from einquery_kernels.layout import Buffer


class HostBuffer:
    __slots__ = ("__weakref__", "_memory", "array", "dtype", "nbytes", "size")

    def __init__(self, array: np.ndarray, memory: HostMemory) -> None:
        self.array = array
        self.dtype = array.dtype
        self.size = array.size
        self.nbytes = array.nbytes
        self._memory = memory

    def __del__(self) -> None:
        self._memory.release(self.nbytes)


class SharedBuffer:
    """A run of another buffer's cells, which it keeps alive."""

    __slots__ = ("__weakref__", "_owner", "array", "dtype", "nbytes", "size")

    def __init__(self, array: np.ndarray, owner: Buffer) -> None:
        self.array = array
        self.dtype = array.dtype
        self.size = array.size
        self.nbytes = array.nbytes
        self._owner = owner


def cells_of(buffer: Buffer) -> np.ndarray:
    return cast(HostBuffer, buffer).array


class HostMemory:
    def __init__(self, budget: int | None) -> None:
        self.total = MEMORY
        self.budget = self.total // 2 if budget is None else budget
        self.used = 0
        self._lock = threading.RLock()  # the collector may free a buffer on a thread that holds it

    def adopt(self, array: np.ndarray) -> HostBuffer:
        self._reserve(array.nbytes)
        return HostBuffer(array, self)

    def allocate(self, size: int, dtype: np.dtype) -> HostBuffer:
        nbytes = size * dtype.itemsize
        self._reserve(nbytes)
        try:
            return HostBuffer(np.empty(size, dtype), self)
        except MemoryError as error:
            self.release(nbytes)
            raise OutOfMemory(f"the host refused {nbytes:,} bytes") from error

    def release(self, nbytes: int) -> None:
        with self._lock:
            self.used -= nbytes

    def _reserve(self, nbytes: int) -> None:
        with self._lock:
            if self.used + nbytes > self.budget:
                raise OutOfMemory(f"cpu needs {nbytes:,} bytes, with {self.used:,} of its {self.budget:,} in use")
            self.used += nbytes
