"""The grid of a loop's state: which columns are its keys, their labels, and where in it a round's rows belong."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound.types import BOOLEAN, SqlType
from einquery_server.frontend.frame import Column, Frame, Labelled, Parametric
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.loops.origins import Origin, Origins
from einquery_server.frontend.sql.rules.compare_labels import compare_labels
from einquery_server.frontend.sql.rules.group_rows import positions_of
from einquery_server.frontend.sql.rules.join_rows import shared_codes
from einquery_server.graph.axes import FIRST, Axis, Position, cells, extents, index, table_over, tied, union, unravel
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import Given, constant, is_on_host
from einquery_server.graph.nodes import anywhere
from einquery_server.graph.terms import Read, Substitution, all_of
from einquery_server.graph.variables import Environment, Unmet, Variable
from einquery_server.tensor.grid import Labels
from einquery_server.tensor.load import Role

LeafFrame = Callable[[r.Leaf], Frame]

_REPEATS = "a round may give several rows with the same keys; group them, as by SUM or MIN"


class Misaligned(Declined):
    """A round's rows do not fit this grid."""


@dataclass(frozen=True)
class StateGrid:
    axes: tuple[Axis, ...]
    keys: Mapping[int, Labelled]  # by column
    is_product: bool  # each key has an axis of its own, with distinct labels. If not, it is the first rows' grid

    def aligned(self, planner: Planner, frame: Frame) -> Frame:
        """The same rows over these axes."""
        keys = {number: planner.labelled(frame.columns[number]) for number in self.keys}
        if not self.is_product:
            return frame.substitute(self._renaming(frame.axes, keys), self.axes)
        if any(axis.extent > 1 for axis in set(frame.axes) - set(union(key.axes for key in keys.values()))):
            raise Misaligned(_REPEATS)
        for number, key in keys.items():
            frame = frame if self.keys[number].labels.values.null_count else _without_null_bin(frame, key)
        mapping: dict[Axis, Position] = dict.fromkeys(frame.axes, FIRST)
        found = []
        for axes, numbers in tied((key.axes, number) for number, key in keys.items()):
            own = union(self.keys[number].axes for number in numbers)
            owners = self._owners(planner, frame, axes, own, {number: keys[number] for number in numbers})
            parts = unravel(np.maximum(owners, 0), axes) if axes else []
            mapping.update((axis, index(own, part)) for axis, part in zip(axes, parts, strict=True))
            found += [constant(owners >= 0, own)] if (owners < 0).any() else []
        frame = frame.substitute(mapping, self.axes)
        return replace(frame, masks=(*frame.masks, *found))

    def _owners(
        self, planner: Planner, frame: Frame, axes: Sequence[Axis], own: Sequence[Axis], keys: Mapping[int, Labelled]
    ) -> np.ndarray:
        """For each cell of our `own` axes, the cell of a frame's `axes` that has the same keys, or -1."""
        rows = positions_of(planner, frame, axes)
        targets = np.zeros(len(rows), np.int64)
        for number, key in keys.items():
            ours, theirs = shared_codes(planner, self.keys[number], key, nulls_match=True)
            places = np.full(max(ours.max(), theirs.max()) + 1, -1)
            places[ours] = np.arange(len(ours))
            found = places[theirs][table_over(key.at, axes).ravel()[rows]]
            if (found < 0).any():
                raise Misaligned(f"its rounds compute new values of the key {self.keys[number].name}")
            _check_zeros(key.labels.values)
            targets = targets * len(ours) + found
        owners = np.full(cells(own), -1)
        owners[targets] = rows
        if np.count_nonzero(owners >= 0) < len(rows):
            raise Misaligned(_REPEATS)
        return owners.reshape(extents(own))

    def _renaming(self, axes: Sequence[Axis], keys: Mapping[int, Labelled]) -> dict[Axis, Axis]:
        if extents(axes) == extents(self.axes):
            mapping = dict(zip(axes, self.axes, strict=True))
            position = Substitution(mapping).position
            if all(_is_same(replace(key, at=position(key.at)), self.keys[n]) for n, key in keys.items()):
                return mapping
        raise Misaligned(_REPEATS)


def _without_null_bin(frame: Frame, key: Labelled) -> Frame:
    """A key that kernels pick has a group for NULL, which is seldom reached. If it is, DuckDB runs the statement."""
    if not key.labels.values.null_count or all(is_on_host(mask) for mask in frame.masks if mask.axes):
        return frame
    is_null = key.labels.values.is_null().to_numpy(zero_copy_only=False)
    guard = anywhere(all_of([*frame.masks, constant(is_null, [key.at])]))
    return replace(frame, guards=(*frame.guards, guard)).masked(constant(~is_null, [key.at]), 1)


def _is_same(a: Labelled, b: Labelled) -> bool:
    return a.labels is b.labels and a.axes == b.axes and np.array_equal(a.at.table, b.at.table)


def _check_zeros(labels: pa.Array) -> None:
    """Keys that SQL holds to be equal share a cell, so they must look alike too."""
    if pa.types.is_floating(labels.type):
        numbers = labels.fill_null(1).to_numpy()
        if np.signbit(numbers[numbers == 0]).any():
            raise Declined("one of its keys is -0.0")


class Keys:
    """Decides which of a recursion's columns are keys. The rest are values, which kernels compute."""

    def __init__(self, recursion: r.Recursion, names: Sequence[str]) -> None:
        """Declines what no data would make routable, before any is loaded."""
        self._recursion, self._names = recursion, names
        origins = Origins(recursion)
        self._origins = [origins.of(recursion.inputs[1], number) for number in range(len(names))]
        for number, (kind, origin) in enumerate(zip(recursion.types, self._origins, strict=True)):
            can_be_key = number in recursion.keys if recursion.keys else origin and origin.plain
            if not kind.is_numeric and (kind.element or kind.fields or kind.id == "INTERVAL" or not can_be_key):
                raise Declined(f"a loop carries keys and numbers, and its column {names[number]} is {kind.sql}")

    def passes_on(self, number: int) -> bool:
        """Whether each round seems to give a column the value that it had."""
        return self._reads_itself(number) and getattr(self._origins[number], "plain", False)

    def grids(
        self, planner: Planner, base: Frame, roles: Sequence[Role], frame_of: LeafFrame
    ) -> list[Callable[[], tuple[StateGrid, Frame]]]:
        """The ways to lay the state out, the best first. Each gives a grid, and the first rows over it."""
        recursion = self._recursion
        listed = {n: self._listed(planner, n, frame_of) for n in range(len(self._names))}
        numbers = recursion.keys or [n for n in listed if listed[n] or self._is_key(n, base.columns[n], roles[n])]

        def as_given() -> tuple[StateGrid, Frame]:
            return StateGrid(base.axes, {n: planner.labelled(base.columns[n]) for n in numbers}, False), base

        def product(numbers: Sequence[int] = numbers) -> tuple[StateGrid, Frame]:
            first, keys = base, {}
            for number in numbers:
                first = _with_any_start(planner, first, number, listed[number])
                given = [planner.labelled(first.columns[number]), *filter(None, [listed[number]])]
                keys[number] = distinct_labels(planner, given, recursion.types[number], self._names[number])
            ordered = sorted(keys.values(), key=lambda key: _place(first, key, keys))
            grid = StateGrid(union(key.axes for key in ordered), keys, True)
            planner.require_room(cells(grid.axes), "its state")
            return grid, grid.aligned(planner, first)

        if recursion.keys:
            return [product]
        # A round may pick a key's labels, as `arg_min` picks a cluster.
        wider = [n for n in listed if n in numbers or (roles[n] == Role.KEY and _is_integer_key(base.columns[n]))]
        ways: list[Callable[[], tuple[StateGrid, Frame]]]
        ways = [as_given, product] if all(map(self.passes_on, numbers)) else [product]
        return ways if wider == numbers else [*ways, partial(product, wider)]

    def _listed(self, planner: Planner, number: int, frame_of: LeafFrame) -> Labelled | None:
        """The key of a table that the rounds take a column from, if they do."""
        origin, kind = self._origins[number], self._recursion.types[number]
        tables = [source for source in origin.sources if not isinstance(source[0], r.Named)] if origin else []
        if not (origin and origin.plain and len(tables) == 1):
            return None
        if not isinstance(key := frame_of(tables[0][0]).columns[tables[0][1]], Labelled):
            return None
        if kind.is_numeric and not key.is_key:
            return None
        return key if key.type == kind else planner.evaluate(e.Cast(kind, (e.Ref(key.type, (), 0),)), [key])

    def _is_key(self, number: int, first: Column, role: Role) -> bool:
        origin: Origin | None = self._origins[number]
        if not first.type.is_numeric:
            return True
        if origin is None or not (isinstance(first, Labelled) and first.is_key and first.axes):
            return False
        return origin.plain or (role == Role.KEY and not first.type.is_float)

    def _reads_itself(self, number: int) -> bool:
        origin = self._origins[number]
        return origin is not None and all(isinstance(s, r.Named) and n == number for s, n in origin.sources)


def _is_integer_key(column: Column) -> bool:
    return isinstance(column, Labelled) and column.is_key and bool(column.axes) and column.type.is_integer


def _place(first: Frame, key: Labelled, keys: Mapping[int, Labelled]) -> int:
    """Where the first rows have a key's axis, so that they need not be transposed."""
    number = next(n for n, each in keys.items() if each is key)
    return min(map(first.axes.index, first.columns[number].axes), default=0)


def distinct_labels(planner: Planner, columns: Sequence[Labelled], kind: SqlType, name: str) -> Labelled:
    """The labels that these columns use, in order, along a new axis."""
    used = [c.labels.values.filter(np.bincount(c.at.table.ravel(), minlength=len(c.labels)) > 0) for c in columns]
    labels = pa.concat_arrays([each.cast(used[0].type) for each in used])
    labels = labels.take(np.unique(planner.scratch.ranks(labels, kind), return_index=True)[1])
    _check_zeros(labels)
    return Labelled(kind, Labels(labels), Axis(name, len(labels)) if len(labels) > 1 else FIRST, name)


@dataclass(frozen=True, eq=False)
class _Found(Variable[None]):
    """The assumption that a mask passes some label."""

    mask: Variable[np.ndarray]

    def evaluate(self, env: Environment) -> None:
        if not env[self.mask].any():
            raise Unmet


def _with_any_start(planner: Planner, first: Frame, number: int, listed: Labelled | None) -> Frame:
    """A key that starts at a parameter becomes a mask over the labels that it may have, so one plan serves them all."""
    start = first.columns[number]
    if not (isinstance(start, Parametric) and listed):
        return first
    reachable = distinct_labels(planner, [listed], start.type, listed.name)
    labels = reachable.labels.values.drop_null()  # NULL equals nothing
    if len(labels) < 2:
        return first
    key = Labelled(start.type, Labels(labels), Axis(listed.name, len(labels)), listed.name)
    found = compare_labels(planner, e.Form(BOOLEAN, (e.Ref(key.type, (), 0), start.expr), "="), {0: key})
    if not (found and isinstance(found.value, Read) and isinstance(found.value.node, Given)):
        return first
    try:
        planner.assume(_Found(found.value.node.value))
    except Unmet:
        return first
    columns = (*first.columns[:number], key, *first.columns[number + 1 :])
    return replace(first, axes=(*first.axes, *key.axes), columns=columns).masked(found.value, 1 / len(key.labels))
