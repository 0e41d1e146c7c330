"""Attention in bfloat16 on Hopper's tensor cores."""

from __future__ import annotations

import functools
import math

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.layout import Mode, Strided, View, row_major
from einquery_kernels.ops.attention.limits import limits_on
from einquery_kernels.ops.contract.fold import Axis, Fold, offsets
from einquery_kernels.ops.contract.wgmma.packing import MAX_TABLE, Packer, Packing
from einquery_kernels.ops.contract.wgmma.variants import ARCH, FLOAT_NAMES

ATTENTIONS = {
    width: Variant(
        f"wgmma_attention_{width}",
        "attention.cute.wgmma_attention",
        "i64 i64 i64 i64 i64 i64 i32 i32 i32 i32 i32 f32",
        {"width": width, "groups": groups, "stages": stages},
        (ARCH,),
    )
    for width, groups, stages in [(64, 3, 4), (128, 2, 3)]
}

_CACHED_BYTES = 32 << 20  # of keys and values, for the batches that run together
_SCALES = (2.0**-100, 2.0**100)  # the kernel takes a row's maximum before it scales, and holds the scale as float32


def attend(device: CudaDevice, q: View, k: View, v: View, scale: float, limits: np.ndarray | None) -> Computed | None:
    """None if the kernel does not suit these shapes, or meets an infinity or NaN, which needs an exact kernel."""
    (batches, queries, depth), (_, keys, columns) = q.shape, v.shape
    width = min((width for width in ATTENTIONS if width >= max(depth, columns)), default=None)
    if (
        device.arch != ARCH
        or width is None
        or 0 in (batches, queries, depth, keys, columns)
        or batches * max(queries, keys) > MAX_TABLE
        or not _SCALES[0] < scale < _SCALES[1]
        or any(view.dtype not in FLOAT_NAMES for view in (q, k, v))
    ):
        return None
    seen = None if limits is None else limits_on(device, limits, queries, keys)
    packed = [_packed(device, view, width) for view in (q, k, v)]
    shape, together = (batches, queries, columns), min(batches, max(1, _CACHED_BYTES // (4 * keys * width)))
    out, flag = device.empty(math.prod(shape), np.float64), device.zeros(1, np.int32)
    device.launch(
        ATTENTIONS[width],
        *(buffer.pointer if buffer else address(view) for buffer, view in zip(packed, (q, k, v), strict=True)),
        *(seen.pointer if seen else 0, out.pointer, flag.pointer),
        *(batches, together, queries, keys, columns, scale * math.log2(math.e)),
    )
    return Computed(View(out, row_major(shape)), ATTENTIONS[width].name) if device.is_clear(flag) else None


def _packed(device: CudaDevice, view: View, width: int) -> DeviceBuffer | None:
    """The view as compact bfloat16 rows of `width`, or None if it is that already."""
    packing = _packing(view.modes, view.dtype, width, address(view) % 16 == 0)
    if packing is None:
        return None
    tables = device.table(packing, lambda: packing.tables(offsets(packing.fold.k, "a")))
    return Packer(device, packing, tables)(address(view))


@functools.lru_cache(64)
def _packing(modes: tuple[Mode, ...], dtype: np.dtype, width: int, aligned: bool) -> Packing | None:
    batch, row, column = axes = [Axis(mode.extent, _step(mode), 0, 0) for mode in modes]
    wanted = (row.extent * width, width, 1)
    is_compact = all(axis.extent == 1 or axis.a == step for axis, step in zip(axes, wanted, strict=True))
    is_strided = all(isinstance(axis.a, int) for axis in axes)
    if FLOAT_NAMES[dtype] == "bf16" and is_strided and is_compact and column.extent == width and aligned:
        return None
    return Packing(Fold((row,), (), (column,), (batch,)), "a", dtype, "bf16", width)


def _step(mode: Mode) -> int | Mode:
    return int(mode.stride[0]) if isinstance(mode, Strided) and len(mode.stride) == 1 else mode
