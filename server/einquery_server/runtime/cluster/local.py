"""A scheduler and worker processes on this machine, for `--cluster local`."""

from __future__ import annotations

import logging
from collections.abc import Sequence

import dask
from distributed import Nanny, Scheduler, Security, SpecCluster

from einquery_kernels.host import CORES
from einquery_server.runtime.device import Device
from einquery_server.settings import Settings

_THREADS = 2  # one task's copies overlap another's kernels
_CONFIG = {
    "distributed.scheduler.active-memory-manager.start": False,  # it would drop a block that two workers hold
    "distributed.scheduler.work-stealing": False,
    "distributed.scheduler.worker-ttl": "60s",
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
    "distributed.worker.profile.enabled": False,
    "distributed.nanny.pre-spawn-environ": {},  # these would be set in the server's own environment too
}


def local_cluster(settings: Settings, devices: Sequence[Device]) -> SpecCluster:
    """One worker for each device, or two on a lone CPU. Call it on the cluster's event loop, and await the result.

    Whoever can reach Dask can run code in it, so even on loopback it demands a certificate, made for this process.
    """
    dask.config.set(_CONFIG)
    devices = [*devices] * (2 if len(devices) == 1 and not devices[0].is_gpu else 1)
    shared = {"host": "127.0.0.1", "protocol": "tls://", "security": Security.temporary()}
    shared |= {"dashboard": False, "dashboard_address": "127.0.0.1:0"}
    memory = settings.memory // (len(devices) + 1)

    def worker(device: Device) -> dict[str, object]:
        own = {
            "device": device.name,
            "kernel_dir": settings.kernel_dir,
            "device_memory": device.budget,
            "host_memory": settings.host_memory,
            "tuning": settings.tuning,
        }
        variables = {f"EINQUERY_{name.upper()}": str(value or "") for name, value in own.items()}
        variables |= dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), str(max(1, CORES // len(devices))))
        options = {"nthreads": _THREADS, "memory_limit": memory, "env": variables, "silence_logs": logging.ERROR}
        return {"cls": Nanny, "options": shared | options}

    return SpecCluster(
        dict(enumerate(map(worker, devices))),
        {"cls": Scheduler, "options": shared | {"port": 0}},
        asynchronous=True,
        security=shared["security"],
        shutdown_on_close=False,
    )
