"""Split an aggregate into a partial one, which kernels can do, and a merge of its few rows, which DuckDB does.

That serves ROLLUP, CUBE and GROUPING SETS, and a sum over a UNION ALL of joins. In a loop, kernels do the merge too.
It needs no data, so it is done once for a statement, before its blocks are lowered.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound.types import BIGINT, DOUBLE, SqlType

_HUGEINT = SqlType.named("HUGEINT")
_THEIR_OWN_MERGE = {"sum", "min", "max", "bool_and", "bool_or"}


def split_aggregates(blocks: Sequence[r.Block]) -> None:
    """Rewrite the operators of a statement's blocks. Their SQL, which DuckDB falls back on, stays as it was written."""
    readers = Counter(read for block in blocks for read in block.inputs)

    def read_once(relation: r.Relation) -> r.Relation | None:
        return relation.block.relation if isinstance(relation, r.Input) and readers[relation.block] == 1 else None

    def rewrite(relation: r.Relation, in_a_loop: bool) -> r.Relation:
        if not any(isinstance(part, r.Aggregate) for part in relation.walk()):
            return relation
        relation = replace(relation, inputs=tuple(rewrite(child, in_a_loop) for child in relation.inputs))
        if not (isinstance(relation, r.Aggregate) and all(map(_can_merge, relation.calls))):
            return relation
        # A union that reads a loop's rows is no block of its own.
        if in_a_loop and len(arms := _arms(relation.inputs[0], lambda itself: itself)) > 1:
            return _split(relation, arms)
        arms = _arms(relation.inputs[0], read_once)
        if len(arms) > 1 and any(read.joins and not read.aggregates for arm in arms for read in arm.blocks):
            return _split(relation, arms)
        return _split(relation, relation.inputs) if isinstance(relation, r.Rollup) else relation

    for block in blocks:
        if block.relation and block.aggregates and not block.volatile:
            block.relation = rewrite(block.relation, isinstance(block.relation, r.Recursion))


def _arms(relation: r.Relation, opened: Callable[[r.Relation], r.Relation | None]) -> list[r.Relation]:
    """Relations whose rows together are this one's. `opened` finds the union, if any, that a relation stands for."""
    if isinstance(relation, r.Project | r.Filter):
        return [replace(relation, inputs=(arm,)) for arm in _arms(relation.inputs[0], opened)]
    if isinstance(union := opened(relation), r.Union):
        return [arm for each in union.inputs for arm in _arms(each, opened)]
    return [relation]


def _can_merge(call: e.AggregateCall) -> bool:
    if call.distinct or call.order or len(call.args) > 1:
        return False
    if call.name in ("sum", "avg", "mean"):
        return call.args[0].type.is_numeric
    return call.name in (*_THEIR_OWN_MERGE, "count", "count_star")


def _split(whole: r.Aggregate, arms: Sequence[r.Relation]) -> r.Relation:
    keys = e.columns(key.type for key in whole.keys)
    partial: list[e.AggregateCall] = []
    merging: list[e.AggregateCall] = []

    def merged(call: e.AggregateCall) -> e.Expr:
        number = len(keys) + len(partial)
        name, result = (call.name, call.type) if call.name in _THEIR_OWN_MERGE else ("sum", _HUGEINT)
        partial.append(call)
        merging.append(e.AggregateCall(result, (e.Ref(call.type, (), number),), name))
        return e.Ref(result, (), number)

    results = [_finished(call, merged) for call in whole.calls]
    parts = tuple(r.Partial((arm,), whole.keys, tuple(partial)) for arm in arms)
    merge = replace(whole, inputs=(r.Union(parts),) if len(parts) > 1 else parts, keys=keys, calls=tuple(merging))
    groupings = [e.Ref(BIGINT, (), n) for n in range(len(keys) + len(merging), len(merge.types))]
    return r.Project((merge,), (*keys, *results, *groupings))


def _finished(call: e.AggregateCall, merged: Callable[[e.AggregateCall], e.Expr]) -> e.Expr:
    """A call's result, from partial calls that `merged` adds."""
    if call.name in _THEIR_OWN_MERGE:
        return merged(call)
    if call.name in ("count", "count_star"):
        return e.Form(BIGINT, (e.Cast(BIGINT, (merged(call),)), e.Constant(BIGINT, (), 0)), "COALESCE")
    total = merged(replace(call, name="sum", type=_type_of_sum(call.args[0].type), bound=""))
    count = merged(replace(call, name="count", type=BIGINT, bound=""))
    return e.Call(DOUBLE, (e.Cast(DOUBLE, (total,)), e.Cast(DOUBLE, (count,))), "/")


def _type_of_sum(summed: SqlType) -> SqlType:
    if summed.id == "DECIMAL":
        return SqlType("DECIMAL", f"DECIMAL(38,{summed.scale})", 38, summed.scale)
    return DOUBLE if summed.is_float else _HUGEINT
