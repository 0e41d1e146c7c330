"""Fused attention in float64."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from einquery_kernels.axes import common_axes
from einquery_kernels.backend import Computed, Precision
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.encoding import read_as_float
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.cuda.words import Words, cached_plan, on_device
from einquery_kernels.layout import Mode, View, row_major
from einquery_kernels.ops.attention.limits import limits_on
from einquery_kernels.ops.attention.sizes import ATTENTION_KEYS, ATTENTION_ROWS, ATTENTION_THREADS
from einquery_kernels.ops.attention.wgmma import ATTENTIONS, attend

_SIGNATURE = "i32 i32" + " i64" * 5 + " f64" + " i32" * 6
_ATTENTION = {
    width: Variant(f"attention_f64_{width}", "attention.cute.attention", _SIGNATURE, {"value_tiles": width // 8})
    for width in (32, 64)
}
_PACK = Variant("attention_pack", "attention.cute.attention", "i32 i32 i64 i32 i32 i32" + " i64" * 7 + " i32 i32")
VARIANTS = (*_ATTENTION.values(), _PACK, *ATTENTIONS.values())


@dataclass(frozen=True, eq=False)
class _Offsets:
    words: np.ndarray
    terms: list[int]


def attention(
    device: CudaDevice, q: View, k: View, v: View, scale: float, limits: np.ndarray | None, precision: Precision
) -> Computed:
    if precision == "bfloat16" and (rounded := attend(device, q, k, v, scale, limits)):
        return rounded
    (batches, rows, depth), (_, keys, width) = q.shape, v.shape
    shape = batches, rows, width
    out = device.empty(math.prod(shape), np.float64)
    if out.size == 0:
        return Computed(View(out, row_major(shape)), "empty")
    slab = 32 if width <= 32 else 64
    strips, slabs = -(-rows // ATTENTION_ROWS), -(-width // slab)
    depth_tiles, key_tiles = -(-depth // 8), -(-keys // ATTENTION_KEYS) * ATTENTION_KEYS // 8
    transposed = View(v.buffer, (v.modes[0], v.modes[2], v.modes[1]), v.offset)
    buffers = [
        _packed(device, q, strips * ATTENTION_ROWS // 8, depth_tiles),
        _packed(device, k, key_tiles, depth_tiles),
        _packed(device, transposed, slabs * slab // 8, key_tiles),
        limits_on(device, limits, rows, keys, ATTENTION_ROWS),
        out,
    ]
    shared = ATTENTION_THREADS // 32 * ATTENTION_ROWS * (2 + slab) * 8
    device.launch(
        _ATTENTION[slab],
        *(batches * slabs * strips, shared, *(buffer.pointer for buffer in buffers)),
        *(scale, rows, width, depth_tiles, key_tiles, strips, slabs),
    )
    return Computed(View(out, row_major(shape)), _ATTENTION[slab].name)


def _packed(device: CudaDevice, view: View, row_tiles: int, column_tiles: int) -> DeviceBuffer:
    batches, rows, columns = view.shape
    out = device.empty(batches * row_tiles * column_tiles * 64, np.float64)
    if out.size:
        plan = _plan(view.modes, view.dtype.itemsize)
        words = on_device(device, plan)
        device.launch(
            _PACK,
            *(-(-out.size // ATTENTION_THREADS), 0, words.pointer, *plan.terms, address(view), out.pointer, out.size),
            *(rows, columns, row_tiles, column_tiles, view.dtype.itemsize.bit_length() - 1, read_as_float(view.dtype)),
        )
    return out


@cached_plan
def _plan(modes: tuple[Mode, ...], itemsize: int) -> _Offsets:
    words = Words()
    axes = [common_axes([[mode]])[::-1] for mode in modes]
    terms = [words.add_terms(((extent, step) for extent, (step,) in own), itemsize) for own in axes]
    return _Offsets(words.array(), terms)
