"""What a device must do to run tensor programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol, Self

import numpy as np

from einquery_kernels.layout import Buffer, View

Precision = Literal["full", "float32", "bfloat16"]


class DeviceUnavailable(Exception):
    """The device cannot be opened. The message says why, and what would mend it."""


class OutOfMemory(Exception):
    """An allocation would pass the budget, or the device refused it. The device still works."""


class DeviceFailed(Exception):
    """The device is in a state from which no result can be trusted."""


class CannotRecord(Exception):
    """This work cannot be replayed, for the reason given. It can still be launched."""


class Computed(NamedTuple):
    view: View  # compact and row-major, at the start of its buffer
    kernel: str  # the variant that ran


class Operation(NamedTuple):
    """The two implementations of one of `ops`. Each takes its device, and then the same arguments."""

    reference: Callable[..., Computed]
    launch: Callable[..., Computed]


@dataclass(eq=False)
class Workspace:
    """Scratch memory for a run of launches, one at a time. The first that has a use for it makes the buffer."""

    nbytes: int  # the most that they should take
    buffer: Buffer | None = None


class Finished(NamedTuple):
    arrays: list[np.ndarray]  # flat, one for each view that was asked for
    seconds: list[float]  # of each lap
    refused: bool  # whether a kernel met data that it does not suit. If the work was optimistic, its results are void


class Submission(Protocol):
    """The work that one thread gives a device from entering this, up to one wait."""

    def __enter__(self) -> Self: ...

    def __exit__(self, *exception: object) -> None: ...

    def upload(self, arrays: Sequence[np.ndarray]) -> list[Buffer]:
        """Take flat, contiguous arrays. The small ones travel in one copy."""

    def lap(self) -> None:
        """End a span of work that is timed on the device, and start the next."""

    def finish(self, views: Sequence[View]) -> Finished:
        """Wait for the work, and fetch small, compact views of its results."""


Recordable = Callable[[Sequence[Buffer], Sequence[Buffer], Callable[[], None]], tuple[list[View], list[Buffer]]]
"""Runs operations on buffers that stand for a replay's arrays and for its buffers, and ends each lap with a call.

It returns the small views to fetch, and the buffers to leave on the device.
"""


class Replay(Protocol):
    """Recorded, optimistic work in memory of its own. Any other buffer that the work read must outlive each run."""

    nbytes: int

    @property
    def is_current(self) -> bool:
        """False once tuning has found a quicker kernel. Its results stay the same."""

    def run(self, arrays: Sequence[np.ndarray], buffers: Sequence[Buffer]) -> tuple[Finished, list[Buffer]]:
        """Do the work again on new values, and wait for it. The buffers that it gives are the caller's own."""


class DeviceInfo(NamedTuple):
    model: str
    memory_total: int
    memory_budget: int
    memory_used: int  # by live buffers
    kernels: tuple[str, ...]  # the variants loaded


class Backend(Protocol):
    """Any thread may call any method, on buffers made by any other. The same call gives the same bits.

    Buffers hold bool, the eight integer types, float16, ml_dtypes.bfloat16, float32 or float64. Work may still be
    running when a call returns; `download` and `synchronize` wait for it.
    """

    name: str  # "cpu" or "cuda:N"

    def upload(self, array: np.ndarray) -> Buffer:
        """Take a flat, contiguous array that nobody will change. The buffer may share its memory."""

    def revise(self, buffer: Buffer, array: np.ndarray, changed: Sequence[slice]) -> Buffer:
        """`upload`, for an array that has a buffer's cells but for some runs of them, and perhaps more after those."""

    def download(self, view: View) -> np.ndarray:
        """The cells of a compact view, in its shape. The caller must not change them."""

    def run(self, operation: Operation, *arguments: Any) -> Computed: ...

    def submit(self, optimistic: bool) -> Submission:
        """Some kernels suit most data only. An optimistic submission waits for none of them to say whether it did."""

    def record(self, work: Recordable, arrays: Sequence[np.ndarray], buffers: Sequence[Buffer], limit: int) -> Replay:
        """Record work on inputs of these sizes and types, in at most `limit` bytes. Raises CannotRecord."""

    def mark(self) -> Callable[[], None]:
        """A function that waits for the work given so far, and for none that is given later."""

    def synchronize(self) -> None: ...

    def info(self) -> DeviceInfo: ...

    def close(self) -> None: ...
