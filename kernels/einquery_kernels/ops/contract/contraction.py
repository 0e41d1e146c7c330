"""What a contraction is asked to compute."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from einquery_kernels.backend import Precision, Workspace
from einquery_kernels.layout import View


@dataclass(frozen=True)
class Contraction:
    """`out = alpha * sum(a * b) + beta * c`, with one integer naming each mode.

    No index repeats within a tensor, and every index is in at least two of the three. One that `a` and `b` share is
    summed (K) unless `out` has it too (batch). Extents agree, and may be 0. The inputs may differ in type.

    `dtype` is the result's. float64 accumulates in float64, unless `precision` allows less. float32 is as accurate
    as an IEEE float32 GEMM, unless `precision` is bfloat16. 16-bit floats accumulate in float32. int64 takes integer
    or bool inputs and is exact modulo 2**64; `magnitudes` then bounds the absolute values of `a` and of `b`.
    NaN and infinity propagate as IEEE says. The sum starts from +0, even if it has one term.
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
    tune: bool = True  # whether a GPU may time other kernels for this layout once it is idle
    keep: bool = True  # whether a GPU may keep what it derives from an input that comes again
    workspace: Workspace | None = None  # without one, a GPU may take a share of its free memory

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result."""
        modes = dict(zip(self.a_indices + self.b_indices, self.a.modes + self.b.modes, strict=True))
        return tuple([modes[index].extent for index in self.out_indices])
