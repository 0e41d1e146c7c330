"""A term along entries, seen as work on what it gathers. This is no pass: several passes use it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.graph.axes import Axis, Index, Position
from einquery_server.graph.links import through
from einquery_server.graph.nodes import laid_out, memory_order
from einquery_server.graph.structure import determined
from einquery_server.graph.terms import BOOL, FLOAT64, Apply, Read, Substitution, Term, apply, is_op, map_reads, read

_OFTEN = 4


def operands_of(term: Term, op: Op = Op.MUL) -> list[Term]:
    """Those of a chain of one associative operation."""
    return [operand for arg in term.args for operand in operands_of(arg, op)] if is_op(term, op) else [term]


def positions_along(terms: Iterable[Term], entries: Axis) -> dict[Position, int]:
    """The positions that vary along an axis, each with the least extent that it points into."""
    found: dict[Position, int] = {}
    for source in (source for term in terms for source in term.reads):
        for at, axis in zip(source.at, source.node.axes, strict=True):
            if entries in at.axes:
                found[at] = min(axis.extent, found.get(at, axis.extent))
    return found


@dataclass(frozen=True)
class SharedKey:
    """A key of the entries that decides every position along them, and has far fewer values than there are entries."""

    leader: Index
    axis: Axis  # over its values
    followers: dict[Position, Position]  # each position along the entries, as one along that axis

    @classmethod
    def of(cls, terms: Sequence[Term], entries: Axis) -> SharedKey | None:
        positions = positions_along(terms, entries)
        if not positions or not all(isinstance(at, Index) and len(at.axes) == 1 for at in positions):
            return None
        leader = max(positions, key=positions.__getitem__)
        axis = Axis("key", positions[leader])
        if 2 * axis.extent > entries.extent or not isinstance(leader, Index):
            return None
        followers: dict[Position, Position] = {}
        for at in positions:
            if (lookup := determined(at.table, leader.table, axis.extent)) is None:
                return None
            followers[at] = through(lookup, axis)
        return cls(leader, axis, followers)

    def before(self, term: Term) -> Term:
        """The term at each value of the key."""

        def moved(at: Position, own: Axis) -> Position:
            return self.axis if at is self.leader and own.extent == self.axis.extent else self.followers.get(at, at)

        return map_reads(term, lambda source: read(source.node, map(moved, source.at, source.node.axes)))

    def after(self, term: Term) -> Term:
        """A term over the key's values, at each entry."""
        return Substitution({self.axis: self.leader}).term(term)


def replace_largest(term: Term, change: Callable[[Apply], Term | None]) -> Term:
    """The term with its outermost operations that `change` gives something for replaced."""
    done: dict[Term, Term] = {}

    def visit(part: Term) -> Term:
        if isinstance(part, Apply) and part not in done:
            done[part] = change(part) or apply(part.op, *map(visit, part.args))
        return done.get(part, part)

    return visit(term)


def computed_first(term: Term, entries: Axis) -> Term:
    """Work that depends on one key of the entries is done once for each of its values, and the result is gathered.

    Rows that are gathered many times over are first laid out with their cells together.
    """

    def stored(part: Term, dtype: np.dtype) -> Term | None:
        key = SharedKey.of([part], entries)
        if key is None or not any(set(source.axes) >= set(part.axes) for source in part.reads):
            return None
        before = key.before(part)
        axes = order = memory_order(before, before.axes)
        if entries.extent >= _OFTEN * key.axis.extent:
            order = (key.axis, *(axis for axis in axes if axis is not key.axis))
        return None if isinstance(part, Read) and order == axes else key.after(laid_out(before, order, dtype))

    term = replace_largest(term, lambda part: stored(part, BOOL if part.is_truth else FLOAT64))
    return map_reads(term, lambda source: (len(source.axes) > 1 and stored(source, source.node.dtype)) or source)
