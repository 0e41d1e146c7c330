"""One GPU, as launch code sees it: memory, offset tables and launches, all in the order of one stream."""

from __future__ import annotations

import contextlib
import functools
import threading
import time
from collections import deque
from collections.abc import Callable, Hashable
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import numpy as np
from cachetools import LRUCache
from numpy.typing import DTypeLike

from einquery_kernels.backend import CannotRecord, DeviceFailed, DeviceUnavailable, OutOfMemory
from einquery_kernels.cuda import catalogue, driver, locked, stand_in
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.driver import check
from einquery_kernels.cuda.loader import KernelPool
from einquery_kernels.cuda.memory import DeviceBuffer, DevicePool
from einquery_kernels.cuda.tape import Command, Tape
from einquery_kernels.cuda.transfer import Transfers
from einquery_kernels.layout import View

_DEFAULT_BUDGET_SHARE = 0.9  # of the memory that is free at the start
_MAX_TABLES = 1024
_TABLE_BUDGET_SHARE = 1 / 32


def address(view: View) -> int:
    """Where the view's offset points on the device."""
    buffer = cast(DeviceBuffer, view.buffer)
    return buffer.pointer + view.offset * buffer.dtype.itemsize


def weight(size: int, room: int, most: int) -> int:
    """An entry's size in a cache that holds at most `most` entries, and takes even one that is larger than its room."""
    return min(room, max(size, room // most))


class Part(Protocol):
    """State that an operation keeps for each device."""

    def forget(self) -> None:
        """Let go of the device memory that only saves time."""


T = TypeVar("T")
P = TypeVar("P", bound=Part)


class _ThreadState(threading.local):
    tape: Tape | None = None  # takes the thread's launches while it records
    unread_flags: list[View] | None = None  # collects the flags of `is_clear` while the thread is optimistic
    refused = False  # whether it has read such a flag, and found it set


class CudaDevice:
    """A thread must come through `call`, enter it or call `bind`, before anything else.

    Launch code that keeps to these methods can be recorded and replayed. It must get constant arrays from `table`, or
    else `hold` them, and let nothing but `is_clear` depend on the values in a buffer.
    """

    def __init__(self, index: int, kernel_dir: Path | None, memory_budget: int | None, tuning: str) -> None:
        self.cuda = cuda = driver.load()
        if not 0 <= index < (count := driver.device_count()):
            raise DeviceUnavailable(f"there is no cuda:{index}: this machine has {count} GPUs")
        self._index = index
        self._handle = handle = check(cuda.cuDeviceGet(index))
        self._peers = {index}

        def attribute(name: str) -> int:
            code = getattr(cuda.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
            return int(check(cuda.cuDeviceGetAttribute(code, handle)))

        self.model: str = check(cuda.cuDeviceGetName(256, handle)).split(b"\0")[0].decode()
        capability = attribute("COMPUTE_CAPABILITY_MAJOR"), attribute("COMPUTE_CAPABILITY_MINOR")
        if capability < (8, 0):
            raise DeviceUnavailable(f"{self.model} is too old: the kernels need compute capability 8.0")
        self.arch = catalogue.architecture(*capability)
        self.sm_count = attribute("MULTIPROCESSOR_COUNT")
        self.shared_limit = attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN")
        self.slow_float64 = attribute("SINGLE_TO_DOUBLE_PRECISION_PERF_RATIO") > 4
        # In bytes a second.
        self.bandwidth = attribute("MEMORY_CLOCK_RATE") * 2e3 * attribute("GLOBAL_MEMORY_BUS_WIDTH") / 8
        self.kernels = KernelPool(self.arch, kernel_dir)
        self.float64_handicap = 1  # divides any measured float64 rate
        self._stands_in = stand_in.asked_for()
        if self._stands_in:
            self.arch, self.shared_limit = self._stands_in, min(self.shared_limit, stand_in.SHARED_LIMIT)
            self.slow_float64, self.float64_handicap = True, 1 if self.slow_float64 else stand_in.FLOAT64_HANDICAP
        if tuning not in ("on", "off") and self.kernels.named(tuning.partition("+")[0]) is None:
            raise ValueError(f"tuning must be 'on', 'off' or the name of a kernel for {self.arch}, not {tuning!r}")
        self.tuning = tuning
        self.revision = 0  # counts the times that tuning has changed which kernel runs
        self._context = check(cuda.cuDevicePrimaryCtxRetain(handle))
        self.bind()
        status, free, self.memory_total = cuda.cuMemGetInfo()
        check((status,))
        self.stream = check(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING))
        budget = int(free * _DEFAULT_BUDGET_SHARE) if memory_budget is None else memory_budget
        self.pool = DevicePool(index, self.stream, budget)
        self.transfers = Transfers(self.stream, self.bind)
        self.poison = False  # for tests: fill each new buffer with a pattern that is NaN in every float type
        self.thread = _ThreadState()
        self.idle_events: list[Any] = []  # that can be timed
        self.dropped_graphs: deque[Any] = deque()  # filled by finalisers, which must make no driver call
        self._failure: str | None = None
        self._parts: dict[Callable[[CudaDevice], Any], Any] = {}
        self._making_part = threading.RLock()
        room = max(1, int(budget * _TABLE_BUDGET_SHARE))
        self._tables: LRUCache[Hashable, DeviceBuffer] = LRUCache(
            room, lambda table: max(table.nbytes, room // _MAX_TABLES, 1)
        )
        self._table_lock = threading.Lock()
        self._callers: list[None] = []  # one entry for each call in progress; a list needs no lock
        self._last_call = time.monotonic()

    def __enter__(self) -> CudaDevice:
        """Bind this thread, and count as a request's use of the card until the block ends."""
        self.bind()
        self._callers.append(None)
        return self

    def __exit__(self, *exception: object) -> None:
        self._last_call = time.monotonic()
        self._callers.pop()

    def call(self, work: Callable[..., T], *arguments: Any) -> T:
        """Call `work(self, *arguments)` under the device's context. After one fatal error, refuse everything."""
        if self._failure is not None:
            raise DeviceFailed(f"cuda:{self._index} is out of service: {self._failure}")
        try:
            with self:
                try:
                    return work(self, *arguments)
                except OutOfMemory:
                    self.forget()
                    self.destroy_dropped_graphs()
                return work(self, *arguments)
        except DeviceFailed as error:
            if self.is_healthy():
                raise RuntimeError(f"cuda:{self._index} refused a call: {error}") from error
            self._failure = str(error)
            raise

    def part(self, kind: Callable[[CudaDevice], P]) -> P:
        """This device's one instance of a kind of state, made on first use."""
        if kind not in self._parts:
            with self._making_part:
                if kind not in self._parts:
                    self._parts[kind] = kind(self)
        return cast(P, self._parts[kind])

    def forget(self) -> None:
        """Let go of the device memory that only saves time."""
        for part in list(self._parts.values()):
            part.forget()
        with self._table_lock:
            self._tables.clear()

    def close(self) -> None:
        self.forget()
        if self._failure is None:
            self._failure = "it was closed"
            if self.is_healthy():  # the last kernel may have faulted with nobody waiting for it
                self.destroy_dropped_graphs()
                self.pool.trim()
                self.transfers.close()

    def destroy_dropped_graphs(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                check(self.cuda.cuGraphExecDestroy(self.dropped_graphs.popleft()))

    def idle_seconds(self) -> float:
        return 0 if self._callers else time.monotonic() - self._last_call

    def is_healthy(self) -> bool:
        """A fault in a kernel spoils the context, and every later call reports it. A refused call spoils nothing."""
        return not self.cuda.cuCtxSetCurrent(self._context)[0] and not self.cuda.cuStreamSynchronize(self.stream)[0]

    def bind(self) -> None:
        check(self.cuda.cuCtxSetCurrent(self._context))

    def launch(self, variant: Variant, *arguments: float) -> None:
        """Pointers are passed as integers. Hold each buffer until this returns."""
        command = functools.partial(self.kernels.get(variant).launch, arguments)
        if self._stands_in:
            stand_in.require_fit(self.arch, variant, command)
        self._start(command)

    def allocate(self, size: int, dtype: DTypeLike) -> DeviceBuffer:
        return (self.thread.tape or self.pool).allocate(size, np.dtype(dtype))

    def empty(self, size: int, dtype: DTypeLike) -> DeviceBuffer:
        """A buffer for a kernel to fill."""
        buffer = self.allocate(size, dtype)
        if self.poison:
            self.fill_bytes(buffer, 0xFF)
        return buffer

    def zeros(self, size: int, dtype: DTypeLike) -> DeviceBuffer:
        buffer = self.allocate(size, dtype)
        self.fill_bytes(buffer, 0)
        return buffer

    def fill_bytes(self, buffer: DeviceBuffer, byte: int) -> None:
        fill, pointer, nbytes = self.cuda.cuMemsetD8Async, buffer.pointer, buffer.nbytes
        if nbytes:
            self._start(lambda stream: check(fill(pointer, byte, nbytes, stream)))

    def copy_bytes(self, target: int, source: int, nbytes: int) -> None:
        """Between two addresses on this device."""
        copy = self.cuda.cuMemcpyDtoDAsync
        if nbytes:
            self._start(lambda stream: check(copy(target, source, nbytes, stream)))

    def upload(self, array: np.ndarray) -> DeviceBuffer:
        """In a recording, the array is a constant."""
        buffer = self.pool.allocate(array.size, array.dtype)
        self.transfers.to_device(buffer.pointer, array)
        self.hold(buffer)
        return buffer

    def hold(self, owner: object) -> None:
        """If launches are being recorded, keep alive for their replays something that they point into."""
        if tape := self.thread.tape:
            tape.held.append(owner)

    def is_clear(self, flag: DeviceBuffer) -> bool:
        """Whether a kernel left its flag's first element at zero, as it does for the data that it suits.

        An optimistic thread takes that for granted, and reads the flag with its results.
        """
        if (unread := self.thread.unread_flags) is not None:
            unread.append(View(flag, ()))
            return True
        self.pool.reclaim()  # while the card is busy, and not when it next waits for the host
        is_set = bool(self.download(flag, 0, 1)[0])
        self.thread.refused |= is_set
        return not is_set

    def lock_pages(self, array: np.ndarray) -> None:
        locked.lock(array, self._context)

    def download(self, buffer: DeviceBuffer, start: int = 0, size: int | None = None) -> np.ndarray:
        """Wait for the work so far, and fetch a run of elements."""
        if self.thread.tape:
            raise CannotRecord("the host reads a result on the way")
        itemsize = buffer.dtype.itemsize
        nbytes = (buffer.size - start if size is None else size) * itemsize
        return self.transfers.to_host(buffer.pointer + start * itemsize, nbytes).view(buffer.dtype)

    def receive(self, buffer: DeviceBuffer, source: CudaDevice) -> DeviceBuffer:
        """A copy of another device's buffer, whose work on it must have finished."""
        if source._index not in self._peers:
            self._peers.add(source._index)
            if check(self.cuda.cuDeviceCanAccessPeer(self._handle, source._handle)):
                source.pool.share_with(self._index)  # without this the copy goes through the host
        copy = self.pool.allocate(buffer.size, buffer.dtype)
        if copy.nbytes:
            self.transfers.from_peer(copy.pointer, self._context, buffer.pointer, source._context, copy.nbytes)
        return copy

    def table(self, key: Hashable, make: Callable[[], np.ndarray]) -> DeviceBuffer:
        """A constant array, uploaded once and then found by its key while it stays in use."""
        with self._table_lock:
            buffer = self._tables.get(key)
        if buffer is None:
            buffer = self.upload(make())
            if buffer.nbytes <= self._tables.maxsize:
                with self._table_lock:
                    self._tables[key] = buffer
        self.hold(buffer)
        return buffer

    def synchronize(self) -> None:
        check(self.cuda.cuStreamSynchronize(self.stream))

    def _start(self, command: Command) -> None:
        if tape := self.thread.tape:
            tape.commands.append(command)
        else:
            command(self.stream)
