"""Quick tests that keep planning and loading from slowing down the statements that they cannot help."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from einquery_server.database import TableName
from einquery_server.database.sql.names import fold
from einquery_server.engine.route.resources import Request
from einquery_server.frontend.rules.aggregate_rows import ROUTED_CALLS
from einquery_server.frontend.sql import relations as r
from einquery_server.frontend.sql.roles import Roles, find_roles
from einquery_server.frontend.sql.trees.bound_plan import largest_join
from einquery_server.frontend.sql.trees.parse_tree import Outline

_WORD = re.compile(r"[^\W\d]\w*")
_TINY = 256  # rows
_QUICK_TO_LOAD = 300_000
_USES_BEFORE_PRELOAD = 10  # a load costs about as much as this many of DuckDB's scans
_WORTH_A_MAP = 20_000
_QUICK_TO_JOIN = 1 << 17
_EXPANSION = 8  # a join this many times larger than its tables costs DuckDB more than loading them


def worth_parsing(request: Request, sql: str) -> bool:
    """From the words of the text alone."""
    session, text = request.session, fold(sql)
    if "einsum" in text or request.options.route != "auto":
        return "einsum" in text or request.options.route == "always"
    words = set(_WORD.findall(text))
    if words & request.resources.scratch.aggregate_functions:
        return True
    if any(name in text for name in (*session.part("views"), *session.user_macros)):
        return True
    named = (entry.name for word in words for entry in session.part("tables").get(word, ()))
    return any(request.tensors(table).grids for table in named)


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
    if request.in_background or outline.functions & request.resources.scratch.aggregate_functions:
        return True
    resident = [request.tensors(table) for table in tables]
    return all(tensors.grids for tensors in resident) and sum(t.rows or 0 for t in resident) >= _WORTH_A_MAP


class Verdict(NamedTuple):
    """Why `auto` leaves a statement to DuckDB without looking at its data."""

    reason: str  # empty where the user would not expect anything else
    lasting: bool = False  # until the tables change
    preload: bool = False


def why_not_load(
    request: Request, blocks: Sequence[r.Block], tables: Sequence[TableName], sql: str, params: Any
) -> Verdict | None:
    if not any(block.aggregates for block in blocks):
        resident = not _absent(request, blocks, tables)
        return None if resident and sum(map(request.rows, tables)) >= _WORTH_A_MAP else Verdict("")
    if not any(_has_routable_aggregate(block) for block in blocks):
        return None
    rows = sum(map(request.rows, tables))
    absent = _absent(request, blocks, tables)
    to_load = sum(map(request.rows, absent))
    joins = any(block.joins for block in blocks)

    def expands(least: int) -> bool:
        return joins and largest_join(request.session.cursor, sql, params) >= least

    if rows < _TINY:
        small = "its inputs are so small that DuckDB is as fast; route='always' overrides this"
        return None if expands(_QUICK_TO_LOAD) else Verdict(small, lasting=True)
    if not absent or (joins and to_load <= max(_QUICK_TO_LOAD, rows - to_load)) or expands(_EXPANSION * to_load):
        return None
    asked = min(request.tensors(table).requests for table in absent)
    if asked and to_load <= _QUICK_TO_LOAD:
        return None
    for table in absent:
        request.tensors(table).requests += not request.explain
    names = ", ".join(table.name for table in absent)
    reason = f"loading {names} takes longer than DuckDB takes once; repeated use loads it, as does route='always'"
    return Verdict(reason, preload=asked + 1 >= _USES_BEFORE_PRELOAD and not request.explain)


def _absent(request: Request, blocks: Sequence[r.Block], tables: Sequence[TableName]) -> list[TableName]:
    """The tables that would have to be loaded. A large one counts even if it is resident with other columns or keys."""

    @functools.cache
    def scans() -> list[tuple[r.Scan, Roles]]:
        return [(scan, roles) for scan, roles in find_roles(blocks).items() if isinstance(scan, r.Scan)]

    def is_absent(table: TableName) -> bool:
        tensors = request.tensors(table)
        if not tensors.grids or tensors.loading:
            return True
        if request.rows(table) <= _QUICK_TO_LOAD:
            return False
        reads = [dict(zip(scan.columns, roles, strict=True)) for scan, roles in scans() if scan.table == table]
        return bool(reads) and not any(map(tensors.holds, reads))

    return list(filter(is_absent, tables))


def little_follows(request: Request, root: r.Block, known: r.Block, rows: float) -> bool:
    """Whether DuckDB would be quick with the rest of a statement, even if every row joined every other."""
    most = {known: rows}

    def bound(leaf: r.Leaf) -> float:
        match leaf:
            case r.Scan():
                return request.rows(leaf.table)
            case r.Range():
                return len(leaf.values)
            case r.Input():
                return most[leaf.block]
        return math.inf

    for block in r.ancestry([root], most.keys()):
        if block.relation is None:
            return False
        most[block] = math.prod(max(1, bound(part)) for part in block.relation.walk() if isinstance(part, r.Leaf))
        if most[block] > _QUICK_TO_JOIN:
            return False
    return True


def _has_routable_aggregate(block: r.Block) -> bool:
    parts = block.relation.walk() if block.relation else ()
    return any(isinstance(p, r.Aggregate | r.Window) and {c.name for c in p.calls} <= ROUTED_CALLS for p in parts)
