"""Order statistics on a GPU. A short row is read once, into shared memory. A long one is read once for each byte."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from einquery_kernels.axes import common_axes, distance, is_tabled
from einquery_kernels.backend import Computed
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.words import Words, cached_plan, on_device
from einquery_kernels.layout import Mode, View, row_major
from einquery_kernels.ops.copy.launch import copy
from einquery_kernels.ops.nth_least.sizes import DIGITS, HELD_ROWS, THREADS, WARP_BYTES, read_as

_ROWS = "i32 i32 i64 i32 i32 i64 i64 i64 i64 i64 i32"
HELD = Variant("nth_least_held", "nth_least.cute.held", f"{_ROWS} i64 i32 i32")
COUNT, CHOOSE = (
    Variant(f"nth_least_{stage}", "nth_least.cute.radix", f"{_ROWS} i64 i64 i32 i64 i64", {"stage": stage})
    for stage in ("count", "choose")
)
VARIANTS = (HELD, COUNT, CHOOSE)

_BLOCKS_PER_SM = 32
_SPANS = 1 << 13, 1 << 30  # the fewest and the most cells that a block counts


@dataclass(frozen=True, eq=False)
class _Rows:
    words: np.ndarray
    terms: tuple[int, int]  # of a row's cells, and of its rank
    step: int | None  # from cell to cell, in elements. None if there is no one step
    interleaved: bool  # whether neighbouring rows lie closer than a row's cells


def nth_least(device: CudaDevice, values: View, ranks: View) -> Computed:
    rows, length, dtype = math.prod(ranks.shape), values.shape[-1], read_as(values.dtype)
    out, size = device.empty(2 * rows, np.float64), dtype.itemsize
    result = View(out, row_major((*ranks.shape, 2)))
    if not rows:
        return Computed(result, "empty")
    pitch = -(-length * size // WARP_BYTES) * WARP_BYTES + 4 * size  # the padding spreads rows over the banks
    is_held = HELD_ROWS * pitch <= device.shared_limit
    plan = _plan(values.modes, ranks.modes, size)
    if values.dtype != dtype or plan.step is None or not (is_held or plan.step == 1):
        values = copy(device, values, dtype).view
        plan = _plan(values.modes, ranks.modes, size)
    assert plan.step is not None
    words = on_device(device, plan)
    shared = (words.pointer, *plan.terms, address(values), address(ranks), out.pointer, rows, length, size)
    if not is_held:
        _by_radix(device, shared, rows, length, size)
        return Computed(result, "nth_least_radix")
    blocks = -(-rows // HELD_ROWS)
    device.launch(HELD, blocks, HELD_ROWS * pitch, *shared, plan.step * size, pitch, int(plan.interleaved))
    return Computed(result, HELD.name)


def _by_radix(device: CudaDevice, shared: tuple[int, ...], rows: int, length: int, size: int) -> None:
    wanted = max(1, device.sm_count * _BLOCKS_PER_SM // rows)
    span = min(max(_SPANS[0], -(-length // wanted)), _SPANS[1])
    segments = -(-length // span)
    buffers = [device.zeros(2 * rows * words, np.int64) for words in (2, DIGITS)]
    for done in range(size):
        arguments = (*shared, *(buffer.pointer for buffer in buffers), done, segments, span)
        device.launch(COUNT, rows * segments, 2 * 4 * DIGITS, *arguments)
        device.launch(CHOOSE, -(-2 * rows // THREADS), 0, *arguments)


@cached_plan
def _plan(values: tuple[Mode, ...], ranks: tuple[Mode, ...], size: int) -> _Rows:
    words, rows, row = Words(), common_axes([values[:-1], ranks])[::-1], common_axes([values[-1:]])
    starts, wanted = (words.add_terms(((a.extent, a.steps[n]) for a in rows), (size, 8)[n]) for n in range(2))
    step = None if len(row) > 1 or any(map(is_tabled, row)) else int(row[0].steps[0]) if row else 1
    interleaved = bool(rows and step and distance(rows[0].steps[0]) < abs(step))
    return _Rows(words.array(), (starts, wanted), step, interleaved)
