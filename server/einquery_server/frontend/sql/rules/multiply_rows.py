"""The aggregate `product`."""

from __future__ import annotations

from collections.abc import Sequence

from einquery_kernels.formula import Op
from einquery_server.frontend.narrow import Narrowing
from einquery_server.frontend.sql.rules.measure_spread import Guard
from einquery_server.frontend.sql.rules.sums import Sums
from einquery_server.frontend.sql.rules.window_frames import FrameSums
from einquery_server.graph.axes import FIRST, Axis, cells
from einquery_server.graph.ordering import ranges
from einquery_server.graph.terms import FALSE, TRUE, Term, all_of, apply, const, read, select

_LARGEST_LN = 700  # of a size that neither overflows nor underflows


def multiply_rows(sums: Sums, value: Term, masks: Sequence[Term], guard: Guard) -> Term:
    """Where some factors grow a product and others shrink it, their order may decide whether it stays in range."""
    exponent = apply(Op.LN, apply(Op.ABS, value))
    signs = apply(Op.LT, FALSE, exponent), apply(Op.LT, exponent, FALSE)
    sizes = select(apply(Op.IS_FINITE, exponent), apply(Op.ABS, exponent), FALSE)
    farthest = apply(Op.MAX, *(sums.sum(sizes, [*masks, sign], written=False) for sign in signs))
    is_far = apply(Op.LT, const(_LARGEST_LN), farthest)
    guard(all_of([is_far, *(sums.any([*masks, sign]) for sign in signs)]), is_far)
    if isinstance(sums, FrameSums):
        return sums.product(value, masks)
    narrowing = Narrowing(sums.planner, sums.split(masks)[1], sums.summed, cells((*sums.kept, *sums.summed)))
    value = select(all_of(narrowing.masks), narrowing(value), TRUE)
    for axis in narrowing.axes:
        whole = ranges("product", [value], axis, unit := Axis(axis.name, 1), FALSE, const(axis.extent - 1))
        value = read(whole.node, (FIRST if at is unit else at for at in whole.at))
    return value
