"""Attached tables on either route: as frames for kernels, and as scans that leave out what DuckDB would discard."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from einquery_server.archives import AttachedTable
from einquery_server.database import TableName
from einquery_server.database.attached import every_row
from einquery_server.engine.route.request import REQUEST, Request
from einquery_server.engine.route.statements import BoundStatement
from einquery_server.frontend.frame import Frame
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.sql import expressions as e
from einquery_server.frontend.sql import relations as r
from einquery_server.frontend.sql import unparse
from einquery_server.frontend.sql.demands import Demands
from einquery_server.frontend.sql.parameters.arguments import ARGUMENTS
from einquery_server.frontend.sql.rules.scan_chunks import scan_chunks
from einquery_server.frontend.sql.types import SqlType
from einquery_server.graph.declined import Declined
from einquery_server.graph.variables import Environment, Unmet, Variable
from einquery_server.tensor.selection import OpenColumn

_demands: weakref.WeakKeyDictionary[BoundStatement, Demands] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class _SameArchive(Variable[AttachedTable]):
    """The assumption that a store's metadata and coordinates are as they were. Its chunks may be any."""

    name: TableName
    planned: weakref.ref[AttachedTable]

    def evaluate(self, env: Environment) -> AttachedTable:
        if (table := env[REQUEST].attached(self.name)) is None or table is not self.planned():
            raise Unmet
        return table


@dataclass(frozen=True, eq=False)
class _Column(Variable[OpenColumn]):
    table: _SameArchive
    name: str

    def evaluate(self, env: Environment) -> OpenColumn:
        table, title = env[self.table], f"{self.table.name.name}.{self.name}"
        return OpenColumn(env[REQUEST].session.attached.reading, title, table, table.columns[self.name])


def attached_frame(
    planner: Planner, name: TableName, columns: Sequence[str], types: Sequence[SqlType], used: Container[str]
) -> Frame:
    table = planner.env[REQUEST].attached(name)
    assert table is not None
    planner.assume(same := _SameArchive(name, weakref.ref(table)))
    return scan_chunks(planner, table, functools.partial(_Column, same), columns, types, used)


def demands_of(request: Request, statement: BoundStatement) -> Demands:
    if (demands := _demands.get(statement)) is None:
        demands = _demands[statement] = Demands(statement.blocks, request.session.volatile_functions)
    return demands


def reads_attached(request: Request, statement: BoundStatement) -> bool:
    """If so, `auto` weighs nothing: DuckDB would first have to make rows of the chunks."""
    return not request.session.attached.reached.keys().isdisjoint(statement.tables)


def narrow_scans(env: Environment, statement: BoundStatement) -> None:
    """DuckDB hands a scan of Arrow few of its filters, so the conditions on each key are evaluated on its labels."""
    session = env[REQUEST].session
    if not any(session.view_sql(table) for table in statement.tables):  # einsum reads those with no block
        session.attached.narrow(functools.partial(_boxes, env, demands_of(env[REQUEST], statement)))


def _boxes(env: Environment, demands: Demands, name: TableName, table: AttachedTable) -> list[list[np.ndarray]]:
    scans = [(scan, each) for scan, own in demands.of_scans.items() if scan.table == name for each in own]
    if name in demands.unknown or not scans:
        return every_row(name, table)
    return [_box(env, table, scan, demand.conditions) for scan, demand in scans]


def _box(env: Environment, table: AttachedTable, scan: r.Scan, conditions: Sequence[e.Expr]) -> list[np.ndarray]:
    scratch, timezone = env[REQUEST].resources.scratch, env[REQUEST].options.timezone
    box = {dim: np.ones(len(labels), bool) for dim, labels in table.labels.items()}
    for condition in conditions:
        number, *others = e.refs(condition)
        if not others and (dim := scan.columns[number]) in box:
            with contextlib.suppress(Declined):  # then DuckDB meets every label, and raises if it should
                own, types = e.renumber(condition, lambda _: 0), (scan.types[number],)
                scratch.check_round_trip(own, types)
                passes = scratch.select(
                    env[ARGUMENTS].render(unparse.expression(own)), [table.labels[dim]], types, timezone
                )
                box[dim] &= passes.fill_null(False).to_numpy(zero_copy_only=False)
    return list(box.values())
