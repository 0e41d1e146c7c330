"""Quick tests that keep planning and loading from slowing down the statements that they cannot help."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from einquery_server.database import TableName
from einquery_server.plan.rules.aggregate_rows import AGGREGATES
from einquery_server.plan.sql import relations as r
from einquery_server.plan.sql.trees.bound_plan import largest_join
from einquery_server.plan.sql.trees.parse_tree import Outline
from einquery_server.route.resources import Request

_TINY = 2_000  # rows; DuckDB is done before a plan would be
_QUICK_TO_LOAD = 300_000
_WORTH_A_MAP = 20_000
_EXPANSION = 8  # a join this many times larger than its tables costs DuckDB more than loading them


def worth_binding(request: Request, outline: Outline) -> bool:
    """From the parse tree alone."""
    session = request.session
    if "einsum" in outline.functions:
        return True
    if request.options.route == "never":
        return False
    tables = [table for table in map(session.resolve, outline.tables) if table and table.catalog != "system"]
    if outline.functions & session.user_macros or any(map(session.view_sql, tables)):
        return True
    if not (outline.tables and outline.functions - {"range", "generate_series"}) and request.options.route == "auto":
        return False
    if request.options.route == "always":
        return bool(outline.tables or outline.functions)
    if outline.functions & request.resources.scratch.aggregate_functions:
        return True
    resident = [request.tensors(table) for table in tables]
    return all(tensors.grids for tensors in resident) and sum(t.rows or 0 for t in resident) >= _WORTH_A_MAP


def why_not_load(
    request: Request, blocks: Sequence[r.Block], tables: Sequence[TableName], sql: str, params: Any
) -> tuple[str | None, bool]:
    """Why `auto` should leave a statement to DuckDB before looking at its data, and whether that will last."""
    aggregates = any(block.aggregates for block in blocks)
    if not aggregates:
        resident = all(request.tensors(table).grids for table in tables)
        return None if resident and sum(map(request.rows, tables)) >= _WORTH_A_MAP else "", False
    if not any(_has_routable_aggregate(block) for block in blocks):
        return None, True
    rows = {table: request.rows(table) for table in tables}
    joins = any(block.joins for block in blocks)
    if sum(rows.values()) < _TINY and not (joins and largest_join(request.session.cursor, sql, params) > 50 * _TINY):
        return "its inputs are so small that DuckDB is faster; route='always' overrides this", True
    absent = [table for table in tables if not request.tensors(table).grids]
    to_load = sum(rows[table] for table in absent)
    if all(request.tensors(table).requests for table in absent):
        return None, True
    if joins and to_load <= max(_QUICK_TO_LOAD, sum(rows.values()) - to_load):
        return None, True
    if joins and largest_join(request.session.cursor, sql, params) >= _EXPANSION * to_load:
        return None, True
    if not request.explain:
        for table in absent:
            request.tensors(table).requests += 1
    names = ", ".join(table.name for table in absent)
    return (
        f"loading {names} would take longer than DuckDB takes once; a second query loads it, as does route='always'",
        False,
    )


def _has_routable_aggregate(block: r.Block) -> bool:
    parts = block.relation.walk() if block.relation else ()
    return any(isinstance(p, r.Aggregate | r.Window) and {c.name for c in p.calls} <= AGGREGATES for p in parts)
