"""Open the devices that `--device` names."""

from __future__ import annotations

import logging
from pathlib import Path

from einquery_kernels.backend import DeviceUnavailable
from einquery_kernels.cpu import CpuBackend
from einquery_kernels.cuda import CudaBackend, device_count
from einquery_server.runtime.device import Device

logger = logging.getLogger(__name__)


def open_devices(
    names: str, kernel_dir: Path | None, device_memory: int | None, host_memory: int | None, tuning: str
) -> tuple[list[Device], Device]:
    """The devices chosen, and the CPU behind them. Raises DeviceUnavailable if one that is named cannot be used."""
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
        return chosen, cpu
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
    level = logging.WARNING if found and reasons else logging.INFO
    logger.log(level, "running on %s: %s", ", ".join(device.name for device in chosen or [cpu]), why)
    return chosen or [cpu], cpu
