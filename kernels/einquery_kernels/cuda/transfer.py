"""Copies between host and device, through a pool of pinned memory."""

from __future__ import annotations

import ctypes
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np

from einquery_kernels.backend import OutOfMemory
from einquery_kernels.cuda import driver, locked
from einquery_kernels.cuda.driver import check

_SMALL = 1 << 18  # below this the driver's own staging is as fast as ours
_CHUNK = 4 << 20
_LANES = 4  # one thread's memcpy is a quarter of the bus's speed
_WORKERS = 12  # several transfers may run at once
_PINNED_LIMIT = 2 << 30


def chunks(array: np.ndarray, limit: int, start: int = 0) -> Iterator[tuple[int, np.ndarray]]:
    """Views of at most `limit` bytes that cover an array in C order, each with the number of bytes before it."""
    if array.nbytes == 0:
        return
    if array.flags.c_contiguous:
        array = array.reshape(-1)
    row_bytes = array.nbytes // len(array)
    step = max(1, limit // row_bytes)
    for row in range(0, len(array), step):
        if row_bytes > limit:
            yield from chunks(array[row], limit, start + row * row_bytes)
        else:
            yield start + row * row_bytes, array[row : row + step]


class PinnedPool:
    """Blocks of page-locked memory. Pinning costs far more than a copy, so blocks are kept and lent again."""

    def __init__(self, limit: int) -> None:
        self._cuda = driver.load()
        self._limit = limit
        self._held = 0
        self._idle: list[tuple[int, int]] = []  # (size, pointer), longest idle first
        self._returned: deque[tuple[int, int]] = deque()  # filled by finalisers, which must take no lock
        self._lock = threading.Lock()

    def borrow(self, nbytes: int) -> np.ndarray | None:
        """Bytes that come back when the last array over them goes, or None if no more may be pinned."""
        step = 1 << max(nbytes.bit_length() - 3, 0)
        size = -(-nbytes // step) * step
        pointer = self._take(size) if size <= self._limit else None
        if pointer is None:
            return None
        block = (ctypes.c_uint8 * size).from_address(pointer)
        weakref.finalize(block, self._returned.append, (size, pointer))
        return np.frombuffer(memoryview(block), np.uint8, nbytes)

    @property
    def idle_bytes(self) -> int:
        with self._lock:
            self._collect()
            return sum(size for size, _ in self._idle)

    def trim(self) -> None:
        with self._lock:
            self._collect()
            self._shrink_to(0)

    def _take(self, size: int) -> int | None:
        with self._lock:
            self._collect()
            for position in reversed(range(len(self._idle))):
                if self._idle[position][0] == size:
                    return self._idle.pop(position)[1]
            self._shrink_to(self._limit - size)
            if self._held + size > self._limit:
                return None
            self._held += size
        try:
            return int(check(self._cuda.cuMemHostAlloc(size, self._cuda.CU_MEMHOSTALLOC_PORTABLE)))
        except OutOfMemory:
            with self._lock:
                self._held -= size
            return None

    def _collect(self) -> None:
        while self._returned:
            self._idle.append(self._returned.popleft())

    def _shrink_to(self, target: int) -> None:
        while self._idle and self._held > target:
            size, pointer = self._idle.pop(0)
            self._held -= size
            check(self._cuda.cuMemFreeHost(pointer))


class Transfers:
    """Large copies run on streams of their own, so that other requests' kernels go on meanwhile."""

    def __init__(self, stream: Any, bind: Callable[[], None]) -> None:
        self._cuda = driver.load()
        self._stream = stream
        self._bind = bind
        self.pinned = PinnedPool(_PINNED_LIMIT)
        self._idle_streams: list[tuple[Any, Any]] = []
        self._idle_events: list[Any] = []
        self._workers = ThreadPoolExecutor(_WORKERS, thread_name_prefix="einquery-copy")

    def to_device(self, pointer: int, source: np.ndarray) -> None:
        """The cells of an array with any strides, in C order."""
        if source.nbytes >= _SMALL and (lines := locked.lines_of(source)):
            self._send_lines(pointer, lines)
        elif source.nbytes >= _SMALL:
            self._in_lanes(self._send, pointer, source)
        elif source.nbytes:
            # From pageable memory, the driver has taken its copy by the time this returns.
            pageable = source.copy(order="C")
            check(self._cuda.cuMemcpyHtoDAsync(pointer, pageable.ctypes.data, source.nbytes, self._stream))

    def to_host(self, pointer: int, nbytes: int) -> np.ndarray:
        if nbytes < _SMALL:
            target = np.empty(nbytes, np.uint8)
            if nbytes:
                self._copy(self._cuda.cuMemcpyDtoHAsync, target.ctypes.data, pointer, nbytes, self._stream)
        elif (pinned := self.pinned.borrow(nbytes)) is not None:
            target = pinned
            with self._side_stream() as stream:
                self._copy(self._cuda.cuMemcpyDtoHAsync, target.ctypes.data, pointer, nbytes, stream)
        else:
            target = np.empty(nbytes, np.uint8)
            self._in_lanes(self._fetch, pointer, target)
        return target

    def into_host(self, pointer: int, target: np.ndarray) -> None:
        """Fill an array with any strides, in C order, from memory whose work has finished."""
        self._in_lanes(self._fetch, pointer, target, in_turn=False)

    def from_peer(self, pointer: int, context: Any, source: int, source_context: Any, nbytes: int) -> None:
        with self._side_stream() as stream:
            check(self._cuda.cuMemcpyPeerAsync(pointer, context, source, source_context, nbytes, stream))
            check(self._cuda.cuStreamSynchronize(stream))

    def mark(self) -> Callable[[], None]:
        """Gives a function that waits for the work that the main stream has been given so far."""
        event = self._event()

        def wait() -> None:
            check(self._cuda.cuEventSynchronize(event))

        weakref.finalize(wait, self._idle_events.append, event)
        check(self._cuda.cuEventRecord(event, self._stream))
        return wait

    def close(self) -> None:
        self._workers.shutdown()
        self.pinned.trim()

    def _in_lanes(self, move: Callable[..., None], pointer: int, host: np.ndarray, in_turn: bool = True) -> None:
        parts = list(chunks(host, _CHUNK))

        def lane(first: int) -> None:
            self._bind()
            stage = self.pinned.borrow(_CHUNK)
            if stage is None:
                stage = np.empty(_CHUNK, np.uint8)
            with self._side_stream(in_turn) as stream:
                for start, part in parts[first::_LANES]:
                    move(pointer + start, part, stage[: part.nbytes].view(part.dtype).reshape(part.shape), stream)

        others = [self._workers.submit(lane, first) for first in range(1, min(_LANES, len(parts)))]
        try:
            lane(0)
        finally:
            errors = [other.exception() for other in others]  # no lane may outlive the buffers
        for error in filter(None, errors):
            raise error

    def _send_lines(self, pointer: int, lines: locked.Lines) -> None:
        cuda = self._cuda
        with self._side_stream() as stream:
            if lines.height == 1:
                check(cuda.cuMemcpyHtoDAsync(pointer, lines.first, lines.width, stream))
            else:
                copy, kinds = cuda.CUDA_MEMCPY2D(), cuda.CUmemorytype
                copy.srcMemoryType, copy.srcHost, copy.srcPitch = kinds.CU_MEMORYTYPE_HOST, lines.first, lines.pitch
                copy.dstMemoryType, copy.dstDevice, copy.dstPitch = kinds.CU_MEMORYTYPE_DEVICE, pointer, lines.width
                copy.WidthInBytes, copy.Height = lines.width, lines.height
                check(cuda.cuMemcpy2DAsync(copy, stream))
            check(cuda.cuStreamSynchronize(stream))

    def _send(self, pointer: int, part: np.ndarray, stage: np.ndarray, stream: Any) -> None:
        np.copyto(stage, part)
        self._copy(self._cuda.cuMemcpyHtoDAsync, pointer, stage.ctypes.data, part.nbytes, stream)

    def _fetch(self, pointer: int, part: np.ndarray, stage: np.ndarray, stream: Any) -> None:
        self._copy(self._cuda.cuMemcpyDtoHAsync, stage.ctypes.data, pointer, part.nbytes, stream)
        np.copyto(part, stage)

    def _copy(self, start: Callable[..., Any], target: int, source: int, nbytes: int, stream: Any) -> None:
        check(start(target, source, nbytes, stream))
        check(self._cuda.cuStreamSynchronize(stream))

    def _event(self) -> Any:
        try:
            return self._idle_events.pop()
        except IndexError:
            return check(self._cuda.cuEventCreate(self._cuda.CUevent_flags.CU_EVENT_DISABLE_TIMING))

    @contextmanager
    def _side_stream(self, in_turn: bool = True) -> Iterator[Any]:
        """A stream for this thread alone. In turn, it starts after the work that the main one has been given so far."""
        cuda = self._cuda
        try:
            stream, event = self._idle_streams.pop()
        except IndexError:
            stream, event = check(cuda.cuStreamCreate(cuda.CUstream_flags.CU_STREAM_NON_BLOCKING)), self._event()
        if in_turn:
            check(cuda.cuEventRecord(event, self._stream))
            check(cuda.cuStreamWaitEvent(stream, event, 0))
        yield stream
        self._idle_streams.append((stream, event))
