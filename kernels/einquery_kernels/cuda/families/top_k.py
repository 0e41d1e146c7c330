"""The positions of the best cells along a view's last mode."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from einquery_kernels.axes import common_axes
from einquery_kernels.backend import Computed
from einquery_kernels.cuda.blocks import TOP_K_THREADS
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import Device, address
from einquery_kernels.cuda.families.copy import copy
from einquery_kernels.cuda.words import PlanCache, Words, on_device
from einquery_kernels.layout import Mode, Strided, View, row_major

SELECT = Variant("top_k_select", "top_k", "i32 i32 i64 i32" + " i64" * 7 + " i32 i32 i64 i64 i64", {"stage": "select"})
MERGE = Variant("top_k_merge", "top_k", "i32 i32" + " i64" * 9, {"stage": "merge"})
VARIANTS = (SELECT, MERGE)

_LONGEST_LIST = 256  # that insertion keeps in order. For a larger k, merging is a full sort until lists reach k
_WARPS_PER_SM = 64
_LONGEST_SPAN = 1 << 30
_WARPS = TOP_K_THREADS // 32


@dataclass(frozen=True, eq=False)
class _Rows:
    words: np.ndarray
    terms: int


def top_k(device: Device, view: View, k: int, largest: bool) -> Computed:
    *outer, length = view.shape
    rows, k = math.prod(outer), min(k, length)
    modes = row_major((*outer, k))
    if rows * k == 0:
        return Computed(View(device.empty(0, np.int64), modes), "empty")
    if view.modes[-1] != Strided((length,), (1,)):
        view = copy(device, view, view.dtype).view
    span = 32
    if k <= _LONGEST_LIST:
        wanted = max(1, device.sm_count * _WARPS_PER_SM // rows)
        span = min(_LONGEST_SPAN, max(4096, 64 * k, -(-length // (wanted * 512)) * 512))
    lists, kept = -(-length // span), min(k, span)
    keys, positions = (device.empty(rows * lists * kept, np.int64) for _ in range(2))
    plan = _plans(view.modes[:-1], view.dtype.itemsize)
    words = on_device(device, plan)
    device.launch(
        SELECT,
        *(-(-rows * lists // _WARPS), _WARPS * kept * 16, words.pointer, plan.terms),
        *(address(view), keys.pointer, positions.pointer, rows * lists, lists, span, length, kept),
        *(view.dtype.itemsize.bit_length() - 1, *_key_patterns(view.dtype), -1 if largest else 0),
    )
    while lists > 1:
        entries, halved = keys.size, (lists + 1) // 2
        merged = [device.empty(rows * halved * min(k, 2 * span), np.int64) for _ in range(2)]
        pointers = [buffer.pointer for buffer in (keys, positions, *merged)]
        device.launch(MERGE, -(-entries // TOP_K_THREADS), 0, *pointers, entries, lists, span, length, k)
        (keys, positions), lists, span = merged, halved, 2 * span
    return Computed(View(positions, modes), "top_k")


def _key_patterns(dtype: np.dtype) -> tuple[int, int]:
    """The bits of infinity, and those to flip to make an integer signed, with the element at the top of a word."""
    if dtype.kind in "iub":
        return 0, 0 if dtype.kind == "i" else -(1 << 63)
    return int(np.array(np.inf, dtype).view(f"u{dtype.itemsize}")) << 64 - 8 * dtype.itemsize, 0


def _plan(modes: tuple[Mode, ...], itemsize: int) -> _Rows:
    words = Words()
    terms = words.add_terms(((extent, step) for extent, (step,) in reversed(common_axes([modes]))), itemsize)
    return _Rows(words.array(), terms)


_plans = PlanCache(_plan)
