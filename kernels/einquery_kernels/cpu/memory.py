"""Host buffers, counted against a budget."""

from __future__ import annotations

import threading
from typing import Any, cast

import numpy as np

from einquery_kernels.backend import OutOfMemory
from einquery_kernels.host import MEMORY
from einquery_kernels.layout import Buffer


class SharedBuffer:
    """Cells that `owner` accounts for, which it keeps alive."""

    __slots__ = ("__weakref__", "array", "dtype", "nbytes", "owner", "size")

    def __init__(self, array: np.ndarray, owner: Any) -> None:
        self.array = array
        self.dtype = array.dtype
        self.size = array.size
        self.nbytes = array.nbytes
        self.owner = owner


class HostBuffer(SharedBuffer):
    """Its owner is the HostMemory that counts it."""

    __slots__ = ()

    def __del__(self) -> None:
        self.owner.release(self.nbytes)


def cells_of(buffer: Buffer) -> np.ndarray:
    return cast(SharedBuffer, buffer).array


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
