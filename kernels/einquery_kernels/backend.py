"""What a device must do to run tensor programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import numpy as np

from einquery_kernels.formula import Formula, Reduction
from einquery_kernels.layout import Buffer, View

Precision = Literal["full", "float32", "bfloat16"]


class DeviceUnavailable(Exception):
    """The device cannot be opened. The message says why, and what would mend it."""


class OutOfMemory(Exception):
    """An allocation would pass the budget, or the device refused it. The device still works."""


class DeviceFailed(Exception):
    """The device is in a state from which no result can be trusted."""


@dataclass(frozen=True)
class Contraction:
    """`out = alpha * sum(a * b) + beta * c`, with one integer naming each mode.

    No index repeats within a tensor, and every index is in at least two of the three. One that `a` and `b` share is
    summed (K) unless `out` has it too (batch). Extents agree, and may be 0. The inputs may differ in type.

    `dtype` is the result's. float64 accumulates in float64, unless `precision` allows less. float32 is as accurate
    as an IEEE float32 GEMM, unless `precision` is bfloat16. 16-bit floats accumulate in float32. int64 takes integer
    or bool inputs and is exact modulo 2**64; `magnitudes` then bounds the absolute values of `a` and of `b`.
    NaN and infinity propagate as IEEE says.
    """

    a: View
    a_indices: tuple[int, ...]
    b: View
    b_indices: tuple[int, ...]
    out_indices: tuple[int, ...]
    dtype: np.dtype
    precision: Precision = "full"
    magnitudes: tuple[int, int] | None = None
    alpha: float = 1
    beta: float = 0
    c: View | None = None  # with its modes in the order of `out_indices`


class Computed(NamedTuple):
    view: View  # compact and row-major, in a new buffer
    kernel: str  # the variant that ran


class Arrival(NamedTuple):
    """An array that is being filled, from its first byte on."""

    array: np.ndarray
    wait: Callable[[int], None]  # until so many bytes are there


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

    def download(self, view: View) -> np.ndarray:
        """A C-contiguous array of the view's shape and type, which the caller must not change."""

    def start_download(self, view: View) -> Arrival:
        """The same, but it may return before the cells are there."""

    def copy(self, view: View, dtype: np.dtype) -> Computed:
        """Repack a view, converting as `ndarray.astype` does. Integers do not pass through a float."""

    def contract(self, contraction: Contraction) -> Computed: ...

    def map(self, formula: Formula, inputs: Sequence[View], dtype: np.dtype, row_modes: int = 0) -> Computed:
        """Run a formula over one or more inputs of one shape. The last `row_modes` modes make a row."""

    def reduce(self, reduction: Reduction, formula: Formula, inputs: Sequence[View], kept: int) -> Computed:
        """Reduce a formula over all but the first `kept` modes, in float64, without storing its values.

        The formula has no ROW operation. Over no cells, sum is 0, min is NaN and max is -inf.
        """

    def top_k(self, view: View, k: int, largest: bool) -> Computed:
        """The int64 positions of the `k` best cells along the last mode, or of all if it has fewer, best first.

        The order is SQL's total order, exact for every type. Of equal cells, the lowest position comes first.
        """

    def attention(
        self, q: View, k: View, v: View, scale: float, limits: np.ndarray | None = None, precision: Precision = "full"
    ) -> Computed:
        """`softmax(scale * q @ k.T) @ v` as float64, shaped (batch, i, e), without storing the scores.

        `q`, `k` and `v` are (batch, i, d), (batch, j, d) and (batch, j, e), of any type. Row `i` sees only those `j`
        under `limits[i]`; nothing at another `j` reaches it, not even a NaN. The softmax subtracts the row's maximum,
        so a row is NaN if that is not finite, or if it sees no `j`.
        """

    def mark(self) -> Callable[[], None]:
        """A function that waits for the work given so far, and for none that is given later."""

    def synchronize(self) -> None: ...

    def info(self) -> DeviceInfo: ...

    def close(self) -> None: ...


def row_limits(limits: np.ndarray | None, rows: int, keys: int) -> np.ndarray:
    """How many keys each row of an attention sees."""
    return np.full(rows, keys, np.int64) if limits is None else np.clip(limits, 0, keys).astype(np.int64)
