"""Route one SELECT: find or make its plan, and run that."""

from __future__ import annotations

import contextlib
import functools
import logging
import threading
from collections import OrderedDict
from dataclasses import dataclass, field
from typing import Any

import duckdb

from einquery_kernels.backend import OutOfMemory
from einquery_server.database import Session, TableName
from einquery_server.engine.route import admit
from einquery_server.engine.route.einsum import einsum_columns
from einquery_server.engine.route.plan_statement import Abandoned, StatementPlanner
from einquery_server.engine.route.resources import Request, planned_bytes
from einquery_server.engine.route.reuse import MAX_STALE_BYTES, Template, Versions
from einquery_server.engine.route.statement_plan import Routed, StatementPlan
from einquery_server.errors import RequestError
from einquery_server.frontend import cost
from einquery_server.frontend.declined import Declined
from einquery_server.frontend.rules.split_aggregates import split_aggregates
from einquery_server.frontend.sql import relations as r
from einquery_server.frontend.sql import unparse
from einquery_server.frontend.sql.trees.bound_plan import largest_join
from einquery_server.frontend.sql.trees.parse_tree import Outline, Statement
from einquery_server.stats import Stats
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.host import Lossy

logger = logging.getLogger(__name__)
Params = list[Any] | dict[str, Any] | None
PLANNER_FAULT = "einquery failed while routing it (see the server's log)"
_STATEMENTS_KEPT = 1024
_CHARACTERS_KEPT = 4 << 20


@dataclass(eq=False)
class _Parsed:
    """What is known of a statement from its text and the catalogue. It outlives writes to the tables."""

    catalog_version: int | None = None
    outline: Outline | None = None
    root: r.Block | None = None
    names: tuple[str, ...] | None = None
    blocks: list[r.Block] = field(default_factory=list)
    tables: tuple[TableName, ...] = ()
    refusal: str = ""
    versions: Versions | None = None  # of the tables, when it was last planned
    streamed: int = 0  # what DuckDB's runs have cost since its tables were last loaded, counted in rows


class Selects:
    def __init__(self) -> None:
        self._parsed: OrderedDict[tuple[str, int, str], _Parsed] = OrderedDict()
        self._characters = 0
        self._lock = threading.Lock()

    def route(self, request: Request, sql: str, params: Params) -> Routed | None:
        if not admit.worth_parsing(request, sql):
            return None
        parsed, mark = self._find(request, sql, params), len(request.stats.steps)
        try:
            return self._route(request, parsed, sql, params)
        except (Declined, Lossy, OutOfMemory) as reason:
            request.stats.decline(str(reason))
        except duckdb.Error as error:
            request.session.context.check()
            if request.session.in_user_transaction:
                raise
            request.session.recover()
            request.stats.decline(f"an input could not be computed on its own ({str(error).splitlines()[0]})")
            if request.options.route == "never":
                raise
        except RecursionError:
            request.stats.decline("it is nested too deeply to plan")
        except (RequestError, MemoryError):
            raise
        except Exception as error:  # a fault of ours must not cost the user an answer that DuckDB can give
            logger.exception("planning failed; DuckDB runs the statement")
            request.stats.decline(f"{PLANNER_FAULT}: {type(error).__name__}")
        del request.stats.steps[mark:]
        if not (parsed.outline and "einsum" in parsed.outline.functions):
            return None
        if request.options.route == "never":
            raise RequestError("invalid_einsum", f"einsum() cannot run here: {request.stats.declined[-1]}")
        never = request.options.model_copy(update={"route": "never"})
        return self.route(
            Request(request.resources, request.session, never, request.stats, request.explain), sql, params
        )

    def streamed(self, request: Request, sql: str, params: Params, rows: int, seconds: float) -> None:
        parsed = self._find(request, sql, params)
        if parsed.outline and parsed.outline.functions & request.resources.scratch.aggregate_functions:
            rows = max(rows, int(seconds * cost.ROWS_LOADED_A_SECOND))  # its rows understate its cost
        parsed.streamed += rows
        if parsed.streamed > rows:
            job = functools.partial(_preload, request, parsed, sql, params, if_repaid=True)
            request.resources.preloader.start(request.session, job)

    def _find(self, request: Request, sql: str, params: Params) -> _Parsed:
        if (version := request.session.catalog_version) is None:
            return _Parsed()
        key = f"{params!r}\n{sql}", version, request.session.timezone
        with self._lock:
            self._characters += 0 if key in self._parsed else len(key[0])
            parsed = self._parsed.setdefault(key, _Parsed(version))
            self._parsed.move_to_end(key)
            while len(self._parsed) > _STATEMENTS_KEPT or self._characters > _CHARACTERS_KEPT:
                self._characters -= len(self._parsed.popitem(last=False)[0][0])
        return parsed

    def _route(self, request: Request, parsed: _Parsed, sql: str, params: Params) -> Routed | None:
        if parsed.root is None and not _split(request, parsed, sql, params):
            return None
        plan = _find_plan(request, parsed, sql, params)
        for reason in plan.declined:
            request.stats.decline(reason)
        if plan.select:
            return plan.run(request)
        if any(block.einsum for block in parsed.blocks):
            raise Declined(plan.declined[-1] if plan.declined else "its result cannot be handed to DuckDB")
        return None


def _split(request: Request, parsed: _Parsed, sql: str, params: Params) -> bool:
    """Split a statement into blocks, unless a glance shows that kernels have nothing to do."""
    if parsed.refusal:
        raise Declined(parsed.refusal)
    session, statement = request.session, None
    columns = functools.partial(einsum_columns, session, request.planner())
    if parsed.outline is None:
        try:
            statement = Statement(session, sql, columns)
            parsed.outline = statement.outline()
        except Declined:
            parsed.outline = Outline((), frozenset())
    if not admit.worth_binding(request, parsed.outline):
        return False
    try:
        root = (statement or Statement(session, sql, columns)).split(params)
    except Declined as reason:
        parsed.refusal = str(reason)
        raise
    blocks = r.ancestry([root])
    split_aggregates(blocks)
    parsed.blocks = blocks
    parsed.tables = tuple(dict.fromkeys(table for block in blocks for table in block.tables))
    parsed.root = root
    return True


def _find_plan(request: Request, parsed: _Parsed, sql: str, params: Params) -> StatementPlan:
    session, cache = request.session, request.resources.cache
    versions = {table: session.version(table) for table in parsed.tables}
    if session.catalog_version is None or None in versions.values():
        return _plan(request, parsed, sql, params)[0]
    kind = parsed, request.options.route, request.options.precision, session.in_user_transaction
    key = *kind, *versions.values()
    request.plan_keys = key, *versions.items()
    if plan := cache.get(*request.plan_keys):
        for computed in plan.evaluated:
            request.stats.step("sql", "duckdb", computes=computed, cached=True)
        return plan  # type: ignore[no-any-return]
    template: Template | None = cache.get(kind)
    plan, lasting, inspected = template and template.reuse(request, versions), True, None
    if plan is None:
        plan, lasting, inspected = _plan(request, parsed, sql, params)
    if lasting and all(cache.holds((load.table, versions[load.table])) for load in request.loads):
        size = planned_bytes(plan.program.steps) + sum(getattr(part.rows, "nbytes", 0) for part in plan.parts)
        cache.put(key, plan, parsed.tables, size)
        changing = {table for table, version in (parsed.versions or versions).items() if versions[table] != version}
        if changing and inspected is not None:
            template = Template(plan, versions, tuple(request.loads), inspected)
            if (stale := template.stale_bytes(changing)) <= MAX_STALE_BYTES:
                cache.put(kind, template, versions.keys() - changing, size + stale)
    parsed.versions = versions
    return plan


def _plan(
    request: Request, parsed: _Parsed, sql: str, params: Params
) -> tuple[StatementPlan, bool, set[Tensor] | None]:
    """A plan; whether it holds while the tables do not change; and if it could be a template, what it looked into."""
    assert parsed.root is not None
    has_einsum = any(block.einsum for block in parsed.blocks)
    weighs = request.options.route == "auto" and not has_einsum and not request.in_background
    if weighs and (verdict := admit.why_not_load(request, parsed.blocks, parsed.tables, sql, params)):
        if verdict.preload and request.session.catalog_version is not None:
            request.resources.preloader.start(
                request.session, functools.partial(_preload, request, parsed, sql, params)
            )
        return StatementPlan(declined=[verdict.reason] if verdict.reason else []), verdict.lasting, None
    if request.options.route == "auto" and not has_einsum:
        request.largest_join = functools.partial(largest_join, request.session.cursor, sql, params)
    if parsed.names is None:
        parsed.names = _column_names(request, parsed.root, None if has_einsum else sql, params)
    request.loads.clear()
    planner = StatementPlanner(request, parsed.root)
    try:
        plan = planner.plan(parsed.names)
    except Abandoned:
        request.loads.clear()
        return StatementPlan(declined=planner.declined), planner.cacheable or not request.explain, None
    return plan, planner.cacheable, None if plan.evaluated or has_einsum else planner.inspected


def _preload(
    like: Request, parsed: _Parsed, sql: str, params: Params, session: Session, if_repaid: bool = False
) -> None:
    """Plan a statement as `explain` would, which loads its tables, or learns that they are not worth it."""
    if session.catalog_version == parsed.catalog_version:
        request = Request(like.resources, session, like.options, Stats(), explain=True, in_background=True)
        with contextlib.suppress(Declined, Lossy, duckdb.Error):
            if if_repaid:  # loading a table costs about as much as streaming its rows once
                split = parsed.root is not None or _split(request, parsed, sql, params)
                if not split or parsed.streamed < sum(map(request.rows, parsed.tables)):
                    return
                parsed.streamed = 0
            _find_plan(request, parsed, sql, params)


def _column_names(request: Request, root: r.Block, sql: str | None, params: Params) -> tuple[str, ...]:
    """The result's names, from the statement as it was written, having checked that splitting it changed no type."""
    stubs = ", ".join(f"{b.name} AS ({unparse.null_row(b.names, b.types)})" for b in dict.fromkeys(root.inputs))
    cursor = request.session.cursor
    if sql is None:
        return tuple(cursor.sql(f"WITH {stubs} ({root.sql}\n)").columns)
    original = cursor.sql(sql, params=params or None)
    if list(map(str, original.types)) != request.resources.scratch.type_names(root.types):
        raise Declined("a parameter or a literal takes its type from where it stands; cast it")
    return tuple(original.columns)
