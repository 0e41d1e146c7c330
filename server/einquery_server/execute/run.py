"""Run tensor programs."""

from __future__ import annotations

import logging
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from einquery_kernels.backend import Backend, Computed, Contraction, DeviceFailed, OutOfMemory
from einquery_kernels.layout import Buffer, Tabled, View
from einquery_server.execute.devices import Device, Devices
from einquery_server.execute.explain import describe
from einquery_server.execute.program import (
    Attention,
    Contract,
    Copy,
    Either,
    Gather,
    Load,
    Map,
    Reduce,
    Step,
    TopK,
    in_order,
)
from einquery_server.stats import Stats, milliseconds_since

logger = logging.getLogger(__name__)


class Program:
    """The steps behind some results. It holds no state of any run, so requests can share it."""

    def __init__(self, results: Sequence[Step]) -> None:
        self.results = tuple(results)
        self.steps = in_order(results)
        self._uses = Counter([*results, *(operand.step for step in self.steps for operand in step.operands)])

    @cached_property
    def descriptions(self) -> dict[Step, dict[str, Any]]:
        names: dict[Step, str] = {}
        return {step: describe(step, names) for step in self.steps}

    def place(self, devices: Devices) -> Device:
        """The device that already holds the most of the inputs."""
        working = devices.working
        if len(working) == 1:
            return working[0]
        loads = [step for step in self.steps if isinstance(step, Load)]
        return max(
            working,
            key=lambda d: (sum(load.nbytes for load in loads if d.holds(load.tensor)), -d.backend.info().memory_used),
        )

    def explain(self, devices: Devices, stats: Stats) -> None:
        device = self.place(devices)
        for step in self.steps:
            if isinstance(step, Load):
                if step.tensor.name:
                    stats.step(device=device.name, **self.descriptions[step], cached=device.holds(step.tensor))
            elif not isinstance(step, Either):
                stats.step(device=device.name, **self.descriptions[step], kernel=_kernel_family(step, device))

    def run(self, devices: Devices, stats: Stats, check: Callable[[], None]) -> list[np.ndarray]:
        """The results, in host memory. What a GPU cannot hold or finish runs again on the CPU."""
        device, mark = self.place(devices), len(stats.steps)
        if device.is_gpu:
            try:
                return self._download(device, stats, check)
            except OutOfMemory as error:
                stats.decline(f"ran on the CPU: {device.name} has too little memory ({error})")
            except DeviceFailed as error:
                logger.error("%s has failed; continuing on the CPU: %s", device.name, error)
                device.failure = str(error)
                stats.decline(f"ran on the CPU: {device.name} has failed")
            del stats.steps[mark:]
        return self._download(devices.cpu, stats, check)

    def _download(self, device: Device, stats: Stats, check: Callable[[], None]) -> list[np.ndarray]:
        buffers = self._compute(device, stats, check)
        started = time.perf_counter()
        arrays = [device.backend.download(View(buffers[step], step.modes)) for step in self.results]
        stats.step("emit", device.name, bytes=sum(a.nbytes for a in arrays), elapsed_ms=milliseconds_since(started))
        return arrays

    def _compute(self, device: Device, stats: Stats, check: Callable[[], None]) -> dict[Step, Buffer]:
        buffers: dict[Step, Buffer] = {}
        uses = self._uses.copy()
        for step in self.steps:
            check()
            buffers[step] = self._step(step, buffers, device, stats, check)
            for operand in step.operands:
                uses[operand.step] -= 1
                if not uses[operand.step]:
                    del buffers[operand.step]
        return buffers

    def _step(
        self, step: Step, buffers: dict[Step, Buffer], device: Device, stats: Stats, check: Callable[[], None]
    ) -> Buffer:
        started = time.perf_counter()
        views = [View(buffers[operand.step], operand.modes, operand.offset) for operand in step.operands]
        if isinstance(step, Either):
            if not device.backend.download(views[1]) > 0:
                return views[0].buffer
            return Program([step.careful])._compute(device, stats, check)[step.careful]
        if isinstance(step, Load):
            details: dict[str, Any] = {"cached": device.holds(step.tensor)}
            buffer = device.buffer(step.tensor)
            if not step.tensor.name:
                return buffer
        else:
            computed = device.with_room(lambda: _launch(step, views, device.backend))
            device.backend.synchronize()
            details, buffer = {"kernel": computed.kernel}, computed.view.buffer
        stats.step(device=device.name, **self.descriptions[step], **details, elapsed_ms=milliseconds_since(started))
        return buffer


def _launch(step: Step, views: list[View], backend: Backend) -> Computed:
    match step:
        case Copy():
            return backend.copy(views[0], step.dtype)
        case Map():
            return backend.map(step.formula, views, step.dtype, step.row_modes)
        case Reduce():
            return backend.reduce(step.reduction, step.formula, views, len(step.shape))
        case Attention():
            return backend.attention(views[0], views[1], views[2], step.scale, step.limits, step.precision)
        case TopK():
            return backend.top_k(views[0], step.shape[-1], step.largest)
        case Gather():
            source, positions = views
            offsets = source.modes[-1].offsets()[backend.download(positions)]
            for number, mode in enumerate(source.modes[:-1]):
                offsets += mode.offsets().reshape(-1, *[1] * (len(source.modes) - number - 1))
            return backend.copy(View(source.buffer, (Tabled(offsets.ravel()),), source.offset), step.dtype)
        case Contract():
            a, b, *addend = views
            return backend.contract(
                Contraction(
                    *(a, step.a_indices, b, step.b_indices, step.out_indices, step.dtype),
                    *(step.precision, step.magnitudes, step.alpha, step.beta, addend[0] if addend else None),
                )
            )
    raise TypeError(f"no kernel runs a {type(step).__name__}")


def _kernel_family(step: Step, device: Device) -> str:
    """Which variant runs is settled at launch; this names the family that it will come from."""
    return f"{'cute' if device.is_gpu else 'numpy'} {type(step).__name__.lower()} {step.dtype.name}"
