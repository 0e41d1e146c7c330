"""NumPy arrays as tables."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import pyarrow as pa

from einquery.dense import COMPLEX_TYPES, Cells, Dense, Labels, complex_column
from einquery.errors import Error
from einquery.names import folded

VALUE = "v"
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)
_LETTERS = "ijklmnopqrstu"


def is_number(dtype: np.dtype) -> bool:
    """Whether it is a real type that the dense form can hold cells of."""
    return dtype == BFLOAT16 or (dtype.kind in "biuf" and dtype.itemsize <= 8)


def is_complex(dtype: np.dtype) -> bool:
    return dtype.kind == "c" and dtype.itemsize <= 16


def is_half(dtype: np.dtype) -> bool:
    return dtype == BFLOAT16 or (dtype.kind == "f" and dtype.itemsize == 2)


def arrow_type(dtype: np.dtype) -> pa.DataType:
    """The column type for numbers of this type. SQL has no 16-bit floats, so those appear as FLOAT."""
    if is_complex(dtype):
        return COMPLEX_TYPES[dtype.newbyteorder("=")]
    return pa.float32() if is_half(dtype) else pa.from_numpy_dtype(dtype.newbyteorder("="))


def native(array: np.ndarray) -> np.ndarray:
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def check_number(dtype: np.dtype) -> None:
    if not (is_number(dtype) or is_complex(dtype)):
        raise Error(
            f"an array must hold booleans, integers, floats or complex numbers, not {dtype}", "unsupported_type"
        )


def to_arrow(values: np.ndarray, nan_as_null: bool = False) -> pa.Array:
    """A flat array of any element type as a column that DuckDB can store."""
    mask = np.ma.getmaskarray(values) if np.ma.is_masked(values) else None
    values = native(np.asarray(values))
    if values.dtype.kind == "c":
        check_number(values.dtype)
        null = (np.isnan(values) & nan_as_null) | (False if mask is None else mask)
        return complex_column(values, ~null if null.any() else None)
    if is_half(values.dtype):
        values = values.astype(np.float32)
    elif values.dtype.kind in "mM" and np.datetime_data(values.dtype)[0] in ("Y", "M", "W", "D", "h", "m"):
        values = values if values.dtype == "M8[D]" else values.astype(f"{values.dtype.kind}8[s]")
    elif values.dtype.kind in "ST":
        values = values.astype(object)  # Arrow would cut bytes at the first zero
    return pa.array(values, mask=mask, from_pandas=nan_as_null or values.dtype.kind == "O")


def axis_names(dims: Sequence[str] | None, rank: int, values: Sequence[str] = (VALUE,)) -> tuple[str, ...]:
    """The key columns of an array's table: `dims` once checked, or by default i, j, k and so on."""
    if dims is None:
        return tuple(_LETTERS[:rank]) if rank <= len(_LETTERS) else tuple(f"d{axis}" for axis in range(rank))
    if len(dims) != rank:
        raise Error(f"dims names {len(dims)} axes ({', '.join(dims)}), but the array has {rank}")
    seen = set(map(folded, values))
    for name in dims:
        if not name or folded(name) in seen:
            raise Error(f"dims cannot use the name {name!r}: it is empty, repeated, or that of the value column")
        seen.add(folded(name))
    return tuple(dims)


def dense_from_array(array: np.ndarray, dims: Sequence[str] | None = None) -> Dense:
    """The table of an array of numbers: a key column for each axis, 0 to n-1, then `v`. Masked cells are NULL."""
    check_number(array.dtype)
    names = axis_names(dims, array.ndim)
    valid = np.asarray(~np.ma.getmaskarray(array)) if np.ma.is_masked(array) else None
    keys = [Labels(axis, pa.array(np.arange(extent)), positional=True) for axis, extent in enumerate(array.shape)]
    fields = [*((name, pa.int64()) for name in names), (VALUE, arrow_type(array.dtype))]
    return Dense(pa.schema(fields), array.shape, (*keys, Cells(native(np.asarray(array)), valid)))
