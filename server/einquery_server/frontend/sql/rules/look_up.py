"""Join on a key that kernels compute. The other side is read where each row's key says, by a gather."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from einquery_kernels.formula import Op
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.frame import Column, Frame, Labelled, Numeric, RowOrder
from einquery_server.frontend.planner import Planner, is_known
from einquery_server.frontend.sql.rules.computed_keys import reads_values
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.frontend.sql.rules.group_rows import members
from einquery_server.frontend.sql.rules.move_columns import moved
from einquery_server.frontend.sql.rules.picked_labels import of_labels
from einquery_server.graph.axes import Axis, cells, union
from einquery_server.graph.carried import Carried
from einquery_server.graph.declined import Declined, NeedsLabels
from einquery_server.graph.inputs import constant
from einquery_server.graph.nodes import fit, store
from einquery_server.graph.positions import looked_up
from einquery_server.graph.terms import INT64, Read, Term, all_of, apply, const
from einquery_server.tensor.host import to_numbers

_MOST_SLOTS = 1 << 22  # of a table that is indexed by a number, and of a join that compares every pair


def look_up(planner: Planner, frame: Frame, condition: e.Expr) -> Frame | None:
    """The rows that pass an equality between a computed key and another input's labels. None for other conditions."""
    if not (isinstance(condition, e.Form) and condition.name == "="):
        return None
    inputs = [[frame.columns[number] for number in e.refs(side)] for side in condition.args]
    axes = [union(column.axes for column in own) for own in inputs]
    if set(axes[0]) & set(axes[1]) or not (all(axes) or _picks_by_round(*inputs) or _picks_by_round(*inputs[::-1])):
        return None
    for own, other in ((0, 1), (1, 0)):
        source = e.uncast(condition.args[own])
        is_stored = (
            isinstance(source, e.Ref) and is_known(inputs[own][0]) and not getattr(inputs[own][0], "origin", None)
        )
        if (
            any(map(reads_values, inputs[own]))
            and not is_stored
            and all(isinstance(c, Labelled) for c in inputs[other])
        ):
            evaluator = Evaluator(planner, frame)
            key, labels = evaluator.column(condition.args[own]), planner.evaluate(condition.args[other], frame.columns)
            if isinstance(key, Numeric) and labels.axes and (slots := _slots(planner, key, labels)):
                return _gathered(planner, evaluator.frame, labels, *slots)
    unknown = [column for own in inputs for column in own if not is_known(column) and not column.type.is_float]
    if unknown and all(axes) and cells(union(axes)) > _MOST_SLOTS:
        raise NeedsLabels("it joins on a computed key that kernels cannot look up; store that in a table first")
    return None


def _picks_by_round(own: Sequence[Column], other: Sequence[Column]) -> bool:
    """Whether one integer of a loop's state, such as its counter, picks one position of an axis."""
    match own, other:
        case [Numeric(value=Read(node=Carried(axes=()))) as number], [Labelled(at=Axis()) as key]:
            return number.type.is_integer and key.labels.distinct
    return False


def _slots(planner: Planner, key: Numeric, labels: Labelled) -> tuple[Term, Term, np.ndarray] | None:
    """A number for each row's key, whether it has one, and each label's number. A label with -1 matches nothing."""
    values = labels.labels.values
    known = values.is_valid().to_numpy(zero_copy_only=False)
    if key.dictionary is not None:
        both = pa.concat_arrays([key.dictionary.values.cast(values.type), values])
        own, others = np.split(planner.scratch.classes(both, key.type), [len(key.dictionary)])
        return of_labels(own, key), key.valid, np.where(known, others, -1)
    if key.is_wide or not known.any() or planner.numeric(labels).is_wide:
        return None
    numbers = to_numbers(values)[0].astype(np.float64)
    distinct = np.unique(numbers[known])
    if not np.isfinite(distinct[-1] - distinct[0]):
        return None
    step = (
        float(np.diff(distinct).min()) / (1 if (distinct == np.rint(distinct)).all() else 2) if distinct[1:].size else 1
    )
    if (distinct[-1] - distinct[0]) / step > _MOST_SLOTS:
        return None
    places = np.where(known, np.floor((numbers - distinct[0]) / step), -1).astype(np.int64)
    table, entry = np.full(places.max() + 1, distinct[0]), Axis(labels.name, int(places.max()) + 1)
    table[places[known]] = numbers[known]
    if not np.array_equal(table[places[known]], numbers[known]):
        return None
    place = store(fit(apply(Op.FLOOR, apply(Op.DIV, apply(Op.SUB, key.value, const(distinct[0])), const(step)))), INT64)
    is_label = apply(Op.EQ, looked_up(constant(table, [entry]), [entry], place), key.value)
    return place, all_of([key.valid, is_label]), places


def _gathered(planner: Planner, frame: Frame, labels: Labelled, slot: Term, has_slot: Term, slots: np.ndarray) -> Frame:
    """A label that repeats adds an axis over its occurrences."""
    own = slots[labels.at.table].ravel()
    matching = np.flatnonzero(own >= 0)
    if not len(matching):
        raise Declined("no row passes its joins and filters")
    counts = np.bincount(own[matching])
    planner.require_room((len(counts) + 1) * int(counts.max()), f"the join on {labels.name}", on_host=True)
    table, filled = members(
        own[matching], matching, len(counts) + 1
    )  # a slot past the labels' reads the empty last line
    entry, occurrence = Axis(labels.name, len(table)), Axis(f"{labels.name}#", table.shape[1])
    added = (occurrence,) if occurrence.extent > 1 else ()

    def by_slot(array: np.ndarray) -> Term:
        return looked_up(constant(array if added else array[:, 0], (entry, *added)), [entry], slot)

    move = partial(looked_up, over=labels.axes, at=by_slot(table))
    axes = (*(axis for axis in frame.axes if axis not in labels.axes), *added)
    columns = tuple(moved(column, labels.axes, move) for column in frame.columns)
    order = RowOrder.FREE if frame.order == RowOrder.FREE else RowOrder.LOST
    frame = replace(frame, axes=axes, columns=columns, masks=tuple(map(move, frame.masks)), order=order, computed=True)
    return frame.masked(fit(all_of([has_slot, by_slot(filled)])), float(counts[counts > 0].mean()) / occurrence.extent)
