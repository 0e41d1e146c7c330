"""A relation seen as a tensor: a row for each cell of a grid that passes the masks."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum

import numpy as np

from einquery_server.frontend.bound.expressions import Expr
from einquery_server.frontend.bound.relations import Leaf, Relation
from einquery_server.frontend.bound.types import SqlType
from einquery_server.graph.axes import Axis, Position, cells, index, union
from einquery_server.graph.declined import Declined
from einquery_server.graph.terms import EXACT_IN_FLOAT64, TRUE, Substitution, Term, conjuncts
from einquery_server.tensor.grid import Labels


@dataclass(frozen=True, eq=False)
class Labelled:
    """A column that planning knows: `labels[at]`."""

    type: SqlType
    labels: Labels
    at: Position
    name: str = ""
    is_key: bool = True  # a function of keys alone, not of cell values

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.at.axes

    def substitute(self, substitution: Substitution) -> Labelled:
        return replace(self, at=substitution.position(self.at))


@dataclass(frozen=True, eq=False)
class Numeric:
    """A column that kernels read or compute. Where `valid` is false it is NULL, and `value` may be anything."""

    type: SqlType
    value: Term
    valid: Term = TRUE
    bounds: tuple[int, int] = (0, 0)  # of an exact type's values, unscaled
    origin: tuple[Expr, Mapping[int, Column]] | None = None  # how DuckDB could compute it, should it become a key
    name: str = ""
    dictionary: Labels | None = None  # if set, the values are positions in it, and the column can only be output

    @property
    def axes(self) -> tuple[Axis, ...]:
        return union([self.value.axes, self.valid.axes])

    @property
    def magnitude(self) -> int:
        return max(map(abs, self.bounds))

    @property
    def is_wide(self) -> bool:
        """Whether a float64 could round it."""
        return self.magnitude > EXACT_IN_FLOAT64

    def substitute(self, substitution: Substitution) -> Numeric:
        origin = self.origin and (self.origin[0], {n: c.substitute(substitution) for n, c in self.origin[1].items()})
        return replace(self, value=substitution.term(self.value), valid=substitution.term(self.valid), origin=origin)


@dataclass(frozen=True, eq=False)
class Parametric:
    """A column that holds one value, which each run works out from its arguments."""

    type: SqlType
    expr: Expr
    name: str = ""
    axes: tuple[Axis, ...] = ()

    def substitute(self, substitution: Substitution) -> Parametric:
        return self


@dataclass(frozen=True, eq=False)
class Vector:
    """A column of lists or arrays, whose elements lie along an inner axis. That is no axis of the frame."""

    type: SqlType
    element: Labelled | Numeric
    along: Axis
    valid: Term = TRUE  # where the list itself is not NULL
    filled: Term = TRUE  # which places of the inner axis a list has. They are always its first few
    identity: Labelled | None = None  # inside a subquery that refers to it, the row that it comes from
    name: str = ""

    @property
    def axes(self) -> tuple[Axis, ...]:
        parts = self.element.axes, self.valid.axes, self.filled.axes
        return tuple(axis for axis in union(parts) if axis is not self.along)

    @property
    def length(self) -> int:
        return self.along.extent

    def substitute(self, substitution: Substitution) -> Vector:
        element, identity = (
            self.element.substitute(substitution),
            self.identity and self.identity.substitute(substitution),
        )
        valid, filled = substitution.term(self.valid), substitution.term(self.filled)
        return replace(self, element=element, valid=valid, filled=filled, identity=identity)


Column = Labelled | Numeric | Parametric | Vector


class RowOrder(Enum):
    FREE = "SQL promises no order"
    GRID = "SQL promises an order, and it is the grid's row-major order"
    LOST = "SQL promises an order that the grid does not have"


@dataclass(frozen=True, eq=False)
class Frame:
    axes: tuple[Axis, ...]
    columns: tuple[Column, ...]
    masks: tuple[Term, ...] = ()
    order: RowOrder = RowOrder.FREE
    density: float = 1  # an estimate of the share of cells that are rows
    guards: tuple[Term, ...] = ()  # scalars; if one is positive, DuckDB might raise an error, and must decide
    computed: bool = False  # whether kernels do any work for it

    @property
    def rows(self) -> float:
        return cells(self.axes) * self.density

    @property
    def has_picked_labels(self) -> bool:
        """Whether a label is known only once a top-k, MIN or MAX has run."""
        items = (column.element if isinstance(column, Vector) else column for column in self.columns)
        return any(isinstance(item, Numeric) and item.dictionary is not None for item in items)

    def substitute(self, mapping: Mapping[Axis, Position], axes: Iterable[Axis]) -> Frame:
        """The frame over new axes, of which the old ones are functions."""
        substitution = Substitution(mapping)
        columns = tuple(column.substitute(substitution) for column in self.columns)
        masks = tuple(dict.fromkeys(map(substitution.term, self.masks)))
        return replace(self, axes=tuple(axes), columns=columns, masks=masks)

    def take(self, chosen: Mapping[Axis, np.ndarray]) -> Frame:
        """Keep some positions of some axes, in the order given. An axis left with one position goes."""
        mapping: dict[Axis, Position] = {}
        for axis, positions in chosen.items():
            if not len(positions):
                raise Declined("no row passes its joins and filters")
            if len(positions) == 1:
                mapping[axis] = index((), positions[0])
            elif len(positions) < axis.extent or (positions != axis.table).any():
                mapping[axis] = index([replace(axis, extent=len(positions))], positions)
        if not mapping:
            return self
        return self.substitute(mapping, (new for axis in self.axes for new in mapping.get(axis, axis).axes))

    def renamed(self) -> Frame:
        """The same rows over axes of their own, so that a relation can be joined to itself."""
        fresh = {axis: replace(axis) for axis in self.axes}
        return self.substitute(fresh, fresh.values())

    def masked(self, condition: Term, share: float) -> Frame:
        masks = tuple(dict.fromkeys([*self.masks, *conjuncts(condition)]))
        return replace(self, masks=masks, density=self.density * share)


@dataclass(frozen=True, eq=False)
class Lowered(Leaf):
    """Part of a block, as a frame."""

    frame: Frame
    original: Relation
