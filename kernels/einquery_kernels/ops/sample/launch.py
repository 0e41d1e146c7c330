"""A formula at entries, on a GPU."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.cuda.encoding import write_from_float
from einquery_kernels.formula import EMPTY_REDUCTIONS, Formula, Reduction
from einquery_kernels.layout import View, row_major
from einquery_kernels.ops.sample.program import COMBINING, Family, launch_over
from einquery_kernels.ops.sample.sizes import CELLS
from einquery_kernels.segments import Indexed

SAMPLE = Family.of("sample", "sample.cute.sample", "i64 " * 6 + "i32 " * 5)
VARIANTS = tuple(SAMPLE)

_MOST_REDUCING_LANES = 16


def sample(
    device: CudaDevice,
    formula: Formula,
    inputs: Sequence[Indexed],
    axis: int,
    dtype: np.dtype,
    reduction: Reduction,
    reduced: int,
) -> Computed:
    whole = inputs[0].shape(axis)
    shape = whole[: len(whole) - reduced]
    size, depth = math.prod(shape), math.prod(whole[len(shape) :])
    if 0 in whole:
        return Computed(
            View(device.upload(np.full(size, EMPTY_REDUCTIONS[reduction], dtype)), row_major(shape)), "empty"
        )
    out = device.empty(size, dtype)
    entries, trailing = shape[axis], math.prod(shape[axis + 1 :])
    log_lanes = (min(depth, _MOST_REDUCING_LANES) - 1 if reduced else min(trailing, 32) - 1).bit_length()
    columns = size // entries
    chunks = columns if reduced else -(-columns >> log_lanes)
    warps = chunks * -(-entries // (CELLS * 32 >> log_lanes))
    sizes = warps, chunks, columns, trailing, depth if reduced else 0, entries, log_lanes
    kinds = COMBINING[reduction], write_from_float(dtype), dtype.itemsize.bit_length() - 1
    kernel = launch_over(device, SAMPLE, 32 * warps, (out.pointer, *sizes, *kinds), formula, inputs, axis)
    return Computed(View(out, row_major(shape)), kernel)
