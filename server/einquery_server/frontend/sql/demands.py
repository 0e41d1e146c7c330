"""Work out what a statement needs of each table that it scans: which columns, and rows that pass which conditions."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from typing import NamedTuple

from einquery_server.database import TableName
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r

_MOST_READERS = 16  # of one block, whose conditions are told apart
_LONGEST_CONDITION = 4096  # parts; writing columns out in full can double them at each step


class Demand(NamedTuple):
    """What one reader needs of a relation. Rows that fail a condition cannot change the statement's result."""

    used: frozenset[int]
    conditions: tuple[e.Expr, ...] = ()

    @classmethod
    def everything(cls, types: Sequence[object]) -> Demand:
        return cls(frozenset(range(len(types))))


class Demands:
    def __init__(self, blocks: Sequence[r.Block], volatile: Container[str]) -> None:
        """`blocks` has every block after those that it reads."""
        self.of_scans: dict[r.Scan, list[Demand]] = defaultdict(list)
        self.unknown: set[TableName] = set()  # tables that are also read in some other way
        self._volatile = volatile
        of_blocks: dict[r.Block, list[Demand]] = defaultdict(list)
        for block in reversed(blocks):
            demands = list(dict.fromkeys(of_blocks[block])) or [Demand.everything(block.types)]
            if len(demands) > _MOST_READERS:
                demands = [Demand(frozenset().union(*(demand.used for demand in demands)))]
            stack = [(block.relation, demand) for demand in demands] if block.relation else []
            if block.relation is None and block.fragments is not None:
                stack = [(fragment, Demand.everything(fragment.types)) for fragment in block.fragments]
            elif block.relation is None:
                self.unknown |= block.tables
                for read in block.inputs:
                    of_blocks[read].append(Demand.everything(read.types))
            while stack:
                relation, demand = stack.pop()
                if isinstance(relation, r.Scan):
                    self.of_scans[relation].append(demand)
                elif isinstance(relation, r.Input):
                    of_blocks[relation.block].append(demand)
                stack += zip(relation.inputs, self._of_inputs(relation, demand), strict=True)

    def used(self, scan: r.Scan) -> set[str]:
        demands = self.of_scans.get(scan) or [Demand.everything(scan.types)]
        return {scan.columns[number] for demand in demands for number in demand.used}

    def _of_inputs(self, relation: r.Relation, demand: Demand) -> Iterator[Demand]:
        used, conditions = demand
        if isinstance(relation, r.Project):
            yield Demand(_refs(relation.outputs[n] for n in used), self._through(conditions, relation.outputs))
        elif isinstance(relation, r.Aggregate):
            keys = () if isinstance(relation, r.Rollup) else relation.keys
            yield Demand(_refs(relation.expressions), self._through(conditions, keys))
        elif type(relation) is r.Filter:
            yield Demand(used | _refs(relation.conditions), (*conditions, *self._steady(relation.conditions)))
        elif type(relation) is r.Union:
            yield from (demand for _ in relation.inputs)
        elif type(relation) is r.Join:
            yield from self._of_sides(relation, demand)
        elif type(relation) in (r.Order, r.Limit, r.Window, r.Extend, r.Distinct):
            passed = {number for number in used if number < len(relation.inputs[0].types)}
            yield Demand(_refs(relation.expressions) | passed, conditions if type(relation) is r.Order else ())
        else:
            yield from (Demand.everything(child.types) for child in relation.inputs)

    def _of_sides(self, join: r.Join, demand: Demand) -> Iterator[Demand]:
        """A condition above an outer join bears on the side that is kept, and one in its ON on the other."""
        left, right = (len(side.types) for side in join.inputs)
        own, above = self._steady(join.conditions), demand.conditions
        on_left = {"INNER": above + own, "SEMI": above + own, "RIGHT": own} | dict.fromkeys(
            ("LEFT", "ANTI", "MARK"), above
        )
        on_right = {"INNER": above + own, "RIGHT": above} | dict.fromkeys(("LEFT", "SEMI", "ANTI"), own)
        used = _refs(join.conditions) | demand.used
        for span, conditions in ((range(left), on_left), (range(left, left + right), on_right)):
            kept = [each for each in conditions.get(join.kind, ()) if set(e.refs(each)) <= set(span)]
            numbers = (span.index(number) for number in used if number in span)
            yield Demand(frozenset(numbers), tuple(e.renumber(each, span.index) for each in kept))

    def _through(self, conditions: Iterable[e.Expr], outputs: Sequence[e.Expr]) -> tuple[e.Expr, ...]:
        """Conditions on a relation's first columns, as conditions on its input."""
        return self._steady(
            e.transform(condition, lambda part: outputs[part.index] if isinstance(part, e.Ref) else None)
            for condition in conditions
            if max(e.refs(condition)) < len(outputs)
        )

    def _steady(self, conditions: Iterable[e.Expr]) -> tuple[e.Expr, ...]:
        def is_steady(condition: e.Expr) -> bool:
            return not any(
                count > _LONGEST_CONDITION or (isinstance(part, e.Call) and part.name in self._volatile)
                for count, part in enumerate(e.walk(condition))
            )

        return tuple(part for each in conditions for part in e.conjuncts(each) if is_steady(part) and e.refs(part))


def _refs(exprs: Iterable[e.Expr]) -> frozenset[int]:
    return frozenset(number for expr in exprs for number in e.refs(expr))
