"""Bring the axes that share an index onto one list of labels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa

from einquery_server import memory
from einquery_server.errors import RequestError
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound.types import SqlType
from einquery_server.frontend.einsum.operands import Dimension
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.rules.group_rows import members
from einquery_server.graph.axes import HOST_CELL_BYTES, Axis

Align = Literal["exact", "inner", "outer"]


# A line of an operand's positions for each label, and which of them are real. Lines are longer than one only where
# labels that differ are equal in SQL, as 0.0 and -0.0 are.
Lookup = tuple[np.ndarray, np.ndarray]


@dataclass(frozen=True)
class Aligned:
    dimension: Dimension  # of the result
    axis: Axis
    lookups: tuple[Lookup | None, ...] = ()  # for each dimension aligned; None where it is this axis as it stands


def align(planner: Planner, index: str, dimensions: Sequence[Dimension], owners: Sequence[str], how: Align) -> Aligned:
    stretched = [d.positional and d.extent == 1 for d in dimensions]
    if all(stretched) or (how != "exact" and all(d.extent == 1 for d in dimensions)):
        stretched = [False] * len(dimensions)
    real = [d for d, stretch in zip(dimensions, stretched, strict=True) if not stretch]
    sql_type = planner.scratch.common_type([d.type for d in real])
    lookups: Sequence[Lookup | None]
    if all(d.positional and d.extent == real[0].extent for d in real):
        extent, labels, lookups = real[0].extent, None, [None if d.order is None else _single(d.order) for d in real]
    else:
        names = [owner for owner, stretch in zip(owners, stretched, strict=True) if not stretch]
        labels, lookups = _match(planner, index, real, names, sql_type, how)
        extent = len(labels)
    found, axis = iter(lookups), Axis(index, extent)
    lookups = tuple(_single(np.zeros(extent, np.int64)) if stretch else next(found) for stretch in stretched)
    return Aligned(Dimension(extent, axis, sql_type, labels), axis, lookups)


def _single(positions: np.ndarray) -> Lookup:
    return positions[:, None], np.ones((len(positions), 1), bool)


def _match(
    planner: Planner, index: str, dimensions: list[Dimension], owners: list[str], sql_type: SqlType, how: Align
) -> tuple[pa.Array, list[Lookup]]:
    memory.expect(HOST_CELL_BYTES * sum(d.extent for d in dimensions), f"aligning the labels of index {index!r}")
    arrays = [_cast(planner, d, sql_type) for d in dimensions]
    labels = pa.concat_arrays([array.cast(arrays[0].type) for array in arrays])
    classes = planner.scratch.classes(labels, sql_type)
    codes = np.split(classes, np.cumsum([len(array) for array in arrays])[:-1])
    count = int(classes.max(initial=-1)) + 1
    held = np.array([np.bincount(own, minlength=count) > 0 for own in codes])
    if how == "exact" and not held.all():
        lacking, code = (int(n[0]) for n in np.nonzero(~held))
        having = int(held[:, code].argmax())
        sizes = f"{len(arrays[having])} in {owners[having]} and {len(arrays[lacking])} in {owners[lacking]}"
        if dimensions[having].positional and dimensions[lacking].positional:
            raise RequestError("shape_mismatch", f"the extents of index {index!r} disagree: {sizes}")
        label = labels[int((classes == code).argmax())]
        raise RequestError(
            "shape_mismatch",
            f"the labels of index {index!r} disagree: its extent is {sizes}, which lacks the label {label}; "
            "set align to 'inner' or 'outer' to allow that",
        )
    chosen = np.sort(np.unique(classes, return_index=True)[1])
    if how == "inner":
        chosen = chosen[held[:, classes[chosen]].all(0)]
    ranks = planner.scratch.ranks(labels.take(chosen), sql_type) if how == "outer" and not held.all() else None
    if ranks is not None and all(_ascends(planner, array, sql_type) for array in arrays):
        chosen = chosen[np.argsort(ranks)]
    lines = []
    for own, dimension in zip(codes, dimensions, strict=True):
        empty = np.zeros((count, 1), np.int64), np.zeros((count, 1), bool)
        table, filled = members(own, dimension.positions, count) if len(own) else empty
        lines.append((table[classes[chosen]], filled[classes[chosen]]))
    return labels.take(chosen), lines


def _ascends(planner: Planner, labels: pa.Array, sql_type: SqlType) -> bool:
    return bool((np.diff(planner.scratch.ranks(labels, sql_type)) >= 0).all())


def _cast(planner: Planner, dimension: Dimension, sql_type: SqlType) -> pa.Array:
    if dimension.type == sql_type:
        return dimension.labels
    cast = e.Cast(sql_type, (e.Ref(dimension.type, (), 0),))
    return planner.scratch.evaluate(cast, [dimension.labels], [dimension.type], planner.timezone)
