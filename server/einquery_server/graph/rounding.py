"""Terms that recover what float64 arithmetic rounds away, where DuckDB's answer depends on it."""

from __future__ import annotations

from einquery_kernels.formula import Op
from einquery_server.graph.terms import Const, Term, all_of, apply, const, select, total

_SPLITTER = 2.0**27 + 1


def product_error(a: Term, b: Term) -> Term:
    """The exact `a * b` less the rounded one, by Dekker's method. It is not finite for factors past about 1e300."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    leading = apply(Op.SUB, apply(Op.MUL, a_high, b_high), apply(Op.MUL, a, b))
    pairs = (a_high, b_low), (a_low, b_high), (a_low, b_low)
    return total([leading, *(apply(Op.MUL, x, y) for x, y in pairs if y is not const(0))])


def fused_multiply_add(a: Term, b: Term, c: Term) -> Term:
    """`a * b + c`, with the errors of the product and of the sum added back."""
    product = apply(Op.MUL, a, b)
    plain = apply(Op.ADD, product, c)
    from_c = apply(Op.SUB, plain, product)
    lost = apply(Op.ADD, apply(Op.SUB, product, apply(Op.SUB, plain, from_c)), apply(Op.SUB, c, from_c))
    refined = apply(Op.ADD, plain, apply(Op.ADD, lost, product_error(a, b)))
    differs = apply(Op.NOT, apply(Op.EQ, refined, plain))  # adding no error would still turn -0 into 0
    return select(all_of([apply(Op.IS_FINITE, refined), differs]), refined, plain)


def _halves(x: Term) -> tuple[Term, Term]:
    """Two numbers of 26 bits whose sum is x."""
    if isinstance(x, Const):
        leading = x.value * _SPLITTER - (x.value * _SPLITTER - x.value)
        return const(leading), const(x.value - leading)
    stretched = apply(Op.MUL, x, const(_SPLITTER))
    high = apply(Op.SUB, stretched, apply(Op.SUB, stretched, x))
    return high, apply(Op.SUB, x, high)
