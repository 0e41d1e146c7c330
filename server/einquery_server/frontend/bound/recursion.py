"""Read a recursive CTE's node in DuckDB's plan."""

from __future__ import annotations

from typing import Any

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
    if is_distinct and not keys:  # it keeps each row once, which is to make every column a key
        keys = tuple(range(len(inputs[0].types)))
    if inputs[0].types != inputs[1].types:
        raise Declined("its first rows and its rounds have different types; cast them")
    return r.Recursion(inputs, name, keys, is_distinct)
