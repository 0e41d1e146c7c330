"""A comparison of the keys of two tables is a mask over their pairs, for a search or a sparse product to apply."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from einquery_kernels.formula import Op
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.frame import Frame, Labelled, Vector
from einquery_server.frontend.planner import Planner
from einquery_server.graph.inputs import constant
from einquery_server.graph.links import links_in
from einquery_server.graph.terms import EXACT_IN_FLOAT64, Term, all_of, apply

_OPS = {"=": Op.EQ, "<>": Op.EQ, "<": Op.LT, "<=": Op.LE, ">": Op.LT, ">=": Op.LE}
# An equality that fewer pairs than this share pass is an ordinary join. For many matches, the second share counts.
_LEAST_SHARES = 1 / 64, 1 / 4096
_MANY_MATCHES = 1 << 20


def compare_keys(planner: Planner, frame: Frame, condition: e.Expr) -> Frame | None:
    if not (isinstance(condition, e.Form) and condition.name in _OPS) or e.parameters(condition):
        return None
    vectors = {column.axes for column in frame.columns if isinstance(column, Vector) and len(column.axes) == 1}
    if condition.name != "=":
        vectors |= {(axis,) for each in links_in(frame.masks) for axis in each.axes}
    inputs = [[frame.columns[number] for number in e.refs(side)] for side in condition.args]
    if not all(len(own) == 1 and isinstance(own[0], Labelled) and own[0].axes in vectors for own in inputs):
        return None
    a, b = (planner.evaluate(side, frame.columns) for side in condition.args)
    if a.axes == b.axes or not (a.axes and b.axes):
        return None
    codes, share = _codes(planner, a, b, ordered=_OPS[condition.name] != Op.EQ), 1 / 2
    if condition.name == "=" and not (
        share := _share_equal(*(own[key.at.table] for own, key in zip(codes, (a, b), strict=True)))
    ):
        return None
    sides = [constant(own, [key.at]) for own, key in zip(codes, (a, b), strict=True)]
    test = apply(_OPS[condition.name], *(sides[::-1] if ">" in condition.name[0] else sides))
    test = apply(Op.NOT, test) if condition.name == "<>" else test
    return frame.masked(all_of([test, *filter(None, map(_known, (a, b)))]), share)


def _codes(planner: Planner, a: Labelled, b: Labelled, ordered: bool) -> list[np.ndarray]:
    """Integers that compare as the labels do."""
    if pa.types.is_integer(a.labels.values.type):
        numbers = [key.labels.numbers[0] for key in (a, b)]
        if max(abs(bound) for own in numbers for bound in own.bounds) < EXACT_IN_FLOAT64:
            return [own.data for own in numbers]
    labels = pa.concat_arrays([a.labels.values, b.labels.values.cast(a.labels.values.type)])
    return np.split((planner.scratch.ranks if ordered else planner.scratch.classes)(labels, a.type), [len(a.labels)])


def _share_equal(a: np.ndarray, b: np.ndarray) -> float:
    """Of the pairs. It is 0 where an ordinary join is better: one side is looked up, or very few pairs match."""
    (first, first_counts), (second, second_counts) = (np.unique(codes, return_counts=True) for codes in (a, b))
    _, in_first, in_second = np.intersect1d(first, second, assume_unique=True, return_indices=True)
    matches = int(first_counts[in_first] @ second_counts[in_second])
    share = matches / (len(a) * len(b))
    return (
        share if len(first) < len(a) and len(second) < len(b) and share >= _LEAST_SHARES[matches > _MANY_MATCHES] else 0
    )


def _known(key: Labelled) -> Term | None:
    labels = key.labels.values
    return constant(labels.is_valid().to_numpy(zero_copy_only=False), [key.at]) if labels.null_count else None
