"""Attached tables on either route: as frames for kernels, and as scans that leave out what DuckDB would discard."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from einquery_server.archives import AttachedTable
from einquery_server.database import TableName
from einquery_server.database.attached import every_row
from einquery_server.engine.route.request import REQUEST, Request
from einquery_server.engine.route.statements import BoundStatement
from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound import unparse
from einquery_server.frontend.bound.types import SqlType
from einquery_server.frontend.frame import Frame
from einquery_server.frontend.parameters.arguments import ARGUMENTS
from einquery_server.frontend.planner import Planner
from einquery_server.frontend.scratch import SCRATCH, InZone
from einquery_server.frontend.sql.demands import Demands
from einquery_server.frontend.sql.rules.scan_chunks import scan_chunks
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


class _Test(NamedTuple):
    """A condition on one column."""

    column: str
    type: SqlType
    sql: str


def narrow_scans(env: Environment, statement: BoundStatement) -> None:
    """DuckDB hands a scan of Arrow few of its filters, so the conditions on each key are evaluated on its labels."""
    request = env[REQUEST]
    if any(request.session.view_sql(table) for table in statement.tables):  # einsum reads those with no block
        return
    demands = demands_of(request, statement)
    scans: dict[TableName, list[list[_Test]]] = defaultdict(list)
    for scan, own in demands.of_scans.items():
        if (attachment := request.session.attached.reached.get(scan.table)) and scan.table not in demands.unknown:
            scans[scan.table] += [list(_tests(env, scan, demand.conditions, attachment.dims)) for demand in own]
    request.session.attached.narrow(functools.partial(_boxes, env[SCRATCH], scans))


def _tests(env: Environment, scan: r.Scan, conditions: Sequence[e.Expr], keys: Container[str]) -> Iterator[_Test]:
    """They are written out now, since the clock is read through the cursor that the scan will keep busy."""
    for condition in conditions:
        number, *others = e.refs(condition)
        if not others and scan.columns[number] in keys:
            own, sql_type = e.renumber(condition, lambda _: 0), scan.types[number]
            with contextlib.suppress(Declined):
                env[SCRATCH].scratch.check_round_trip(own, (sql_type,))
                yield _Test(scan.columns[number], sql_type, env[ARGUMENTS].render(unparse.expression(own)))


def _boxes(
    scratch: InZone, scans: Mapping[TableName, list[list[_Test]]], name: TableName, table: AttachedTable
) -> list[list[np.ndarray]]:
    boxes = []
    for tests in scans.get(name, [[]]):
        box = dict(zip(table.dims, every_row(name, table)[0], strict=True))
        for column, sql_type, sql in tests:
            with contextlib.suppress(Declined):  # then DuckDB meets every label, and raises if it should
                passes = scratch.select(sql, [table.labels[column]], [sql_type])
                box[column] &= passes.fill_null(False).to_numpy(zero_copy_only=False)
        boxes.append(list(box.values()))
    return boxes
