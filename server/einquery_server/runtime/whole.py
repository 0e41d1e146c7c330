"""Run a program on one device, a launch for each step. This is the path of nearly every request."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from einquery_kernels.layout import Buffer, View
from einquery_server.runtime.arrivals import Arrivals
from einquery_server.runtime.devices import Device
from einquery_server.runtime.launch import launch
from einquery_server.runtime.steps import Either, Load, Step
from einquery_server.stats import Stats, milliseconds_since

if TYPE_CHECKING:
    from einquery_server.runtime.run import Program


class NeedsBlocks(Exception):
    """A step that was planned only once it was needed is too large, or too slow, to run whole."""


def run_whole(
    program: Program, device: Device, stats: Stats, check: Callable[[], None], arrivals: Arrivals
) -> list[np.ndarray]:
    device.users.append(None)
    try:
        buffers = _compute(program, device, stats, check)
        started = time.perf_counter()
        arrays = [arrivals.download(step, View(buffers[step], step.modes), device.backend) for step in program.results]
    finally:
        device.users.pop()
    stats.step("emit", device.name, bytes=sum(a.nbytes for a in arrays), elapsed_ms=milliseconds_since(started))
    return arrays


def _compute(program: Program, device: Device, stats: Stats, check: Callable[[], None]) -> dict[Step, Buffer]:
    buffers: dict[Step, Buffer] = {}
    uses = program.uses.copy()
    for step in program.steps:
        check()
        buffers[step] = _step(program, step, buffers, device, stats, check)
        for operand in step.operands:
            uses[operand.step] -= 1
            if not uses[operand.step]:
                del buffers[operand.step]
    return buffers


def _step(
    program: Program, step: Step, buffers: dict[Step, Buffer], device: Device, stats: Stats, check: Callable[[], None]
) -> Buffer:
    started = time.perf_counter()
    views = [View(buffers[operand.step], operand.modes, operand.offset) for operand in step.operands]
    if isinstance(step, Either):
        if not device.backend.download(views[1]) > 0:
            return views[0].buffer
        if not (careful := program.careful(step)).suits(device):
            raise NeedsBlocks
        return _compute(careful, device, stats, check)[step.careful]
    if isinstance(step, Load):
        details: dict[str, Any] = {"cached": device.resident.holds(step.tensor)}
        buffer = device.buffer(step.tensor)
        if not step.tensor.name:
            return buffer
    else:
        computed = device.with_room(lambda: launch(step, views, device.backend))
        device.backend.synchronize()
        details, buffer = {"kernel": computed.kernel}, computed.view.buffer
    stats.step(device=device.name, **program.descriptions[step], **details, elapsed_ms=milliseconds_since(started))
    return buffer
