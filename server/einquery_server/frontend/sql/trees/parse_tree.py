"""Split a statement's parse tree into blocks.

Each CTE, subquery, view and arm of a set operation that binds on its own becomes a block, and is replaced by a
reference to that block's name. What does not bind on its own, such as a correlated subquery, stays where it is.
"""

from __future__ import annotations

import functools
import itertools
from collections import ChainMap
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import duckdb
import orjson

from einquery_server.database import Session, TableName
from einquery_server.database.sql.names import fold
from einquery_server.errors import RequestError
from einquery_server.frontend.bound.bound_plan import Json, Unbound, bind, parts_of
from einquery_server.frontend.bound.relations import Block, EinsumCall
from einquery_server.frontend.bound.types import SqlType
from einquery_server.frontend.parameters.arguments import PLACEHOLDER, PREFIX, clock_name
from einquery_server.frontend.parameters.template import Template
from einquery_server.frontend.sql.trees.binder import Binder
from einquery_server.frontend.sql.trees.folding import Folding
from einquery_server.frontend.sql.trees.grad_calls import calls_grad, expand_grad
from einquery_server.frontend.sql.trees.syntax import parse, parse_with_placeholders, same_tree
from einquery_server.graph.declined import Declined

_QUERY_NODES = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE"}

Scope = ChainMap[str, Block | int]  # a CTE that stayed in place maps to the depth at which it is defined
EinsumColumns = Callable[[EinsumCall], tuple[tuple[str, ...], tuple[SqlType, ...]]]


class NeedsValues(Exception):
    """These placeholders stand where only a literal will do."""

    def __init__(self, names: set[str]) -> None:
        self.names = names


@dataclass
class _References:
    """What the text of the block being built refers to."""

    blocks: list[Block] = field(default_factory=list)
    tables: set[str] = field(default_factory=set)
    shallowest_cte: float = float("inf")

    def absorb(self, inner: _References) -> None:
        self.blocks += inner.blocks
        self.tables |= inner.tables
        self.shallowest_cte = min(self.shallowest_cte, inner.shallowest_cte)


class Splitter:
    """Splits one SELECT, whose arguments are written as placeholders."""

    def __init__(self, session: Session, binder: Binder, einsum_columns: EinsumColumns) -> None:
        self._session, self._binder, self._einsum_columns = session, binder, einsum_columns
        self._numbers = itertools.count()
        self._as_written: tuple[Json, str] | None = None  # the root and its text, until the tree is edited
        self._cte_names: set[str] = set()
        self._why_unbound = ""
        self._views: dict[TableName, Block] = {}  # a gradient by a view's column needs all its reads to be one block
        self.folding = Folding(session)
        self.has_grad = False

    def split(self, sql: str, root: Json) -> Block:
        """The root block. This uses the tree up."""
        self.has_grad = calls_grad(self._session, root)
        self._as_written = None if self.has_grad or PLACEHOLDER.search(sql) else (root, sql)
        self.folding.visit_tree(root)
        block = self._block(root, ChainMap(), 0, _References(), "the query")
        if block is None:
            raise Declined(f"its parts cannot be planned one by one ({self._why_unbound})")
        return block

    def _block(
        self, node: Json, scope: Scope, depth: int, outer: _References, title: str, cte: Json | None = None
    ) -> Block | None:
        """Make a block of a query node, or leave it in place and add what it refers to to `outer`."""
        self._session.context.check()
        found = _References()
        self._query(node, scope, depth + 1, found)
        if node["type"] == "RECURSIVE_CTE_NODE":  # it must stay a CTE
            node = self._select_all(node["cte_name"])
            node["cte_map"]["map"] = [cte]
        aliases = tuple(cte["value"]["aliases"]) if cte else ()
        try:
            if found.shallowest_cte <= depth:
                raise Unbound(self._why_unbound)
            sql = self._as_written[1] if self._as_written and self._as_written[0] is node else self._text(node)
            inputs = {block.name: block for block in found.blocks}
            bound = self._binder.bind(sql, lambda text: bind(self._session.cursor, text, inputs, aliases=aliases))
        except Unbound as error:
            self._why_unbound = str(error).partition("\n")[0]
            outer.absorb(found)
            return None
        if ({fold(table.name) for table in bound.tables} - found.tables) & self._cte_names:
            raise Declined("a macro or query() may refer to one of its CTEs by name")
        self._as_written = None
        volatile = bound.sampled or bool(bound.functions & self._session.volatile_functions)
        return Block(
            *(self._new_name(), title, sql, bound.names, bound.types, tuple(found.blocks), bound.tables),
            *(bound.relation, bound.unreadable, None, bound.aggregates, bound.joins, bound.sums_floats),
            volatile=volatile or any(block.volatile for block in found.blocks),
            external=bound.external,
            fragments=bound.fragments,
        )

    def _new_name(self) -> str:
        return f"{PREFIX}{next(self._numbers)}"

    def _query(self, node: Json, scope: Scope, depth: int, found: _References) -> None:
        if node["type"] not in _QUERY_NODES:
            raise Declined("it writes inside a CTE")
        scope = scope.new_child()
        if node["type"] == "RECURSIVE_CTE_NODE":
            scope[fold(node["cte_name"])] = depth
        staying = []
        for entry in node["cte_map"]["map"]:
            cte, name = entry["value"], entry["key"]
            self._cte_names.add(fold(name))
            block = self._block(cte["query_node"], scope, depth, found, name, entry)
            if block:
                hint = cte["materialized"].rpartition("_")[2]
                block.materialized = {"ALWAYS": "MATERIALIZED", "NEVER": "NOT MATERIALIZED"}.get(hint, "")
            else:
                staying.append(entry)
            scope[fold(name)] = block or depth
        node["cte_map"]["map"] = staying
        if self.has_grad:
            found.blocks += expand_grad(self._session, node, scope)
        if node["type"] == "SET_OPERATION_NODE":
            node["children"] = [
                self._subquery(arm, scope, depth, found, "an arm of a union") for arm in node["children"]
            ]
        if node["type"] == "RECURSIVE_CTE_NODE" and (rows := _values_of(node["left"])):
            is_one_row = len(rows) == 1
            node["left"] = (
                _select(rows[0]) if is_one_row else self._subquery(node["left"], scope, depth, found, "VALUES")
            )
        done = {"cte_map", "children"}
        self._descend([value for key, value in node.items() if key not in done], scope, depth, found)

    def _subquery(self, node: Json, scope: Scope, depth: int, found: _References, title: str) -> Json:
        block = self._block(node, scope, depth, found, title)
        if block is None:
            return node
        found.blocks.append(block)
        return self._select_all(block.name)

    def _descend(self, tree: Any, scope: Scope, depth: int, found: _References) -> None:
        stack = [tree]
        while stack:
            part = stack.pop()
            if isinstance(part, list):
                stack += reversed(part)
            elif not isinstance(part, dict):
                continue
            elif "cte_map" in part:
                self._query(part, scope, depth, found)
            elif part.get("type") == "SHOW_REF":
                raise Declined("it is DESCRIBE, SHOW or SUMMARIZE")
            elif part.get("type") == "BASE_TABLE":
                self._table(part, scope, depth, found)
            elif part.get("type") == "TABLE_FUNCTION" and part["function"].get("function_name", "").lower() == "einsum":
                self._einsum(part, scope, depth, found)
            elif part.get("type") == "TABLE_FUNCTION" and (listed := _unnested_list(part) or _range_of_a_row(part)):
                self._as_written = None
                stack.append(_as_subquery(part, listed))
            elif part.get("type") == "SUBQUERY":
                title = (part["alias"] if "class" not in part else "") or "a subquery"
                part["subquery"]["node"] = self._subquery(part["subquery"]["node"], scope, depth, found, title)
                stack.append(part.get("child"))
            else:
                stack += reversed(part.values())

    def _table(self, ref: Json, scope: Scope, depth: int, found: _References) -> None:
        path = tuple(ref["qualified_name"]["path"])
        target = self._resolve(path, scope, depth, found)
        if isinstance(target, Block):
            self._point(ref, target, ref["alias"] or path[-1], found)
        else:
            found.tables.add(fold(path[-1]))

    def _resolve(self, path: tuple[str, ...], scope: Scope, depth: int, found: _References) -> Block | TableName | None:
        if len(path) == 1 and (cte := scope.get(fold(path[0]))) is not None:
            if isinstance(cte, Block):
                return cte
            found.shallowest_cte = min(found.shallowest_cte, cte)
            return None
        table = self._session.resolve(path)
        definition = self._session.view_sql(table) if table and table.catalog != "system" else None
        if not (table and definition):
            return table
        if table in self._views:
            return self._views[table]
        # A view binds names in its own schema, so only there does its text mean the same in this statement.
        plain = table.schema == "main" and self._session.catalog_version is not None and PREFIX not in fold(definition)
        if plain and depth < 100:
            template = Template.of(_view_body(definition))
            clocks = {n: clock_name(token.text) for n, token in enumerate(template.tokens) if token.kind == "clock"}
            body = parse_with_placeholders(self._session.cursor, template, clocks)[1]
            self.folding.visit_tree(body)
            if block := self._block(body, ChainMap(), depth, _References(), table.name):
                self._views |= {table: block} if self.has_grad and not block.volatile else {}
                return block
        self.folding.visit_text(definition)
        return table

    def _einsum(self, ref: Json, scope: Scope, depth: int, found: _References) -> None:
        equation, *names = [argument["expression"] for argument in ref["function"]["arguments"]] or [{}]
        if given := [part for part in (equation, *names) if part.get("class") == "PARAMETER"]:
            raise NeedsValues({part["identifier"] for part in given})
        if equation.get("literal", {}).get("kind") != "STRING" or not names:
            raise RequestError("invalid_einsum", "write einsum('ik,kj->ij', a, b): an equation, then the tables")
        operands = []
        for name in names:
            path = tuple(name.get("column_names") or [name.get("literal", {}).get("text", "")])
            operand: Block | TableName | None
            if name["class"] == "SUBQUERY":
                operand = self._block(name["subquery"]["node"], scope, depth, _References(), "a subquery")
            else:
                operand = self._resolve(path, scope, depth, found)
            if operand is None:
                raise RequestError("not_found", f"einsum has no table, view or CTE {'.'.join(path)!r} to read", 404)
            operands.append(operand)
        call = EinsumCall(equation["literal"]["text"], tuple(operands))
        inputs = tuple(operand for operand in operands if isinstance(operand, Block))
        tables = frozenset(operand for operand in operands if isinstance(operand, TableName))
        self._as_written = None
        block = Block(self._new_name(), "einsum", "", *self._einsum_columns(call), inputs, tables, einsum=call)
        block.volatile = any(operand.volatile for operand in inputs)
        kept = {key: ref[key] for key in ("sample", "column_name_alias")}
        alias = ref["alias"] or "einsum"
        ref.clear()
        ref.update(self._select_all(block.name)["from_table"], **kept)
        self._point(ref, block, alias, found)

    def _point(self, ref: Json, block: Block, alias: str, found: _References) -> None:
        ref.update(alias=alias, table_name=block.name, schema_name="", catalog_name="")
        ref["qualified_name"] = {"path": [block.name]}
        found.blocks.append(block)

    def _select_all(self, name: str) -> Json:
        node: Json = orjson.loads(_select_all_template())
        node["from_table"].update(table_name=name, qualified_name={"path": [name]})
        return node

    def _text(self, node: Json) -> str:
        """A node as SQL, checked to parse back to the same tree."""
        tree = orjson.dumps({"error": False, "statements": [{"node": node, "named_param_map": []}]}).decode()
        query = "SELECT t, system.main.json_serialize_sql(t) FROM (SELECT TRY(system.main.json_deserialize_sql($1)) t)"
        text, again = self._session.cursor.execute(query, [tree]).fetchall()[0]
        if text is None or not same_tree(node, orjson.loads(again).get("statements", [{}])[0].get("node")):
            raise Declined("DuckDB does not print its syntax back faithfully")
        return str(text)


@functools.cache
def _select_all_template() -> bytes:
    with duckdb.connect() as connection:
        return orjson.dumps(parse(connection, "SELECT * FROM t"))


def _values_of(node: Json) -> list[list[Json]]:
    """The rows of a query that is just VALUES."""
    plain = orjson.loads(_select_all_template()) | {"from_table": (source := node.get("from_table", {}))}
    is_values = source.get("type") == "EXPRESSION_LIST" and same_tree(node, plain)
    return source["values"] if is_values else []


def _select(row: list[Json]) -> Json:
    """One row of VALUES as a SELECT with no FROM."""
    node: Json = orjson.loads(_unnest_template())["subquery"]["node"]
    return node | {"select_list": [value | {"alias": f"col{number}"} for number, value in enumerate(row)]}


def _range_of_a_row(ref: Json) -> Json | None:
    """For `range(len(emb)) AS t(k)` or the like, the function of that name that gives a list."""
    function = ref["function"]
    if fold(function.get("function_name", "")) not in ("range", "generate_series") or len(function["arguments"]) > 2:
        return None
    is_plain = ref["column_name_alias"] and not ref["sample"] and ref["with_ordinality"] != "WITH_ORDINALITY"
    return function if is_plain and any("column_names" in part for part in parts_of(function)) else None


def _unnested_list(ref: Json) -> Json | None:
    """For `unnest(list) AS t(x)`, perhaps WITH ORDINALITY, the list, provided that it is the same if written twice."""
    function = ref["function"]
    if fold(function.get("function_name", "")) != "unnest" or len(function["arguments"]) != 1 or ref["sample"]:
        return None
    parts = list(parts_of(function["arguments"]))
    is_plain = all(part.get("function_name", "-") in ("-", "list_value") and "subquery" not in part for part in parts)
    (argument,) = function["arguments"]
    return argument["expression"] if is_plain and ref["column_name_alias"] and not argument["name"] else None


def _as_subquery(ref: Json, listed: Json) -> Json:
    """The table function as a SELECT, whose plan can hold parameters. Its reference is changed in place."""
    numbered = ref["with_ordinality"] == "WITH_ORDINALITY"
    subquery: Json = orjson.loads(_unnest_template())
    outputs = subquery["subquery"]["node"]["select_list"]
    del outputs[1 + numbered :]
    for output in outputs:
        output["arguments"][0]["expression"] = listed
    subquery |= {key: ref[key] for key in ("alias", "column_name_alias")}
    ref.clear()
    ref.update(subquery)
    return ref


@functools.cache
def _unnest_template() -> bytes:
    with duckdb.connect() as connection:
        sql = "FROM (SELECT unnest(x) AS unnest, system.main.generate_subscripts(x, 1) AS ordinality)"
        return orjson.dumps(parse(connection, sql)["from_table"])


def _view_body(definition: str) -> str:
    """The SELECT of `CREATE VIEW name (columns) AS select;`, with those column names."""
    text = definition.encode()
    tokens = duckdb.tokenize(definition)
    keyword = next(at for at, kind in tokens if kind == duckdb.token_type.keyword and text[at : at + 3] == b"AS ")
    columns = next((text[at:keyword].decode() for at, _ in tokens if at < keyword and text[at : at + 1] == b"("), "")
    body = text[keyword + 3 :].decode().strip().removesuffix(";")
    return f"SELECT * FROM ({body}) AS t {columns}" if columns else body
