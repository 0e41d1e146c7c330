"""Parameters that arrive as Arrow or as raw numbers, as the Python values that DuckDB binds."""

from __future__ import annotations

import datetime
import decimal
import math
from typing import Any

import duckdb
import numpy as np
import pyarrow as pa

from einquery import ipc_sizes, sizes
from einquery_server import memory
from einquery_server.api.service import too_large
from einquery_server.database.analysis.parameter_types import ANY_NUMBER
from einquery_server.errors import RequestError
from einquery_server.settings import Settings

_EXACT = 2**53  # a double holds every integer below this
_VALUE_BYTES = 48  # of a Python number in a list
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def read_table(stream: bytes, settings: Settings) -> pa.Table:
    """Parameters from an IPC stream, which may be compressed or encoded, but must be no larger than a request."""
    ipc_sizes.check(pa.py_buffer(stream), lambda total, _: check_size(total, settings))
    reader = pa.ipc.open_stream(stream)
    table = pa.Table.from_batches(memory.gather(reader, "the parameters"), reader.schema)
    table.validate(full=True)
    check_size(size := sum(map(sizes.decoded_bytes, table.to_batches())), settings)
    expect_values(size)
    return table


def check_size(size: int, settings: Settings) -> None:
    if size > settings.max_request_bytes:
        raise too_large("the size of the parameters", settings, "max_request_bytes")


def expect_values(size: int) -> None:
    """Take memory for the Python values of so many bytes of Arrow data."""
    memory.expect(_VALUE_BYTES * size // 4, "the parameters")


def from_arrow(column: pa.Array | pa.ChunkedArray, field: pa.Field | None = None) -> list[Any]:
    """Raises ValueError for a value that DuckDB cannot hold."""
    if field is not None and field.metadata == ANY_NUMBER and pa.types.is_floating(field.type):
        return [_as_literal(value) for value in column.to_pylist()]
    return [_exact(scalar) for scalar in column] if _has_nanoseconds(column.type) else list(column.to_pylist())


def from_array(array: np.ndarray) -> Any:
    """DuckDB takes an array of floats as it takes lists of them, and kernels need no lists."""
    if array.dtype in (np.float32, np.float64):
        return np.require(array, requirements="A")
    memory.expect(_VALUE_BYTES * array.size, "the parameters")
    return array.tolist()


def _as_literal(number: float | None) -> float | int | decimal.Decimal | None:
    """A number that a driver could only send as a double, with the type that it would have if written in the SQL."""
    if number is None or not math.isfinite(number):
        return number
    if abs(number) >= _EXACT:
        message = f"the parameter {number:g} may have been rounded on its way; give its type, as in ?::BIGINT"
        raise RequestError("invalid_parameters", message)
    if number.is_integer():
        return int(number)
    digits = decimal.Decimal(repr(number))
    return digits if len(digits.as_tuple().digits) <= 15 and digits.adjusted() >= -15 else number


def _has_nanoseconds(kind: pa.DataType) -> bool:
    if isinstance(kind, pa.DictionaryType):
        return _has_nanoseconds(kind.value_type)
    if getattr(kind, "unit", None) == "ns" or pa.types.is_interval(kind):
        return True
    return any(_has_nanoseconds(kind.field(at).type) for at in range(kind.num_fields))


def _exact(scalar: pa.Scalar) -> Any:
    """Python's dates and times end at microseconds, so a finer one goes to DuckDB as typed text."""
    kind = scalar.type
    if not scalar.is_valid or not _has_nanoseconds(kind):
        return scalar.as_py()
    if isinstance(kind, _LISTS):
        return [_exact(item) for item in scalar.values]
    if pa.types.is_struct(kind):
        return {name: _exact(item) for name, item in scalar.items()}
    if isinstance(kind, pa.DictionaryType):
        return _exact(scalar.value)
    if pa.types.is_interval(kind):
        months, days, nanoseconds = scalar.as_py()
        return _typed(f"{months} months {days} days {_microseconds(nanoseconds)} microseconds", "INTERVAL")
    if pa.types.is_duration(kind):
        return datetime.timedelta(microseconds=_microseconds(scalar.value))
    if pa.types.is_time(kind):
        finer = _typed(scalar.cast(pa.string()).as_py(), "TIME_NS")
        return finer if scalar.value % 1000 else scalar.cast(pa.time64("us")).as_py()
    if pa.types.is_timestamp(kind):
        text = str(np.datetime64(scalar.value, "ns"))
        finer = _typed(text, "TIMESTAMP_NS") if kind.tz is None else _typed(f"{text}+00", "TIMESTAMPTZ_NS")
        return finer if scalar.value % 1000 else scalar.cast(pa.timestamp("us", kind.tz)).as_py()
    raise ValueError(f"a parameter cannot be of the type {kind}")


def _typed(text: str, sql_type: str) -> duckdb.Value:
    return duckdb.Value(text, duckdb.sqltypes.DuckDBPyType(sql_type))


def _microseconds(nanoseconds: int) -> int:
    if nanoseconds % 1000:
        raise ValueError(f"an INTERVAL holds whole microseconds, and {nanoseconds:,} ns is none")
    return nanoseconds // 1000
