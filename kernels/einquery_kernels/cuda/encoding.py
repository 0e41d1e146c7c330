"""The codes by which launch code tells a kernel how to convert an element, and how to read an index term."""

from __future__ import annotations

from enum import IntEnum, auto

import ml_dtypes
import numpy as np

# The flags of an index term, above its shift.
TERM_IS_TABLE = 1 << 8
TERM_HAS_NEXT = 1 << 9
TERM_DIVIDES = 1 << 10  # or else the rest of the index is known to be under the extent

_BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


class Read(IntEnum):
    """How stored bits become a float64 or, for the last three, an int64."""

    BITS = 0
    F32 = auto()
    F16 = auto()
    BF16 = auto()
    I8 = auto()
    I16 = auto()
    I32 = auto()
    I64 = auto()
    U32 = auto()  # and every narrower unsigned type
    U64 = auto()
    EXTEND8 = auto()
    EXTEND16 = auto()
    EXTEND32 = auto()


class Write(IntEnum):
    """How a float64 or, for the last two, a 64-bit integer becomes bits, of which the low ones are stored."""

    BITS = 0
    F32 = auto()
    F16 = auto()
    BF16 = auto()
    INTEGER = auto()
    U64 = auto()
    BOOL = auto()
    I64_TO_F32 = auto()
    U64_TO_F32 = auto()


def read_as_float(dtype: np.dtype) -> Read:
    if dtype == _BFLOAT16:
        return Read.BF16
    if dtype.kind in "ub":
        return Read.U64 if dtype.itemsize == 8 else Read.U32
    return Read.BITS if dtype == np.float64 else Read[f"{dtype.kind.upper()}{8 * dtype.itemsize}"]


def write_from_float(dtype: np.dtype) -> Write:
    if dtype == _BFLOAT16:
        return Write.BF16
    if dtype.kind == "f":
        return Write.BITS if dtype.itemsize == 8 else Write[f"F{8 * dtype.itemsize}"]
    return Write.BOOL if dtype.kind == "b" else Write.U64 if dtype == np.uint64 else Write.INTEGER


def conversion(source: np.dtype, target: np.dtype) -> tuple[Read, Write]:
    """What `astype` does, with no rounding on the way."""
    if source == target:
        return Read.BITS, Write.BITS
    if source.kind in "iub" and target.kind in "iu":
        narrow = source.kind == "i" and source.itemsize < 8
        return Read[f"EXTEND{8 * source.itemsize}"] if narrow else Read.BITS, Write.BITS
    if source.kind in "iu" and source.itemsize == 8 and target == np.float32:
        return Read.BITS, Write.I64_TO_F32 if source.kind == "i" else Write.U64_TO_F32
    return read_as_float(source), write_from_float(target)
