"""Run a program on one device, a launch for each step. This is the path of nearly every request.

A GPU is not asked which way a Fallback goes. The run takes each the way that it went last time, and reads all flags
with its results, in one wait. If a flag disagrees, the results that depend on it are computed again.
"""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
from cachetools import LRUCache

from einquery_kernels.backend import Finished, Submission
from einquery_kernels.layout import Buffer, View
from einquery_server import memory
from einquery_server.runtime.assemble import assemble
from einquery_server.runtime.bindings import Bindings
from einquery_server.runtime.blocks.choose import SLICE_SECONDS
from einquery_server.runtime.device import Device
from einquery_server.runtime.launching import Buffers, view_of, walk
from einquery_server.runtime.replay import Recorder, Recording
from einquery_server.runtime.schedule import Schedule
from einquery_server.runtime.steps import Fallback, KernelStep, Load, Slot, Step
from einquery_server.stats import Stats
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.selection import Selection

_QUEUED_SECONDS = 0.05  # of work on a GPU, after which a run waits, so that it sees a cancellation soon
_PREDICTIONS_KEPT = 8

Taken = frozenset[Fallback]
"""The Fallbacks whose flags are set."""


class NeedsBlocks(Exception):
    """A fallback, which is planned only once it is needed, is too large or too slow to run whole."""


def fits(schedule: Schedule, device: Device) -> bool:
    """Whether the device can hold every step whole, and finish each soon enough for a cancellation to be seen."""
    has_room = schedule.peak_bytes <= device.budget and not schedule.must_stream
    return has_room and (device.is_gpu or schedule.longest_seconds[0] <= SLICE_SECONDS)


class WholeRunner:
    """Runs one program whole, and remembers how its runs went."""

    def __init__(self, schedule: Schedule) -> None:
        self._schedule = schedule
        self._prediction: Taken | None = frozenset()  # None after a wrong one: the next run waits for each flag
        self._predicted: LRUCache[tuple[Taken, Device], tuple[Schedule, Recorder]] = LRUCache(_PREDICTIONS_KEPT)
        self._lock = threading.Lock()

    def run(self, bound: Bindings, device: Device, stats: Stats, check: Callable[[], None]) -> list[Tensor]:
        run = _Run(bound, device, stats, check)
        device.users.append(None)
        try:
            taken = self._prediction if device.is_gpu else None
            if taken is None or not self._run_as_predicted(run, taken, device):
                finished = run.launch(self._schedule, optimistic=False)
                if device.is_gpu:
                    self._prediction = None if finished.refused else frozenset(run.taken)
        finally:
            device.users.pop()
        return run.emit(self._schedule.results)

    def _run_as_predicted(self, run: _Run, taken: Taken, device: Device) -> bool:
        """False, having run nothing, if the predicted steps do not fit."""
        with self._lock:
            found = self._predicted.get((taken, device))
        if found is None:
            schedule = self._schedule.predicting(taken)
            found = schedule, Recorder(schedule, device)
            with self._lock:
                self._predicted[taken, device] = found
        schedule, recorder = found
        if not fits(schedule, device):
            return False
        recording = recorder.recording(*run.inputs(schedule)) if recorder.is_worthwhile else None
        finished = run.replay(schedule, recording) if recording else run.launch(schedule, optimistic=True)
        flags = {step: flag[0] > 0 for step, flag in zip(schedule.flags, finished.arrays, strict=False)}
        wrong = [step for step, is_set in flags.items() if is_set != (step in taken)]
        if wrong or finished.refused:
            self._prediction = None
            void = set(schedule.steps) if finished.refused else schedule.dependents(wrong)
            known = {step: is_set for step, is_set in flags.items() if step.operands[1].step not in void}
            again = Schedule([step for step in schedule.results if step in void], known=known)
            if not fits(again, device):
                raise NeedsBlocks
            run.launch(again, optimistic=False)
        return True


class _Run:
    """One request's use of a device. The steps that it adds to the stats take, together, all of its time."""

    def __init__(self, bound: Bindings, device: Device, stats: Stats, check: Callable[[], None]) -> None:
        self._bound, self._device, self._stats, self._check = bound, device, stats, check
        self._started, self._first_step = time.perf_counter(), len(stats.steps)
        self._results: dict[Step, Tensor] = {}
        self._arrays: list[np.ndarray] = []
        self._loaded: list[Buffer] = []
        self._upload_seconds: dict[Step, float] = {}
        self._laps: list[dict[str, Any]] = []  # the record that each lap's time belongs to
        self._queued = 0.0
        self.taken: list[Fallback] = []  # those whose flags it has waited for, and found set

    def inputs(self, schedule: Schedule) -> tuple[list[np.ndarray], list[Buffer]]:
        """Its arguments' arrays and its loads' buffers, all at once, as a recording needs them."""
        self._check()
        for load in schedule.loads:
            storage = self._bound.tensor(load).storage
            if (buffer := self._device.resident.get(storage)) is None:
                started = time.perf_counter()
                buffer = self._device.buffer(storage)
                self._upload_seconds[load] = time.perf_counter() - started
            self._loaded.append(buffer)
        self._arrays = [self._bound.array(argument) for argument in schedule.arguments]
        return self._arrays, self._loaded

    def replay(self, schedule: Schedule, recording: Recording) -> Finished:
        changing = [self._loaded[number] for number in recording.changing]
        finished, large = self._device.with_room(recording.replay.run, self._arrays, changing)
        self._loaded = []
        laps = iter(finished.seconds)
        for step in schedule.descriptions if self._stats.lists_replays else schedule.loads:
            if kernel := recording.kernels.get(step):
                self._note(schedule, step, "kernel", kernel, next(laps))
            else:
                self._note_slot(schedule, step)
        self._keep(schedule, finished, large)
        return finished

    def launch(self, schedule: Schedule, optimistic: bool) -> Finished:
        self._loaded, self._laps = [], []
        with self._on_host(schedule), self._device.backend.submit(optimistic) as submission:
            buffers = self._launch(schedule, submission)
            finished = submission.finish([view_of(operand, buffers) for operand in schedule.fetched])
        for record, seconds in zip(self._laps, finished.seconds, strict=True):
            record["elapsed_ms"] = round(seconds * 1e3, 3)
        self._keep(schedule, finished, [buffers[step] for step in schedule.large_results])
        return finished

    def emit(self, results: Sequence[Step]) -> list[Tensor]:
        tensors = [self._results[step] for step in results]
        taken = sum([record["elapsed_ms"] for record in self._stats.steps[self._first_step :]])
        rest = max(0.0, round((time.perf_counter() - self._started) * 1e3 - taken, 3))
        self._stats.step("emit", self._device.name, bytes=sum([tensor.nbytes for tensor in tensors]), elapsed_ms=rest)
        return tensors

    def _launch(self, schedule: Schedule, submission: Submission) -> Buffers:
        device, buffers, arguments = self._device, Buffers(), Buffers()
        if schedule.arguments:
            arrays = [self._bound.array(argument) for argument in schedule.arguments]
            arguments.update(zip(schedule.arguments, device.with_room(submission.upload, arrays), strict=True))

        def launch(step: KernelStep, views: list[View]) -> Buffer:
            if self._queued > _QUEUED_SECONDS:
                self._queued = 0
                device.backend.synchronize()
            self._check()
            view, kernel = device.with_room(step.launch, views, device.backend)
            submission.lap()
            self._laps.append(self._note(schedule, step, "kernel", kernel, 0))
            self._queued += device.rates.seconds(schedule.works[step]) if device.is_gpu else 0
            return view.buffer

        for step in walk(schedule, buffers, launch):
            if isinstance(step, Fallback):
                buffers[step] = self._decide(schedule, step, buffers, submission)
            elif not isinstance(step, Load):
                buffers[step] = arguments.pop(step)
                self._note_slot(schedule, step)
            elif device.resident.holds(storage := self._bound.tensor(step).storage):
                buffers[step] = device.buffer(storage)
                self._note_slot(schedule, step)
            else:
                self._check()
                buffers[step] = assemble(device, storage) if isinstance(storage, Selection) else device.buffer(storage)
                if step.name:
                    submission.lap()
                    self._laps.append(self._note(schedule, step, "cached", False, 0))
        return buffers

    def _decide(self, schedule: Schedule, step: Fallback, buffers: Buffers, submission: Submission) -> Buffer:
        fast, flag = step.operands
        if not self._device.backend.download(View(buffers[flag.step], (), flag.offset)) > 0:
            return buffers[fast.step]
        self.taken.append(step)
        if not fits(fallback := schedule.of_fallback(step), self._device):
            raise NeedsBlocks
        with self._on_host(fallback):
            return self._launch(fallback, submission)[step.fallback]

    def _on_host(self, schedule: Schedule) -> AbstractContextManager[None]:
        return memory.reserve(0 if self._device.is_gpu else schedule.host_bytes, "running kernels on the CPU")

    def _keep(self, schedule: Schedule, finished: Finished, large: Sequence[Buffer]) -> None:
        for step, array in zip(schedule.small_results, finished.arrays[len(schedule.flags) :], strict=True):
            self._results[step] = Tensor(array, step.modes)  # type: ignore[arg-type]
        for step, buffer in zip(schedule.large_results, large, strict=True):
            self._results[step] = self._device.result(buffer, step.shape)
        for slot in schedule.slot_results:
            self._results[slot] = self._bound.tensor(slot).viewed(slot.modes)  # type: ignore[arg-type]

    def _note_slot(self, schedule: Schedule, step: Step) -> None:
        if isinstance(step, Slot) and step.name:
            seconds = self._upload_seconds.pop(step, None)
            self._note(schedule, step, "cached", seconds is None and isinstance(step, Load), seconds or 0)

    def _note(self, schedule: Schedule, step: Step, key: str, value: object, seconds: float) -> dict[str, Any]:
        record = {"op": "", "device": self._device.name, **schedule.descriptions[step], key: value}
        record["elapsed_ms"] = round(seconds * 1e3, 3)
        self._stats.steps.append(record)
        return record
