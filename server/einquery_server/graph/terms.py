"""Pointwise work over named axes, and the nodes that it reads.

Terms are interned, so equal terms are the same object. Renaming, slicing or gathering an axis is a substitution
that reaches down to the reads, and moves no data.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from einquery_kernels.formula import Op
from einquery_kernels.layout import Strided, row_major
from einquery_server.graph.axes import (
    Axis,
    Index,
    Position,
    extents,
    index,
    intern,
    shared_index,
    spread,
    tabulable,
    union,
)
from einquery_server.graph.structure import composed

BOOL, INT64, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("bool", "int64", "float32", "float64"))
EXACT_IN_FLOAT64 = 2**53


@dataclass(frozen=True, eq=False, repr=False)
class Node:
    """A tensor. Its axes are its own: a reader gives a position for each. Nodes are compared by identity."""

    axes: tuple[Axis, ...]
    dtype: np.dtype

    @cached_property
    def modes(self) -> tuple[Strided, ...]:
        """How its cells lie in memory, which decides the order in which they are best read."""
        return row_major(extents(self.axes))

    @cached_property
    def terms(self) -> tuple[Term, ...]:
        """The terms that define it."""
        values = (getattr(self, field.name) for field in fields(self))
        return tuple(
            v for value in values for v in (value if type(value) is tuple else (value,)) if isinstance(v, Term)
        )

    def map_terms(self, change: Callable[[Term], Term]) -> Self:
        """The same kind of node over changed terms; this very one if none changes."""
        if all(change(term) is term for term in self.terms):
            return self

        def changed(value: Any) -> Any:
            return (
                tuple(map(changed, value))
                if type(value) is tuple
                else change(value)
                if isinstance(value, Term)
                else value
            )

        return replace(self, **{field.name: changed(getattr(self, field.name)) for field in fields(self)})


class Term:
    """A float64 value for each cell of its axes."""

    args: tuple[Term, ...] = ()
    axes: tuple[Axis, ...] = ()

    @cached_property
    def parts(self) -> tuple[Term, ...]:
        """The distinct terms below this one, each after its arguments."""
        return tuple(dict.fromkeys(part for arg in self.args for part in (*arg.parts, arg)))

    @property
    def reads(self) -> list[Read]:
        return [part for part in (*self.parts, self) if isinstance(part, Read)]

    @property
    def is_truth(self) -> bool:
        """Whether its only values are 0 and 1."""
        return False


class Const(Term):
    def __init__(self, value: float) -> None:
        self.value = value

    @property
    def is_truth(self) -> bool:
        return self.value in (0, 1)


class Read(Term):
    def __init__(self, node: Node, at: tuple[Position, ...]) -> None:
        self.node, self.at = node, at
        self.axes = union(position.axes for position in at)

    @property
    def is_truth(self) -> bool:
        return self.node.dtype == BOOL


class Apply(Term):
    def __init__(self, op: Op, args: tuple[Term, ...]) -> None:
        self.op, self.args = op, args
        self.axes = union(arg.axes for arg in args)

    @cached_property
    def is_truth(self) -> bool:
        if self.op == Op.SELECT:
            return self.args[1].is_truth and self.args[2].is_truth
        return self.op in (Op.EQ, Op.LT, Op.LE, Op.AND, Op.OR, Op.NOT, Op.IS_FINITE)


def const(value: float) -> Const:
    return intern(float(value).hex(), Const(float(value)))


TRUE: Term = const(1)
FALSE: Term = const(0)


def read(node: Node, at: Iterable[Position]) -> Read:
    at = tuple(at)
    return intern((id(node), *map(id, at)), Read(node, at))


def apply(op: Op, *args: Term) -> Term:
    simpler = _simplify(op, args)
    return simpler if simpler is not None else intern((op, *map(id, args)), Apply(op, args))


def _simplify(op: Op, args: tuple[Term, ...]) -> Term | None:
    first, last = args[0], args[-1]
    if op == Op.SELECT:
        if isinstance(first, Const):
            return args[1] if first.value else last
        return last if args[1] is last else None
    if op == Op.NOT and isinstance(first, Const):
        return const(not first.value)
    if op == Op.NOT and is_op(first, Op.NOT) and first.args[0].is_truth:
        return first.args[0]
    if op in (Op.AND, Op.OR):
        neutral, absorbing = (TRUE, FALSE) if op == Op.AND else (FALSE, TRUE)
        if absorbing in args:
            return absorbing
        rest = list(dict.fromkeys(arg for arg in args if arg is not neutral)) or [neutral]
        return rest[0] if len(rest) == 1 and rest[0].is_truth else None
    if isinstance(first, Const) and isinstance(last, Const) and op in _FOLDED:
        a, b = first.value, last.value
        return const(_FOLDED[op](a, b)) if a == a and b == b else None
    if op == Op.MUL and TRUE in args:
        return last if first is TRUE else first
    if op == Op.POW and last is const(2):
        return apply(Op.MUL, first, first)
    return None


_FOLDED = {Op.EQ: float.__eq__, Op.LT: float.__lt__, Op.LE: float.__le__, Op.MUL: float.__mul__, Op.ADD: float.__add__}


def is_op(term: Term, *ops: Op) -> bool:
    return isinstance(term, Apply) and term.op in ops


def all_of(terms: Iterable[Term]) -> Term:
    result: Term = TRUE
    for part in dict.fromkeys(part for term in terms for part in conjuncts(term)):
        result = apply(Op.AND, result, part)
    return result


def conjuncts(term: Term) -> list[Term]:
    if is_op(term, Op.AND):
        return [part for arg in term.args for part in conjuncts(arg)]
    return [] if term is TRUE else [term]


def select(condition: Term, if_true: Term, if_false: Term) -> Term:
    return apply(Op.SELECT, condition, if_true, if_false)


def total(terms: Iterable[Term]) -> Term:
    return functools.reduce(functools.partial(apply, Op.ADD), terms)


def product_of(terms: Iterable[Term]) -> Term:
    return functools.reduce(functools.partial(apply, Op.MUL), terms)


def either_order(term: Term, op: Op = Op.MUL) -> list[tuple[Term, ...]]:
    """The two arguments of a commutative operation, both ways round; nothing if the term is something else."""
    return [term.args, term.args[::-1]] if is_op(term, op) else []


def unrounded(term: Term) -> Term:
    return term.args[0] if is_op(term, Op.TO_FLOAT32) else term


def spans_join(term: Term) -> bool:
    """Whether a term has more cells than anything that it reads."""
    return isinstance(term, Apply) and not any(set(source.axes) >= set(term.axes) for source in term.reads)


def map_reads(term: Term, change: Callable[[Read], Term]) -> Term:
    """The term with something else in the place of each read."""
    changed: dict[Term, Term] = {}
    for part in (*term.parts, term):
        if isinstance(part, Apply):
            changed[part] = apply(part.op, *(changed[arg] for arg in part.args))
        else:
            changed[part] = change(part) if isinstance(part, Read) else part
    return changed[term]


def opened(source: Read, term: Term, inner: Mapping[Axis, Position] = {}) -> Term:
    """One of a node's terms, over its reader's axes. `inner` names the axes that the node reduces over."""
    return Substitution({**dict(zip(source.node.axes, source.at, strict=True)), **inner}).term(term)


class Substitution:
    """Replaces axes by positions, all at once. What was shared before is shared after."""

    def __init__(self, mapping: Mapping[Axis, Position]) -> None:
        self.mapping = {axis: _plain(position, axis.extent) for axis, position in mapping.items()}
        self._positions: dict[Index, Position] = {}
        self._terms: dict[Term, Term] = {}

    def position(self, position: Position) -> Position:
        if isinstance(position, Axis):
            return self.mapping.get(position, position)
        if not any(axis in self.mapping for axis in position.axes):
            return position
        if position not in self._positions:
            inner = [self.position(axis) for axis in position.axes]
            axes = union(p.axes for p in inner)
            if len(axes) == len(inner) and all(isinstance(p, Axis) for p in inner):
                self._positions[position] = shared_index(axes, position.table)
            elif len(inner) == len(axes) == 1 and axes[0].compressed:
                self._positions[position] = index(axes, composed(position.table, inner[0].table))
            else:
                table = position.table[tuple(spread(p.table, p.axes, tabulable(axes)) for p in inner)]
                self._positions[position] = index(axes, table)
        return self._positions[position]

    def term(self, term: Term) -> Term:
        if not any(axis in self.mapping for axis in term.axes):
            return term
        if term not in self._terms:
            if isinstance(term, Read):
                self._terms[term] = read(term.node, map(self.position, term.at))
            elif isinstance(term, Apply):
                self._terms[term] = apply(term.op, *map(self.term, term.args))
        return self._terms[term]


def _plain(position: Position, extent: int) -> Position:
    """An index that only counts along one whole axis is that axis."""
    if isinstance(position, Index) and position.table.shape == (extent,):
        return position.axes[0] if (position.table == np.arange(extent)).all() else position
    return position
