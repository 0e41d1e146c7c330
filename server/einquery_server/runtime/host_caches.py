"""The host memory that devices keep for reuse, in the form in which the budget asks for it back."""

from __future__ import annotations

import contextlib

from einquery_kernels.backend import DeviceFailed
from einquery_kernels.cuda import CudaBackend
from einquery_server.runtime.device import Device


class CpuCopies:
    """The blocks that a streamed step has copied out of its operands."""

    def __init__(self, device: Device) -> None:
        self._device = device

    @property
    def nbytes(self) -> int:
        return self._device.resident.part_bytes

    def evict(self) -> bool:
        return self._device.evict()


class PinnedBlocks:
    """The page-locked blocks that a GPU's finished transfers have left."""

    def __init__(self, backend: CudaBackend) -> None:
        self._backend = backend

    @property
    def nbytes(self) -> int:
        return self._backend.idle_host_bytes

    def evict(self) -> bool:
        before = self.nbytes
        with contextlib.suppress(DeviceFailed):
            self._backend.free_idle_host_memory()
        return self.nbytes < before


def host_cache(device: Device) -> CpuCopies | PinnedBlocks:
    return PinnedBlocks(device.backend) if isinstance(device.backend, CudaBackend) else CpuCopies(device)
