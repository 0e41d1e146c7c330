"""Each run's value of an expression over arguments alone: from Python where that is plainly exact, else DuckDB."""

from __future__ import annotations

import datetime
import decimal
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import unparse
from einquery_server.frontend.bound.types import SqlType
from einquery_server.frontend.parameters.arguments import ARGUMENTS, Arguments
from einquery_server.frontend.scratch import SCRATCH
from einquery_server.graph.axes import intern
from einquery_server.graph.declined import Declined
from einquery_server.graph.variables import Environment, Unmet, Variable
from einquery_server.tensor.host import one_array, storage_type, to_numbers

_ISO = re.compile(r"[1-9]\d{3}-\d\d-\d\d(?:[ T](?:[01]\d|2[0-3]):\d\d:\d\d(?:\.\d{1,6})?)?", re.ASCII)
_EPOCH = datetime.datetime(1970, 1, 1)


@dataclass(frozen=True, eq=False)
class Written(Variable[pa.Array]):
    """An expression's value as DuckDB gives it, in an array of one."""

    sql: str

    def evaluate(self, env: Environment) -> pa.Array:
        try:
            return env[SCRATCH].value(env[ARGUMENTS].render(self.sql))
        except Declined:
            raise Unmet from None


@dataclass(frozen=True, eq=False)
class Scalar(Variable[Any]):
    """The same as tensors hold it: a number, text, or an array of those. A time or a decimal is its integer.

    It is never NULL or NaN, and holds no NULL.
    """

    expr: e.Expr
    written: Written

    @classmethod
    def of(cls, expr: e.Expr) -> Scalar:
        sql = unparse.expression(expr)
        return intern((Scalar, sql), Scalar(expr, Written(sql)))

    def evaluate(self, env: Environment) -> Any:
        is_decimal = self.expr.type.innermost.id == "DECIMAL"
        value = None if is_decimal else _plain(self.expr, env[ARGUMENTS])
        if value is None:
            value = _as_held(env[self.written])
        elif isinstance(value, datetime.date):
            midnight = datetime.datetime(value.year, value.month, value.day)
            is_date = self.expr.type.id == "DATE"
            value = (midnight - _EPOCH).days if is_date else (value - _EPOCH) // datetime.timedelta(microseconds=1)
        if isinstance(value, float) and math.isnan(value):
            raise Unmet
        return value


def _as_held(array: pa.Array) -> Any:
    is_list = pa.types.is_list(array.type) or pa.types.is_fixed_size_list(array.type)
    items = one_array(array.flatten() if is_list else array)
    if array.null_count or items.null_count:
        raise Unmet
    if pa.types.is_string(items.type):
        return items.to_pylist() if is_list else items[0].as_py()
    if storage_type(items.type) is None:
        raise Unmet
    try:
        numbers = to_numbers(items)[0]
    except OverflowError:
        raise Unmet from None
    return numbers if is_list else numbers[0].item()


def _plain(expr: e.Expr, arguments: Arguments) -> Any:
    """The value of an argument or a constant under casts, or None if DuckDB must be asked."""
    if isinstance(expr, e.Parameter):
        return _cast(arguments[expr.name].value, expr.type, first=True)
    if isinstance(expr, e.Constant):
        return expr.value if expr.type.is_integer or expr.type.id in ("VARCHAR", "DOUBLE") else None
    return _cast(_plain(expr.args[0], arguments), expr.type, first=False) if isinstance(expr, e.Cast) else None


def _cast(value: Any, target: SqlType, first: bool) -> Any:
    """`first` says that the target is the argument's own type, or one that it adapts to."""
    match value:
        case bool():
            return value if target.id == "BOOLEAN" else None
        case int() if target.is_integer:
            return value if target.range[0] <= value <= target.range[1] else None
        case int() | float() | decimal.Decimal() if target.is_float and (type(value) is not int or abs(value) < 2**53):
            return None if (number := _floats(np.array([float(value)]), target)) is None else number.item()
        case decimal.Decimal() if first and target.id == "DECIMAL":
            return value
        case str() if target.id == "VARCHAR":
            return value
        case str() if target.id in ("DATE", "TIMESTAMP") and _ISO.fullmatch(value):
            try:
                moment = datetime.datetime.fromisoformat(value)
            except ValueError:
                return None
            return moment.date() if target.id == "DATE" else moment
        case datetime.datetime():
            return value if target.id == "TIMESTAMP" else None
        case datetime.date() if target.id in ("DATE", "TIMESTAMP"):
            return value if target.id == "DATE" else datetime.datetime(value.year, value.month, value.day)
        case list() if target.sql == "VARCHAR[]":
            return value
        case np.ndarray() if element := _element_type(target, value.shape):
            if element.is_float:
                return value if value.dtype == np.float32 else _floats(value.astype(np.float64, copy=False), element)
            if element.is_integer and value.dtype.kind == "i":
                return value if element.range[0] <= value.min() and value.max() <= element.range[1] else None
            return value if first and element.id == "DECIMAL" else None
    return None


def _element_type(target: SqlType, shape: tuple[int, ...]) -> SqlType | None:
    """That of the innermost values, if an array of this shape fits the target."""
    for extent in shape:
        if target.element is None or target.length not in (None, extent):
            return None
        target = target.element
    return target


def _floats(numbers: np.ndarray, target: SqlType) -> np.ndarray | None:
    """Not where DuckDB would refuse one, nor where rounding twice could differ from rounding a decimal once."""
    if not np.isfinite(numbers).all():
        return None
    if target.id == "DOUBLE":
        return numbers
    sizes = np.abs(numbers)
    unusual = (sizes > 3e38) | ((sizes < 2e-38) & (sizes > 0)) | (numbers.view(np.int64) & (2**29 - 1) == 2**28)
    return None if unusual.any() else numbers.astype(np.float32)
