"""One thread's run of launches, timed by events, which ends in one wait."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from einquery_kernels.backend import Finished
from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.cuda.driver import check
from einquery_kernels.cuda.staging import Inbound, Outbound
from einquery_kernels.layout import Buffer, View


class Stopwatch:
    """Events in the device's stream. Every method needs the device's context."""

    def __init__(self) -> None:
        self._events: list[Any] = []

    def lap(self, device: CudaDevice) -> None:
        """The first call starts the first lap."""
        try:
            event = device.idle_events.pop()
        except IndexError:
            event = check(device.cuda.cuEventCreate(0))
        self._events.append(event)
        check(device.cuda.cuEventRecord(event, device.stream))

    def wait(self, device: CudaDevice) -> list[float]:
        """End a last lap, wait for it, and give the seconds of all."""
        self.lap(device)
        check(device.cuda.cuEventSynchronize(self._events[-1]))
        return [check(device.cuda.cuEventElapsedTime(*pair)) / 1e3 for pair in itertools.pairwise(self._events)]

    def release(self, device: CudaDevice) -> None:
        device.idle_events += self._events
        self._events = []


class StreamSubmission:
    def __init__(self, device: CudaDevice, optimistic: bool) -> None:
        self._device, self._optimistic = device, optimistic
        self._watch = Stopwatch()
        self._uploads: list[list[np.ndarray]] = []  # pinned memory, not to be lent again before it is read

    def __enter__(self) -> Self:
        self._device.call(self._watch.lap)
        self._device.thread.unread_flags = [] if self._optimistic else None
        self._device.thread.refused = False
        return self

    def __exit__(self, *exception: object) -> None:
        self._device.thread.unread_flags = None
        self._watch.release(self._device)
        self._uploads.clear()

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Buffer]:
        return self._device.call(self._upload, arrays)

    def lap(self) -> None:
        self._device.call(self._watch.lap)

    def finish(self, views: Sequence[View]) -> Finished:
        return self._device.call(self._finish, views)

    def _upload(self, device: CudaDevice, arrays: Sequence[np.ndarray]) -> list[Buffer]:
        inbound = Inbound(device, arrays)
        inbound.fill(device, arrays)
        inbound.send(device.stream)
        self._uploads.append(inbound.arrays)
        return inbound.buffers

    def _finish(self, device: CudaDevice, views: Sequence[View]) -> Finished:
        outbound = Outbound(device, [*views, *(device.thread.unread_flags or ())])
        outbound.fetch(device.stream)
        device.pool.reclaim()  # while the card is busy
        seconds = self._watch.wait(device)
        arrays, refused = outbound.take(len(views))
        return Finished(arrays, seconds[:-1], refused or device.thread.refused)
