"""A recorded run of launches, replayed as one CUDA graph."""

from __future__ import annotations

import threading
import time
import weakref
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from einquery_kernels.backend import CannotRecord, Finished, OutOfMemory, Recordable
from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.cuda.driver import check
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.cuda.staging import Inbound, Outbound
from einquery_kernels.cuda.submission import Stopwatch
from einquery_kernels.cuda.tape import Command, Tape
from einquery_kernels.layout import Buffer

_TIMED_EVERY = 128  # runs


class GraphReplay:
    """The launch code runs once, onto a tape, and only the tape is captured.

    So nothing that launch code does on the way, such as uploading a table or freeing a buffer, can spoil a capture.

    An event inside a graph stalls the kernels around it. The graph has none: now and then the tape is played with
    events instead, and a run's time is shared among its laps as they measured.
    """

    def __init__(
        self, device: CudaDevice, work: Recordable, arrays: Sequence[np.ndarray], buffers: Sequence[Buffer], limit: int
    ) -> None:
        self._device, self._revision = device, device.revision
        self._tape = tape = Tape(device.pool, limit)
        self._lap_ends: list[int] = []  # in the tape's commands
        flags: list[Any] = []
        device.thread.tape, device.thread.unread_flags = tape, flags
        try:
            self._inbound = Inbound(device, arrays)
            self._slots = [device.allocate(buffer.size, buffer.dtype) for buffer in buffers]
            tape.commands.append(self._inbound.send)
            fetched, kept = work(self._inbound.buffers, self._slots, lambda: self._lap_ends.append(len(tape.commands)))
        finally:
            device.thread.tape = device.thread.unread_flags = None
        self._count = len(fetched)
        self._kept = [(cast(DeviceBuffer, buffer).pointer, buffer.size, buffer.dtype) for buffer in kept]
        self._outbound = Outbound(device, [*fetched, *flags])
        if not (self._inbound.is_pinned and self._outbound.is_pinned):
            raise CannotRecord("no more host memory may be pinned")
        tape.commands.append(self._outbound.fetch)
        self.nbytes = tape.nbytes + self._outbound.nbytes
        self._graph = _capture(device, tape.commands)
        weakref.finalize(self, device.dropped_graphs.append, self._graph).atexit = False
        self._shares: list[float] = []
        self._runs = 0
        self._lock = threading.Lock()  # every run uses the same memory

    @property
    def is_current(self) -> bool:
        return self._revision == self._device.revision

    def run(self, arrays: Sequence[np.ndarray], buffers: Sequence[Buffer]) -> tuple[Finished, list[Buffer]]:
        with self._lock:
            return self._device.call(self._run, arrays, buffers)

    def _run(
        self, device: CudaDevice, arrays: Sequence[np.ndarray], buffers: Sequence[DeviceBuffer]
    ) -> tuple[Finished, list[Buffer]]:
        cuda, stream, watch = device.cuda, device.stream, Stopwatch()
        kept = [device.pool.allocate(size, dtype) for _, size, dtype in self._kept]
        self._inbound.fill(device, arrays)
        for slot, buffer in zip(self._slots, buffers, strict=True):
            check(cuda.cuMemcpyDtoDAsync(slot.pointer, buffer.pointer, slot.nbytes, stream))
        is_timed, started = self._runs % _TIMED_EVERY == 0, time.perf_counter()
        try:
            if is_timed:
                self._play(device, watch)
            else:
                check(cuda.cuGraphLaunch(self._graph, stream))
            for copy, (pointer, _, _) in zip(kept, self._kept, strict=True):
                check(cuda.cuMemcpyDtoDAsync(copy.pointer, pointer, copy.nbytes, stream))
            seconds = watch.wait(device)
        except OutOfMemory:
            device.synchronize()  # the next run fills the pinned memory that this one may still be reading
            raise
        finally:
            watch.release(device)
        if is_timed:
            total = sum(seconds) or 1
            self._shares = [lap / total for lap in seconds[:-1]]
        self._runs += 1
        elapsed = time.perf_counter() - started
        results, refused = self._outbound.take(self._count)
        return Finished(results, [share * elapsed for share in self._shares], refused), list(kept)

    def _play(self, device: CudaDevice, watch: Stopwatch) -> None:
        commands, start = self._tape.commands, 0
        for end in [*self._lap_ends, len(commands)]:
            watch.lap(device)
            for command in commands[start:end]:
                command(device.stream)
            start = end


def _capture(device: CudaDevice, commands: Sequence[Command]) -> Any:
    """On a stream of its own, so that other threads' launches stay out of it."""
    cuda = device.cuda
    device.destroy_dropped_graphs()
    stream = check(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
    try:
        # The stricter modes would fail if the collector unlocked an array's pages on this thread meanwhile.
        check(cuda.cuStreamBeginCapture(stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            for command in commands:
                command(stream)
        except BaseException:
            status, graph = cuda.cuStreamEndCapture(stream)
            if not status:
                cuda.cuGraphDestroy(graph)
            raise
        graph = check(cuda.cuStreamEndCapture(stream))
        try:
            return check(cuda.cuGraphInstantiate(graph, 0))
        finally:
            cuda.cuGraphDestroy(graph)
    finally:
        cuda.cuStreamDestroy(stream)
