"""A query's parameters, each in the cheapest form that keeps its value."""

from __future__ import annotations

import base64
import itertools
import json
import uuid
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from einquery import wire
from einquery.arrays import native
from einquery.errors import Error

Params = Sequence[Any] | Mapping[str, Any] | None

_JSON_SCALARS = frozenset({type(None), bool, int, float, str})


class Packed(NamedTuple):
    values: list[Any] | dict[str, Any]  # those that JSON holds, with None in place of the others
    typed: list[tuple[int | str, str]]  # dates, decimals and the like, as Arrow
    vectors: list[tuple[int | str, str, tuple[int, ...]]]  # the element type and shape of each array of numbers
    numbers: list[np.ndarray]  # their cells, as bytes


def pack(params: Sequence[Any] | Mapping[str, Any]) -> Packed:
    if isinstance(params, str | bytes):
        raise Error("params must be a list or a dict")
    values: Any = dict(params) if isinstance(params, Mapping) else list(params)
    packed = Packed(values, [], [], [])
    for key in list(values) if isinstance(values, dict) else range(len(values)):
        value = values[key]
        if type(value) in _JSON_SCALARS:
            continue
        values[key] = None
        if (array := _as_numbers(value)) is not None:
            packed.vectors.append((key, array.dtype.str, array.shape))
            packed.numbers.append(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
            continue
        if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "mM":
            value = value.tolist()
        try:
            json.dumps(value)
            values[key] = value
        except TypeError:
            packed.typed.append((key, base64.b64encode(wire.serialize(_as_arrow(value))).decode()))
    return packed


def _as_numbers(value: Any) -> np.ndarray | None:
    """A vector or a matrix, if raw numbers give it back unchanged. A list does only if all its items are floats."""
    if type(value) is list and value:
        nested = type(value[0]) is list
        if nested and any(type(row) is not list or len(row) != len(value[0]) for row in value):
            return None
        if set(map(type, itertools.chain.from_iterable(value) if nested else value)) == {float}:
            return np.array(value)
    elif type(value) is np.ndarray and value.size and 0 < value.ndim <= wire.VECTOR_RANK:
        return native(value) if value.dtype.char in "?bBhHiIlLqQefd" else None
    return None


def _as_arrow(value: Any) -> pa.Array:
    value = _with_nanoseconds(value)
    if isinstance(value, list | tuple) and any(isinstance(item, uuid.UUID) for item in value):  # Arrow cannot infer it
        items = pa.array([item and item.bytes for item in value], pa.binary(16))
        return pa.ListArray.from_arrays([0, len(value)], pa.ExtensionArray.from_storage(pa.uuid(), items))
    if isinstance(value, pa.Scalar):
        return pa.repeat(value, 1)
    return pa.array(np.array([value]) if isinstance(value, np.generic) else [value])


def _with_nanoseconds(value: Any) -> Any:
    """Arrow takes pandas's Timestamp and Timedelta for Python's own, which end at microseconds."""
    if isinstance(value, list | tuple) and any(map(_has_nanoseconds, value)):
        return pa.scalar(list(value), pa.list_(_nanosecond_type(next(filter(_has_nanoseconds, value)))))
    return pa.scalar(value, _nanosecond_type(value)) if _has_nanoseconds(value) else value


def _has_nanoseconds(value: Any) -> bool:
    return bool(getattr(value, "nanosecond", 0) or getattr(value, "nanoseconds", 0))


def _nanosecond_type(value: Any) -> pa.DataType:
    return pa.timestamp("ns", value.tzinfo and "UTC") if hasattr(value, "tzinfo") else pa.duration("ns")
