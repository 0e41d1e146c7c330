"""DuckDB's functions of floats, as terms. Outside its domain each gives NaN or an infinity, as C's does."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from einquery_kernels.formula import Op
from einquery_server.graph.rounding import product_error
from einquery_server.graph.terms import FALSE, TRUE, Const, Term, all_of, apply, const, select

_NAMED_ALIKE = """abs sqrt cbrt exp ln log2 log10 sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh gamma
lgamma floor ceil"""
UNARY = {name: Op[name.upper()] for name in _NAMED_ALIKE.split()}
UNARY |= {"@": Op.ABS, "-": Op.NEG, "ceiling": Op.CEIL, "trunc": Op.TRUNC, "log": Op.LOG10, "isfinite": Op.IS_FINITE}
BINARY = {"+": Op.ADD, "-": Op.SUB, "*": Op.MUL, "/": Op.DIV, "%": Op.FMOD, "atan2": Op.ATAN2}
BINARY |= dict.fromkeys(("pow", "power", "**", "^"), Op.POW)
_UNDER_A_HALF = 0.49999999999999994
_MOST_PLACES = 22  # 10 to a higher power is not exact


def is_nan(x: Term) -> Term:
    return apply(Op.EQ, x, const(math.nan))


def _nudge(x: Term) -> Term:
    """What to add to a number so that truncating it rounds it, with halves going away from zero."""
    positive = select(apply(Op.LT, FALSE, x), const(_UNDER_A_HALF), x)
    return select(apply(Op.LT, x, FALSE), const(-_UNDER_A_HALF), positive)


def _round(x: Term) -> Term:
    return apply(Op.TRUNC, apply(Op.ADD, x, _nudge(x)))


def _even(x: Term) -> Term:
    down, up = (apply(op, apply(Op.MUL, apply(op, x), const(0.5))) for op in (Op.FLOOR, Op.CEIL))
    return apply(Op.MUL, select(apply(Op.LT, x, FALSE), down, up), const(2))


def _floored_remainder(x: Term, y: Term) -> Term:
    remainder = apply(Op.FMOD, x, y)
    same_sign = apply(Op.EQ, apply(Op.LT, remainder, FALSE), apply(Op.LT, y, FALSE))
    return apply(Op.ADD, remainder, select(apply(Op.OR, same_sign, apply(Op.EQ, remainder, FALSE)), FALSE, y))


_COMPOSED: dict[tuple[str, int], Callable[..., Term | None]] = {
    ("isnan", 1): is_nan,
    ("isinf", 1): lambda x: apply(Op.EQ, apply(Op.ABS, x), const(math.inf)),
    ("radians", 1): lambda x: apply(Op.MUL, x, const(math.pi / 180)),
    ("degrees", 1): lambda x: apply(Op.MUL, x, const(180 / math.pi)),
    ("cot", 1): lambda x: apply(Op.DIV, TRUE, apply(Op.TAN, x)),
    ("round", 1): _round,
    ("even", 1): _even,
    ("log", 2): lambda base, x: apply(Op.DIV, apply(Op.LOG10, x), apply(Op.LOG10, base)),
    ("fmod", 2): _floored_remainder,
    ("//", 2): lambda x, y: apply(Op.DIV, x, y) if isinstance(y, Const) and y.value else None,  # by 0, it raises
}
FLOAT_FUNCTIONS = {*UNARY, *BINARY, *(name for name, _ in _COMPOSED)}


def float_call(name: str, args: Sequence[Term]) -> Term | None:
    if op := {1: UNARY, 2: BINARY}.get(len(args), {}).get(name):
        return apply(op, *args)
    composed = _COMPOSED.get((name, len(args)))
    return composed(*args) if composed else None


def to_places(name: str, x: Term, places: Term, is_double: bool) -> Term | None:
    """`round(x, places)` or `trunc(x, places)`."""
    if name not in ("round", "trunc") or not (isinstance(places, Const) and abs(places.value) <= _MOST_PLACES):
        return None
    scale = const(10 ** int(abs(places.value)))
    there, back = (Op.MUL, Op.DIV) if places.value >= 0 else (Op.DIV, Op.MUL)
    scaled = apply(there, x, scale)
    nudge = _nudge(scaled)
    if places.value > (0 if is_double else 12):  # the product may have been rounded up to a half
        is_half = apply(Op.EQ, apply(Op.ABS, apply(Op.SUB, scaled, apply(Op.TRUNC, scaled))), const(0.5))
        is_short = apply(Op.LT, apply(Op.MUL, product_error(x, scale), scaled), FALSE)
        nudge = select(all_of([is_half, is_short]), FALSE, nudge)
    result = apply(back, apply(Op.TRUNC, apply(Op.ADD, scaled, nudge) if name == "round" else scaled), scale)
    return select(apply(Op.IS_FINITE, result), result, x)
