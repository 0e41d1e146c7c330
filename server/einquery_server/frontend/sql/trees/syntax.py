"""Parse SQL into DuckDB's JSON trees, and compare those."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

import duckdb
import orjson

from einquery_server.frontend.bound.bound_plan import Json
from einquery_server.frontend.parameters.template import Template
from einquery_server.graph.declined import Declined

_LOCATIONS = ("query_location", "query_location_length", "named_param_map", "is_legacy_function_call", "is_implicit")
_MOST_TRIED_ALONE = 16


class Unparsed(Declined):
    """It has a syntax error, or is a PIVOT that stands for several statements."""


def parse(cursor: duckdb.DuckDBPyConnection, sql: str) -> Json:
    try:
        tree = orjson.loads(cursor.execute("SELECT system.main.json_serialize_sql($1)", [sql]).fetchall()[0][0])
    except orjson.JSONDecodeError as error:
        raise Declined("it is nested too deeply") from error
    if tree["error"] or len(tree["statements"]) != 1:
        raise Unparsed("it is not a plain SELECT")
    node: Json = tree["statements"][0]["node"]
    return node


def parse_with_placeholders(
    cursor: duckdb.DuckDBPyConnection, template: Template, names: Mapping[int, str]
) -> tuple[dict[int, str], Json]:
    """The tokens that can be named parameters, and the tree in which they are.

    A literal or a clock call can be if that changes nothing else in the tree. A parameter always can, and so can
    a set of keys, which becomes a list.
    """
    given = {n: name for n, name in names.items() if template.tokens[n].kind in ("parameter", "anonymous", "set")}
    written, others = parse(cursor, template.text(given)), names.keys() - given.keys()
    if not others:
        return given, written
    listed = parse(cursor, f"SELECT {', '.join(template.tokens[n].text for n in others)}")["select_list"]
    values = {names[n]: value for n, value in zip(others, listed, strict=True)}

    def attempt(numbers: Iterable[int]) -> tuple[dict[int, str], Json] | None:
        chosen = given | {n: names[n] for n in numbers}
        try:
            tree = parse(cursor, template.text(chosen))
        except Declined:
            return None
        return (chosen, tree) if same_tree(tree, written, values) else None

    if found := attempt(others):
        return found
    alone = [n for n in others if 1 < len(others) <= _MOST_TRIED_ALONE and attempt([n])]
    return (attempt(alone) if alone else None) or (given, written)


def same_tree(first: Any, second: Any, values: Mapping[str, Json] = {}) -> bool:
    """`values` stand for some of the first tree's parameters."""
    stack = [(first, second)]
    while stack:
        a, b = stack.pop()
        if isinstance(a, dict) and isinstance(b, dict):
            if a.get("type") == "EXPRESSION_LIST" and b.get("type") == "SUBQUERY":  # VALUES is printed in brackets
                b = b["subquery"]["node"]["from_table"]
            if a.get("class") == "PARAMETER" and a["identifier"] in values:
                a = values[a["identifier"]] | {"alias": a["alias"]}
            stack += [(a.get(key), b.get(key)) for key in a.keys() | b.keys() if key not in _LOCATIONS]
        elif isinstance(a, list) and isinstance(b, list) and len(a) == len(b):
            stack += zip(a, b, strict=True)
        elif a != b:
            return False
    return True
