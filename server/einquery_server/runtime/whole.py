"""Run a schedule on one device, a launch for each step. This is the path of nearly every request."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import Any

from einquery_kernels.layout import Buffer, View
from einquery_server.runtime.bindings import Bindings
from einquery_server.runtime.blocks.choose import SLICE_SECONDS
from einquery_server.runtime.device import Device
from einquery_server.runtime.schedule import Schedule
from einquery_server.runtime.steps import Argument, Fallback, KernelStep, Load, Step
from einquery_server.stats import Stats, milliseconds_since
from einquery_server.tensor.handle import Tensor


class NeedsBlocks(Exception):
    """A fallback, which is planned only once it is needed, is too large or too slow to run whole."""


def fits(schedule: Schedule, device: Device) -> bool:
    """Whether the device can hold every step whole, and finish each soon enough for a cancellation to be seen."""
    return schedule.peak_bytes <= device.budget and (device.is_gpu or schedule.longest_seconds[0] <= SLICE_SECONDS)


def run_whole(
    schedule: Schedule, bound: Bindings, device: Device, stats: Stats, check: Callable[[], None]
) -> list[Tensor]:
    def compute(schedule: Schedule) -> dict[Step, Buffer]:
        buffers: dict[Step, Buffer] = {}
        for step in schedule.steps:
            check()
            started = time.perf_counter()
            views = [View(buffers[operand.step], operand.modes, operand.offset) for operand in step.operands]
            details: dict[str, Any] = {"cached": False}
            if isinstance(step, Fallback):
                buffers[step] = views[0].buffer
                if device.backend.download(views[1]) > 0:
                    if not fits(schedule.of_fallback(step), device):
                        raise NeedsBlocks
                    buffers[step] = compute(schedule.of_fallback(step))[step.fallback]
            elif isinstance(step, Load):
                details["cached"] = device.resident.holds(bound.tensor(step).storage)
                buffers[step] = device.buffer(bound.tensor(step).storage)
            elif isinstance(step, Argument):
                buffers[step] = device.with_room(device.backend.upload, bound.array(step))
            else:
                assert isinstance(step, KernelStep)
                computed = device.with_room(step.launch, views, device.backend)
                device.backend.synchronize()
                details, buffers[step] = {"kernel": computed.kernel}, computed.view.buffer
                del computed
            if description := schedule.descriptions.get(step):
                stats.step(device=device.name, **description, **details, elapsed_ms=milliseconds_since(started))
            for each in schedule.last_reads[step]:
                del buffers[each]
        return buffers

    device.users.append(None)
    try:
        buffers = compute(schedule)
        started = time.perf_counter()
        tensors = [device.result(buffers[step], step.shape) for step in schedule.results]
    finally:
        device.users.pop()
    stats.step("emit", device.name, bytes=sum(t.nbytes for t in tensors), elapsed_ms=milliseconds_since(started))
    return tensors
