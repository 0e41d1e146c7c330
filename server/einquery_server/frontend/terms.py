"""Pointwise work that has not been given to a kernel yet, over named axes.

Terms are interned, so equal terms are the same object. Renaming, slicing or gathering an axis is a substitution
that reaches down to the reads, and moves no data.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.frontend.declined import NoRoom
from einquery_server.runtime.steps import BOOL, Load, Step
from einquery_server.tensor.handle import Tensor


@dataclass(frozen=True, eq=False)
class Axis:
    name: str
    extent: int

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (self,)

    @property
    def table(self) -> np.ndarray:
        return np.arange(self.extent)


@dataclass(frozen=True, eq=False)
class Index:
    """A position that is a function of some axes: `table` has one dimension for each."""

    axes: tuple[Axis, ...]
    table: np.ndarray


Position = Axis | Index
T = TypeVar("T")
MAX_HOST_CELLS = 1 << 26
_LONGEST_COMPARED = 1 << 17
FIRST = Index((), np.zeros((), np.int64))


def extents(axes: Iterable[Axis]) -> tuple[int, ...]:
    return tuple(axis.extent for axis in axes)


def cells(axes: Iterable[Axis]) -> int:
    return math.prod(extents(axes))


def tabulable(axes: Sequence[Axis]) -> Sequence[Axis]:
    """The same axes, if planning can afford a position for each of their cells."""
    if cells(axes) > MAX_HOST_CELLS:
        raise NoRoom(f"its keys would take a table of {cells(axes):,} positions; store an input in a table first")
    return axes


def unravel(numbers: np.ndarray, axes: Iterable[Axis]) -> list[np.ndarray]:
    """Each axis's position in the cells with these row-major numbers.

    Given a long array whose last extent is 1, `np.unravel_index` of NumPy 2.4 is wrong past its first 8,193 entries.
    """
    return [part.reshape(numbers.shape) for part in np.unravel_index(numbers.ravel(), extents(axes))]


def union(groups: Iterable[Iterable[Axis]]) -> tuple[Axis, ...]:
    return tuple(dict.fromkeys(axis for group in groups for axis in group))


def tied(items: Iterable[tuple[Sequence[Axis], T]]) -> list[tuple[tuple[Axis, ...], list[T]]]:
    """Items, each given with its axes, grouped so that no two groups have an axis in common."""
    groups: list[tuple[tuple[Axis, ...], list[T]]] = []
    for axes, item in items:
        touching = [group for group in groups if set(group[0]) & set(axes)]
        groups = [group for group in groups if not set(group[0]) & set(axes)]
        earlier = [other for _, others in touching for other in others]
        groups.append((union([*(own for own, _ in touching), axes]), [*earlier, item]))
    return groups


def spread(table: np.ndarray, own: Sequence[Axis], axes: Sequence[Axis]) -> np.ndarray:
    """An array over its `own` axes, arranged to broadcast over `axes`."""
    ordered = np.transpose(table, sorted(range(len(own)), key=lambda n: axes.index(own[n])))
    return ordered.reshape([axis.extent if axis in own else 1 for axis in axes])


def table_over(position: Position, axes: Sequence[Axis]) -> np.ndarray:
    return np.broadcast_to(spread(position.table, position.axes, axes), extents(axes))


def index(axes: Sequence[Axis], table: np.ndarray) -> Index:
    """The position that a table gives, less the axes that it does not vary along."""
    table, kept = np.asarray(table), list(axes)
    for n in reversed(range(len(kept))):
        if table.size and (table == (first := table.take([0], n))).all():
            table = first.squeeze(n)
            del kept[n]
    return _shared_index(tuple(kept), table)


def _shared_index(axes: tuple[Axis, ...], table: np.ndarray) -> Index:
    """Interned, so that terms which reach equal positions by different routes are still the same term."""
    content = table.astype(np.int64).tobytes() if table.size <= _LONGEST_COMPARED else id(table)
    return intern((Index, *map(id, axes), content), Index(axes, table))


class Term:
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
    def __init__(self, step: Step, at: tuple[Position, ...]) -> None:
        self.step, self.at = step, at
        self.axes = union(position.axes for position in at)

    @property
    def is_truth(self) -> bool:
        return self.step.dtype == BOOL


class Apply(Term):
    def __init__(self, op: Op, args: tuple[Term, ...]) -> None:
        self.op, self.args = op, args
        self.axes = union(arg.axes for arg in args)

    @cached_property
    def is_truth(self) -> bool:
        if self.op == Op.SELECT:
            return self.args[1].is_truth and self.args[2].is_truth
        return self.op in (Op.EQ, Op.LT, Op.LE, Op.AND, Op.OR, Op.NOT, Op.IS_FINITE)


_interned: weakref.WeakValueDictionary[Hashable, object] = weakref.WeakValueDictionary()


def intern(key: Hashable, made: T) -> T:
    """The living object that was made for this key before, or else this one."""
    return _interned.setdefault(key, made)  # type: ignore[return-value]


def const(value: float) -> Const:
    return intern(float(value).hex(), Const(float(value)))


TRUE: Term = const(1)
FALSE: Term = const(0)


def read(step: Step, at: Iterable[Position]) -> Read:
    at = tuple(at)
    return intern((id(step), *map(id, at)), Read(step, at))


def read_tensor(tensor: Tensor, at: Iterable[Position]) -> Read:
    return read(intern(id(tensor), Load.like(tensor, tensor)), at)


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
                self._positions[position] = _shared_index(axes, position.table)
            else:
                table = position.table[tuple(spread(p.table, p.axes, tabulable(axes)) for p in inner)]
                self._positions[position] = index(axes, table)
        return self._positions[position]

    def term(self, term: Term) -> Term:
        if not any(axis in self.mapping for axis in term.axes):
            return term
        if term not in self._terms:
            if isinstance(term, Read):
                self._terms[term] = read(term.step, map(self.position, term.at))
            elif isinstance(term, Apply):
                self._terms[term] = apply(term.op, *map(self.term, term.args))
        return self._terms[term]


def _plain(position: Position, extent: int) -> Position:
    """An index that only counts along one whole axis is that axis."""
    if isinstance(position, Index) and position.table.shape == (extent,):
        return position.axes[0] if (position.table == np.arange(extent)).all() else position
    return position
