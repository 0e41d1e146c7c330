"""A frame's masks, sorted by what a search among the rows of one axis does with each."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from einquery_kernels.formula import Op
from einquery_kernels.layout import row_major
from einquery_kernels.ops.search.problem import MOST_COMPARISONS, Outcome
from einquery_server.frontend.given import Compared, Numbers
from einquery_server.frontend.planner import Planner
from einquery_server.graph.axes import Axis
from einquery_server.graph.distances import Measure, measured
from einquery_server.graph.inputs import Given, cells_of, constant
from einquery_server.graph.nodes import laid_out
from einquery_server.graph.positions import looked_up
from einquery_server.graph.terms import (
    EXACT_IN_FLOAT64,
    FLOAT64,
    INT64,
    Apply,
    Read,
    Term,
    all_of,
    apply,
    is_op,
    map_reads,
    read,
)
from einquery_server.tensor.handle import Tensor

_PASSING = {Op.LT: Outcome.LESS, Op.LE: ~Outcome.GREATER, Op.EQ: Outcome.EQUAL}
_MIRRORED = {Op.LT: Outcome.GREATER, Op.LE: ~Outcome.LESS, Op.EQ: Outcome.EQUAL}
_FEW_LABELS = 1 << 12  # the host compares so many as quickly as a kernel starts


class Bound(NamedTuple):
    """A mask that compares a measure with something else."""

    measure: Measure
    limit: Term  # which the measure's score reaches wherever the mask passes
    wants_largest: bool  # whether it passes the greater scores
    passes_nan: bool


def bound_in(mask: Term, score: Term | None = None) -> Bound | None:
    """With a `score`, only a bound on that very term, or on a function of it."""
    if not is_op(mask, Op.LT, Op.LE):
        return None
    for at_least, (term, other) in (False, mask.args), (True, mask.args[::-1]):
        measure = measured(term)
        if measure is None or not set(other.axes) < set(term.axes):
            continue
        if score is None or score is measure.score or score in measure.steps:
            inner = (
                measure._replace(steps=measure.steps[: measure.steps.index(score)])
                if score in measure.steps
                else measure
            )
            return Bound(measure, measure.limit(other, at_least), at_least == inner.rises, at_least)
    return None


@dataclass
class SortedMasks:
    outside: list[Term] = field(default_factory=list)  # those that do not vary with the row
    present: list[Term] = field(default_factory=list)  # those that vary with the row alone
    compared: list[Term] = field(default_factory=list)  # those that compare a row's key with a probe's
    keys: tuple[Term, ...] = ()  # a probe's and a row's, for each of those
    passes: tuple[Outcome, ...] = ()
    others: list[Term] = field(default_factory=list)

    def on_device(self, planner: Planner) -> Term:
        """Which rows are present, with no work for the host that grows with the rows."""
        return map_reads(all_of(self.present), lambda own: _compared_on_device(planner, own) or _by_code(planner, own))


def sort_masks(masks: Sequence[Term], over: Axis) -> SortedMasks:
    found = SortedMasks()
    for mask in dict.fromkeys(masks):
        if over not in mask.axes:
            found.outside.append(mask)
        elif mask.axes == (over,) and not bound_in(mask):
            found.present.append(mask)
        elif len(found.compared) < MOST_COMPARISONS and (comparison := _comparison(mask, over)):
            found.compared.append(mask)
            found.keys, found.passes = (*found.keys, *comparison[:2]), (*found.passes, comparison[2])
        else:
            found.others.append(mask)
    return found


def _comparison(mask: Term, over: Axis) -> tuple[Term, Term, Outcome] | None:
    test = mask.args[0] if is_op(mask, Op.NOT) else mask
    if not (isinstance(test, Apply) and test.op in _PASSING and all(map(_is_key, test.args))):
        return None
    for (row, probe), outcomes in (test.args, _PASSING), (test.args[::-1], _MIRRORED):
        if row.axes == (over,) and over not in probe.axes:
            return probe, row, outcomes[test.op] if test is mask else ~outcomes[test.op]
    return None


def _is_view(table: np.ndarray, tensor: Tensor) -> bool:
    """Whether it is the tensor's flat buffer itself."""
    is_alike = tensor.storage.is_on_host and (table.dtype, table.strides) == (tensor.dtype, (table.itemsize,))
    return is_alike and table.ctypes.data == tensor.data.ctypes.data


def _is_key(term: Term) -> bool:
    """Whether it is a read that holds no NaN."""
    if isinstance(term, Read) and term.node.dtype.kind in "biu":
        return True
    return (cells := cells_of(term)) is not None and cells.finite()


def _by_code(planner: Planner, source: Read) -> Term:
    """A mask over a column's dictionary is read at the column's resident codes, not through a table made of them."""
    if len(source.at) != 1 or isinstance(at := source.at[0], Axis) or at.table.size <= _FEW_LABELS:
        return source
    for tensor, codes in planner.inputs.items():
        if isinstance(tensor, Tensor) and tensor.modes == row_major([at.table.size]) and _is_view(at.table, tensor):
            entry = Axis("label", source.node.axes[0].extent)
            return looked_up(read(source.node, [entry]), [entry], laid_out(read(codes, at.axes), at.axes, INT64))
    return source


def _compared_on_device(planner: Planner, source: Read) -> Term | None:
    """For a mask that the host would work out on each run from many integers or times."""
    compared = source.node.value if isinstance(source.node, Given) else None
    if not (isinstance(compared, Compared) and len(compared.labels) > _FEW_LABELS and compared.is_of_integers):
        return None
    numbers = compared.labels.numbers[0]
    if max(map(abs, numbers.bounds)) >= EXACT_IN_FLOAT64 or any(
        np.ndim(planner.env[each]) for each in compared.scalars
    ):
        return None
    test, is_negated = compared.plain_test
    op, labels = {"<": Op.LT, "<=": Op.LE}.get(test, Op.EQ), constant(numbers, source.at)
    values = (read(Given((), FLOAT64, Numbers(scalar, (), FLOAT64, None)), ()) for scalar in compared.scalars)
    fails = all_of(apply(Op.NOT, apply(op, labels, value)) for value in values)
    return fails if is_negated else apply(Op.NOT, fails)
