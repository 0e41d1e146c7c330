"""Find which rounds of a recursive CTE the rest of its statement reads."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence

from einquery_kernels.formula import Op
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.frame import Frame, Numeric
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.loops.counters import Counter, is_on_host
from einquery_server.frontend.sql.lower import inner_join
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.graph.declined import Declined
from einquery_server.graph.terms import FALSE, TRUE, Term, all_of, apply

_KEEP_LEFT_ROWS = ("LEFT", "SINGLE", "MARK", "SEMI", "ANTI")


class Readers:
    def __init__(self, blocks: Sequence[r.Block], loop: r.Block) -> None:
        self._blocks, self._loop = blocks, loop
        self._readers = [block for block in blocks if loop in block.inputs]

    def wanted(self, planner: Planner, counters: Mapping[int, Counter]) -> Term:
        """A condition on the counters that holds for each round that is read."""
        columns = [Numeric(kind, FALSE) for kind in self._loop.types]
        for number, counter in counters.items():
            columns[number] = Numeric(columns[number].type, counter.value, TRUE, counter.bounds)
        evaluator = Evaluator(planner, Frame((), tuple(columns)))

        def truths(conditions: Sequence[e.Expr]) -> Iterator[Term]:
            for condition in conditions:
                if set(e.refs(condition)) <= counters.keys():
                    with contextlib.suppress(Declined):
                        if is_on_host(truth := evaluator.truth(condition), counters):
                            yield truth

        wanted = []
        for block in self._readers:
            reads = (
                [own for leaf, own in _filters(block.relation, []) if leaf.block is self._loop]
                if block.relation
                else []
            )
            wanted += [all_of(truths(own)) for own in reads] or [TRUE]
        return functools.reduce(functools.partial(apply, Op.OR), wanted, FALSE)

    def read_only_the_last(self, counters: Mapping[int, Counter]) -> bool:
        """As `WHERE step = (SELECT max(step) FROM loop)` does."""
        ends = {block: column for block in self._readers if (column := self._last_value(block, counters)) is not None}
        return all(block in ends or self._reads_at(block, ends) for block in self._readers)

    @property
    def may_stop_early(self) -> bool:
        """Whether DuckDB might need only some of the rounds, and so end a loop that would not end by itself."""
        above = {self._loop}
        for block in self._blocks:
            if not above.isdisjoint(block.inputs):
                above.add(block)
                parts = block.relation.walk() if block.relation else None
                if parts is None or any(isinstance(p, r.Limit) and not isinstance(p.inputs[0], r.Order) for p in parts):
                    return True
        return False

    def _last_value(self, block: r.Block, counters: Mapping[int, Counter]) -> int | None:
        """The counter whose last value is all that a block gives."""
        match block.relation:
            case r.Aggregate(inputs=[r.Input()], keys=[], calls=[e.AggregateCall(args=[e.Ref(index=n)]) as call]):
                is_last = n in counters and call.name == ("max" if counters[n].step > 0 else "min")
                return n if is_last and not call.filter else None
        return None

    def _reads_at(self, block: r.Block, ends: Mapping[r.Block, int]) -> bool:
        """Whether a block reads the loop once, and only where a counter equals one of the `ends`."""
        for part in block.relation.walk() if block.relation and block.inputs.count(self._loop) == 1 else ():
            leaves, conditions = inner_join(part)
            columns = [(_block_of(leaf), number) for leaf in leaves for number in range(len(leaf.types))]
            for test in (each for condition in conditions for each in e.conjuncts(condition)):
                sides = {columns[side.index] for side in test.args if isinstance(side, e.Ref)}
                is_equality = isinstance(test, e.Form) and test.name == "="
                if is_equality and any(sides == {(self._loop, column), (end, 0)} for end, column in ends.items()):
                    return True
        return False


def _block_of(relation: r.Relation) -> r.Block | None:
    """The block that a relation reads as it is, or as a scalar subquery."""
    match relation:
        case r.Project(
            inputs=[
                r.Aggregate(inputs=[r.Input() as read], keys=[], calls=[e.AggregateCall(name="first"), _]) as first
            ],
            outputs=[e.Form(name="CASE", args=[_, e.Call(name="error"), e.Ref(index=0)])],
        ) if isinstance(first.calls[0].args[0], e.Ref) and not first.calls[0].filter:
            return None if isinstance(read.block.relation, r.Recursion) else read.block
    return relation.block if isinstance(relation, r.Input) else None


def _filters(relation: r.Relation, conditions: Sequence[e.Expr]) -> Iterator[tuple[r.Input, Sequence[e.Expr]]]:
    """Each read of a block, with conditions on its columns that a row must pass to count."""
    if isinstance(relation, r.Input):
        yield relation, conditions
    children, own = inner_join(relation)
    kind = relation.kind if isinstance(relation, r.Join) else "INNER" if isinstance(relation, r.Filter) else ""
    conditions, start = [*conditions, *(part for each in own for part in e.conjuncts(each))], 0
    for child in children:
        passes = kind == "INNER" or (kind in _KEEP_LEFT_ROWS and not start)
        columns = range(start, start := start + len(child.types))
        passed = [each for each in conditions if passes and all(number in columns for number in e.refs(each))]
        yield from _filters(child, [e.renumber(each, columns.index) for each in passed])
