"""Apply the rules to one block's operators, from the bottom up, for as far as they go."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Protocol

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound.types import BIGINT
from einquery_server.frontend.bound.vector_calls import distances_in
from einquery_server.frontend.frame import Frame, Lowered
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql.duckdb_cost import in_duckdb
from einquery_server.frontend.sql.limits import Limits, input_limits
from einquery_server.frontend.sql.rules import correlate_rows
from einquery_server.frontend.sql.rules.aggregate_rows import aggregate_rows, check_call, window_rows
from einquery_server.frontend.sql.rules.bounded_ranks import BOUNDED, bounded_ranks
from einquery_server.frontend.sql.rules.evaluate_expression import Evaluator
from einquery_server.frontend.sql.rules.join_entries import list_links
from einquery_server.frontend.sql.rules.join_rows import join_rows
from einquery_server.frontend.sql.rules.keep_best import keep_best, limit_rows
from einquery_server.frontend.sql.rules.look_up_matches import look_up_matches
from einquery_server.frontend.sql.rules.match_rows import check_match, is_listed, mark_rows, outer_rows, semi_join
from einquery_server.frontend.sql.rules.order_rows import order_rows
from einquery_server.frontend.sql.rules.scan_grid import scan_range
from einquery_server.frontend.sql.rules.store_shared import store_normalised
from einquery_server.frontend.sql.rules.unnest_lists import as_membership, unnest_lists
from einquery_server.graph.declined import Declined, LeftToDuckDB

_ONE = e.Constant(BIGINT, (), 1)
_CORRELATED = "a correlated subquery runs in DuckDB; write it as a join"
_NO_MERGE = "ROLLUP, CUBE and GROUPING SETS of anything but SUM, AVG, COUNT, MIN and MAX run in DuckDB"


class Inputs(Protocol):
    """Where a block's leaves come from."""

    def scan(self, scan: r.Scan) -> Frame: ...

    def block(self, block: r.Block) -> Frame: ...

    def rows(self, relation: r.Relation) -> Frame:
        """Have DuckDB compute part of a block, and load that."""


def has_work(relation: r.Relation) -> bool:
    """Whether there is anything in these operators for a kernel to do."""
    return any(
        isinstance(part, r.Aggregate | r.Window | r.Recursion)
        or _distinct_order(part)
        or (isinstance(part, r.Project) and any(map(_computes, part.outputs)))
        for part in relation.walk()
    ) or measures(relation)


def measures(relation: r.Relation) -> bool:
    """Whether these operators take distances between vectors."""
    return any(distances_in(part.expressions) for part in relation.walk())


def _computes(expr: e.Expr) -> bool:
    return expr.type.is_numeric and bool(expr.args) and bool(e.refs(expr))


class Lowering:
    def __init__(
        self,
        planner: Planner,
        inputs: Inputs,
        decline: Callable[[Declined], None],
        named: Mapping[str, Frame] = {},
        stack: Callable[[Planner, Sequence[Frame]], Frame] | None = None,
    ) -> None:
        """`stack` is the rule for a UNION ALL, where DuckDB cannot be left to do that."""
        self._stack = stack
        self._planner = planner
        self._inputs = inputs
        self._decline = decline
        self._limits: dict[r.Relation, Limits] = {}
        self._summed: set[r.Relation] = set()
        self._named = dict(named)  # the rows that a loop's round, or a correlated subquery, refers to
        self._is_a_round = bool(named)
        self.duckdb_seconds = 0.0  # what DuckDB would have spent on the operators lowered

    def lower(self, relation: r.Relation, limits: Limits) -> r.Relation:
        """A `Lowered`, or the operators that are left for DuckDB over any that are."""
        stack = [(relation, limits)]
        while stack:
            part, limits = stack.pop()
            self._limits[part] = limits
            stack += zip(part.inputs, input_limits(part, limits), strict=True)
        return self._lower(relation, wanted=True)

    def _lower(self, relation: r.Relation, wanted: bool) -> r.Relation:
        if not (wanted or has_work(relation)):
            return relation
        if self._planner.generic and (simpler := as_membership(relation)) is not relation:
            self._limits[simpler] = {}
            lowered_test = self._lower(simpler, wanted)
            return replace(lowered_test, original=relation) if isinstance(lowered_test, Lowered) else lowered_test
        try:
            self._check(relation)
        except Declined as reason:
            self._decline(reason)
            return replace(relation, inputs=tuple(self._lower(child, wanted=False) for child in relation.inputs))
        children, conditions = inner_join(relation)
        if isinstance(relation, r.Limit):
            children = list(children[0].inputs)
        elif isinstance(relation, r.Aggregate):
            self._summed.add(children[0])
        lowered: list[r.Relation] = []
        for child in children:
            lowered.append(self._lower(child, wanted=all(isinstance(done, Lowered) for done in lowered)))
            if isinstance(relation, r.With):
                if isinstance(lowered[0], Lowered):
                    self._named[relation.name] = self._referred_to(relation, lowered[0].frame)
            elif len(children) > 1 and _can_be_an_input(child) and not isinstance(lowered[-1], Lowered):
                lowered[-1] = self._attempt(child, partial(self._rows, child)) or lowered[-1]
        frames = [child.frame for child in lowered if isinstance(child, Lowered)]
        if len(frames) == len(children) and (
            done := self._attempt(relation, partial(self._apply, relation, frames, conditions))
        ):
            is_sparse = any(axis.compressed for frame in frames for axis in frame.axes)
            self.duckdb_seconds += in_duckdb(relation, [frame.rows for frame in frames], done.frame.rows, is_sparse)
            return done
        if isinstance(relation, r.Correlated) and any(sql_type.is_vector for sql_type in children[0].types):
            return relation  # what was lowered has a row for each outer row, where DuckDB has one for each vector
        return _rebuilt(relation, dict(zip(children, lowered, strict=True)))

    def _referred_to(self, relation: r.With, frame: Frame) -> Frame:
        return correlate_rows.with_identities(self._planner, frame) if isinstance(relation, r.Correlated) else frame

    def _check(self, relation: r.Relation) -> None:
        """Decline what no data would make routable, before any is loaded."""
        if isinstance(relation, r.Numbered) or _distinct_order(relation) or _seeks_a_near_row(relation):
            return
        if isinstance(relation, r.Rollup):
            merges = isinstance(relation.inputs[0], r.Partial | r.Union)
            raise LeftToDuckDB("DuckDB merges its subtotals") if merges else Declined(_NO_MERGE)
        if isinstance(relation, r.Aggregate | r.Window):
            for call in relation.calls:
                check_call(call)
        elif isinstance(relation, r.Join) and relation.kind != "INNER":
            check_match(relation)
        elif isinstance(relation, r.Named) and relation.name not in self._named:
            raise Declined(_CORRELATED)
        elif isinstance(relation, r.Leaf) and not all(t.portable and not t.collation for t in relation.types):
            raise Declined("a column has a collation, or a type that does not pass through Arrow unchanged; cast it")
        if isinstance(relation, r.Limit) and not (relation.count and isinstance(relation.inputs[0], r.Order)):
            raise LeftToDuckDB("a LIMIT runs in DuckDB unless it counts rows after an ORDER BY")
        if isinstance(relation, r.Distinct) or (isinstance(relation, r.Union) and not self._stack):
            raise LeftToDuckDB(f"{type(relation).__name__.upper()} runs in DuckDB")
        if type(relation) is r.Extend and not all(call.args[0].type.innermost.is_numeric for call in relation.calls):
            raise LeftToDuckDB("unnest of anything but numbers runs in DuckDB")

    def _rank_limit(self, relation: r.Relation) -> e.Expr | None:
        """The bound on a window's one call, if that is a rank. It is repeated if QUALIFY names its alias."""
        if not (isinstance(relation, r.Window) and len(set(relation.calls)) == 1 and relation.calls[0].name in BOUNDED):
            return None
        first = len(relation.inputs[0].types)
        return next((bound for column, bound in self._limits[relation].items() if column >= first), None)

    def _attempt(self, relation: r.Relation, rule: Callable[[], Frame]) -> Lowered | None:
        self._planner.check()
        try:
            return Lowered((), relation.types, rule(), relation)
        except Declined as reason:
            self._decline(reason)
            return None

    def _rows(self, relation: r.Relation) -> Frame:
        defined = {part.name for part in relation.walk() if isinstance(part, r.With)}
        if any(isinstance(part, r.Named) and part.name not in defined for part in relation.walk()):
            raise Declined(_CORRELATED)
        return self._inputs.rows(relation)

    def _apply(self, relation: r.Relation, frames: list[Frame], conditions: list[e.Expr]) -> Frame:
        planner = self._planner
        if isinstance(relation, r.Join) and relation.kind != "INNER":
            frames = [list_links(planner, frame) for frame in frames]
        match relation:
            case r.Scan():
                return self._inputs.scan(relation)
            case r.Input():
                return self._inputs.block(relation.block)
            case r.Named():
                return self._named[relation.name].renamed()
            case r.Correlated():
                return correlate_rows.without_identities(frames[1], frames[0])
            case r.With():
                return frames[1]
            case r.Numbered():
                return replace(
                    frames[0], columns=(*frames[0].columns, correlate_rows.numbered(planner, frames[0].axes))
                )
            case r.Join() if relation.kind != "INNER" and correlate_rows.joins_back(frames[0], relation.conditions):
                return correlate_rows.join_back(planner, relation.kind, frames[0], frames[1], relation.conditions)
            case r.Join() if _seeks_a_near_row(relation):
                left, right = frames
                return correlate_rows.has_near_row(planner, left, right, relation.conditions, relation.kind == "SEMI")
            case r.Distinct():
                best = keep_best(planner, frames[0], relation.keys, _distinct_order(relation), [_ONE])
                return replace(best, columns=best.columns[:-1]).take({best.axes[-1]: best.axes[-1].table})
            case r.Union() if self._stack:
                return self._stack(planner, frames)
            case r.Range():
                return scan_range(planner, relation.values)
            case r.Join(kind="MARK" | "SEMI" | "ANTI") if self._is_a_round and not is_listed(frames[1]):
                return look_up_matches(planner, relation.kind, frames[0], frames[1], relation.conditions)
            case r.Join(kind="MARK" | "SEMI" | "ANTI"):
                listed = frames[1] if is_listed(frames[1]) else self._rows(relation.inputs[1])
                if relation.kind == "MARK":
                    return mark_rows(planner, frames[0], listed, relation.conditions)
                return semi_join(planner, frames[0], listed, relation.conditions, matched=relation.kind == "SEMI")
            case r.Join() if relation.kind != "INNER":
                usable = frames[1].computed or is_listed(frames[1])
                right = frames[1] if usable else self._rows(relation.inputs[1])
                return outer_rows(planner, relation.kind, frames[0], right, relation.conditions)
            case r.Join() | r.Filter():
                return join_rows(planner, frames, conditions, summed=relation in self._summed)
            case r.Project():
                evaluator = Evaluator(planner, frames[0])
                columns = tuple(evaluator.column(output) for output in relation.outputs)
                return store_normalised(replace(evaluator.frame, columns=columns))
            case r.Aggregate():
                return aggregate_rows(planner, frames[0], relation.keys, relation.calls)
            case r.Window(calls=[call, *repeats]) if (count := self._rank_limit(relation)) is not None:
                ranked = bounded_ranks(planner, frames[0], call, count)
                return replace(ranked, columns=ranked.columns + ranked.columns[-1:] * len(repeats))
            case r.Limit(inputs=[r.Order(order=order)], count=e.Expr() as count):
                return limit_rows(planner, frames[0], order, count, relation.offset)
            case r.Window():
                return window_rows(planner, frames[0], relation.calls)
            case r.Extend():
                return unnest_lists(planner, frames[0], relation.calls)
            case r.Order():
                return order_rows(planner, frames[0], relation.order)
        raise TypeError(relation)


def _can_be_an_input(relation: r.Relation) -> bool:
    """Whether DuckDB should compute it for a join, where kernels cannot. A scalar subquery may give a probe."""
    is_probe = isinstance(relation, r.Project) and len(relation.types) == 1 and relation.types[0].is_vector
    return is_probe or isinstance(relation, r.Join | r.Filter)


def _seeks_a_near_row(relation: r.Relation) -> bool:
    is_test = isinstance(relation, r.Join) and relation.kind in ("SEMI", "ANTI")
    return is_test and bool(distances_in(relation.expressions))


def _distinct_order(relation: r.Relation) -> list[e.Ordering]:
    """For a DISTINCT ON that takes the first of each group by a number, that order."""
    if not isinstance(relation, r.Distinct):
        return []
    order = [ordering for ordering in relation.order if ordering.key not in relation.keys]
    return order if order and order[0].key.type.is_numeric else []


def inner_join(relation: r.Relation) -> tuple[list[r.Relation], list[e.Expr]]:
    """The inputs of a tree of inner joins and filters, and all its conditions over their columns side by side."""
    if not _is_inner(relation):
        return list(relation.inputs), []
    leaves: list[r.Relation] = []
    conditions: list[e.Expr] = []
    stack = [(relation, 0)]
    while stack:
        part, start = stack.pop()
        if not _is_inner(part):
            leaves.append(part)
            continue
        conditions[:0] = [e.renumber(condition, start.__add__) for condition in part.expressions]
        starts = [start, start + len(part.inputs[0].types)]
        stack += reversed(list(zip(part.inputs, starts, strict=False)))
    return leaves, conditions


def _is_inner(relation: r.Relation) -> bool:
    return isinstance(relation, r.Filter) or (isinstance(relation, r.Join) and relation.kind == "INNER")


def _rebuilt(relation: r.Relation, lowered: dict[r.Relation, r.Relation]) -> r.Relation:
    if relation in lowered:
        return lowered[relation]
    return replace(relation, inputs=tuple(_rebuilt(child, lowered) for child in relation.inputs))
