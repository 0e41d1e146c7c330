"""A subquery that refers to the vectors of the rows around it, as LATERAL and NEAREST do.

DuckDB runs it once for each distinct vector, and joins the results back by comparing vectors. Here it runs once for
each row, so each vector is given its row's `identity` to be grouped and joined by.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from einquery_kernels.formula import Op
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound.types import BIGINT, BOOLEAN
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric, Parametric, RowOrder, Vector
from einquery_server.frontend.planner import Planner, every_cell
from einquery_server.frontend.sql.rules.join_rows import join_rows
from einquery_server.frontend.sql.rules.move_columns import null_unless
from einquery_server.frontend.sql.rules.search_masks import bound_in
from einquery_server.frontend.sql.rules.search_vectors import nearest_rows
from einquery_server.frontend.sql.rules.sums import Sums
from einquery_server.graph.axes import Axis, cells, extents
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import constant
from einquery_server.graph.terms import TRUE, all_of, apply
from einquery_server.tensor.grid import Labels


def numbered(planner: Planner, axes: Sequence[Axis]) -> Labelled:
    """A number from 1 for each cell of the axes."""
    planner.require_room(cells(axes), "numbering the rows that a subquery refers to", on_host=True)
    return Labelled(BIGINT, Labels(pa.array(np.arange(1, cells(axes) + 1))), every_cell(axes), "row")


def with_identities(planner: Planner, frame: Frame) -> Frame:
    columns = (
        replace(c, identity=numbered(planner, c.axes)) if isinstance(c, Vector) and not c.identity else c
        for c in frame.columns
    )
    return replace(frame, columns=tuple(columns))


def without_identities(frame: Frame, outer: Frame) -> Frame:
    """Once the subquery is joined back, equal vectors are equal again. `outer` may have those of one around it."""
    kept = [c.identity.labels for c in outer.columns if isinstance(c, Vector) and c.identity]
    columns = (
        replace(c, identity=None) if isinstance(c, Vector) and c.identity and c.identity.labels not in kept else c
        for c in frame.columns
    )
    return replace(frame, columns=tuple(columns))


def joins_back(left: Frame, conditions: Sequence[e.Expr]) -> bool:
    """Whether a join is the one that gives a subquery's results to the rows that it refers to."""
    tests = [part for condition in conditions for part in e.conjuncts(condition)]
    compared = (left.columns[number] for test in tests for number in e.refs(test) if number < len(left.columns))
    by_vector = any(isinstance(column, Vector) and column.identity for column in compared)
    return by_vector and all(getattr(test, "name", "") == "IS NOT DISTINCT FROM" for test in tests)


def join_back(planner: Planner, kind: str, left: Frame, right: Frame, conditions: Sequence[e.Expr]) -> Frame:
    """A LEFT join, the SINGLE join of a scalar subquery, or the MARK join of an EXISTS."""
    width, frame = len(left.columns), join_rows(planner, [left, right], conditions)
    if kind not in ("LEFT", "SINGLE", "MARK") or not {*left.axes, *left.masks} <= {*frame.axes, *frame.masks}:
        raise Declined("a subquery that leaves out some of the rows around it runs in DuckDB; filter those outside it")
    if kind == "MARK" and (
        bound := next(filter(None, map(bound_in, frame.masks)), None)
    ):  # if any passes, the best does
        score, extra = (bound.measure.score, TRUE), [axis for axis in frame.axes if axis not in left.axes]
        frame = nearest_rows(planner, replace(frame, columns=()), extra, score, bound.wants_largest, 1, False) or frame
    frame = frame.take({axis: axis.table for axis in frame.axes if axis not in left.axes})
    extra, masks = [a for a in frame.axes if a not in left.axes], [m for m in frame.masks if m not in left.masks]
    exists = Sums(planner, left.axes, tuple(extra)).any(masks)
    if kind == "MARK":
        marked = (*left.columns, Numeric(BOOLEAN, exists, TRUE, (0, 1)))
        return replace(left, columns=marked, order=RowOrder.FREE, guards=frame.guards, computed=True)
    if kind == "SINGLE" and extra:
        raise Declined("a scalar subquery may give several rows; give it LIMIT 1")
    if not masks:
        return frame
    columns: list[Column] = list(frame.columns)
    for number, column in enumerate(frame.columns[width:], width):
        columns[number] = null_unless(
            planner.labelled(column) if isinstance(column, Parametric) else column, all_of(masks)
        )
    if not extra:
        return replace(frame, columns=tuple(columns), masks=left.masks)
    planner.require_room(cells(extra), "a LEFT JOIN", on_host=True)
    first = constant(np.arange(cells(extra)).reshape(extents(extra)) == 0, extra)
    is_row = apply(Op.OR, all_of(masks), all_of([first, apply(Op.NOT, exists)]))
    return replace(frame, columns=tuple(columns), masks=(*left.masks, is_row))


def has_near_row(planner: Planner, left: Frame, right: Frame, conditions: Sequence[e.Expr], matched: bool) -> Frame:
    """A semi join on a distance, or else an anti join."""
    marked = join_back(planner, "MARK", left, right, conditions)
    exists = planner.numeric(marked.columns[-1]).value
    return replace(marked, columns=left.columns).masked(exists if matched else apply(Op.NOT, exists), 1 / 2)
