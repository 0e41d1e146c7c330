"""Route one SELECT: bind it, find or make its plan, and run that, unless DuckDB should have it all."""

from __future__ import annotations

import contextlib
import logging
import math
import re
import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import duckdb
import pyarrow as pa

from einquery.dense import Dense
from einquery_kernels.backend import OutOfMemory
from einquery_server.database import Session
from einquery_server.database.sql.footprint import planning_bytes
from einquery_server.database.sql.mentions import find_mentions
from einquery_server.database.sql.names import fold
from einquery_server.database.sql.parameters import Params
from einquery_server.database.sql.tokens import Tokens
from einquery_server.engine.route import choice
from einquery_server.engine.route.attached import narrow_scans, reads_attached
from einquery_server.engine.route.binding import Call
from einquery_server.engine.route.choice import Verdict
from einquery_server.engine.route.plan import Plan, Route
from einquery_server.engine.route.planning import plan_statement
from einquery_server.engine.route.refresh import origin
from einquery_server.engine.route.request import Request
from einquery_server.engine.route.statements import BoundStatement, Prepared, Statements
from einquery_server.errors import RequestError
from einquery_server.frontend.parameters.template import Template
from einquery_server.frontend.rooms import Outgrown
from einquery_server.frontend.scratch import first_line
from einquery_server.frontend.sql.trees.grad_calls import calls_grad
from einquery_server.frontend.sql.trees.syntax import parse
from einquery_server.graph.declined import Declined
from einquery_server.memory import NoMemory, expect, waiting_at_most
from einquery_server.runtime.device import TensorLost
from einquery_server.stats import Stats
from einquery_server.tensor.host import Lossy

logger = logging.getLogger(__name__)
PLANNER_FAULT = "einquery failed while routing it (see the server's log)"
_OWN_CALLS = re.compile(r"einsum|grad\b")
_ERROR_CODES = {"einsum": "invalid_einsum", "grad": "invalid_gradient"}
_LEAST_PATIENCE_S = 3.0
_MOST_ATTEMPTS = 4  # each finds the room that one more threshold needs
Sources = list[dict[str, Any]]


def select_resident(
    statements: Statements, request: Request, sql: str, params: Params
) -> tuple[Dense | pa.Table, Sources] | None:
    """The answer, if a plan that was made before can give it from resident tensors, with no cursor.

    The policy has passed that statement under this catalogue, and its verdict does not depend on a plan's arguments.
    """
    started, template = time.perf_counter(), Template.of(sql)
    if (prepared := statements.find(template.shape)) is None or not prepared.bound:
        return None
    history, weighs = prepared.history, request.options.route == "auto"
    try:
        call = Call(request, prepared, template, params)
        statement = call.find()
        if not (statement and statement.shared and statement.sources and statement.sources[0] is request.metadata):
            return None
        weighs &= not statement.has_own_call
        if weighs and (history.is_new or history.objection(0, 0)):
            return None
        names, plan = call.column_names(statement), statement.find_plan(request, call.env)
        if not (plan and plan.stage and plan.stage.whole) or (weighs and choice.before_running(request, history, plan)):
            return None
        route = _run(call, plan, names, started)
    except NoMemory:
        return None
    except RequestError:
        raise
    except Exception:  # whatever it was, the usual path meets it too, and deals with it
        return None
    history.runs += 1
    route.finished()
    assert route.answer is not None
    return route.answer, statement.sources[1]


class Select:
    def __init__(self, statements: Statements, request: Request, sql: str, params: Params) -> None:
        self._statements, self._request, self._sql, self._params = statements, request, sql, params
        self._has_own_call = bool(_OWN_CALLS.search(fold(sql)))  # until it is bound, a guess
        self._started = time.perf_counter()

    @cached_property
    def _template(self) -> Template:
        return Template.of(self._sql)

    @cached_property
    def _prepared(self) -> Prepared:
        return self._statements.prepare(self._template.shape, len(self._sql), self._template.tokens)

    def route(self, sources: Sources | None = None) -> Route:
        request, mark = self._request, len(self._request.stats.steps)
        if request.options.route == "never" and not (self._has_own_call or request.session.attached.reached):
            return Route()
        try:
            with self._patience(self._prepared.history.duckdb_seconds or 0):
                if route := self._route_with_room(sources):
                    return route
        except (Declined, Lossy, OutOfMemory, TensorLost) as reason:
            request.stats.decline(str(reason))
        except NoMemory as reason:
            if request.options.route == "never":
                raise
            request.stats.decline(reason.message)
        except duckdb.Error as error:
            request.context.check()
            if request.in_user_transaction:
                raise
            request.session.recover()
            request.stats.decline(f"an input could not be computed on its own ({first_line(error)})")
            if request.options.route == "never":
                raise
        except (RequestError, MemoryError):
            raise
        except Exception as error:  # a fault of ours must not cost the user an answer that DuckDB can give
            logger.exception("planning failed; DuckDB runs the statement")
            request.stats.decline(f"{PLANNER_FAULT}: {type(error).__name__}")
        del request.stats.steps[mark:]
        if not (name := self._has_own_call and self._own_call()):
            return self._in_duckdb()
        if request.options.route == "never":
            raise RequestError(_ERROR_CODES[name], f"{name}() cannot run here: {request.stats.declined[-1]}")
        never = request.options.model_copy(update={"route": "never"})
        again = Request(request.resources, request.session, never, request.stats, request.context, request.explain)
        return Select(self._statements, again, self._sql, self._params).route()

    def _own_call(self) -> str:
        """The function that the statement calls and DuckDB lacks, if any."""
        calls, session = find_mentions(Tokens(self._sql)).calls, self._request.session
        with contextlib.suppress(Declined):
            if "grad" in calls and calls_grad(session, parse(session.cursor, self._sql)):
                return "grad"
        return "einsum" if "einsum" in calls else ""

    def _route_with_room(self, sources: Sources | None) -> Route | None:
        for _ in range(_MOST_ATTEMPTS):
            with contextlib.suppress(Outgrown):
                return self._route(sources)
        raise Declined("the number of pairs that pass its thresholds keeps changing")

    def _route(self, sources: Sources | None) -> Route | None:
        request, history, sql, params = self._request, self._prepared.history, self._sql, self._params
        weighs = request.options.route == "auto" and not request.in_background
        history.runs += not request.explain
        call = Call(request, self._prepared, self._template, params) if self._prepared.bound else None
        if not (statement := call and call.find()):
            is_optional = weighs and not (self._has_own_call or request.session.attached.reached)
            if is_optional and (verdict := choice.before_binding(request, history, sql, params)):
                self._decline(verdict)
                return None
            call = call or Call(request, self._prepared, self._template, params)
            expect(planning_bytes(sql, params), "planning so long a statement")
            with self._planning():
                statement = call.bind()
        assert call is not None
        if statement.refusal:
            self._has_own_call &= statement.parses  # or DuckDB must name its syntax error
            raise Declined(statement.refusal)
        self._has_own_call = statement.has_own_call
        weighs &= not (statement.has_own_call or reads_attached(request, statement))
        if reads_attached(request, statement):
            narrow_scans(call.env, statement)
        if not (statement.has_own_call or (statement.has_work and request.options.route != "never")):
            return None
        if sources is not None:
            statement.sources = request.metadata, sources
        if weighs:
            keys, rows = list(map(request.key, statement.tables)), sum(map(request.rows, statement.tables))
            history.note_tables(keys, [origin(request.session, key) for key in keys], rows)
            if verdict := choice.before_loading(request, history, statement, sql, params):
                self._decline(verdict)
                return None
        plan = self._plan(call, statement)
        if plan.stage is None:
            for reason in plan.declined:
                request.stats.decline(reason)
            history.note_declined(plan.declined, request.planning_s + request.loading_s)
            return None
        if weighs and (verdict := choice.before_running(request, history, plan)):
            self._decline(verdict)
            return None
        with self._patience(plan.duckdb_seconds):
            return _run(call, plan, call.column_names(statement), self._started)

    def _patience(self, duckdb_seconds: float) -> contextlib.AbstractContextManager[None]:
        """Under `auto`, kernels wait for memory about as long as DuckDB would take."""
        has_choice = self._request.options.route == "auto" and not self._has_own_call
        return waiting_at_most(max(duckdb_seconds, _LEAST_PATIENCE_S) if has_choice else math.inf)

    def _plan(self, call: Call, statement: BoundStatement) -> Plan:
        request = self._request
        if plan := statement.find_plan(request, call.env):
            if request.loading_s or statement.kept:
                self._statements.update(self._prepared)
            return plan
        with self._planning():
            plan = plan_statement(request, statement, call.env)
            statement.keep_plan(request, plan)
        return plan

    @contextlib.contextmanager
    def _planning(self) -> Iterator[None]:
        request, started, loading = self._request, time.perf_counter(), self._request.loading_s
        request.stats.planned = True
        yield
        self._statements.update(self._prepared)
        request.planning_s += time.perf_counter() - started - (request.loading_s - loading)

    def _decline(self, verdict: Verdict) -> None:
        request = self._request
        if verdict.reason:
            request.stats.decline(verdict.reason)
        if verdict.preload and not request.explain and request.session.catalog_version is not None:
            request.resources.preloader.start(request.session, partial(self._preload, request.binding_state))

    def _preload(self, binding_state: Hashable, session: Session) -> None:
        """Plan the statement as `explain` would, which loads its tables, or learns that they are not worth it."""
        like = self._request
        request = Request(like.resources, session, like.options, Stats(), session.context, True, in_background=True)
        if session.binding_state == binding_state:
            Select(self._statements, request, self._sql, self._params).route()

    def _in_duckdb(self) -> Route:
        if self._request.explain:
            return Route()
        history, started = self._prepared.history, time.perf_counter()
        history.start_duckdb()
        return Route(finished=lambda: history.ran_duckdb(time.perf_counter() - started + choice.SESSION_S))


def _run(call: Call, plan: Plan, names: Sequence[str], started: float) -> Route:
    request, stats = call.request, call.request.stats
    assert plan.stage is not None
    for details in plan.evaluated:
        stats.step("sql", "duckdb", **(details if stats.planned else {"computes": details["computes"], "cached": True}))
    route = plan.stage.run(call.env, names)
    for reason in plan.declined:
        stats.decline(reason)

    def finished() -> None:
        seconds = time.perf_counter() - started - request.loading_s
        seconds += 0 if route.answer else choice.SESSION_S
        estimates = plan.seconds(request.resources.rates), plan.duckdb_seconds + choice.SESSION_S
        call.prepared.history.ran_kernels(seconds, request.planning_s, estimates)

    return replace(route, finished=finished)
