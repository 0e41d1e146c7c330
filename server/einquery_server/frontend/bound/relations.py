"""Bound relational operators, and the blocks that a statement is split into."""

from __future__ import annotations

from collections.abc import Container, Iterator
from dataclasses import dataclass
from functools import cached_property

from einquery_server.database import TableName
from einquery_server.frontend.bound.expressions import AggregateCall, Expr, Ordering, WindowCall
from einquery_server.frontend.bound.types import BIGINT, BOOLEAN, SqlType


@dataclass(frozen=True, eq=False)
class Relation:
    """Unless a subclass says otherwise, its columns are those of its first input."""

    inputs: tuple[Relation, ...]

    @cached_property
    def types(self) -> tuple[SqlType, ...]:
        return self._types()

    def _types(self) -> tuple[SqlType, ...]:
        return self.inputs[0].types

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return ()

    @property
    def blocks(self) -> tuple[Block, ...]:
        """Those that it reads."""
        return tuple(part.block for part in self.walk() if isinstance(part, Input))

    def walk(self) -> Iterator[Relation]:
        stack: list[Relation] = [self]
        while stack:
            yield (relation := stack.pop())
            stack += relation.inputs


@dataclass(frozen=True, eq=False)
class Leaf(Relation):
    column_types: tuple[SqlType, ...]

    def _types(self) -> tuple[SqlType, ...]:
        return self.column_types


@dataclass(frozen=True, eq=False)
class Scan(Leaf):
    table: TableName
    columns: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Range(Leaf):
    """`range` or `generate_series` over integers."""

    values: range


@dataclass(frozen=True, eq=False)
class Input(Leaf):
    """The rows of another block."""

    block: Block


@dataclass(frozen=True, eq=False)
class Named(Leaf):
    """The rows of a table that the SQL around it defines, with the columns c0, c1, ..."""

    name: str


@dataclass(frozen=True, eq=False)
class With(Relation):
    """Its second input, in which `name` stands for the first."""

    name: str

    def _types(self) -> tuple[SqlType, ...]:
        return self.inputs[1].types


@dataclass(frozen=True, eq=False)
class Correlated(With):
    """DuckDB's form of a subquery that refers to the rows around it, which are the first input."""


@dataclass(frozen=True, eq=False)
class Recursion(Relation):
    """A recursive CTE: the first rows, and a round, in which `name` stands for the rows of the round before.

    It is always a whole block. With `keys`, it keeps the latest row for each, which a round reads as `recurring`.
    """

    name: str
    keys: tuple[int, ...]
    distinct: bool  # it is written with UNION, not UNION ALL

    @property
    def recurring(self) -> str:
        return f"{self.name}_recurring"


@dataclass(frozen=True, eq=False)
class Project(Relation):
    outputs: tuple[Expr, ...]

    def _types(self) -> tuple[SqlType, ...]:
        return tuple(output.type for output in self.outputs)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.outputs


@dataclass(frozen=True, eq=False)
class Extend(Relation):
    """Its input's columns, then one more for each call."""

    calls: tuple[Expr, ...]

    def _types(self) -> tuple[SqlType, ...]:
        return (*self.inputs[0].types, *(call.type for call in self.calls))

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.calls


@dataclass(frozen=True, eq=False)
class Window(Extend):
    calls: tuple[WindowCall, ...]


@dataclass(frozen=True, eq=False)
class Numbered(Window):
    """The `row_number()` that DuckDB gives the first input of a `Correlated`. Any distinct numbers will do."""


@dataclass(frozen=True, eq=False)
class Filter(Relation):
    conditions: tuple[Expr, ...]

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.conditions


@dataclass(frozen=True, eq=False)
class Join(Relation):
    """Conditions number the left columns, then the right. MARK adds to the left columns whether each row matched."""

    kind: str
    conditions: tuple[Expr, ...]

    def _types(self) -> tuple[SqlType, ...]:
        left, right = self.inputs
        added = {"MARK": (BOOLEAN,), "SEMI": (), "ANTI": ()}.get(self.kind, right.types)
        return (*left.types, *added)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return self.conditions


@dataclass(frozen=True, eq=False)
class Aggregate(Relation):
    """The keys, then the calls."""

    keys: tuple[Expr, ...]
    calls: tuple[AggregateCall, ...]

    def _types(self) -> tuple[SqlType, ...]:
        return tuple(expr.type for expr in self.expressions)

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*self.keys, *self.calls)


@dataclass(frozen=True, eq=False)
class Partial(Aggregate):
    """One that the query does not have. DuckDB will aggregate its rows again."""


@dataclass(frozen=True, eq=False)
class Rollup(Aggregate):
    """Grouped by each of several sets of the keys. After the calls comes a column for each `GROUPING(...)`."""

    sets: tuple[tuple[int, ...], ...]
    groupings: tuple[tuple[int, ...], ...]

    def _types(self) -> tuple[SqlType, ...]:
        return (*super()._types(), *(BIGINT for _ in self.groupings))


@dataclass(frozen=True, eq=False)
class Union(Relation):
    """All the rows of each input."""


@dataclass(frozen=True, eq=False)
class Order(Relation):
    order: tuple[Ordering, ...]

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return tuple(ordering.key for ordering in self.order)


@dataclass(frozen=True, eq=False)
class Distinct(Relation):
    """The first row, in `order`, for each value of the keys."""

    keys: tuple[Expr, ...]
    order: tuple[Ordering, ...]

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return (*self.keys, *(ordering.key for ordering in self.order))


@dataclass(frozen=True, eq=False)
class Limit(Relation):
    count: Expr | None
    offset: Expr
    percent: float | None = None


@dataclass(frozen=True)
class EinsumCall:
    equation: str
    operands: tuple[TableName | Block, ...]


@dataclass(frozen=True)
class Gradient:
    """What a block of `grad(loss, column)` differentiates by. Its inputs are the rows that it extends, and the loss."""

    variable: Block
    column: int


@dataclass(eq=False)
class Block:
    """One SELECT, set operation or `einsum(...)` of a statement, which can be run apart from what is around it."""

    name: str
    title: str  # what the user calls it
    sql: str  # with other blocks by their names
    names: tuple[str, ...]
    types: tuple[SqlType, ...]
    inputs: tuple[Block, ...]  # once for each reference
    tables: frozenset[TableName] = frozenset()  # those that it reads itself
    relation: Relation | None = None
    unreadable: str = ""  # why there is no relation
    einsum: EinsumCall | None = None
    aggregates: bool = False
    joins: bool = False
    sums_floats: bool = False
    volatile: bool = False  # it, or a block that it reads, can differ between two runs at one snapshot
    external: bool = False  # it reads something that has no version, such as a file or the catalogue
    materialized: str = ""  # a CTE's hint
    fragments: tuple[Relation, ...] | None = None  # with no relation, the parts that hold all of its reads, if known
    gradient: Gradient | None = None
    tracked: frozenset[int] = frozenset()  # the columns that some gradient is taken by
    differentiated: bool = False  # it lies between such a column and a loss, so DuckDB cannot compute it for that

    @property
    def needs_kernels(self) -> bool:
        """Whether it is lowered under every route."""
        return bool(self.einsum or self.gradient or self.tracked or self.differentiated)


def ancestry(blocks: list[Block], done: Container[Block] = ()) -> list[Block]:
    """The blocks and all that they read, each after its inputs, stopping at those that are `done`."""
    ordered: list[Block] = []
    seen: set[Block] = set()
    stack = [(block, False) for block in reversed(blocks)]
    while stack:
        block, expanded = stack.pop()
        if expanded:
            ordered.append(block)
        elif block not in seen and block not in done:
            seen.add(block)
            stack.append((block, True))
            stack.extend((read, False) for read in reversed(block.inputs))
    return ordered
