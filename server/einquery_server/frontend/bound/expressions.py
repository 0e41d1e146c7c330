"""Bound expressions. Every cast is explicit, and every function resolved."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

from einquery_server.frontend.bound.types import SqlType


@dataclass(frozen=True)
class Expr:
    type: SqlType
    args: tuple[Expr, ...]


@dataclass(frozen=True)
class Ref(Expr):
    """A column of the input, by position."""

    index: int
    name: str = field(default="", compare=False)


@dataclass(frozen=True)
class Constant(Expr):
    value: bool | int | float | str | None  # a decimal is unscaled


@dataclass(frozen=True)
class Parameter(Expr):
    """The argument with this placeholder's name, cast to the type."""

    name: str


@dataclass(frozen=True)
class Verbatim(Expr):
    """A constant that is written as SQL, cast to the type."""

    sql: str


@dataclass(frozen=True)
class Cast(Expr):
    lenient: bool = False  # TRY_CAST


@dataclass(frozen=True)
class Form(Expr):
    """Syntax that is not a function call. CASE's arguments are (when, then, when, then, ..., else)."""

    name: str


COMPARISONS = ("=", "<>", "<", "<=", ">", ">=", "IS DISTINCT FROM", "IS NOT DISTINCT FROM")


@dataclass(frozen=True)
class Call(Expr):
    """A built-in function. `bound` is whatever the binder worked out beside the arguments."""

    name: str
    bound: str = ""


@dataclass(frozen=True)
class Ordering:
    key: Expr
    descending: bool
    nulls_first: bool


@dataclass(frozen=True)
class AggregateCall(Call):
    distinct: bool = False
    filter: Expr | None = None
    order: tuple[Ordering, ...] = ()


@dataclass(frozen=True)
class WindowFrame:
    unit: Literal["ROWS", "RANGE", "GROUPS"]
    start: tuple[Expr | None, str]  # such as (2, "PRECEDING") or (None, "CURRENT ROW")
    end: tuple[Expr | None, str]
    exclude: str = ""


@dataclass(frozen=True, kw_only=True)
class WindowCall(AggregateCall):
    partition: tuple[Expr, ...]
    window_order: tuple[Ordering, ...]
    frame: WindowFrame
    ignore_nulls: bool

    @property
    def covers_partition(self) -> bool:
        """Whether each row's frame is its whole partition."""
        frame = self.frame
        to_the_end = frame.end[1] == "UNBOUNDED FOLLOWING" or (
            frame.end[1] == "CURRENT ROW" and frame.unit != "ROWS" and not self.window_order
        )
        return frame.start[1] == "UNBOUNDED PRECEDING" and to_the_end and not frame.exclude


def walk(expr: Expr) -> Iterator[Expr]:
    """An expression and everything in it."""
    stack = [expr]
    while stack:
        yield (expr := stack.pop())
        stack += expr.args
        if isinstance(expr, AggregateCall):
            stack += [ordering.key for ordering in expr.order] + ([expr.filter] if expr.filter else [])
        if isinstance(expr, WindowCall):
            stack += [*expr.partition, *(ordering.key for ordering in expr.window_order)]
            stack += [edge for edge, _ in (expr.frame.start, expr.frame.end) if edge]


def refs(expr: Expr) -> list[int]:
    return sorted({part.index for part in walk(expr) if isinstance(part, Ref)})


def columns(types: Iterable[SqlType]) -> tuple[Ref, ...]:
    """A reference to each column of rows that have these types."""
    return tuple(Ref(sql_type, (), number) for number, sql_type in enumerate(types))


def parameters(expr: Expr) -> set[str]:
    return {part.name for part in walk(expr) if isinstance(part, Parameter)}


def uncast(expr: Expr) -> Expr:
    return uncast(expr.args[0]) if isinstance(expr, Cast) and not expr.lenient else expr


def transform(expr: Expr, change: Callable[[Expr], Expr | None]) -> Expr:
    """A scalar expression with its outermost parts that `change` gives something for replaced."""
    if changed := change(expr):
        return changed
    return replace(expr, args=tuple([transform(arg, change) for arg in expr.args])) if expr.args else expr


def renumber(expr: Expr, number: Callable[[int], int]) -> Expr:
    """A scalar expression over the same columns in other positions."""
    return transform(expr, lambda part: replace(part, index=number(part.index)) if isinstance(part, Ref) else None)


def conjuncts(expr: Expr) -> list[Expr]:
    if isinstance(expr, Form) and expr.name == "AND":
        return [part for arg in expr.args for part in conjuncts(arg)]
    return [expr]
