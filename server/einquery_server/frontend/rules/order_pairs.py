"""Contract any number of operands two at a time, in the cheapest order."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import opt_einsum

from einquery_kernels.backend import Precision
from einquery_server.frontend import steps, terms
from einquery_server.frontend.terms import Axis, Read
from einquery_server.runtime.steps import FLOAT32, INT64, Load

_INT64_MAX = 2**63 - 1


def contract_all(
    operands: Sequence[Read], out: Sequence[Axis], dtype: np.dtype, precision: Precision, bound: int = _INT64_MAX
) -> Read:
    """The product of the operands, summed over the axes not in `out`. `bound` limits integers that were computed."""
    pending = list(operands) if len(operands) > 1 else [*operands, steps.ONE]
    between = FLOAT32 if dtype.kind != "i" and dtype.itemsize < 4 else dtype
    for pair in _pairs(pending, out):
        b, a = (pending.pop(number) for number in sorted(pair, reverse=True))
        if next((axis in a.axes for axis in reversed(out) if (axis in a.axes) != (axis in b.axes)), False):
            a, b = b, a  # the result's fastest axis is N
        needed = set(out).union(*(operand.axes for operand in pending))
        a, b = _summed_alone(a, b, needed, between, bound), _summed_alone(b, a, needed, between, bound)
        kept = [axis for axis in terms.union([a.axes, b.axes]) if axis in needed] if pending else out
        pending.append(_pair(a, b, kept, between if pending else dtype, precision, bound))
    return pending[0]


def _pairs(operands: Sequence[Read], out: Sequence[Axis]) -> list[tuple[int, ...]]:
    if len(operands) == 2:
        return [(0, 1)]
    axes = terms.union([*(operand.axes for operand in operands), out])
    letters = {axis: opt_einsum.get_symbol(n) for n, axis in enumerate(axes)}
    inputs = [frozenset(letters[axis] for axis in operand.axes) for operand in operands]
    sizes = {letters[axis]: max(axis.extent, 1) for axis in axes}
    find = opt_einsum.paths.optimal if len(operands) <= 5 else opt_einsum.paths.greedy
    if 5 < len(operands) <= 12:
        find = opt_einsum.paths.branch_2 if len(operands) <= 8 else opt_einsum.paths.branch_1
    return [tuple(pair) for pair in find(inputs, frozenset(letters[axis] for axis in out), sizes)]


def _summed_alone(operand: Read, other: Read, needed: set[Axis], dtype: np.dtype, bound: int) -> Read:
    """Sum first over the axes that only this operand has."""
    kept = [axis for axis in operand.axes if axis in needed or axis in other.axes]
    if len(kept) == len(operand.axes) or other is steps.ONE:
        return operand
    return _pair(operand, steps.ONE, kept, dtype, "full", bound)


def _pair(a: Read, b: Read, out: Sequence[Axis], dtype: np.dtype, precision: Precision, bound: int) -> Read:
    magnitudes = (_magnitude(a, bound), _magnitude(b, bound)) if dtype == INT64 else None
    return steps.contract(a, b, out, dtype, precision, magnitudes)


def _magnitude(operand: Read, bound: int) -> int:
    if operand.is_truth:
        return 1
    if isinstance(operand.step, Load):
        return max(map(abs, operand.step.source.bounds))
    return bound or _INT64_MAX
