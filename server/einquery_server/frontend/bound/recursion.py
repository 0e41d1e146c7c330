"""Read a recursive CTE's node in DuckDB's plan."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound.plan_fields import check_fields
from einquery_server.graph.declined import Declined

_OWN_FIELDS = ("union_all", "key_targets", "payload_aggregates", "ref_recurring", "internal_types")


def recursion(node: dict[str, Any], name: str, inputs: tuple[r.Relation, ...]) -> r.Recursion:
    check_fields({field: value for field, value in node.items() if field not in _OWN_FIELDS})
    keys, is_distinct = tuple(key["index"] for key in node["key_targets"]), not node["union_all"]
    if any(call["qname"]["path"][-1] != "last" or call.get("filter") for call in node["payload_aggregates"]):
        raise Declined("USING KEY with an aggregate runs in DuckDB; aggregate in the recursive term instead")
    if node["ref_recurring"] and not keys:
        raise Declined("`recurring` without USING KEY runs in DuckDB")
    first, round_ = _grouped(inputs[0]), _grouped(_unordered(inputs[1]))
    if is_distinct and not keys:  # it keeps each row once, which is to make every column a key
        keys = tuple(range(len(inputs[0].types)))
        first, round_ = map(_without_repeats, (first, round_))
    if inputs[0].types != inputs[1].types:
        raise Declined("its first rows and its rounds have different types; cast them")
    return r.Recursion((first, round_), name, keys, is_distinct)


def _unordered(round_: r.Relation) -> r.Relation:
    """Kernels take only rounds whose rows have distinct keys, and the order of those changes nothing."""
    if isinstance(round_, r.Project | r.With):
        return replace(round_, inputs=(*round_.inputs[:-1], _unordered(round_.inputs[-1])))
    return round_.inputs[0] if isinstance(round_, r.Order) else round_


def _grouped(relation: r.Relation) -> r.Relation:
    """With each SELECT DISTINCT as a GROUP BY of all its columns."""
    relation = replace(relation, inputs=tuple(map(_grouped, relation.inputs)))
    if isinstance(relation, r.Distinct) and set(relation.keys) == set(e.columns(relation.types)):
        return _without_repeats(relation.inputs[0])
    return relation


def _without_repeats(relation: r.Relation) -> r.Relation:
    return r.Aggregate((relation,), e.columns(relation.types), ())
