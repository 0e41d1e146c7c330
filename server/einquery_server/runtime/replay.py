"""Decide when a repeated run is recorded, and whether its recording still serves."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from einquery_kernels.backend import CannotRecord, OutOfMemory, Replay
from einquery_kernels.layout import Buffer, View
from einquery_server.runtime.device import Device
from einquery_server.runtime.launching import Buffers, walk
from einquery_server.runtime.schedule import Schedule
from einquery_server.runtime.steps import KernelStep, Step

logger = logging.getLogger(__name__)

_FIRST_PATIENCE, _MOST_PATIENCE = 3, 96  # runs with no recording that serves them, of which the last is recorded
_RUNS_THAT_REPAY = 8  # a recording
_LONGEST_SECONDS = 0.02  # beside a longer run, its launches cost nothing
_MOST_COPIED_BYTES = 32 << 20  # into a recording's memory, or out of it, on each run


class Recording(NamedTuple):
    replay: Replay
    kernels: dict[Step, str]  # in the order of its laps
    fixed: list[tuple[int, weakref.ref[Buffer]]]  # by number, the loads that it reads where they lie
    changing: list[int]  # and those that each run copies in

    def serves(self, loaded: Sequence[Buffer]) -> bool:
        return self.replay.is_current and all(buffer() is loaded[number] for number, buffer in self.fixed)


class Recorder:
    """The history of one schedule on one device. Requests may race on its counts, which at worst records twice."""

    def __init__(self, schedule: Schedule, device: Device) -> None:
        self._schedule, self._device = schedule, device
        self._patience, self._hits, self._misses = _FIRST_PATIENCE, 0, 0
        self._last: list[weakref.ref[Buffer]] = []
        self._changing: frozenset[int] = frozenset()
        self.is_worthwhile = (
            not schedule.chunk_loads
            and device.rates.seconds(schedule.kernel_work) <= _LONGEST_SECONDS
            and sum(step.nbytes for step in schedule.large_results) <= _MOST_COPIED_BYTES
            and sum(load.buffer_bytes for load in schedule.loads) + schedule.peak_bytes <= device.budget
        )

    def recording(self, arrays: Sequence[np.ndarray], loaded: Sequence[Buffer]) -> Recording | None:
        """One that serves a run with these arguments and loads, if there is one or it is time to make it."""
        found = self._device.recordings.get(self)
        if found is not None and found.serves(loaded):
            self._hits, self._misses = self._hits + 1, 0
            return found
        if found is not None:
            self._device.recordings.drop(self)
        last, self._last = self._last, [weakref.ref(buffer) for buffer in loaded]
        changed = frozenset(number for number, buffer in enumerate(last) if buffer() is not loaded[number])
        self._changing = self._changing | changed if self._misses else frozenset()
        if self._hits >= _RUNS_THAT_REPAY:
            self._patience = _FIRST_PATIENCE
        self._hits, self._misses = 0, self._misses + 1
        if self._misses < self._patience:
            return None
        self._misses, self._patience = 0, min(2 * self._patience, _MOST_PATIENCE)
        changing = sorted(self._changing)
        if sum(loaded[number].nbytes for number in changing) > _MOST_COPIED_BYTES:
            return None
        try:
            made = self._record(arrays, loaded, changing)
        except (CannotRecord, OutOfMemory) as reason:
            logger.debug("a program is not recorded: %s", reason)
            return None
        except RuntimeError as error:  # the driver refused, and the device still works
            logger.warning("a program cannot be replayed, and is launched step by step: %s", error)
            self.is_worthwhile = False
            return None
        self._device.keep_recording(self, made, made.replay.nbytes)
        return made

    def _record(self, arrays: Sequence[np.ndarray], loaded: Sequence[Buffer], changing: list[int]) -> Recording:
        schedule, backend, kernels = self._schedule, self._device.backend, dict[Step, str]()
        fixed = [(number, weakref.ref(buffer)) for number, buffer in enumerate(loaded) if number not in changing]

        def work(
            arguments: Sequence[Buffer], copies: Sequence[Buffer], lap: Callable[[], None]
        ) -> tuple[list[View], list[Buffer]]:
            def launch(step: KernelStep, views: list[View]) -> Buffer:
                view, kernels[step] = step.launch(views, backend)
                lap()
                return view.buffer

            slots: Buffers = dict(zip(schedule.loads, loaded, strict=True))
            slots.update(zip([schedule.loads[number] for number in changing], copies, strict=True))
            slots.update(zip(schedule.arguments, arguments, strict=True))
            buffers: Buffers = {}
            for slot in walk(schedule, buffers, launch):
                buffers[slot] = slots[slot]
            views = [View(buffers[operand.step], operand.modes, operand.offset) for operand in schedule.fetched]
            return views, [buffers[step] for step in schedule.large_results]

        replay = backend.record(work, arrays, [loaded[number] for number in changing], self._device.recording_limit)
        return Recording(replay, kernels, fixed, changing)
