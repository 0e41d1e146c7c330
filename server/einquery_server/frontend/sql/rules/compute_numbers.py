"""DuckDB's casts, operators and functions on numbers, as terms.

Kernels compute in float64. A FLOAT is rounded after each operation, as DuckDB rounds it. An integer or a decimal is
computed only where its bounds prove that it neither overflows its type nor outgrows float64's 53 bits. The one
exception is a product, which may go on to an exact sum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import product

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound.types import SqlType
from einquery_server.frontend.frame import Numeric
from einquery_server.frontend.sql.rules.float_functions import (
    BINARY,
    FLOAT_FUNCTIONS,
    UNARY,
    float_call,
    is_nan,
    to_places,
)
from einquery_server.graph.declined import Declined
from einquery_server.graph.terms import EXACT_IN_FLOAT64, FALSE, TRUE, Read, Term, all_of, apply, const, select

_SYNONYMS = {"add": "+", "subtract": "-", "multiply": "*", "mod": "%", "divide": "//"}
FUNCTIONS = {*FLOAT_FUNCTIONS, *_SYNONYMS, "greatest", "least", "sign"}


def literal(expr: e.Expr) -> Numeric | None:
    """A number written in the query, perhaps cast, if its value is plain without asking DuckDB."""
    source = expr.args[0] if isinstance(expr, e.Cast) else expr
    if not (isinstance(source, e.Constant) and expr.type.is_numeric):
        return None
    if source.value is None:
        return Numeric(expr.type, FALSE, FALSE, origin=(expr, {}))
    if isinstance(source.value, str) or not abs(source.value) <= 2**24:
        return None
    if source.type.is_integer and expr.type.is_integer:
        least, greatest = expr.type.range
        fits = least <= source.value <= greatest
        return Numeric(expr.type, const(source.value), TRUE, (int(source.value),) * 2, (expr, {})) if fits else None
    if (expr.type.id == "DOUBLE" and source.type.scale < 16) or (expr.type.is_float and source.type.is_integer):
        return Numeric(expr.type, const(source.value / 10**source.type.scale), origin=(expr, {}))
    return None


def narrow(number: Numeric) -> Numeric:
    if number.is_wide:
        raise Declined("integers past 2^53 can be multiplied and summed, but no more; cast them to DOUBLE")
    return number


def hull(numbers: Sequence[Numeric]) -> tuple[int, int]:
    return min((n.bounds[0] for n in numbers), default=0), max((n.bounds[1] for n in numbers), default=0)


def cast(number: Numeric, expr: e.Cast, guard: Callable[[Term], None]) -> Numeric:
    source, target, value = number.type, expr.type, number.value
    if target.id == "BOOLEAN":
        return Numeric(target, apply(Op.NOT, apply(Op.EQ, value, FALSE)), number.valid, (0, 1))
    if source.is_exact and target.is_exact and target.scale >= source.scale:
        factor = 10 ** (target.scale - source.scale)
        value = value if factor == 1 else apply(Op.MUL, value, const(_small(factor)))
        return _exact(target, value, number.valid, [bound * factor for bound in number.bounds])
    if source.is_exact and target.is_float:
        return Numeric(target, _to_float(number, target), number.valid)
    if source.is_float and target.is_float:
        if source.id == "FLOAT" or target.id == "DOUBLE":
            return replace(number, type=target)
        result, bounds = apply(Op.TO_FLOAT32, value), (0, 0)
        failure = all_of([apply(Op.IS_FINITE, value), apply(Op.NOT, apply(Op.IS_FINITE, result))])
    elif source.is_float and target.is_integer:
        bounds = max(target.range[0], -EXACT_IN_FLOAT64), min(target.range[1], EXACT_IN_FLOAT64)
        result = apply(Op.RINT, value)
        failure = apply(Op.OR, apply(Op.LT, value, const(bounds[0])), apply(Op.LT, const(bounds[1]), value))
    else:
        raise Declined(f"kernels do not cast {source.sql} to {target.sql}")
    guard(all_of([number.valid, failure]))
    return Numeric(target, result, number.valid, bounds)


def _to_float(number: Numeric, target: SqlType) -> Term:
    value = number.value
    if number.type.scale:
        if target.id == "FLOAT" or number.type.scale > 22:
            raise Declined(f"kernels do not cast {number.type.sql} to {target.sql}; cast it to DOUBLE")
        value = apply(Op.DIV, narrow(number).value, const(10**number.type.scale))
    elif not isinstance(value, Read) or target.id == "FLOAT":
        narrow(number)
    if not (isinstance(number.value, Read) or number.value.is_truth):
        value = apply(Op.ADD, value, FALSE)  # an integer has no negative zero
    return apply(Op.TO_FLOAT32, value) if target.id == "FLOAT" and number.magnitude > 2**24 else value


def call(expr: e.Call, args: list[Numeric]) -> Numeric:
    name, valid = _SYNONYMS.get(expr.name, expr.name), all_of(arg.valid for arg in args)
    if name in ("greatest", "least"):
        return _extreme(expr.type, Op.MAX if name == "greatest" else Op.MIN, [narrow(arg) for arg in args])
    if name == "+" and len(args) == 1:
        return args[0]
    if name == "sign":
        x = narrow(args[0]).value
        positive = all_of([apply(Op.LT, FALSE, x), apply(Op.NOT, is_nan(x))])
        return Numeric(expr.type, apply(Op.SUB, positive, apply(Op.LT, x, FALSE)), valid, (-1, 1))
    value = float_call(name, [arg.value for arg in args]) if all(arg.type.is_float for arg in args) else None
    if len(args) == 2 and args[0].type.is_float and args[1].type.is_integer:
        value = to_places(name, args[0].value, args[1].value, expr.type.id == "DOUBLE")
    if value:
        rounds = expr.type.id == "FLOAT" and len(args) == 2
        return Numeric(expr.type, apply(Op.TO_FLOAT32, value) if rounds else value, valid, (0, expr.type.is_exact))
    if expr.type.is_exact and all(arg.type.is_exact for arg in args):
        return _exact_call(name, expr.type, args, valid)
    raise Declined(f"kernels have no function {expr.name}")


def _exact_call(name: str, result: SqlType, args: list[Numeric], valid: Term) -> Numeric:
    a, b = args[0], args[-1]
    if name == "*" and result.scale == a.type.scale + b.type.scale:
        corners = [x * y for x, y in product(a.bounds, b.bounds)]
        return _exact(result, apply(Op.MUL, a.value, b.value), valid, corners)
    if any(narrow(arg).type.scale != result.scale for arg in args):
        raise Declined(f"kernels have no function {name} on decimals of different scales")
    if len(args) == 1 and name in ("-", "abs", "@"):
        bounds = [-bound for bound in a.bounds] if name == "-" else [0, a.magnitude]
        return _exact(result, apply(UNARY[name], a.value), valid, bounds)
    if len(args) == 2 and name in "+-":
        corners = [x + y if name == "+" else x - y for x, y in product(a.bounds, b.bounds)]
        return narrow(_exact(result, apply(BINARY[name], a.value, b.value), valid, corners))
    if len(args) == 2 and name in ("%", "//") and result.is_integer and b.bounds[0] > 0:
        remainder = apply(Op.FMOD, a.value, b.value)
        if name == "%":
            return _exact(
                result, remainder, valid, [max(min(a.bounds[0], 0), -b.bounds[1]), min(a.magnitude, b.bounds[1])]
            )
        quotient = apply(Op.DIV, apply(Op.SUB, a.value, remainder), b.value)
        return _exact(result, quotient, valid, [0, *a.bounds])
    raise Declined(f"kernels have no function {name} on {a.type.sql}, or its divisor may be zero; cast to DOUBLE")


def _exact(sql_type: SqlType, value: Term, valid: Term, corners: Sequence[int]) -> Numeric:
    least, greatest = sql_type.range
    if min(corners) < least or max(corners) > greatest:
        raise Declined(f"{sql_type.sql} arithmetic might overflow; cast to a wider type, or to DOUBLE")
    return Numeric(sql_type, value, valid, (min(corners), max(corners)))


def _extreme(sql_type: SqlType, op: Op, args: list[Numeric]) -> Numeric:
    """greatest and least skip NULLs."""
    identity = const(-np.inf if op == Op.MAX else np.nan)
    value, valid = select(args[0].valid, args[0].value, identity), args[0].valid
    for arg in args[1:]:
        value, valid = apply(op, value, select(arg.valid, arg.value, identity)), apply(Op.OR, valid, arg.valid)
    return Numeric(sql_type, value, valid, hull(args))


def _small(factor: int) -> int:
    if factor > EXACT_IN_FLOAT64:
        raise Declined("a decimal has too many places for kernels; cast it to DOUBLE")
    return factor
