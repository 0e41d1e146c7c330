"""What a plan assumes of a table's grid, and the inputs that it reads from whichever grid a run has."""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from einquery_server.frontend.planner import Planner
from einquery_server.graph.axes import intern
from einquery_server.graph.inputs import Input, Slot
from einquery_server.graph.variables import Environment, Unmet, Variable
from einquery_server.tensor.grid import Grid, Labels
from einquery_server.tensor.handle import Tensor

Part = tuple[str, str]  # a column, and its "cells" or its "valid" mask
PRESENT: Part = "", "present"


@dataclass(eq=False)
class SameGrid(Variable[None]):
    """The assumption that a source's grid differs at most in its cells."""

    reads_tables = True
    source: Variable[Grid]
    names: tuple[str, ...]
    form: Hashable
    labels: list[Labels]
    checked: weakref.ref[Grid]

    @classmethod
    def of(cls, source: Variable[Grid], grid: Grid, names: Sequence[str]) -> SameGrid:
        return cls(source, tuple(names), *_describe(grid, names), weakref.ref(grid))

    @property
    def nbytes(self) -> int:
        return sum(labels.values.nbytes for labels in self.labels)

    def evaluate(self, env: Environment) -> None:
        if (grid := env[self.source]) is not self.checked():
            form, labels = _describe(grid, self.names)
            if form != self.form or not all(a.equals(b) for a, b in zip(labels, self.labels, strict=True)):
                raise Unmet
            self.checked = weakref.ref(grid)


def _describe(grid: Grid, names: Sequence[str]) -> tuple[Hashable, list[Labels]]:
    form: list[Hashable] = [grid.modes, grid.in_row_order, grid.present is None, grid.is_compressed]
    labels: list[Labels] = []
    for name in names:
        if key := grid.keys.get(name):
            form.append(key.axis)
            labels.append(key.labels)
            continue
        values = grid.values[name]
        form += values.length, values.is_key
        form.append(
            (values.cells.dtype, values.valid is None, values.dictionary is None, len(values.cells.zero_outside))
        )
        labels += [] if values.dictionary is None else [values.dictionary]
    return tuple(form), labels


@dataclass(frozen=True, eq=False)
class _GridTensor(Variable[Tensor]):
    source: Variable[Grid]
    part: Part

    def evaluate(self, env: Environment) -> Tensor:
        (name, kind), grid = self.part, env[self.source]
        tensor = grid.present if self.part == PRESENT else getattr(grid.values[name], kind)
        assert isinstance(tensor, Tensor)
        return tensor


def grid_input(planner: Planner, source: Variable[Grid], part: Part) -> Input:
    """The same node each time that a plan asks, even through sources that differ but give one grid."""
    grid, variable = planner.env[source], _GridTensor(source, part)
    tensor = planner.env[variable]
    if (node := planner.inputs.get(tensor)) is None:
        masks = [PRESENT if mask is grid.present else (part[0], "valid") for mask in tensor.zero_outside]
        slot, names = (
            Slot(variable, weakref.ref(tensor), planner.generic),
            [*map(grid.axis_name, range(len(grid.modes))), "element"],
        )
        node = Input.of(slot, tensor, names, [grid_input(planner, source, mask) for mask in masks])
        if grid.is_compressed:
            node = replace(node, axes=(replace(node.axes[0], compressed=True), *node.axes[1:]))
        planner.inputs[tensor] = node
        planner.assume(slot)
    else:
        planner.assume(intern((_SameTensor, id(node), id(source), part), _SameTensor(node.cells, variable)))
    return node


@dataclass(frozen=True, eq=False)
class _SameTensor(Variable[None]):
    """Rows that follow no pattern can be laid out in several grids, which two scans need not share next time."""

    reads_tables = True
    first: Variable[Tensor]
    second: Variable[Tensor]

    def evaluate(self, env: Environment) -> None:
        if env[self.first] is not env[self.second]:
            raise Unmet
