"""What a loop carries from round to round, found by assuming little and widening that until a round keeps to it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import NamedTuple

from einquery_kernels.formula import Op
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.frame import Column, Frame, Numeric
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.loops.counters import Counter, find_counter, is_on_host
from einquery_server.frontend.sql.loops.keys import StateGrid
from einquery_server.frontend.sql.rules.compute_numbers import narrow
from einquery_server.frontend.sql.rules.sums import Sums
from einquery_server.graph.carried import carried
from einquery_server.graph.nodes import anywhere
from einquery_server.graph.terms import (
    BOOL,
    TRUE,
    Read,
    Term,
    all_of,
    apply,
    conjuncts,
    const,
    select,
)

_PRESENT = -1
_SIZE_BITS = 53  # of the integers that kernels compute exactly


class Part(NamedTuple):
    """One tensor of the state."""

    recurring: bool  # of the table that USING KEY builds up, and not of the last round's rows
    column: int  # _PRESENT for the mask of the cells that are rows
    is_validity: bool = False


class Round(NamedTuple):
    """One round, over the state that the last one left."""

    following: dict[Part, Term]
    bounds: dict[int, tuple[int, int]]
    conditions: list[Term]  # scalars, without which it gives no rows
    guards: list[Term]


class State:
    def __init__(
        self, planner: Planner, recursion: r.Recursion, grid: StateGrid, first: Frame, unchanging: Collection[int]
    ) -> None:
        """The columns that seem `unchanging` are not carried unless they do change. Nor are masks."""
        self._planner, self._recursion, self.grid = planner, recursion, grid
        self.tables = (False, True) if recursion.keys else (False,)
        numbers = self._numbers(first)
        self.first = {part: term for table in self.tables for part, term in _parts(table, numbers, first.masks).items()}
        self.terms = dict(self.first)  # as a round reads them
        self.carried: dict[Part, Read] = {}
        self.bounds = {column: number.bounds for column, number in numbers.items() if number.type.is_exact}
        self.counters: dict[int, Counter] = {}
        self._starts = dict(self.bounds)
        self._widened: set[int] = set()
        self._limited: dict[int, tuple[int, int]] = {}  # the bounds that were seen before a guard took their place
        self._strictness = 0
        for part, term in self.first.items():
            is_mask = part.column == _PRESENT or part.is_validity
            if term is not TRUE and grid.is_product if is_mask else part.column not in unchanging:
                self._carry(part, term)

    def frame(self, recurring: bool) -> Frame:
        return self.frame_of({part: term for part, term in self.terms.items() if part.recurring == recurring})

    def frame_of(self, terms: dict[Part, Term]) -> Frame:
        """The rows that the parts of one table make."""
        by_column = {part[1:]: term for part, term in terms.items()}
        columns: list[Column] = [
            self.grid.keys.get(n) or Numeric(kind, by_column[n, False], by_column[n, True], self.bounds.get(n, (0, 0)))
            for n, kind in enumerate(self._recursion.types)
        ]
        return Frame(self.grid.axes, tuple(columns), tuple(conjuncts(by_column[_PRESENT, False])), computed=True)

    def round(self, rows: Frame) -> Round:
        """`rows` are those that the recursive term gives."""
        rows = self.grid.aligned(self._planner, rows)
        numbers, masks = self._numbers(rows), conjuncts(all_of(rows.masks))
        following = _parts(False, numbers, [mask for mask in masks if mask.axes])
        bounds, guards = {column: numbers[column].bounds for column in self.bounds}, list(rows.guards)
        for column in self._limited:
            value, (least, greatest) = numbers[column].value, self.bounds[column]
            outside = apply(Op.OR, apply(Op.LT, value, const(least)), apply(Op.LT, const(greatest), value))
            guards.append(anywhere(all_of([*masks, numbers[column].valid, outside])))
        if self._recursion.keys:
            given = following[Part(False, _PRESENT)]
            following |= self._upserted(following)
            if self._recursion.distinct:
                following[Part(False, _PRESENT)] = all_of([given, self._changed(numbers, masks, guards)])
        return Round(following, bounds, [mask for mask in masks if not mask.axes], guards)

    def widen(self, round_: Round) -> bool:
        """Assume no more than this round keeps to. False if nothing had to change."""
        before = dict(self.terms), dict(self.bounds)
        for part, term in round_.following.items():
            if part in self.carried:
                if not set(term.axes) <= set(self.terms[part].axes):
                    self._carry(part, term)
            elif set(conjuncts(term)) != set(conjuncts(self.terms[part])):
                self._carry(part, term)
        for column, bounds in round_.bounds.items():
            self._widen_bounds(column, bounds, round_.following)
        return before != (self.terms, self.bounds)

    def tighten(self) -> bool:
        """Guard the integers that keep growing at a lower limit, so that more arithmetic on them cannot overflow."""
        self._strictness += 1
        if can := bool(self._limited and self._strictness < 4):
            self.bounds |= {column: self._limit(column) for column in self._limited}
        return can

    def conditions(self, round_: Round) -> tuple[Term, Term]:
        """What must hold for a round to give rows: on the counters, and on the rest of the state."""
        counted = [condition for condition in round_.conditions if is_on_host(condition, self.counters)]
        present = round_.following[Part(False, _PRESENT)]
        any_row = Sums(self._planner, (), present.axes).any([present])
        return all_of(counted), all_of([any_row, *(each for each in round_.conditions if each not in counted)])

    def _numbers(self, frame: Frame) -> dict[int, Numeric]:
        columns = enumerate(frame.columns)
        return {n: narrow(self._planner.numeric(column)) for n, column in columns if n not in self.grid.keys}

    def _carry(self, part: Part, term: Term) -> None:
        is_mask, used = part.column == _PRESENT or part.is_validity, {*term.axes, *self.terms[part].axes}
        dtype = BOOL if is_mask else self._recursion.types[part.column].dtype
        self.terms[part] = self.carried[part] = carried([axis for axis in self.grid.axes if axis in used], dtype)

    def _widen_bounds(self, column: int, found: tuple[int, int], following: dict[Part, Term]) -> None:
        part, kind, bounds = Part(False, column), self._recursion.types[column], self.bounds[column]
        self.counters.pop(column, None)
        counter = find_counter(kind, self.terms[part], following[part], self.first[part], self._starts[column])
        if counter and self.terms[Part(False, column, True)] is TRUE:
            self.counters[column], self.bounds[column] = counter, counter.bounds
            return
        hull = min(*bounds, *found), max(*bounds, *found)
        if hull == bounds or column in self._limited:
            return
        if column in self._widened and kind.id != "BOOLEAN":
            self._limited[column] = self._starts[column]
            hull = self._limit(column)
        self._widened.add(column)
        self.bounds[column] = hull

    def _limit(self, column: int) -> tuple[int, int]:
        least, greatest = self._recursion.types[column].range
        bits = min(greatest.bit_length(), _SIZE_BITS)
        size = 1 << (bits - 2, 3 * bits // 4, bits // 2 - 1, bits // 4)[self._strictness]
        return min(max(least, -size), self._limited[column][0]), max(size, self._limited[column][1])

    def _upserted(self, rows: dict[Part, Term]) -> dict[Part, Term]:
        """The recurring table, in which a round's rows take the places of those with their keys."""
        given = rows[Part(False, _PRESENT)]
        if set(conjuncts(given)) == set(conjuncts(self.terms[Part(True, _PRESENT)])):
            return {part._replace(recurring=True): term for part, term in rows.items()}
        old = {part: self.terms[part._replace(recurring=True)] for part in rows}
        return {
            part._replace(recurring=True): (
                apply(Op.OR, given, old[part]) if part.column == _PRESENT else select(given, term, old[part])
            )
            for part, term in rows.items()
        }

    def _changed(self, numbers: dict[int, Numeric], masks: list[Term], guards: list[Term]) -> Term:
        """Under UNION, only the rows that the recurring table did not have go on to the next round."""
        same = [self.terms[Part(True, _PRESENT)]]
        for column, new in numbers.items():
            value, valid = self.terms[Part(True, column)], self.terms[Part(True, column, True)]
            equal = apply(Op.EQ, new.value, value)
            same.append(select(all_of([valid, new.valid]), equal, apply(Op.NOT, apply(Op.OR, valid, new.valid))))
            if new.type.is_float:  # DuckDB stores a zero that has changed its sign, even in the round that ends it
                flips = apply(Op.NOT, apply(Op.EQ, *(apply(Op.DIV, TRUE, each) for each in (new.value, value))))
                guards.append(anywhere(all_of([*masks, same[0], valid, new.valid, equal, flips])))
        return apply(Op.NOT, all_of(same))


def _parts(recurring: bool, numbers: dict[int, Numeric], masks: Iterable[Term]) -> dict[Part, Term]:
    parts = {Part(recurring, _PRESENT): all_of(masks)}
    for column, number in numbers.items():
        parts |= {Part(recurring, column): number.value, Part(recurring, column, True): number.valid}
    return parts
