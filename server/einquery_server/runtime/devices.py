"""The devices that a server runs on."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

from einquery_server.errors import StartupError
from einquery_server.runtime.device import Device
from einquery_server.runtime.measure import Measurer
from einquery_server.runtime.opening import open_devices
from einquery_server.settings import Settings

if TYPE_CHECKING:
    from einquery_server.runtime.cluster.connection import Cluster


class Devices:
    """The devices asked for, the CPU behind them for what they cannot do, and perhaps a cluster beyond them."""

    def __init__(self, chosen: list[Device], cpu: Device, measure: bool = False) -> None:
        """With `measure`, the chosen devices' nominal rates are replaced by their own, in the background."""
        self.all = chosen
        self.cpu = cpu
        self.cluster: Cluster | None = None
        self._measurer = Measurer(chosen) if measure else None

    @classmethod
    def open(
        cls,
        names: str,
        kernel_dir: Path | None,
        device_memory: int | None,
        host_memory: int | None,
        tuning: str,
        measure: bool = True,
    ) -> Devices:
        """Raises DeviceUnavailable if a device that is named cannot be used."""
        return cls(*open_devices(names, kernel_dir, device_memory, host_memory, tuning), measure)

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
        if self._measurer:
            self._measurer.close()
        if self.cluster:
            self.cluster.close()
        for device in {*self.all, self.cpu}:
            device.backend.close()
