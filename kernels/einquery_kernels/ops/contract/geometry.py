"""The arguments that the general kernels share: a fold's axes as one device array, and how to store the result."""

from __future__ import annotations

import struct
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.ops.contract.fold import Axis
from einquery_kernels.ops.contract.plans import Call

ELEMENTS = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "i64": np.dtype(np.int64),
    "i32": np.dtype(np.int32),
    "i8": np.dtype(np.int8),
}

# a, b, then the fields of `Output` in cute/einfold.py
OPERANDS_SIGNATURE = "i64 i64 i64 i32 i32 i64 i64 i64"

_OUT_KINDS = {ELEMENTS[name]: kind for kind, name in enumerate(("f64", "f32", "f16", "bf16", "i64"))}
_AXIS_WORDS = 7


def encode(axes: Sequence[Axis], appendix: Sequence[int] = ()) -> np.ndarray:
    """The axes, then the appendix, then the offsets of each step that is no stride.

    An axis is its extent, 2**64 over that, its strides in `a`, `b` and the output, and where its tables for `a` and
    `b` start, or 0.
    """
    words: list[int] = []
    tables = []
    free = appendix_start(axes) + len(appendix)
    for axis in axes:
        strides, starts = [], []
        for step in axis.a, axis.b:
            strides.append(step if isinstance(step, int) else 0)
            starts.append(0 if isinstance(step, int) else free)
            if not isinstance(step, int):
                tables.append(step.offsets())
                free += axis.extent
        words += [axis.extent, _wrapped((2**64 - 1) // axis.extent), *strides, axis.out, *starts]
    return np.concatenate([np.array([*words, *appendix], np.int64), *tables], dtype=np.int64)


def appendix_start(axes: Sequence[Axis]) -> int:
    return _AXIS_WORDS * len(axes)


def output(call: Call) -> tuple[int, ...]:
    """The arguments that store `alpha * sum + beta * c`."""
    out = call.out
    if call.alpha == 1 and not call.c:
        return plain_output(out)
    scale = _wrapped if out.dtype.kind == "i" else _bits
    return out.pointer, _OUT_KINDS[out.dtype], 1, scale(call.alpha), scale(call.beta), call.c


def plain_output(out: DeviceBuffer) -> tuple[int, ...]:
    return out.pointer, _OUT_KINDS[out.dtype], 0, 1, 0, 0


def _wrapped(value: float) -> int:
    if value != int(value):
        raise ValueError(f"an integer contraction cannot be scaled by {value}")
    return (int(value) + 2**63) % 2**64 - 2**63


def _bits(value: float) -> int:
    return int(struct.unpack("q", struct.pack("d", value))[0])
