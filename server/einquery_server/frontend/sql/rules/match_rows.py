"""Joins that ask whether a row has a match: IN, EXISTS, semi and anti joins, outer joins and scalar subqueries.

Labels decide it while planning. Equalities that read different axes of the right side are matched apart, so two grids
cost the sum of their extents, not the product.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from einquery_kernels.formula import Op
from einquery_server import memory
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound.types import BOOLEAN
from einquery_server.frontend.frame import Column, Frame, Labelled, Parametric, RowOrder
from einquery_server.frontend.planner import Planner, is_known
from einquery_server.frontend.sql.rules.filter_rows import keep
from einquery_server.frontend.sql.rules.group_rows import positions_of
from einquery_server.frontend.sql.rules.join_rows import cross, is_tautology, join_rows, shared_codes
from einquery_server.frontend.sql.rules.move_columns import null_unless
from einquery_server.frontend.sql.rules.sums import Sums
from einquery_server.graph.axes import Axis, Position, cells, extents, index, spread, table_over, tied, union, unravel
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import constant, host_cells, is_on_host
from einquery_server.graph.terms import Term, all_of, apply
from einquery_server.tensor.grid import Labels

_KINDS = {"MARK": "a subquery", "SINGLE": "a scalar subquery", "SEMI": "a SEMI JOIN", "ANTI": "an ANTI JOIN"}
_KINDS |= {"LEFT": "a LEFT JOIN", "FULL": "a FULL JOIN"}
_FEW_CELLS = 1 << 16


class _Equality(NamedTuple):
    left: Labelled
    right: Labelled
    nulls_match: bool


@dataclass(frozen=True)
class _Side:
    axes: tuple[Axis, ...]
    codes: np.ndarray  # for each cell of those; equal where the keys are, and -1 where they can match nothing


class _Match(NamedTuple):
    left: _Side
    right: _Side

    def among(self, cells: np.ndarray) -> np.ndarray:
        """For each left cell, one of these right cells that it matches, or -1."""
        owners = np.full(max(self.left.codes.max(), self.right.codes.max()) + 2, -1)
        owners[self.right.codes.ravel()[cells]] = cells
        owners[-1] = -1
        return np.asarray(owners[self.left.codes])


def check_match(join: r.Join) -> None:
    """Decline what no data would make routable, before any is loaded."""
    width = len(join.inputs[0].types)

    def equates_the_sides(test: e.Expr) -> bool:
        if not (isinstance(test, e.Form) and test.name in ("=", "IS NOT DISTINCT FROM")):
            return False
        return all(n < width for n in e.refs(test.args[0])) and all(n >= width for n in e.refs(test.args[1]))

    tests = [part for condition in join.conditions for part in e.conjuncts(condition)]
    if join.kind not in _KINDS or not tests or not all(map(equates_the_sides, tests)):
        what = _KINDS.get(join.kind, f"a {join.kind} JOIN")
        raise Declined(f"{what} runs in DuckDB unless it matches rows by equalities alone; write an inner join")


def is_listed(frame: Frame) -> bool:
    """Whether planning knows all of a frame's rows."""
    return not frame.guards and all(map(is_on_host, frame.masks)) and all(map(is_known, frame.columns))


def mark_rows(planner: Planner, left: Frame, right: Frame, conditions: Sequence[e.Expr]) -> Frame:
    """Add a column that says whether a row's keys are IN the right input, which `is_listed`."""
    equalities = _equalities(planner, left, right, conditions)
    matches = _matches(planner, equalities, right.masks)
    axes = union(match.left.axes for match in matches)
    planner.require_room(cells(axes), "the keys of a subquery", on_host=True)
    listed = [positions_of(planner, right, match.right.axes) for match in matches]
    found = (spread(m.among(own) >= 0, m.left.axes, axes) for m, own in zip(matches, listed, strict=True))
    marks = functools.reduce(np.logical_and, found).astype(np.int64)
    for match, own in zip(matches, listed, strict=True):
        unknown = (match.left.codes < 0) | (match.right.codes.ravel()[own] < 0).any()
        if unknown.any() and len(equalities) > 1:
            raise Declined("a NULL key meets an IN over several columns; write it as a SEMI JOIN")
        marks = np.where(spread(np.asarray(unknown), match.left.axes, axes) & (marks == 0), 2, marks)
    is_key = all(equality.left.is_key for equality in equalities)
    labels = Labels(pa.array([False, True, None]))
    mark = Labelled(BOOLEAN, labels, index(axes, marks), equalities[0].left.name, is_key)
    return replace(left, columns=(*left.columns, mark), order=RowOrder.FREE)


def semi_join(planner: Planner, left: Frame, right: Frame, conditions: Sequence[e.Expr], matched: bool) -> Frame:
    """A semi join, or else an anti join, with a right input that `is_listed`."""
    matches = _matches(planner, _equalities(planner, left, right, conditions), right.masks)
    axes = union(match.left.axes for match in matches)
    planner.require_room(cells(axes), "the keys of a semi or anti join", on_host=True)
    found = (spread(_found(planner, match, right), match.left.axes, axes) for match in matches)
    passes = np.asarray(functools.reduce(np.logical_and, found) == matched)
    return keep(replace(left, order=RowOrder.FREE), axes, passes)


def outer_rows(planner: Planner, kind: str, left: Frame, right: Frame, conditions: Sequence[e.Expr]) -> Frame:
    """A LEFT or FULL join, or the SINGLE join that DuckDB makes of a scalar subquery."""
    both, tests = cross([left, right]), (part for condition in conditions for part in e.conjuncts(condition))
    conditions = [test for test in tests if not is_tautology(both, test)]  # as on a scalar that a subquery refers to
    equalities = _equalities(planner, left, right, conditions)
    if kind == "FULL":
        mirrored = [_Equality(b, a, nulls_match) for a, b, nulls_match in equalities]
        if _all_match(planner, equalities, left, right) and _all_match(planner, mirrored, right, left):
            return join_rows(planner, [left, right], conditions)
        raise Declined("a FULL JOIN in which a row may have no match runs in DuckDB; aggregate first, or use UNION ALL")
    matches = _matches(planner, equalities, ())
    covered = set(union(match.right.axes for match in matches)) == set(right.axes)
    picks_one = covered and all(_is_unique(match.right) for match in matches)
    if kind == "LEFT" and not (picks_one and right.masks) and _all_match(planner, equalities, left, right, matches):
        return join_rows(planner, [left, right], conditions)
    if picks_one:
        return _look_up(planner, left, right, matches)
    if kind == "SINGLE":
        raise Declined("a scalar subquery's keys may pick several rows; write it as a join")
    if len(right.axes) == len(matches) == 1 and _is_plain(right, matches[0]):
        return _with_entries(planner, left, right, matches[0])
    if all(_is_unique(match.right) for match in matches) and not any(axis.compressed for axis in right.axes):
        return _look_up(planner, left, right, matches)
    raise Declined("a LEFT JOIN in which rows may have no match, or several, runs in DuckDB; write an inner join")


def _equalities(planner: Planner, left: Frame, right: Frame, conditions: Sequence[e.Expr]) -> list[_Equality]:
    columns = (*left.columns, *right.columns)
    return [
        _Equality(planner.evaluate(test.args[0], columns), planner.evaluate(test.args[1], columns), test.name != "=")
        for test in (part for condition in conditions for part in e.conjuncts(condition))
        if isinstance(test, e.Form)
    ]


def _matches(planner: Planner, equalities: Sequence[_Equality], masks: Sequence[Term]) -> list[_Match]:
    """One for each group of right axes that the keys, or these masks, tie together."""
    groups = tied([*((each.right.axes, each) for each in equalities), *((mask.axes, None) for mask in masks)])
    return [_match(planner, [each for each in own if each is not None], axes) for axes, own in groups]


def _match(planner: Planner, equalities: Sequence[_Equality], right_axes: tuple[Axis, ...]) -> _Match:
    sides = union(equality.left.axes for equality in equalities), right_axes
    cut = cells(sides[0])
    planner.require_room(cut + cells(right_axes), "matching the keys of a subquery or outer join", on_host=True)
    codes = np.zeros(cut + cells(right_axes), np.int64)
    for equality in equalities:
        parts = zip(shared_codes(planner, *equality), equality[:2], sides, strict=True)
        own = np.concatenate([of[table_over(key.at, axes)].ravel() for of, key, axes in parts])
        both = codes * (own.max() + 1) + own
        if both.max() > max(len(both), _FEW_CELLS):
            both = np.unique(both, return_inverse=True)[1]
        codes = np.where((codes < 0) | (own < 0), -1, both)
    halves = zip(sides, np.split(codes, [cut]), strict=True)
    return _Match(*(_Side(axes, half.reshape(extents(axes))) for axes, half in halves))


def _found(planner: Planner, match: _Match, right: Frame) -> np.ndarray:
    return np.asarray(match.among(positions_of(planner, right, match.right.axes)) >= 0)


def _all_match(
    planner: Planner, equalities: Sequence[_Equality], left: Frame, right: Frame, by_keys: Sequence[_Match] = ()
) -> bool:
    """False where that cannot be known without running a kernel. `by_keys` are the matches with no masks, if made."""
    return all(map(is_on_host, right.masks)) and all(
        _found(planner, match, right).ravel()[positions_of(planner, left, match.left.axes)].all()
        for match in (by_keys if by_keys and not right.masks else _matches(planner, equalities, right.masks))
    )


def _is_unique(side: _Side) -> bool:
    return bool(np.bincount(side.codes.ravel() + 1)[1:].max(initial=0) <= 1)


def _look_up(planner: Planner, left: Frame, right: Frame, matches: Sequence[_Match]) -> Frame:
    """The right side is read through the left's axes, and is NULL where it has no row. It keeps its other axes."""
    mapping: dict[Axis, Position] = {}
    present: list[Term] = []
    for match in matches:
        found = match.among(np.arange(match.right.codes.size))
        parts = unravel(np.maximum(found, 0), match.right.axes) if match.right.axes else []
        for axis, part in zip(match.right.axes, parts, strict=True):
            mapping[axis] = index(match.left.axes, part)
        if (found < 0).any():
            present.append(constant(np.asarray(found >= 0), match.left.axes))
    right = right.substitute(mapping, (axis for axis in right.axes if axis not in mapping))
    present += right.masks
    joined = _beside(planner, left, right, present)
    if not (right.axes and present):
        return joined
    planner.require_room(cells(right.axes), "a LEFT JOIN", on_host=True)
    first = constant(np.arange(cells(right.axes)).reshape(extents(right.axes)) == 0, right.axes)
    is_alone = apply(Op.NOT, Sums(planner, left.axes, right.axes).any(present))
    return joined.masked(apply(Op.OR, all_of(present), all_of([first, is_alone])), right.density)


def _is_plain(right: Frame, match: _Match) -> bool:
    """Whether planning knows which of a sparse table's entries are rows, and no two left rows match the same."""
    has_one_axis = len(match.left.axes) == len(match.right.axes) == 1
    return all(map(is_on_host, right.masks)) and has_one_axis and _is_unique(match.left)


def _with_entries(planner: Planner, left: Frame, right: Frame, match: _Match) -> Frame:
    """One axis over the entries that have a left row, and then the left rows that have no entry."""
    memory.expect(48 * (entries := positions_of(planner, right, right.axes)).size, "planning a join")
    owners = _Match(match.right, match.left).among(np.arange(match.left.codes.size))[entries]
    entries, owners = entries[owners >= 0], owners[owners >= 0]
    if not len(entries):
        raise Declined("no row of its LEFT JOIN has a match")
    lone = np.flatnonzero(np.bincount(owners, minlength=match.left.codes.size) == 0)
    axis = Axis("entries", len(entries) + len(lone), compressed=True)
    near, far = (
        index([axis], np.concatenate(parts, dtype=np.int32))
        for parts in ((owners, lone), (entries, np.full(len(lone), entries[0])))
    )
    left = left.substitute({match.left.axes[0]: near}, (axis if own in match.left.axes else own for own in left.axes))
    right = right.substitute({right.axes[0]: far}, ())
    return _beside(planner, left, right, [constant(axis.table < len(entries), [axis])])


def _beside(planner: Planner, left: Frame, right: Frame, present: Sequence[Term]) -> Frame:
    """The right side has been brought onto the left's axes."""
    columns = tuple(_null_unless(planner, column, present) if present else column for column in right.columns)
    return cross([left, replace(right, columns=columns, masks=(), density=1)])


def _null_unless(planner: Planner, column: Column, present: Sequence[Term]) -> Column:
    axes = union([column.axes, *(mask.axes for mask in present)])
    if isinstance(column, Parametric) and not column.type.is_numeric:
        column = planner.labelled(column)
    if isinstance(column, Labelled) and all(map(is_on_host, present)):
        widens = cells(axes) > max(cells(column.axes), _FEW_CELLS)
        if not (widens and column.type.is_numeric):
            planner.require_room(cells(axes), f"looking up {column.name or 'a key'}", on_host=True)
            passes = functools.reduce(np.logical_and, (host_cells(mask, axes) for mask in present))
            at = np.where(passes, table_over(column.at, axes), len(column.labels))
            labels = pa.concat_arrays([column.labels.values, pa.nulls(1, column.labels.values.type)])
            return replace(column, labels=Labels(labels), at=index(axes, at))
    if isinstance(column, Labelled) and not column.type.is_numeric:
        return null_unless(column, all_of(present))
    if not column.type.is_numeric:
        raise Declined("kernels decide which rows its outer join finds; store that side in a table first")
    number = planner.numeric(column)
    return replace(number, valid=all_of([number.valid, *present]), origin=None)
