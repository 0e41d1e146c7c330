"""The devices of this machine, as a site for blocks."""

from __future__ import annotations

import functools
import math
import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from typing import Any

import numpy as np

from einquery_kernels.layout import Buffer, View, row_major
from einquery_kernels.ops.copy import copy
from einquery_server.runtime.assemble import assemble
from einquery_server.runtime.blocks.choose import USABLE_SHARE, Target
from einquery_server.runtime.blocks.lane import LOADERS, Held, Lane, Stopped, write
from einquery_server.runtime.blocks.layouts import Window
from einquery_server.runtime.blocks.site import Done
from einquery_server.runtime.blocks.stage import RESULTS_IN_FLIGHT, Read, Stage, Task
from einquery_server.runtime.device import Device
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.pages import populate
from einquery_server.tensor.selection import Selection

POLL_S = 0.02
_HOST_BYTES_PER_SECOND = 2e10


def spreading_seconds(on_gpu: bool) -> float:
    """The least time of a step that several devices share."""
    return 0.005 if on_gpu else 0.05


class LocalSite:
    """With `in_place`, one device holds every input whole, and a block is only a view of it."""

    def __init__(
        self, devices: Sequence[Device], home: Device, budget: int, in_place: bool, check: Callable[[], None]
    ) -> None:
        on_gpu = all(device.is_gpu for device in devices)
        self.target = Target(len(devices), budget, on_gpu, spreading_seconds(on_gpu), _HOST_BYTES_PER_SECOND)
        self.home = devices.index(home)
        self.shipped: Counter[Tensor] = Counter()
        self._devices, self._in_place, self._check = devices, in_place, check
        self._counting = threading.Lock()
        self._whole = {device: threading.Lock() for device in devices}

    def where(self, place: int) -> Mapping[str, Any]:
        slot = place % len(self._devices)
        return {"device": self._devices[slot].name, **({"slot": slot} if len(self._devices) > 1 else {})}

    def holds(self, tensor: Tensor) -> bool:
        return any(device.holds(tensor) for device in self._devices)

    def host_bytes(self, stage: Stage) -> int:
        if self.target.on_gpu:
            return 0
        space, sizes, lanes = stage.space, stage.blocking.sizes, len(self._devices)
        in_flight = min(RESULTS_IN_FLIGHT + 1, math.prod(stage.counts) - stage.kept)
        working = space.host_scratch_bytes(sizes) + in_flight * space.result_bytes(sizes)
        copies = 0 if self._in_place or not stage.is_cut else min(sum(space.operand_bytes(space.extents)), stage.room)
        return lanes * (working + copies) + stage.result.nbytes * stage.kept

    def run(self, stage: Stage, tasks: Sequence[Task], result: np.ndarray | None) -> list[Done]:
        """Lanes run on threads of their own, so a cancelled request leaves at once. They stop after their block."""
        slots = [task.place % len(self._devices) for task in tasks]
        stop, threads = threading.Event(), ThreadPoolExecutor(len(self._devices), thread_name_prefix="einquery-lane")
        lanes = {}
        try:
            if result is not None and self.target.on_gpu:
                populate(result, stop)
            for slot in set(slots):
                own = [task for task, at in zip(tasks, slots, strict=True) if at == slot]
                lanes[slot] = threads.submit(self._run_lane, self._devices[slot], stage, own, result, stop)
            while wait(lanes.values(), POLL_S, FIRST_EXCEPTION).not_done:
                self._check()
                if any(lane.done() and lane.exception() for lane in lanes.values()):
                    stop.set()
                    wait(lanes.values(), POLL_S)
            for lane in lanes.values():
                if not isinstance(lane.exception(), Stopped):
                    lane.result()
            finished = {slot: iter(lane.result()) for slot, lane in lanes.items()}
        finally:
            stop.set()
            threads.shutdown(wait=False)
            lanes.clear()  # a failure's traceback holds this frame, which must not hold the failure in turn
            lane = None  # type: ignore[assignment]
        return [Done(tuple(self.where(slot).items()), *next(finished[slot])) for slot in slots]

    def fetch(self, block: Held, into: np.ndarray | None) -> np.ndarray:
        if into is None:
            return block.device.backend.download(block.view).reshape(-1)
        write(block.device, block.view, into)
        return into

    def _run_lane(
        self, device: Device, stage: Stage, tasks: Sequence[Task], result: np.ndarray | None, stop: threading.Event
    ) -> list[tuple[str, Held | None]]:
        streamed = stage.blocking.streamed
        while streamed and not device.streaming.acquire(timeout=POLL_S):
            if stop.is_set():
                raise Stopped
        device.users.append(None)
        try:
            return Lane(device, stage, functools.partial(self._load, device, streamed), stop).run(tasks, result)
        finally:
            device.users.pop()
            if streamed:
                device.streaming.release()

    def _load(self, device: Device, streamed: bool, read: Read) -> View:
        source = read.source
        if isinstance(source, Selection):
            return View(assemble(device, source), *read.cells)
        if isinstance(source, Held) and source.device is device:
            return View(source.view.buffer, *read.cells)
        window, cells = (None, read.cells) if self._in_place else read.packed
        buffer = device.resident.get(_original(source), window)
        if buffer is None and streamed:  # a pool that is full to its budget takes more than that, for its gaps
            device.evict_down_to(int(device.budget * USABLE_SHARE) - (LOADERS - 1) * read.nbytes)
            if isinstance(source, Tensor) and source.name and hasattr(device.backend, "lock_pages"):
                device.backend.lock_pages(source.data)
        if buffer is None and window is None:
            with self._whole[device]:  # both of a lane's loaders may want the one tensor
                buffer = device.resident.get(_original(source)) or self._bring(device, source, None)
        return View(buffer or self._bring(device, source, window), *cells)

    def _bring(self, device: Device, source: Tensor | Held, window: Window | None) -> Buffer:
        """From the device that computed a block, or from one that has a copy of it, or else from the host."""
        if isinstance(source, Held):
            peer, buffer = source.device, source.view.buffer
            if window is not None:
                part = View(buffer, window.modes, window.offset)
                buffer = peer.with_room(lambda: copy(peer.backend, part, part.dtype)).view.buffer
            return device.keep(source, window, lambda: _receive(device, peer, buffer))
        for other in self._devices if hasattr(device.backend, "receive") else ():
            if other.is_gpu and (found := other.resident.get(source.storage, window)) is not None:
                return device.keep(source.storage, window, functools.partial(_receive, device, other, found))
        cells = source.data if window is None else window.of(source.data)
        buffer = device.keep(source.storage, window, lambda: device.backend.upload(cells))
        with self._counting:
            self.shipped[source] += buffer.nbytes
        return buffer


def _original(source: Tensor | Held) -> object:
    """What a device finds its copies of a source by."""
    return source.storage if isinstance(source, Tensor) else source


def _receive(device: Device, peer: Device, buffer: Buffer) -> Buffer:
    if peer.is_gpu and hasattr(device.backend, "receive"):
        return device.backend.receive(buffer, peer.backend)
    return device.backend.upload(peer.backend.download(View(buffer, row_major([buffer.size]))))
