"""The derivative of each pointwise operation by its arguments. This is no pass: `differentiate` uses it."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from einquery_kernels.formula import Op
from einquery_server.graph.declined import Declined
from einquery_server.graph.terms import FALSE, TRUE, Apply, Const, Term, apply, const, select
from einquery_server.passes.adjoints import Adjoint, nonzero

_add, _sub, _mul, _div, _neg, _sqrt = (partial(apply, op) for op in (Op.ADD, Op.SUB, Op.MUL, Op.DIV, Op.NEG, Op.SQRT))
_STEPS = {Op.EQ, Op.LT, Op.LE, Op.AND, Op.OR, Op.NOT, Op.IS_FINITE, Op.FLOOR, Op.CEIL, Op.TRUNC, Op.RINT}


def _power(a: Term, b: Term, result: Term) -> tuple[Term, Term]:
    """Neither `0 ^ b` nor `a ^ 0` varies, though the general formulas give NaN for them."""
    lowered = apply(Op.POW, a, _add(b, const(-1)))
    by_base = _mul(b, lowered) if isinstance(b, Const) and b.value else select(nonzero(b), _mul(b, lowered), FALSE)
    return by_base, select(nonzero(result), _mul(result, apply(Op.LN, a)), FALSE)


def _angle(y: Term, x: Term, _: Term) -> tuple[Term, Term]:
    squares = _add(_mul(x, x), _mul(y, y))
    return _div(x, squares), _neg(_div(y, squares))


# Each takes the arguments and then the result, and gives a slope for each argument.
_SLOPES: dict[Op, Callable[..., tuple[Term, ...]]] = {
    Op.ADD: lambda a, b, y: (TRUE, TRUE),
    Op.SUB: lambda a, b, y: (TRUE, const(-1)),
    Op.MUL: lambda a, b, y: (b, a),
    Op.DIV: lambda a, b, y: (_div(TRUE, b), _neg(_div(y, b))),
    Op.FMOD: lambda a, b, y: (TRUE, _div(_sub(y, a), b)),
    Op.POW: _power,
    Op.ATAN2: _angle,
    Op.NEG: lambda x, y: (const(-1),),
    Op.TO_FLOAT32: lambda x, y: (TRUE,),
    Op.ABS: lambda x, y: (_sub(apply(Op.LT, FALSE, x), apply(Op.LT, x, FALSE)),),
    Op.SQRT: lambda x, y: (_div(const(0.5), y),),
    Op.CBRT: lambda x, y: (_div(const(1 / 3), _mul(y, y)),),
    Op.EXP: lambda x, y: (y,),
    Op.LN: lambda x, y: (_div(TRUE, x),),
    Op.LOG2: lambda x, y: (_div(const(1 / math.log(2)), x),),
    Op.LOG10: lambda x, y: (_div(const(1 / math.log(10)), x),),
    Op.SIN: lambda x, y: (apply(Op.COS, x),),
    Op.COS: lambda x, y: (_neg(apply(Op.SIN, x)),),
    Op.TAN: lambda x, y: (_add(TRUE, _mul(y, y)),),
    Op.ASIN: lambda x, y: (_div(TRUE, _sqrt(_sub(TRUE, _mul(x, x)))),),
    Op.ACOS: lambda x, y: (_div(const(-1), _sqrt(_sub(TRUE, _mul(x, x)))),),
    Op.ATAN: lambda x, y: (_div(TRUE, _add(TRUE, _mul(x, x))),),
    Op.SINH: lambda x, y: (apply(Op.COSH, x),),
    Op.COSH: lambda x, y: (apply(Op.SINH, x),),
    Op.TANH: lambda x, y: (_sub(TRUE, _mul(y, y)),),
    Op.ASINH: lambda x, y: (_div(TRUE, apply(Op.COSH, y)),),
    Op.ACOSH: lambda x, y: (_div(TRUE, apply(Op.SINH, y)),),
    Op.ATANH: lambda x, y: (_div(TRUE, _sub(TRUE, _mul(x, x))),),
}


def carriers(term: Apply) -> tuple[Term, ...]:
    """The arguments that an operation has a slope by."""
    return () if term.op in _STEPS else term.args[1:] if term.op == Op.SELECT else term.args


def chained(term: Apply, adjoint: Adjoint) -> list[tuple[Term, Adjoint]]:
    """Each of an operation's `carriers`, with what it gets of the operation's adjoint."""
    a, b = term.args[0], term.args[-1]
    if term.op == Op.SELECT:
        return [(term.args[1], adjoint.where(a)), (b, adjoint.where(apply(Op.NOT, a)))]
    if term.op in (Op.MIN, Op.MAX):
        shared = adjoint.times(select(apply(Op.EQ, a, b), const(0.5), TRUE))
        return [(arg, shared.where(apply(Op.EQ, arg, term))) for arg in (a, b)]
    if term.op == Op.MUL and a is b:
        return [(a, adjoint.times(const(2)).times(a))]
    if term.op not in _SLOPES:
        raise Declined(f"{term.op.name.lower()} has no derivative")
    return list(zip(term.args, map(adjoint.times, _SLOPES[term.op](*term.args, term)), strict=True))
