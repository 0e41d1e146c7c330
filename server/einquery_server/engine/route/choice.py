"""Whether `auto` gives a statement to kernels. Each test is made before the work that it could save.

A statement's first run goes by estimates, and spends little on finding them. Later ones go by its `History`.
"""

from __future__ import annotations

import functools
import math
import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from einquery_server.database import TableName
from einquery_server.database.sql.names import fold
from einquery_server.engine.route.history import OPTIMISM, History, in_ms
from einquery_server.engine.route.plan import Plan
from einquery_server.engine.route.request import Request
from einquery_server.engine.route.statements import BoundStatement
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound.bound_plan import most_rows
from einquery_server.frontend.bound.vector_calls import DISTANCES, distances_in
from einquery_server.frontend.sql.duckdb_cost import ROWS_LOADED_A_SECOND, likely_length
from einquery_server.frontend.sql.roles import Roles, by_name, find_roles
from einquery_server.frontend.sql.rules.aggregate_rows import ROUTED_CALLS
from einquery_server.frontend.sql.rules.compute_numbers import FUNCTIONS

SESSION_S = 4e-4  # opening a cursor and a snapshot, which a run on resident tensors does without
_LEAST_RUN_S = 2e-4
_PLANNING_S = 4e-3, 2e-6  # for each SELECT, and each character
_LONGEST_WAIT_S = 0.5  # a longer load is done in the background, unless DuckDB is nearly as slow
_WORD = re.compile(r"[^\W\d]\w*")
_ARITHMETIC = re.compile(r"[\w)\]\"]\s*(?:[-+/^]|\*(?!\s*(?:from|exclude|replace|,))|<[-=]>)\s*[\w($?\[\"]")
_TINY = 256  # rows
_QUICK_TO_LOAD = 300_000
_USES_BEFORE_PRELOAD = 10  # a load costs about as much as this many of DuckDB's scans
_WORTH_A_MAP = 20_000
_MOST_EXPLAINED = 32  # SELECTs; asking DuckDB about more takes as long as running them
_QUICK_TO_JOIN = 1 << 17
_EXPANSION = 8  # a join this many times larger than its tables costs DuckDB more than loading them
_ELEMENTS_A_ROW = 8  # so many of a vector's take as long to load
_SECOND_RUN = "it is weighed again when it is next run, and route='always' overrides this"


class Verdict(NamedTuple):
    """Why DuckDB runs a statement."""

    reason: str  # empty where the user would not expect anything else
    preload: bool = False


def before_binding(request: Request, history: History, sql: str, params: Any) -> Verdict | None:
    """From the words of the text alone."""
    session, text = request.session, fold(sql)
    words = Counter(_WORD.findall(text))
    hidden = any(name in text for name in (*session.part("views"), *session.user_macros))
    aggregates = hidden or not words.keys().isdisjoint(request.resources.scratch.aggregate_functions) or "over" in words
    aggregates |= any(name in text for name in DISTANCES)  # each is a sum over a vector's elements
    named = [entry.name for word in words for entry in session.part("tables").get(word, ()) if not entry.nested]
    unknown = hidden or '"' in text or not words.keys().isdisjoint(("range", "generate_series", "unnest"))
    if not (named or unknown) or not (aggregates or _ARITHMETIC.search(text) or words.keys() & FUNCTIONS):
        return Verdict("")
    selects = max(1, words["select"])
    if not history.is_new:
        objection = history.objection(planning_seconds(selects, len(text)), _LEAST_RUN_S)
        return Verdict(objection) if objection else None
    if "recursive" in words:  # however small its tables, DuckDB may take minutes over its rounds
        return None
    if not aggregates:
        is_ready = named and all(request.tensors(t).grids or request.rows_behind(t) is not None for t in named)
        if is_ready and sum(map(request.rows, named)) >= _WORTH_A_MAP:
            return None
        return Verdict(f"DuckDB is timed first, as it has no aggregate; {_SECOND_RUN}" if named else "")
    if unknown or (rows := sum(map(request.rows, named))) >= _TINY:
        return None
    may_join = sum(words[fold(table.name)] for table in named) > 1 or selects > 1
    if may_join and selects <= _MOST_EXPLAINED and most_rows(session.cursor, sql, params) >= _QUICK_TO_LOAD:
        return None
    return Verdict(f"its tables have only {rows} rows, so DuckDB is timed first; {_SECOND_RUN}")


def before_loading(
    request: Request, history: History, statement: BoundStatement, sql: str, params: Any
) -> Verdict | None:
    """From its blocks, and its tables' sizes."""
    blocks, tables = statement.blocks, statement.tables
    if history.wastes_time:
        return Verdict("; ".join(history.reasons))
    behind = {table: rows for table in tables if (rows := request.rows_behind(table)) is not None}
    if behind and not history.is_new and (objection := history.objection(0, _LEAST_RUN_S)):
        return Verdict(objection)
    for table in (table for table, rows in behind.items() if rows <= _LONGEST_WAIT_S * ROWS_LOADED_A_SECOND):
        request.refreshed(table)
    absent = _absent(request, blocks, tables)
    to_load = sum(map(request.rows, absent))
    parts = [part for block in blocks if block.relation and absent for part in block.relation.walk()]
    distances = [call for part in parts for call in distances_in(part.expressions)]
    if not history.is_new:
        loading = (to_load + _vector_cells(request, parts, absent) / _ELEMENTS_A_ROW) / ROWS_LOADED_A_SECOND
        if objection := history.objection(loading, _LEAST_RUN_S):
            return Verdict(objection)
        if not distances and loading > max(_LONGEST_WAIT_S, OPTIMISM * (history.duckdb_seconds or math.inf)):
            return Verdict(f"{_names(absent)} is being loaded in the background, and DuckDB runs it meanwhile", True)
        return None
    if rounds := [block.relation.inputs[1] for block in blocks if isinstance(block.relation, r.Recursion)]:
        if any(map(_is_array_work, rounds)):
            return None
        if not any(map(_has_routable_aggregate, blocks)):
            return Verdict(f"DuckDB is timed first, as its rounds have no aggregate and no floats; {_SECOND_RUN}")
    if not absent or not (distances or any(map(_has_routable_aggregate, blocks))):
        return None
    joins, rows = any(block.joins for block in blocks), sum(map(request.rows, tables))
    if joins and any(all(map(e.refs, call.args)) for call in distances):  # DuckDB would copy a vector for each pair
        return None
    if joins and to_load <= max(_QUICK_TO_LOAD, rows - to_load):
        return None
    if joins and most_rows(request.session.cursor, sql, params) >= _EXPANSION * to_load:
        return None
    asked = min(request.tensors(table).requests for table in absent)
    if asked and to_load <= _QUICK_TO_LOAD:
        return None
    for table in absent:
        request.tensors(table).requests += not request.explain
    reason = (
        f"loading {_names(absent)} takes longer than DuckDB takes once; repeated use loads it, as does route='always'"
    )
    return Verdict(reason, asked + 1 >= _USES_BEFORE_PRELOAD)


def before_running(request: Request, history: History, plan: Plan) -> Verdict | None:
    """From the plan's estimates."""
    ours, measured = plan.seconds(request.resources.rates), history.duckdb_seconds
    if measured is not None and ours / OPTIMISM > measured:
        return Verdict(f"DuckDB ran it in {in_ms(measured)}, and kernels would take about {in_ms(ours)}")
    if history.is_new and ours > plan.duckdb_seconds:
        times = f"about {in_ms(plan.duckdb_seconds)} against {in_ms(ours)} on kernels"
        return Verdict(f"DuckDB should be quicker, at {times}; {_SECOND_RUN}")
    return None


def planning_seconds(selects: int, characters: int) -> float:
    return _PLANNING_S[0] * selects + _PLANNING_S[1] * characters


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
        reads = [by_name(scan.columns, scan.types, roles) for scan, roles in scans() if scan.table == table]
        return bool(reads) and not any(map(tensors.holding, reads))

    return list(filter(is_absent, tables))


def _vector_cells(request: Request, parts: Sequence[r.Relation], tables: Sequence[TableName]) -> int:
    """About how many elements there are in the vectors that these operators read from these tables."""
    lengths = {
        (scan.table, name): likely_length(sql_type)
        for scan in parts
        if isinstance(scan, r.Scan) and scan.table in tables
        for name, sql_type in zip(scan.columns, scan.types, strict=True)
        if sql_type.is_vector
    }
    return sum(request.rows(table) * length for (table, _), length in lengths.items())


def _names(tables: Sequence[TableName]) -> str:
    return ", ".join(table.name for table in tables)


def _is_array_work(relation: r.Relation) -> bool:
    exprs = (expr for part in relation.walk() for expr in part.expressions)
    return any(isinstance(expr, e.AggregateCall) or (expr.args and expr.type.is_float) for expr in exprs)


def _has_routable_aggregate(block: r.Block) -> bool:
    parts = block.relation.walk() if block.relation else ()
    return any(isinstance(p, r.Aggregate | r.Window) and {c.name for c in p.calls} <= ROUTED_CALLS for p in parts)
