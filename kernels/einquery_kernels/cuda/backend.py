"""The `Backend` protocol on one NVIDIA GPU."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np

from einquery_kernels.backend import (
    Computed,
    DeviceFailed,
    DeviceInfo,
    DeviceUnavailable,
    Operation,
    OutOfMemory,
    Recordable,
)
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.cuda.replay import GraphReplay
from einquery_kernels.cuda.revise import revise
from einquery_kernels.cuda.submission import StreamSubmission
from einquery_kernels.cuda.tuning import Tuner
from einquery_kernels.layout import Buffer, View, require_compact


class CudaBackend:
    """`tuning` is "on", "off", or the name of a variant or plan to use wherever it applies."""

    def __init__(
        self, index: int, kernel_dir: Path | None = None, memory_budget: int | None = None, tuning: str = "on"
    ) -> None:
        self.name = f"cuda:{index}"
        try:
            self.device = CudaDevice(index, kernel_dir, memory_budget, tuning)
        except (DeviceFailed, OutOfMemory) as error:
            raise DeviceUnavailable(f"{self.name} cannot be opened: {error}") from error

    def upload(self, array: np.ndarray) -> Buffer:
        return self.device.call(CudaDevice.upload, array)

    def revise(self, buffer: Buffer, array: np.ndarray, changed: Sequence[slice]) -> Buffer:
        return self.device.call(revise, buffer, array, changed)

    def lock_pages(self, array: np.ndarray) -> None:
        """Make later uploads of a flat array's blocks quicker, at the cost of about one upload now."""
        self.device.call(CudaDevice.lock_pages, array)

    def download(self, view: View) -> np.ndarray:
        require_compact(view)
        shape, buffer = view.shape, cast(DeviceBuffer, view.buffer)
        return self.device.call(CudaDevice.download, buffer, view.offset, math.prod(shape)).reshape(shape)

    def download_into(self, view: View, target: np.ndarray) -> None:
        """Fill a writable array, of any strides, that has the shape and type of a compact view.

        The view's own work must have finished. The copy then waits for no other.
        """
        require_compact(view)
        if (target.shape, target.dtype) != (view.shape, view.dtype):
            raise ValueError(f"this {view.dtype} view of shape {view.shape} cannot fill {target.dtype} {target.shape}")
        self.device.call(lambda device: device.transfers.into_host(address(view), target))

    @property
    def idle_host_bytes(self) -> int:
        """The pinned memory that is kept for later transfers."""
        return self.device.transfers.pinned.idle_bytes

    def free_idle_host_memory(self) -> None:
        self.device.call(lambda device: device.transfers.pinned.trim())

    def receive(self, buffer: Buffer, source: CudaBackend) -> Buffer:
        """A finished copy of another backend's buffer."""
        source.synchronize()
        return self.device.call(CudaDevice.receive, buffer, source.device)

    def run(self, operation: Operation, *arguments: Any) -> Computed:
        return self.device.call(operation.launch, *arguments)

    def submit(self, optimistic: bool) -> StreamSubmission:
        return StreamSubmission(self.device, optimistic)

    def record(
        self, work: Recordable, arrays: Sequence[np.ndarray], buffers: Sequence[Buffer], limit: int
    ) -> GraphReplay:
        # A trial stops once it sees the device in use. Its verdict must not fall in the middle of a recording.
        with self.device, self.device.part(Tuner).trial:
            return self.device.call(GraphReplay, work, arrays, buffers, limit)

    def mark(self) -> Callable[[], None]:
        wait = self.device.call(lambda device: device.transfers.mark())
        return lambda: self.device.call(lambda _: wait())

    def synchronize(self) -> None:
        self.device.call(CudaDevice.synchronize)

    def info(self) -> DeviceInfo:
        device = self.device
        return DeviceInfo(
            device.model, device.memory_total, device.pool.budget, device.pool.used(), device.kernels.loaded()
        )

    def close(self) -> None:
        self.device.part(Tuner).close()
        self.device.close()
