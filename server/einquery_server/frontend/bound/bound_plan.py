"""Read the plan that DuckDB's binder gives for one block."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import duckdb
import numpy as np
import orjson

from einquery_server.database import TableName, literal, quote
from einquery_server.database.attached import as_tables
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound import unparse
from einquery_server.frontend.bound.late_columns import with_late_columns, with_late_items
from einquery_server.frontend.bound.plan_fields import check_fields
from einquery_server.frontend.bound.recursion import recursion
from einquery_server.frontend.bound.types import BIGINT, BOOLEAN, DOUBLE, SqlType
from einquery_server.frontend.bound.vector_calls import DISTANCES
from einquery_server.frontend.parameters.arguments import PREFIX
from einquery_server.graph.declined import Declined

Json = dict[str, Any]

FLOAT_SUMS = {"sum", "avg", "mean"}
_SELF = "__einquery_self"
_RECURSION = "__einquery_recursion"
_CORRELATED = re.compile(r"__duckdb_delim_\d+")
_NEWLINE = "\n"  # ends a comment that the SQL may end with
_PLAIN_TYPES = {
    *("BOOLEAN", "TINYINT", "SMALLINT", "INTEGER", "BIGINT", "HUGEINT", "UTINYINT", "USMALLINT", "UINTEGER", "UBIGINT"),
    *("FLOAT", "DOUBLE", "VARCHAR", "BLOB", "UUID", "DATE", "TIME", "INTERVAL", "TIMESTAMP WITH TIME ZONE"),
    *("TIMESTAMP", "TIMESTAMP_S", "TIMESTAMP_MS", "TIMESTAMP_NS"),
}
_UNPORTABLE_TYPES = {"UHUGEINT", "BIT", "BIGNUM", "TIME WITH TIME ZONE", "TIME_NS", "VARIANT"}
_TIME_UNITS: dict[str, Any] = {"DATE": "D", "TIMESTAMP": "us", "TIMESTAMP WITH TIME ZONE": "us", "TIMESTAMP_NS": "ns"}
_INTERVAL_PARTS = {"months": "months", "days": "days", "micros": "microseconds"}
_PURE_TABLE_FUNCTIONS = {"seq_scan", "range", "generate_series", "unnest", "repeat"}
_FORMS = {
    "COMPARE_EQUAL": "=",
    "COMPARE_NOTEQUAL": "<>",
    "COMPARE_LESSTHAN": "<",
    "COMPARE_LESSTHANOREQUALTO": "<=",
    "COMPARE_GREATERTHAN": ">",
    "COMPARE_GREATERTHANOREQUALTO": ">=",
    "COMPARE_DISTINCT_FROM": "IS DISTINCT FROM",
    "COMPARE_NOT_DISTINCT_FROM": "IS NOT DISTINCT FROM",
    "COMPARE_IN": "IN",
    "COMPARE_NOT_IN": "NOT IN",
    "CONJUNCTION_AND": "AND",
    "CONJUNCTION_OR": "OR",
    "OPERATOR_NOT": "NOT",
    "OPERATOR_IS_NULL": "IS NULL",
    "OPERATOR_IS_NOT_NULL": "IS NOT NULL",
    "OPERATOR_COALESCE": "COALESCE",
    "OPERATOR_TRY": "TRY",
}
_OF_NO_ROWS = {"count": 0, "count_star": 0} | dict.fromkeys(("sum", "avg", "mean", "min", "max"))
_RANKS = {"row_number", "rank", "dense_rank"}
_EXCLUSIONS = {"NO_OTHER": "", "CURRENT_ROW": "EXCLUDE CURRENT ROW", "GROUP": "EXCLUDE GROUP", "TIES": "EXCLUDE TIES"}


class Unbound(Exception):
    """DuckDB cannot bind this text on its own."""


@dataclass(frozen=True)
class Bound:
    names: tuple[str, ...]
    types: tuple[SqlType, ...]
    relation: r.Relation | None
    unreadable: str
    tables: frozenset[TableName]
    functions: frozenset[str]
    aggregates: bool
    joins: bool
    sums_floats: bool
    sampled: bool
    external: bool
    fragments: tuple[r.Relation, ...] | None = None


def bind(
    cursor: duckdb.DuckDBPyConnection,
    sql: str,
    inputs: Mapping[str, r.Block],
    named: Mapping[str, tuple[SqlType, ...]] | None = None,
    aliases: tuple[str, ...] = (),
) -> Bound:
    """Bind a SELECT against one-row stand-ins for the blocks and named tables that it reads.

    The work does not depend on what lies behind those blocks, so a chain of them binds in linear time.
    """
    stubs = [f"{name} AS ({unparse.null_row(block.names, block.types)})" for name, block in inputs.items()]
    for name, types in (named or {}).items():
        stubs.append(f"{quote(name)} AS ({unparse.null_row(map(unparse.column, range(len(types))), types)})")
    columns = f"({', '.join(map(quote, aliases))})" if aliases else ""
    text = f"WITH {', '.join([*stubs, f'{_SELF}{columns} AS ({sql}{_NEWLINE})'])} SELECT * FROM {_SELF}"
    with as_tables(cursor) as attached:
        reply = cursor.execute("SELECT system.main.json_serialize_plan($1, optimize := false)", [text]).fetchall()[0][0]
    try:
        tree = orjson.loads(reply)
    except orjson.JSONDecodeError as error:
        raise Unbound("its plan cannot be read") from error
    if tree["error"]:
        raise Unbound(tree["error_message"])
    node, body, leaves = tree["plans"][0], None, {}
    while node["type"] == "LOGICAL_MATERIALIZED_CTE":
        leaves[node["table_index"]] = inputs.get(node["ctename"], node["ctename"])
        body, node = node["children"]
    if body is None or node["children"][0]["type"] != "LOGICAL_CTE_REF":
        raise Unbound("its plan cannot be read")
    output = node["children"][0]
    try:
        types = tuple(map(_type, output["chunk_types"]))
    except Declined as error:
        raise Unbound(str(error)) from None
    for scan in (part["function_data"] for part in parts_of(body) if _is_scan(part)) if attached else ():
        if scan["catalog"] == "temp" and (table := attached.get(scan["table"])):
            scan.update(catalog=table.catalog, schema=table.schema, table=table.name)
    relation, unreadable = None, ""
    try:
        relation = _Reader(leaves).block(body)
    except Declined as error:
        unreadable = str(error)
    operators, functions, sources, sums_floats = set(), set(), set(), False
    tables: set[TableName] = set()
    for part in parts_of(body):
        if "qname" in part and part.get("type") != "LOGICAL_GET":
            functions.add(name := part["qname"]["path"][-1])
            sums_floats |= name in FLOAT_SUMS and part.get("return_type", {}).get("id") == "DOUBLE"
            sums_floats |= name in DISTANCES
        elif "qname" in part:
            sources.add(part["qname"]["path"][-1])
            tables.update(filter(None, [_table(part)]))
        operators.add(str(part.get("type")))
    return Bound(
        tuple(output["bound_columns"]),
        types,
        relation,
        unreadable,
        frozenset(tables),
        frozenset(functions),
        aggregates=bool(operators & {"BOUND_AGGREGATE", "WINDOW_AGGREGATE"}),
        joins=bool(operators & {"LOGICAL_COMPARISON_JOIN", "LOGICAL_ANY_JOIN", "LOGICAL_CROSS_PRODUCT"}),
        sums_floats=sums_floats,
        sampled="LOGICAL_SAMPLE" in operators,
        external=not (sources <= _PURE_TABLE_FUNCTIONS and tables.isdisjoint(attached.values())),
        fragments=_fragments(body, leaves) if attached and relation is None else None,
    )


def most_rows(cursor: duckdb.DuckDBPyConnection, sql: str, params: Any) -> int:
    """The optimiser's estimate of the most rows that any operator of a query gives."""
    plan = cursor.execute(f"EXPLAIN (FORMAT JSON) {sql}", params).fetchall()[0][1]  # it may nest too deeply to load
    return max(map(int, re.findall(r'"Estimated Cardinality": "(\d+)"', plan)), default=0)


def parts_of(tree: Any) -> Iterator[Json]:
    stack = [tree]
    while stack:
        node = stack.pop()
        if isinstance(node, dict):
            yield node
            stack += [value for value in node.values() if isinstance(value, dict | list)]
        elif isinstance(node, list):
            stack += node


def _fragments(node: Json, leaves: dict[int, r.Block | str]) -> tuple[r.Relation, ...] | None:
    """The largest parts of a plan that can be read. None unless they hold every read of a table or a block."""
    try:
        return (_Reader(leaves).relation(node),)
    except Declined:
        if _is_scan(node) or isinstance(leaves.get(node.get("cte_index", -1)), r.Block):
            return None
    parts = [_fragments(child, leaves) for child in node.get("children") or ()]
    return None if None in parts else tuple(fragment for part in parts for fragment in part or ())


def _is_scan(node: Json) -> bool:
    return node.get("type") == "LOGICAL_GET" and node["qname"]["path"][-1] == "seq_scan"


def _table(node: Json) -> TableName | None:
    if not _is_scan(node):
        return None
    data = node["function_data"]
    return TableName(data["catalog"], data["schema"], data["table"])


def _type(node: Json) -> SqlType:
    name, info = node["id"], node.get("type_info") or {}
    if name == "VARCHAR" and info.get("alias") == "JSON":
        return SqlType("JSON", "JSON")
    if name == "ENUM":
        return SqlType(name, f"ENUM({', '.join(map(literal, info['values']))})")
    if name == "DECIMAL":
        width, scale = info["width"], info.get("scale", 0)
        return SqlType(name, f"DECIMAL({width},{scale})", width, scale)
    if name in _PLAIN_TYPES or name in _UNPORTABLE_TYPES:
        return SqlType(name, name, collation=info.get("collation", ""), portable=name in _PLAIN_TYPES)
    if name in ("LIST", "ARRAY") and not (child := _type(info["child_type"])).collation:
        return child.listed(info.get("size"))
    if name == "STRUCT" and all(pair.get("first") for pair in info["child_types"]):
        fields = {quote(pair["first"]): _type(pair["second"]) for pair in info["child_types"]}
        if not any(field.collation for field in fields.values()):
            text = ", ".join(f"{field} {field_type.sql}" for field, field_type in fields.items())
            portable = all(field.portable and field.id != "INTERVAL" for field in fields.values())
            return SqlType(name, f"STRUCT({text})", fields=tuple(fields), portable=portable)
    if name == "NULL":
        raise Declined(
            "a value with no type is not planned for, such as a bare NULL, or the [] of an ARRAY(SELECT ...)"
        )
    raise Declined(f"values of type {name} are not planned for; cast them")


def _expression_type(node: Json) -> SqlType:
    sql_type = SqlType.named("NULL") if node["id"] == "NULL" else _type(node)
    if sql_type.collation:
        raise Declined(f"text is compared under the collation {sql_type.collation}; use plain text keys")
    return sql_type


def _constant(node: Json) -> e.Expr:
    sql_type, value = _expression_type(node["type"]), node.get("value")
    if node["is_null"]:
        return e.Constant(sql_type, (), None)
    if sql_type.is_exact and isinstance(value, dict):
        value = value["upper"] * 2**64 + value["lower"]
    if (sql_type.id == "ARRAY" and sql_type.is_vector) or (sql_type.element and sql_type.element.is_vector):
        return e.Constant(sql_type, (), _list_text(node))
    if sql_type.id == "LIST" and value and value.get("children"):
        items = (_constant({"type": node["type"]["type_info"]["child_type"], **item}) for item in value["children"])
        return e.Call(sql_type, tuple(items), "list_value")
    if sql_type.id == "INTERVAL":
        parts = (f"{node['value'].get(unit, 0)} {word}" for unit, word in _INTERVAL_PARTS.items())
        return e.Constant(sql_type, (), " ".join(parts))
    if sql_type.id in _TIME_UNITS and isinstance(value, int):
        moment = np.datetime64(value, _TIME_UNITS[sql_type.id])
        if np.datetime64("1700") < moment.astype("M8[Y]") < np.datetime64("2200"):
            return e.Constant(sql_type, (), f"{moment}{'Z' * ('ZONE' in sql_type.id)}")
    if not (sql_type.is_numeric or sql_type.id == "VARCHAR") or not isinstance(value, bool | int | float | str):
        raise Declined(f"a constant of type {sql_type.sql} is not planned for")
    return e.Constant(sql_type, (), value)


def _list_text(node: Json) -> str:
    value = node.get("value")
    if isinstance(value, dict):
        return f"[{', '.join(map(_list_text, value['children']))}]"
    return "NULL" if node["is_null"] else repr(value)


class _Reader:
    def __init__(self, leaves: dict[int, r.Block | str]) -> None:
        self._leaves = leaves

    def block(self, node: Json) -> r.Relation:
        match node:
            case {"type": "LOGICAL_MATERIALIZED_CTE", "children": [{"type": "LOGICAL_RECURSIVE_CTE"} as cte, reader]}:
                self._leaves[node["table_index"]] = self._leaves[cte["table_index"]] = _RECURSION
                if isinstance(self.relation(reader), r.Named):
                    return recursion(cte, _RECURSION, tuple(map(self.relation, cte["children"])))
        return self.relation(node)

    def relation(self, node: Json) -> r.Relation:
        if node.pop("is_recurring", False) and self._leaves.get(node["cte_index"]) == _RECURSION:
            return r.Named((), tuple(map(_type, node["chunk_types"])), f"{_RECURSION}_recurring")
        whole = self._operator(node)
        check_fields(node)
        kept = _kept_columns(node, whole)
        if kept == [*range(len(whole.types))]:
            return whole
        return r.Project((whole,), tuple(e.Ref(whole.types[index], (), index) for index in kept))

    def _operator(self, node: Json) -> r.Relation:
        kind = node["type"].removeprefix("LOGICAL_")
        if kind == "MATERIALIZED_CTE":
            self._leaves[node["table_index"]] = f"__einquery_with_{node['table_index']}"
        if kind == "EXPRESSION_GET":
            raise Declined("it reads VALUES directly; put them in a CTE of their own")
        if kind == "GET" and node.get("children"):
            raise Declined(f"the table function {node['qname']['path'][-1]} runs in DuckDB when it is given a column")
        pairs_all = kind == "COMPARISON_JOIN" and node["join_type"] == "LEFT" and not node["conditions"]
        if pairs_all and (defaults := _aggregates_of_no_rows(node["children"][1])):
            return r.Join((self.relation(node["children"][0]), defaults), "INNER", ())
        inputs = tuple(self.relation(child) for child in node.get("children") or ())
        scope = tuple(sql_type for child in inputs for sql_type in child.types)
        exprs = tuple(_expression(expr, scope) for expr in node.get("expressions") or ())
        match kind:
            case "GET":
                return _get(node)
            case "DUMMY_SCAN":
                return r.Range((), (BIGINT,), range(1))
            case "CTE_REF" if node["cte_index"] in self._leaves:
                leaf, types = self._leaves[node["cte_index"]], tuple(map(_type, node["chunk_types"]))
                return r.Named((), types, leaf) if isinstance(leaf, str) else r.Input((), types, leaf)
            case "MATERIALIZED_CTE":
                if _CORRELATED.fullmatch(node["ctename"]):
                    outer = _numbered(inputs[0], node["children"][0])
                    return r.Correlated((outer, inputs[1]), str(self._leaves[node["table_index"]]))
                return r.With(inputs, str(self._leaves[node["table_index"]]))
            case "PROJECTION":
                passes_all = [expr.index if isinstance(expr, e.Ref) else -1 for expr in exprs] == [*range(len(scope))]
                return inputs[0] if passes_all else r.Project(inputs, exprs)
            case "FILTER":
                return r.Filter(inputs, exprs)
            case "UNNEST":
                return r.Extend(inputs, exprs)
            case "WINDOW":
                return _window(inputs[0], [call for call in exprs if isinstance(call, e.WindowCall)])
            case "AGGREGATE_AND_GROUP_BY":
                keys = tuple(_expression(key, scope) for key in node.get("groups") or ())
                calls = tuple(call for call in exprs if isinstance(call, e.AggregateCall))
                sets = tuple(map(tuple, node.get("grouping_sets") or [range(len(keys))]))
                groupings = tuple(map(tuple, node.get("grouping_functions") or ()))
                if len(sets) > 1 or len(sets[0]) < len(keys) or groupings:
                    return r.Rollup(inputs, keys, calls, sets, groupings)
                return with_late_items(r.Aggregate(inputs, keys, calls))
            case "UNION" if node["setop_all"] and len({arm.types for arm in inputs}) == 1:
                return r.Union(inputs)
            case "CROSS_PRODUCT":
                return r.Join(inputs, "INNER", ())
            case "ANY_JOIN":
                return r.Join(inputs, node["join_type"], tuple(e.conjuncts(_expression(node["condition"], scope))))
            case "COMPARISON_JOIN":
                marks = node["join_type"] == "MARK"
                conditions = tuple(_condition(each, inputs, marks) for each in node["conditions"])
                return r.Join(inputs, node["join_type"], conditions)
            case "ORDER_BY":
                return r.Order(inputs, _order(node["orders"], scope))
            case "DISTINCT":
                keys = tuple(_expression(key, scope) for key in node["distinct_targets"])
                return r.Distinct(inputs, keys, _order((node.get("order_by") or {}).get("orders"), scope))
            case "LIMIT":
                return with_late_columns(_limit(inputs, node["limit_val"], node["offset_val"]))
        if kind in ("CTE_REF", "RECURSIVE_CTE"):
            raise Declined("a recursive CTE runs in DuckDB if it is in a macro, or refers to a query around it")
        raise Declined(f"its {kind.replace('_', ' ').lower()} runs in DuckDB; give the aggregate a CTE of its own")


def _aggregates_of_no_rows(node: Json) -> r.Relation | None:
    """The one row that DuckDB joins to a correlated count, for the outer rows that match nothing."""
    match node:
        case {"type": "LOGICAL_AGGREGATE_AND_GROUP_BY", "groups": [], "children": [{"type": "LOGICAL_EMPTY_RESULT"}]}:
            calls = [(call["qname"]["path"][-1], _type(call["return_type"])) for call in node["expressions"]]
            if all(name in _OF_NO_ROWS for name, _ in calls):
                values = tuple(e.Constant(sql_type, (), _OF_NO_ROWS[name]) for name, sql_type in calls)
                return r.Project((r.Range((), (BIGINT,), range(1)),), values)
    return None


def _window(rows: r.Relation, calls: list[e.WindowCall]) -> r.Relation:
    """A call that QUALIFY names by its alias is bound twice, and is computed once."""
    window = r.Window((rows,), tuple(dict.fromkeys(calls)))
    if len(window.calls) == len(calls) or not all(call.name in _RANKS for call in calls):
        return r.Window((rows,), tuple(calls))
    kept = [*range(len(rows.types)), *(len(rows.types) + window.calls.index(call) for call in calls)]
    return r.Project((window,), tuple(e.Ref(window.types[index], (), index) for index in kept))


def _numbered(outer: r.Relation, node: Json) -> r.Relation:
    """A correlated subquery's outer rows, with DuckDB's own numbering of them marked as such."""
    if isinstance(outer, r.Filter):
        return r.Filter((_numbered(outer.inputs[0], node),), outer.conditions)
    window = next((part for part in parts_of(node) if part.get("type") == "LOGICAL_WINDOW"), None)
    is_own = window and [call.get("alias") for call in window["expressions"]] == ["limit_rownum"]
    return r.Numbered(outer.inputs, outer.calls) if is_own and isinstance(outer, r.Window) else outer


def _kept_columns(node: Json, whole: r.Relation) -> list[int]:
    """A filter, or either side of a join, may pass on only some of its columns."""
    columns = [*range(len(whole.types))]
    if not isinstance(whole, r.Join):
        return node.get("projection_map") or columns
    width = len(whole.inputs[0].types)
    left, right = node.get("left_projection_map") or columns[:width], columns[width:]
    if whole.kind not in ("MARK", "SEMI", "ANTI"):
        right = [right[index] for index in node.get("right_projection_map") or range(len(right))]
    return left + right


def _get(node: Json) -> r.Relation:
    function, parameters = node["qname"]["path"][-1], node.get("parameters") or []
    indices = [column["index"] for column in node["column_indexes"]]
    if not indices or any(index >= len(node["names"]) for index in indices):
        raise Declined("DuckDB reads a table whose rows are only counted, or whose rowid is used")
    types = tuple(_type(node["returned_types"][index]) for index in indices)
    if table := _table(node):
        return r.Scan((), types, table, tuple(node["names"][index] for index in indices))
    integers = all(p["type"]["id"] == "BIGINT" and not p["is_null"] for p in parameters)
    if function in ("range", "generate_series") and parameters and integers and len(node["names"]) == len(types) == 1:
        values = [p["value"] for p in parameters]
        start, stop, step = [0, *values, 1] if len(values) == 1 else [*values, 1][:3]
        if step and max(abs(start), abs(stop)) < 2**62:
            return r.Range((), types, range(start, stop + (function != "range") * (1 if step > 0 else -1), step))
    raise Declined(f"it reads the table function {function} directly; read that in a CTE of its own")


def _limit(inputs: tuple[r.Relation, ...], limit: Json, offset: Json) -> r.Limit:
    def count(node: Json) -> e.Expr | None:
        if node["type"] == "EXPRESSION_VALUE" and not e.refs(expr := _expression(node["expression"], ())):
            return expr
        if node["type"] not in ("UNSET", "CONSTANT_VALUE", "CONSTANT_PERCENTAGE"):
            raise Declined("its LIMIT or OFFSET is not a constant")
        return e.Constant(BIGINT, (), node["constant_integer"]) if node["type"] == "CONSTANT_VALUE" else None

    percent = limit["constant_percentage"] if limit["type"] == "CONSTANT_PERCENTAGE" else None
    return r.Limit(inputs, count(limit), count(offset) or e.Constant(BIGINT, (), 0), percent)


def _condition(node: Json, inputs: tuple[r.Relation, ...], marks: bool) -> e.Expr:
    left, right = (side.types for side in inputs)
    if node["comparison"] == "INVALID":
        return _expression(node["left"], left + right)
    if node["comparison"] == "COMPARE_EQUAL" and not marks and _is_row(node["left"]) and _is_row(node["right"]):
        shifted = [e.renumber(field, len(left).__add__) for field in _fields(node["right"], right)]
        return _equal_rows(_fields(node["left"], left), shifted)
    other = e.renumber(_expression(node["right"], right), len(left).__add__)
    return e.Form(BOOLEAN, (_expression(node["left"], left), other), _FORMS[node["comparison"]])


def _is_row(node: Json) -> bool:
    """Whether it is written `(x, y)`."""
    if node["type"] == "OPERATOR_CAST":
        plain = node["return_type"]["id"] == "TUPLE" and not node["function_data"]["try_cast"]
        return plain and _is_row(node["children"][0])
    return "qname" in node and node["qname"]["path"][-1] == "row" and bool(node.get("children"))


def _fields(row: Json, scope: tuple[SqlType, ...]) -> list[e.Expr]:
    if row["type"] != "OPERATOR_CAST":
        return [_expression(child, scope) for child in row["children"]]
    types = (_expression_type(pair["second"]) for pair in row["return_type"]["type_info"]["child_types"])
    fields = zip(_fields(row["children"][0], scope), types, strict=True)
    return [field if field.type == wanted else e.Cast(wanted, (field,)) for field, wanted in fields]


def _equal_rows(left: list[e.Expr], right: list[e.Expr]) -> e.Expr:
    """Inside a row, DuckDB holds two NULLs to be equal."""
    tests = tuple(e.Form(BOOLEAN, pair, "IS NOT DISTINCT FROM") for pair in zip(left, right, strict=True))
    return e.Form(BOOLEAN, tests, "AND") if len(tests) > 1 else tests[0]


def _order(nodes: list[Json] | None, scope: tuple[SqlType, ...]) -> tuple[e.Ordering, ...]:
    return tuple(
        e.Ordering(_expression(n["expression"], scope), n["type"] == "DESCENDING", "FIRST" in n["null_order"])
        for n in nodes or ()
    )


def _expression(node: Json, scope: tuple[SqlType, ...]) -> e.Expr:
    family, kind = node["expression_class"], node["type"]
    if family.startswith("BOUND_LAMBDA"):
        raise Declined("a lambda is not planned for; give the aggregate a CTE of its own")
    check_fields(node)
    if family == "BOUND_CONSTANT":
        return _constant(node["value"])
    if family == "BOUND_PARAMETER":
        return e.Parameter(_expression_type(node["return_type"]), (), node["identifier"])
    if kind == "COMPARE_EQUAL" and all(map(_is_row, node["children"])):
        return _equal_rows(*(_fields(row, scope) for row in node["children"]))
    sql_type = BOOLEAN if family == "BOUND_CONJUNCTION" else _expression_type(node["return_type"])
    args = tuple(_open_end(node, n) or _expression(child, scope) for n, child in enumerate(node.get("children") or ()))
    if family == "BOUND_REF" and node["index"] < len(scope) and scope[node["index"]] == sql_type:
        return e.Ref(sql_type, (), node["index"], node.get("alias", ""))
    if family == "BOUND_CASE":
        arms = [check[part] for check in node["case_checks"] for part in ("when_expr", "then_expr")]
        return e.Form(sql_type, tuple(_expression(arm, scope) for arm in [*arms, node["else_expr"]]), "CASE")
    if family == "BOUND_UNNEST":
        return e.Form(sql_type, (_expression(node["child"], scope),), "UNNEST")
    if kind in _FORMS:
        return e.Form(sql_type, args, _FORMS[kind])
    if kind == "COMPARE_BETWEEN" and all(node["function_data"].values()):
        sides = (e.Form(BOOLEAN, (args[0], args[1]), ">="), e.Form(BOOLEAN, (args[0], args[2]), "<="))
        return e.Form(BOOLEAN, sides, "AND")
    if kind == "OPERATOR_CAST" and (name := _stood_for(args[0])):
        return e.Parameter(sql_type, (), name)
    if kind == "OPERATOR_CAST":
        return e.Cast(sql_type, args, node["function_data"]["try_cast"])
    if family not in ("BOUND_FUNCTION", "BOUND_AGGREGATE", "BOUND_WINDOW"):
        raise Declined("it has an expression that is not planned for; give the aggregate a CTE of its own")
    ranking = kind.removeprefix("WINDOW_").lower().replace("rank_dense", "dense_rank")
    name = node["qname"]["path"][-1] if "qname" in node else ranking
    data = node.get("function_data") or {}
    if data.get("lambda_expr"):
        raise Declined(f"the lambda in {name} is not planned for; give the aggregate a CTE of its own")
    bound = orjson.dumps(data).decode() if data and name not in unparse.ARITHMETIC else ""
    if name in ("%", "mod") and _are_wide_decimals(args):
        raise Declined("the remainder of decimals this wide runs in DuckDB; cast them to a narrower type")
    if family == "BOUND_FUNCTION":
        return e.Call(sql_type, args, name, bound)
    condition = node.get("filter") or node.get("filters")
    where = _expression(condition, scope) if condition else None
    if family == "BOUND_AGGREGATE":
        if node.get("state_export", "NONE") != "NONE":
            raise Declined("EXPORT_STATE runs in DuckDB")
        order = _order((node.get("order_bys") or {}).get("orders"), scope)
        return e.AggregateCall(sql_type, args, name, bound, node["aggregate_type"] == "DISTINCT", where, order)
    return e.WindowCall(
        *(sql_type, args, name, bound, node["distinct"], where, _order(node.get("arg_orders"), scope)),
        partition=tuple(_expression(key, scope) for key in node.get("partitions") or ()),
        window_order=_order(node.get("orders"), scope),
        frame=_frame(node, scope),
        ignore_nulls=node["ignore_nulls"],
    )


def _open_end(node: Json, number: int) -> e.Expr | None:
    """The end that a slice such as `emb[:64]` leaves out, which DuckDB writes as an empty list."""
    child, is_slice = node["children"][number], "qname" in node and node["qname"]["path"][-1] == "array_slice"
    is_open = is_slice and len(node["children"]) == 3 and number and child.get("return_type", {}).get("id") == "LIST"
    return e.Constant(BIGINT, (), 1 if number == 1 else -1) if is_open and not child.get("children") else None


def stand_in(name: str, sql_type: str) -> str:
    """SQL that is read as a parameter, for the places where DuckDB will not plan one, such as `len($1)`."""
    return f"CAST(system.main.error({literal(name)}) AS {sql_type})"


def _stood_for(expr: e.Expr) -> str | None:
    text = getattr(expr.args[0], "value", None) if isinstance(expr, e.Call) and expr.name == "error" else None
    return text if isinstance(text, str) and text.startswith(PREFIX) else None


def _are_wide_decimals(args: tuple[e.Expr, ...]) -> bool:
    """DuckDB casts those to DOUBLE, yet still raises for a zero divisor. Its plan does not show that."""
    sources = [arg.args[0].type if isinstance(arg, e.Cast) and arg.type.is_float else DOUBLE for arg in args]
    wide = any(source.width > 18 or "HUGEINT" in source.id for source in sources)
    return wide and any(source.id == "DECIMAL" for source in sources) and not any(s.is_float for s in sources)


def _frame(node: Json, scope: tuple[SqlType, ...]) -> e.WindowFrame:
    units = {node[side].rpartition("_")[2] for side in ("start", "end")}
    edges: list[tuple[e.Expr | None, str]] = []
    for side in ("start", "end"):
        words = node[side].split("_")
        if words[0] != "EXPR":
            edges.append((None, " ".join(words[:2])))
            continue
        offset = _expression(node[f"{side}_expr"], scope)
        if words[2] == "RANGE":  # the binder has made the offset into the key plus or minus it
            offset = offset.args[0] if isinstance(offset, e.Cast) else offset
            if not (isinstance(offset, e.Call) and offset.name in "+-" and len(offset.args) == 2):
                raise Declined("its RANGE frame is not planned for; give the aggregate a CTE of its own")
            offset = offset.args[1]
        edges.append((offset, words[1]))
    exclude = _EXCLUSIONS[node["exclude_clause"]]
    return e.WindowFrame(
        "GROUPS" if "GROUPS" in units else "RANGE" if "RANGE" in units else "ROWS", edges[0], edges[1], exclude
    )
