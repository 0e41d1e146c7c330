"""How a kernel family offers to run a contraction.

Each family defines `plans(device, problem) -> Iterable[ContractionPlan]`. It is called once for each new layout,
and should be quick: anything slow, such as uploading tables, belongs in `ContractionPlan.prepare`.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import NamedTuple

import numpy as np

from einquery_kernels.backend import Precision, Workspace
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.layout import View
from einquery_kernels.ops.contract.fold import Fold

# An H100's figures. Estimates are only compared with each other, so they serve for other cards too.
BYTES_PER_SECOND = 2.8e12
LAUNCH_SECONDS = 4e-6


class Problem(NamedTuple):
    """All that is known of a contraction before its data. Every extent is at least 1."""

    fold: Fold
    a_dtype: np.dtype
    b_dtype: np.dtype
    dtype: np.dtype
    precision: Precision
    magnitudes: tuple[int, int] | None  # rounded up to 2**n - 1 or 2**n
    a_alignment: int  # of the view's address in bytes, at most 16
    b_alignment: int
    scaled: bool  # whether alpha is other than 1, or there is a `c`


class Call(NamedTuple):
    """`out = alpha * sum(a * b) + beta * c`. `c` is 16-byte aligned and has the type and layout of `out`."""

    a: View
    b: View
    out: DeviceBuffer
    alpha: float
    beta: float
    c: int  # an address, or 0 if there is nothing to add
    keep: bool = False  # whether what is derived from `a` and `b` may be kept for later calls
    workspace: Workspace | None = None


Runner = Callable[[Call], bool]
"""Writes every cell of `out`, or returns False if this data does not suit it; the next plan then runs."""


class ContractionPlan(NamedTuple):
    name: str  # the main variant's name, then any "+detail"; unique among a problem's plans
    seconds: float  # an estimate of everything that a call pays for
    prepare: Callable[[], Runner]
    rounding: Hashable = None  # plans that give the same value here, other than None, give the same bits
