"""The backends that a server runs on, and the tensors that are resident on each."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from einquery_kernels.backend import Backend, DeviceFailed, DeviceUnavailable, OutOfMemory
from einquery_kernels.cpu import CpuBackend
from einquery_kernels.cuda import CudaBackend, device_count
from einquery_kernels.layout import Buffer
from einquery_server.errors import StartupError
from einquery_server.runtime.residency import Residency
from einquery_server.settings import Settings
from einquery_server.tensor.host import HostTensor

if TYPE_CHECKING:
    from einquery_server.runtime.cluster.connection import Cluster

logger = logging.getLogger(__name__)
T = TypeVar("T")


class Device:
    """A backend, with a copy of each tensor and block that it has been given, for as long as there is room."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.name = backend.name
        self.is_gpu = backend.name != "cpu"
        self.budget = backend.info().memory_budget
        self.failure: str | None = None
        self.resident: Residency[Buffer] = Residency()
        self.users: list[None] = []  # one entry for each request that is running here; a list needs no lock
        self.streaming = threading.Lock()  # a streamed step counts on the whole budget, so they take turns

    @property
    def evictions(self) -> int:
        return self.resident.evictions

    def holds(self, tensor: HostTensor) -> bool:
        """Whether the tensor, or any block of it, is resident."""
        return self.resident.holds_some(tensor)

    def buffer(self, tensor: HostTensor) -> Buffer:
        found = self.resident.get(tensor)
        return self.keep(tensor, None, lambda: self.backend.upload(tensor.data)) if found is None else found

    def keep(self, original: object, part: Hashable, allocate: Callable[[], Buffer]) -> Buffer:
        buffer = self.with_room(allocate)
        self.resident.put(original, part, buffer, buffer.nbytes)
        return buffer

    def with_room(self, allocate: Callable[[], T]) -> T:
        """Evict until a call has the memory it needs. A buffer in use outlives its eviction: its user holds it."""
        while True:
            evictions = self.resident.evictions
            try:
                return allocate()
            except OutOfMemory:
                if not self.resident.evict() and self.resident.evictions == evictions:
                    raise

    def evict_down_to(self, nbytes: int) -> None:
        while self.backend.info().memory_used > nbytes and self.resident.evict():
            pass

    def fail(self, error: DeviceFailed) -> None:
        logger.error("%s has failed, and is out of service until the server restarts: %s", self.name, error)
        self.failure = str(error)

    def describe(self) -> dict[str, Any]:
        if self.failure:
            return {"name": self.name, "failure": self.failure}
        info = self.backend.info()._asdict()
        return {"name": self.name, **info, "kernels": list(info["kernels"]), "tensors": len(self.resident)}


def take_out_failed(suspects: Sequence[Device], error: DeviceFailed) -> list[Device]:
    """Find which devices an error came from, and use them no more. If all of them answer, trust none."""
    failed = []
    for device in suspects:
        try:
            device.backend.synchronize()
        except DeviceFailed:
            failed.append(device)
    for device in failed or suspects:
        device.fail(error)
    return list(failed or suspects)


class Devices:
    """The devices asked for, the CPU behind them for what they cannot do, and perhaps a cluster beyond them."""

    def __init__(self, chosen: list[Device], cpu: Device) -> None:
        self.all = chosen
        self.cpu = cpu
        self.cluster: Cluster | None = None

    @classmethod
    def open(
        cls, names: str, kernel_dir: Path | None, device_memory: int | None, host_memory: int | None, tuning: str
    ) -> Devices:
        """Raises DeviceUnavailable if a device that is named cannot be used."""
        cpu = Device(CpuBackend(host_memory))
        listed = names.split(",")

        def gpu(index: int) -> Device:
            budget = device_memory
            if budget is None and (entries := listed.count(f"cuda:{index}")) > 1:
                if index not in shares:
                    probe = CudaBackend(index, kernel_dir, None, "off")
                    shares[index] = probe.info().memory_budget // entries
                    probe.close()
                budget = shares[index]
            return Device(CudaBackend(index, kernel_dir, budget, tuning))

        def named(name: str) -> Device:
            if name != "cpu":
                return gpu(int(name.partition(":")[2] or 0))
            return cpu if len(listed) == 1 else Device(CpuBackend(device_memory or cpu.budget // len(listed)))

        shares: dict[int, int] = {}
        if names != "auto":
            chosen = list(map(named, listed))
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

    def join_cluster(self, settings: Settings) -> None:
        """Raises StartupError, having closed the devices, if the cluster cannot be used."""
        try:
            from einquery_server.runtime.cluster.connection import Cluster

            self.cluster = Cluster(settings, self.all)
        except ImportError as error:
            self.close()
            raise StartupError(f'--cluster needs Dask, from the extra "cluster": {error}') from error
        except StartupError:
            self.close()
            raise

    @property
    def working(self) -> list[Device]:
        return [device for device in self.all if not device.failure] or [self.cpu]

    def describe(self) -> list[dict[str, Any]]:
        """The server's own devices, and then those of the cluster's workers."""
        return [*(device.describe() for device in self.all), *(self.cluster.describe() if self.cluster else ())]

    def readiness(self) -> dict[str, Any]:
        """A server that has lost its GPUs or its workers is still ready: it goes on with what it has, and says so."""
        state: dict[str, Any] = {"ready": True, "devices": [device.name for device in self.working]}
        if failed := {device.name: device.failure for device in self.all if device.failure}:
            state["failed"] = failed
        if self.cluster:
            state["workers"] = len(self.cluster.workers)
        return state

    def close(self) -> None:
        if self.cluster:
            self.cluster.close()
        for device in {*self.all, self.cpu}:
            device.backend.close()
