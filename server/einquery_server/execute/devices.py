"""The backends that a server runs on, and the tensors that are resident on each."""

from __future__ import annotations

import logging
import threading
import weakref
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

from einquery_kernels.backend import Backend, DeviceUnavailable, OutOfMemory
from einquery_kernels.cpu import CpuBackend
from einquery_kernels.cuda import CudaBackend, device_count
from einquery_kernels.layout import Buffer
from einquery_server.tensor.host import HostTensor

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Device:
    """A backend, with a copy of each host tensor that it has been given, for as long as there is room."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.name = backend.name
        self.is_gpu = backend.name != "cpu"
        self.budget = backend.info().memory_budget
        self.failure: str | None = None
        self.evictions = 0
        self._resident: weakref.WeakKeyDictionary[HostTensor, tuple[int, Buffer]] = weakref.WeakKeyDictionary()
        self._clock = count()
        self._lock = threading.Lock()

    def holds(self, tensor: HostTensor) -> bool:
        return tensor in self._resident

    def buffer(self, tensor: HostTensor) -> Buffer:
        found = self._resident.get(tensor)
        buffer = found[1] if found else self.with_room(lambda: self.backend.upload(tensor.data))
        with self._lock:
            self._resident[tensor] = next(self._clock), buffer
        return buffer

    def with_room(self, allocate: Callable[[], T]) -> T:
        """Evict until a call has the memory it needs. A buffer in use outlives its eviction: its user holds it."""
        while True:
            try:
                return allocate()
            except OutOfMemory:
                with self._lock:
                    resident = list(self._resident.items())
                    if not resident:
                        raise
                    del self._resident[min(resident, key=lambda item: item[1][0])[0]]
                    del resident
                    self.evictions += 1

    def describe(self) -> dict[str, Any]:
        if self.failure:
            return {"name": self.name, "failure": self.failure}
        info = self.backend.info()._asdict()
        return {"name": self.name, **info, "kernels": list(info["kernels"]), "tensors": len(self._resident)}


class Devices:
    """The devices asked for, and the CPU behind them for what they cannot do."""

    def __init__(self, chosen: list[Device], cpu: Device) -> None:
        self.chosen = chosen
        self.cpu = cpu

    @classmethod
    def open(
        cls, names: str, kernel_dir: Path | None, device_memory: int | None, host_memory: int, tuning: str
    ) -> Devices:
        """Raises DeviceUnavailable if a device that is named cannot be used."""
        cpu = Device(CpuBackend(host_memory))

        def gpu(index: int) -> Device:
            return Device(CudaBackend(index, kernel_dir, device_memory, tuning))

        if names != "auto":
            chosen = [cpu if name == "cpu" else gpu(int(name.partition(":")[2] or 0)) for name in names.split(",")]
            logger.info("running on %s, as asked", names)
            return cls(chosen, cpu)
        chosen, reasons = [], []
        try:
            found = device_count()
        except DeviceUnavailable as error:
            found, reasons = 0, [str(error)]
        for index in range(found):
            try:
                chosen.append(gpu(index))
            except DeviceUnavailable as error:
                reasons.append(f"cuda:{index}: {error}")
        why = "; ".join(reasons) or ("every GPU found is usable" if chosen else "no GPU was found")
        logger.info("running on %s: %s", ", ".join(device.name for device in chosen or [cpu]), why)
        return cls(chosen or [cpu], cpu)

    @property
    def all(self) -> list[Device]:
        return list(dict.fromkeys(self.chosen))

    @property
    def working(self) -> list[Device]:
        return [device for device in self.chosen if not device.failure] or [self.cpu]

    def close(self) -> None:
        for device in {*self.chosen, self.cpu}:
            device.backend.close()
