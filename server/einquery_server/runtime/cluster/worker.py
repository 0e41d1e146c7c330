"""What runs inside a Dask worker. It opens one device, as its EINQUERY_ variables say, when it is first asked to."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass
from typing import Any

import numpy as np
from distributed import get_worker

from einquery_kernels.backend import DeviceFailed, OutOfMemory
from einquery_kernels.layout import Buffer, View
from einquery_server.runtime.assemble import assemble
from einquery_server.runtime.blocks.layouts import Cells
from einquery_server.runtime.cluster.chunks import SentSelection, WorkerReading
from einquery_server.runtime.device import Device
from einquery_server.runtime.opening import open_devices
from einquery_server.runtime.steps import KernelStep
from einquery_server.runtime.steps.merge import accumulate
from einquery_server.settings import Settings
from einquery_server.tensor.handle import Storage

# A worker may share the server's variables. These are checked against each other, and mean nothing here.
_SERVER_ONLY: dict[str, Any] = {"host": "127.0.0.1"} | dict.fromkeys(
    ("token", "read_token", "tls_cert", "tls_key", "cluster", "cluster_tls_ca", "cluster_tls_cert", "cluster_tls_key")
)
_opening = threading.Lock()
_opened: list[Device] = []


class Block(Storage):
    """Cells that Dask stores and moves. The worker's device keeps its copy for as long as Dask keeps this."""

    def __init__(self, data: np.ndarray, made: tuple[str, str, str] = ("", "", "")) -> None:
        super().__init__(data)
        self.made = made  # by which worker, device and kernel

    def __sizeof__(self) -> int:
        return self.to_host().nbytes


@dataclass(frozen=True)
class Recipe:
    """A task's launches. Each operand is some cells of a store, or of the task's block with that number."""

    launches: list[tuple[KernelStep, list[tuple[int | SentSelection, Cells]], np.dtype | None]]


def compute(recipe: Recipe, *blocks: Block) -> Block:
    """What the worker's GPU cannot hold or finish runs on its CPU."""
    device, cpu = _devices()
    if device.is_gpu:
        try:
            return _compute_on(device, recipe, blocks)
        except OutOfMemory:
            pass
        except DeviceFailed as error:
            device.fail(error)
    return _compute_on(cpu, recipe, blocks)


def made(block: Block) -> tuple[str, str, str]:
    return block.made


def describe() -> dict[str, Any]:
    return {**_devices()[0].describe(), "pid": os.getpid()}


def _compute_on(device: Device, recipe: Recipe, blocks: tuple[Block, ...]) -> Block:
    reading = WorkerReading(_devices()[1].budget)

    def buffer(source: int | SentSelection) -> Buffer:
        return device.buffer(blocks[source]) if isinstance(source, int) else assemble(device, reading.selection(source))

    def add(
        total: View | None, step: KernelStep, reads: list[tuple[int | SentSelection, Cells]], dtype: np.dtype | None
    ) -> tuple[View, str]:
        views = [View(buffer(source), *cells) for source, cells in reads]
        return device.with_room(lambda: accumulate(step, views, total, dtype, device.backend))

    total, kernel = add(None, *recipe.launches[0])
    for launch in recipe.launches[1:]:
        total, kernel = add(total, *launch)
    block = Block(device.backend.download(total).reshape(-1), made=(get_worker().address, device.name, kernel))
    if device.is_gpu:
        device.resident.put(block, None, total.buffer, total.buffer.nbytes)
    return block


def _devices() -> tuple[Device, Device]:
    """The worker's device, or its CPU if that has failed; and its CPU."""
    with _opening:
        if not _opened:
            own = Settings(**_SERVER_ONLY)
            name = own.device.split(",")[0]
            chosen, cpu = open_devices(name, own.kernel_dir, own.device_memory, own.host_memory, own.tuning)
            _opened.extend([chosen[0], cpu])
        device, cpu = _opened
    return cpu if device.failure else device, cpu
