"""What the requests of one server share."""

from __future__ import annotations

from einquery_server.engine.route.preload import Preloader
from einquery_server.engine.route.session_tensors import SessionTensors
from einquery_server.frontend.scratch import Scratch
from einquery_server.graph.axes import HOST_CELL_BYTES, MAX_HOST_CELLS
from einquery_server.memory import Budget
from einquery_server.runtime.cost import Rates
from einquery_server.runtime.devices import Devices
from einquery_server.runtime.host_caches import host_cache
from einquery_server.settings import Settings
from einquery_server.tensor.cache import Cache

_LEAST_PLANNING_BYTES = 16 << 20


class Resources:
    def __init__(self, settings: Settings, memory: Budget) -> None:
        self.host_memory = host_memory = settings.host_memory or settings.memory // 3
        self.memory = memory
        self.settings = settings
        self.devices = Devices.open(
            settings.device, settings.kernel_dir, settings.device_memory, host_memory, settings.tuning
        )
        if settings.cluster:
            self.devices.join_cluster(settings)
        self.cache = Cache(host_memory)
        for cache in (self.cache, *map(host_cache, {*self.devices.all, self.devices.cpu})):
            memory.add_cache(cache)
        self.scratch = Scratch(settings.memory // 2, settings.batch_bytes)
        self.preloader = Preloader(memory)
        self.max_bytes = min(settings.max_dense_bytes, host_memory)
        planning = max(settings.host_memory or memory.largest, _LEAST_PLANNING_BYTES)
        self.max_host_cells = min(planning // HOST_CELL_BYTES, MAX_HOST_CELLS)
        self.session_tensors = SessionTensors(self.cache, host_memory // 2)

    @property
    def rates(self) -> Rates:
        return self.devices.working[0].rates

    def close(self) -> None:
        self.preloader.close()
        self.cache.invalidate(None)
        self.scratch.close()
        self.devices.close()
