"""Prepared statements: all that is kept of a statement from one request to the next.

Prepared        one for each shape of text, whatever its literals, or for each einsum request
BoundStatement  under it, one for each state of the catalogue and kind of arguments
Plan            under that, one for each set of assumptions about tables and values

"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from cachetools import LRUCache

from einquery_server.database import TableName
from einquery_server.database.sql.statements import Statement
from einquery_server.engine.route.history import History
from einquery_server.engine.route.plan import Plan
from einquery_server.engine.route.request import Request
from einquery_server.engine.route.sources import Kept
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.parameters.template import Token
from einquery_server.frontend.sql.lower import has_work
from einquery_server.graph.declined import Declined
from einquery_server.graph.variables import Environment

_MOST_STATEMENTS = 1024
_OVERHEAD = 4096  # bytes, for each statement
_PARSED_GROWTH = 200  # a list of short literals takes this many times its text
_MOST_BINDINGS = 32  # of one statement
_MOST_PLANS = 16  # of one binding


@dataclass(eq=False)
class BoundStatement:
    tables: tuple[TableName, ...] = ()
    blocks: Sequence[r.Block] = ()  # each after those that it reads
    has_grad: bool = False
    refusal: str = ""  # why it has none
    parses: bool = True
    names: tuple[str, ...] | None = None  # of the result's columns; None if literals that vary are part of them
    shared: bool = False  # whether it can be run from its tables' versions alone, with no session
    sources: tuple[object, list[dict[str, Any]]] | None = None  # `Result.sources`, with the metadata that gave them
    wants_values: bool = False  # its plans are much better if they are made for the very values
    kept: Kept = field(default_factory=dict)
    parts: dict[r.Relation, r.Block] = field(default_factory=dict)  # the joins that DuckDB computes as inputs
    _plans: tuple[tuple[Hashable, Plan], ...] = ()  # the latest used first

    @cached_property
    def has_own_call(self) -> bool:
        """Whether it calls `einsum` or `grad`, so that DuckDB cannot run it as it is written."""
        return self.has_grad or any(block.einsum for block in self.blocks)

    @cached_property
    def has_work(self) -> bool:
        return any(has_work(block.relation) if block.relation else block.aggregates for block in self.blocks)

    @property
    def nbytes(self) -> int:
        rows = sum(rows.table.get_total_buffer_size() + rows.tensors.nbytes for _, rows in list(self.kept.values()))
        return rows + sum(plan.nbytes for _, plan in self._plans) + sum(100 * len(block.sql) for block in self.blocks)

    def find_plan(self, request: Request, env: Environment) -> Plan | None:
        kind, plans = _kind(request), self._plans
        with contextlib.suppress(Declined):  # an input cannot be loaded now, which planning will find too
            for number, (own, plan) in enumerate(plans):
                if own == kind and plan.holds(env):
                    if number:
                        self._plans = plans[number], *plans[:number], *plans[number + 1 :]
                    return plan
        return None

    def keep_plan(self, request: Request, plan: Plan) -> None:
        if plan.lasting:
            self._plans = ((_kind(request), plan), *self._plans)[:_MOST_PLANS]

    def forget_older_plans(self) -> None:
        self._plans = self._plans[:1]


def _kind(request: Request) -> Hashable:
    return request.options.route, request.options.precision, request.in_user_transaction


@dataclass(eq=False)
class Prepared:
    key: Hashable
    size: int  # of its text
    tokens: Sequence[Token] = ()  # as they were first seen
    varying: frozenset[int] = frozenset()  # the literals that have been seen to differ from those
    rigid: frozenset[tuple[int, Hashable]] = frozenset()  # tokens, with their kinds, whose values the binder needs
    script: tuple[str, tuple[Statement, ...]] | None = None  # the latest text, parsed
    history: History = field(default_factory=History)
    rooms: dict[Hashable, int] = field(default_factory=dict)  # for its results whose size only a run can tell
    bound: dict[Hashable, BoundStatement] = field(default_factory=dict)

    @property
    def nbytes(self) -> int:
        parsed = _PARSED_GROWTH * len(self.script[0]) if self.script else 0
        return parsed + 20 * self.size + sum(statement.nbytes for statement in self.bound.values())

    def keep(self, key: Hashable, statement: BoundStatement) -> None:
        self.bound = dict([*self.bound.items(), (key, statement)][-_MOST_BINDINGS:])


class Statements:
    """The least recently used statement goes first."""

    def __init__(self, budget: int) -> None:
        self._entries: LRUCache[Hashable, Prepared] = LRUCache(budget, lambda prepared: _OVERHEAD + prepared.nbytes)
        self._lock = threading.Lock()

    @property
    def nbytes(self) -> int:
        return int(self._entries.currsize)

    def evict(self) -> bool:
        with self._lock:
            return bool(self._entries and self._entries.popitem())

    def find(self, key: Hashable) -> Prepared | None:
        with self._lock:
            return self._entries.get(key)

    def prepare(self, key: Hashable, size: int, tokens: Sequence[Token] = ()) -> Prepared:
        if (prepared := self.find(key)) is None:
            self.update(prepared := Prepared(key, size, tokens))
        return prepared

    def update(self, prepared: Prepared) -> None:
        """Count what it holds now. One that is over the budget loses its older plans, and then its place."""
        if prepared.nbytes > self._entries.maxsize // 4:
            prepared.bound = dict(list(prepared.bound.items())[-1:])
            for statement in prepared.bound.values():
                statement.forget_older_plans()
        with self._lock:
            self._entries.pop(prepared.key, None)
            with contextlib.suppress(ValueError):
                self._entries[prepared.key] = prepared
            if len(self._entries) > _MOST_STATEMENTS:
                self._entries.popitem()
