"""One device's share of a stage. Blocks arrive ahead of their kernels, and results leave while later kernels run."""

from __future__ import annotations

import threading
from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np

from einquery_kernels.backend import Computed, Workspace
from einquery_kernels.layout import View, row_major
from einquery_server.runtime.blocks.stage import RESULTS_IN_FLIGHT, BlockCall, Read, Stage, Task
from einquery_server.runtime.device import Device
from einquery_server.runtime.steps.merge import accumulate

_LAUNCHES_AHEAD = 64
LOADERS = 2


class Stopped(Exception):
    """The request has ended, or another lane has failed."""


@dataclass(eq=False)
class Held:
    """A block that stays on its device."""

    device: Device
    view: View


class _Running(NamedTuple):
    wait: Callable[[], None]
    write: Callable[[], None] | None


class Lane:
    """It holds the inputs of the next few launches, within the stage's room, which keeps them safe from eviction."""

    def __init__(self, device: Device, stage: Stage, load: Callable[[Read], View], stop: threading.Event) -> None:
        self._device, self._room, self._load, self._stop = device, stage.input_room, load, stop
        self._workspace = Workspace(stage.scratch_bytes)
        self._loaders = ThreadPoolExecutor(LOADERS, thread_name_prefix="einquery-block-in")
        self._writers = ThreadPoolExecutor(RESULTS_IN_FLIGHT - 1, thread_name_prefix="einquery-block-out")
        self._ahead: deque[tuple[Task, BlockCall]] = deque()
        self._inputs: dict[Read, Future[View]] = {}
        self._readers: Counter[Read] = Counter()
        self._input_bytes = 0
        self._writes: deque[Future[None]] = deque()
        self._total: View | None = None
        self._running: _Running | None = None
        self._done: list[tuple[str, Held | None]] = []

    def run(self, tasks: Sequence[Task], result: np.ndarray | None) -> list[tuple[str, Held | None]]:
        """For each task its kernel's name, and its block unless that was written to `result`."""
        try:
            for task in tasks:
                for launch in task.launches:
                    while self._ahead and not self._has_room_for(launch):
                        self._launch_next(result)
                    self._expect(task, launch)
            while self._ahead:
                self._launch_next(result)
            self._follow(None)
            for write in self._writes:
                write.result()
            return self._done
        finally:
            self._loaders.shutdown(cancel_futures=True)
            self._writers.shutdown(cancel_futures=True)
            self._inputs.clear()  # at once: an exception keeps this lane alive for as long as it is handled
            self._total, self._running, self._done, self._workspace.buffer = None, None, [], None

    def _has_room_for(self, launch: BlockCall) -> bool:
        fresh = sum(read.nbytes for read in launch.reads if read not in self._inputs)
        return len(self._ahead) < _LAUNCHES_AHEAD and self._input_bytes + fresh <= self._room

    def _expect(self, task: Task, launch: BlockCall) -> None:
        self._ahead.append((task, launch))
        for read in launch.reads:
            if read not in self._inputs:
                self._inputs[read] = self._loaders.submit(self._load, read)
                self._input_bytes += read.nbytes
            self._readers[read] += 1

    def _launch_next(self, result: np.ndarray | None) -> None:
        task, launch = self._ahead.popleft()
        computed = self._compute(launch)
        self._total = computed.view if launch.dtype is None else None
        if launch.dtype is not None:
            self._done.append((computed.kernel, Held(self._device, computed.view) if result is None else None))
        own_write = None
        if launch.dtype is not None and result is not None:
            own_write = partial(write, self._device, computed.view, result[task.slices])
        self._follow(_Running(self._device.backend.mark(), own_write))
        for read in launch.reads:
            self._readers[read] -= 1
            if not self._readers[read]:
                del self._inputs[read]
                self._input_bytes -= read.nbytes

    def _follow(self, running: _Running | None) -> None:
        """Finish the launch before this one. So the device always has a kernel queued, and uploads wait behind few."""
        before, self._running = self._running, running
        if before is not None:
            before.wait()
            if before.write is not None:
                self._writes.append(self._writers.submit(before.write))
        while len(self._writes) >= RESULTS_IN_FLIGHT:
            self._writes.popleft().result()

    def _compute(self, launch: BlockCall) -> Computed:
        views = [self._inputs[read].result() for read in launch.reads]
        if self._stop.is_set():
            raise Stopped
        device, step = self._device, launch.step.with_workspace(self._workspace)
        return device.with_room(lambda: accumulate(step, views, self._total, launch.dtype, device.backend))


def write(device: Device, view: View, target: np.ndarray) -> None:
    """Copy a finished block into its part of a host array."""
    if hasattr(device.backend, "download_into"):
        device.backend.download_into(View(view.buffer, row_major(target.shape)), target)
    else:
        target[...] = device.backend.download(view).reshape(target.shape)
