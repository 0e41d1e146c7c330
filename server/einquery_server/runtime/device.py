"""One backend, with what is resident on it."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import threading
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from einquery_kernels.backend import Backend, DeviceFailed, OutOfMemory
from einquery_kernels.layout import Buffer, View, row_major
from einquery_server import memory
from einquery_server.runtime.cost import nominal_rates
from einquery_server.runtime.residency import Residency
from einquery_server.tensor.handle import Storage, Tensor

logger = logging.getLogger(__name__)
T = TypeVar("T")

_MOST_RECORDINGS = 512
_MOST_RECORDED_BYTES = 1 << 30
_RECORDED_SHARE = 1 / 8  # of the budget, for all recordings. One may take a quarter of that


class TensorLost(Exception):
    """The only copy of a tensor's cells was on a device that has failed."""


class Device:
    """A backend, with a copy of each tensor and block that it has been given, for as long as there is room."""

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.name = backend.name
        self.is_gpu = backend.name != "cpu"
        self.budget = backend.info().memory_budget
        self.rates = nominal_rates(self.is_gpu)  # replaced once the device has been measured
        self.failure: str | None = None
        self.resident: Residency[Buffer] = Residency()
        self.recordings: Residency[Any] = Residency()  # of programs, with the memory that is planned for each
        self._recording_room = min(_MOST_RECORDED_BYTES, int(self.budget * _RECORDED_SHARE))
        self.recording_limit = self._recording_room // 4  # bytes, for one
        self.users: list[None] = []  # one entry for each request that is running here; a list needs no lock
        self.streaming = threading.Lock()  # a streamed step counts on the whole budget, so they take turns

    @property
    def evictions(self) -> int:
        return self.resident.evictions

    def holds(self, tensor: Tensor) -> bool:
        """Whether the tensor, or any block of it, is resident."""
        return self.resident.holds_some(tensor.storage)

    def buffer(self, storage: Storage) -> Buffer:
        found = self.resident.get(storage)
        return self.keep(storage, None, lambda: self.backend.upload(storage.to_host())) if found is None else found

    def follow(self, old: Storage, new: Storage, changed: Sequence[slice]) -> None:
        """If a storage is resident, make resident one that differs from it only in some runs and past its end.

        With no room for both, the new one is sent whole. If that fails, so will the next run, which deals with it.
        """
        if (found := self.resident.get(old)) is None:
            return
        backend, cells = self.backend, new.to_host()
        with contextlib.suppress(OutOfMemory, DeviceFailed):
            with contextlib.suppress(OutOfMemory):
                buffer = backend.revise(found, cells, changed)
                self.resident.put(new, None, buffer, buffer.nbytes)
                return
            del found
            self.resident.drop(old)
            self.keep(new, None, lambda: backend.revise(backend.upload(cells[:0]), cells, []))

    def keep(self, original: object, part: Hashable, allocate: Callable[[], Buffer]) -> Buffer:
        buffer = self.with_room(allocate)
        self.resident.put(original, part, buffer, buffer.nbytes)
        return buffer

    def keep_recording(self, owner: object, recording: object, nbytes: int) -> None:
        self.recordings.put(owner, None, recording, nbytes)
        while self.recordings.nbytes > self._recording_room or len(self.recordings) > _MOST_RECORDINGS:
            self.recordings.evict()

    def result(self, buffer: Buffer, shape: tuple[int, ...]) -> Tensor:
        """A handle on a step's row-major result. On a GPU, it stays resident until the handle goes."""
        size = math.prod(shape)
        if not self.is_gpu:
            return Tensor(self.backend.download(View(buffer, row_major([size]))), row_major(shape))
        storage = Storage.on_device(size, buffer.dtype, functools.partial(self._download, buffer, size))
        self.resident.put(storage, None, buffer, buffer.nbytes)
        return Tensor(storage, row_major(shape))

    def with_room(self, allocate: Callable[..., T], *arguments: Any) -> T:
        """Evict until a call has the memory it needs. A buffer in use outlives its eviction: its user holds it."""
        while True:
            evictions = self.resident.evictions + self.recordings.evictions
            try:
                return allocate(*arguments)
            except OutOfMemory:
                if not self.evict() and self.resident.evictions + self.recordings.evictions == evictions:
                    raise

    def evict(self) -> bool:
        """Give up a recording, or else the least recently used copy. Cells that lie here alone move to the host."""
        if self.recordings.evict():
            return True
        evicted = self.resident.evict()
        if evicted and isinstance(original := evicted(), Storage) and not original.is_on_host:
            try:
                original.to_host()
            except TensorLost as error:  # not this request's tensor: it can still run elsewhere
                raise DeviceFailed(str(error)) from error
        return evicted is not None

    def evict_down_to(self, nbytes: int) -> None:
        while self.backend.info().memory_used > nbytes and self.evict():
            pass

    def fail(self, error: DeviceFailed) -> None:
        logger.error("%s has failed, and is out of service until the server restarts: %s", self.name, error)
        self.failure = str(error)

    def describe(self) -> dict[str, Any]:
        if self.failure:
            return {"name": self.name, "failure": self.failure}
        info = self.backend.info()._asdict()
        return {"name": self.name, **info, "kernels": list(info["kernels"]), "tensors": len(self.resident)}

    def _download(self, buffer: Buffer, size: int) -> np.ndarray:
        try:
            with memory.reserve(size * buffer.dtype.itemsize * 5 // 4, "fetching a result"):  # pinned sizes round up
                return self.backend.download(View(buffer, row_major([size])))
        except DeviceFailed as error:
            if not self.failure:
                self.fail(error)
            raise TensorLost(f"a result was lost with {self.name}, which has failed: {error}") from error


def take_out_failed(suspects: Sequence[Device], error: DeviceFailed) -> list[Device]:
    """Find which devices an error came from, and use them no more. If all of them answer, trust none."""
    failed = []
    for device in suspects:
        try:
            device.backend.synchronize()
        except DeviceFailed:
            failed.append(device)
    for device in failed or suspects:
        device.fail(error)
    return list(failed or suspects)
