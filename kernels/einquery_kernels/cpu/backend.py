"""The backend protocol on NumPy and BLAS."""

from __future__ import annotations

import math
import platform
import time
from collections.abc import Callable, Sequence
from typing import Any, Self

import numpy as np

from einquery_kernels.backend import CannotRecord, Computed, DeviceInfo, Finished, Operation, Recordable, Replay
from einquery_kernels.cpu.blocks import Workers
from einquery_kernels.cpu.memory import HostBuffer, HostMemory, SharedBuffer, cells_of
from einquery_kernels.layout import Buffer, View, require_compact, row_major
from einquery_kernels.series import Series, continued


class CpuBackend:
    """`memory_budget` bounds the bytes of live buffers, by default to half the host's memory."""

    name = "cpu"

    def __init__(self, memory_budget: int | None = None) -> None:
        self._memory = HostMemory(memory_budget)
        self.workers = Workers()

    def upload(self, array: np.ndarray) -> HostBuffer:
        if not (array.flags.c_contiguous and array.flags.aligned):
            array = array.copy()
        return self._memory.adopt(array.reshape(-1))

    def revise(self, buffer: Buffer, array: np.ndarray, changed: Sequence[slice]) -> Buffer:
        series = None if changed else continued(buffer, array.size)
        return (series or Series.starting_at(array.size)).add(self.upload(array))

    def download(self, view: View) -> np.ndarray:
        require_compact(view)
        shape = view.shape
        shared = cells_of(view.buffer)[view.offset :][: math.prod(shape)].reshape(shape)
        shared.flags.writeable = False
        return shared

    def run(self, operation: Operation, *arguments: Any) -> Computed:
        return operation.reference(self, *arguments)

    def empty(self, shape: tuple[int, ...], dtype: np.dtype) -> tuple[np.ndarray, View]:
        """For an operation's result: a flat array to fill, and the view of it to return."""
        buffer = self._memory.allocate(math.prod(shape), np.dtype(dtype))
        return buffer.array, View(buffer, row_major(shape))

    def share(self, view: View) -> Buffer:
        """A compact view as a buffer of its own, with no copy."""
        return SharedBuffer(self.download(view).reshape(-1), view.buffer)

    def submit(self, optimistic: bool) -> _Submission:
        return _Submission(self)

    def record(self, work: Recordable, arrays: Sequence[np.ndarray], buffers: Sequence[Buffer], limit: int) -> Replay:
        raise CannotRecord("NumPy has no launches to replay")

    def mark(self) -> Callable[[], None]:
        return self.synchronize

    def synchronize(self) -> None:
        """Every call has finished its work when it returns."""

    def info(self) -> DeviceInfo:
        memory = self._memory
        return DeviceInfo(platform.machine(), memory.total, memory.budget, memory.used, ("numpy",))

    def close(self) -> None:
        self.workers.close()


class _Submission:
    def __init__(self, backend: CpuBackend) -> None:
        self._backend = backend
        self._last = time.perf_counter()
        self._laps: list[float] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        pass

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Buffer]:
        return [self._backend.upload(array) for array in arrays]

    def lap(self) -> None:
        before, self._last = self._last, time.perf_counter()
        self._laps.append(self._last - before)

    def finish(self, views: Sequence[View]) -> Finished:
        return Finished([self._backend.download(view).reshape(-1) for view in views], self._laps, False)
