"""Whether a table is too sparse for einsum to take as a grid, told before it is loaded."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from einquery_server.database import TableName, quote
from einquery_server.engine.route.request import Request
from einquery_server.tensor.compressed import most_cells
from einquery_server.tensor.load import Role


def is_sparse_table(request: Request, table: TableName, keys: Sequence[str], positional: Mapping[str, int]) -> bool:
    rows, roles = request.rows(table), dict.fromkeys(keys, Role.KEY)
    if len(keys) < 2:
        return False
    if positional.keys() >= set(keys):
        return math.prod(positional[key] for key in keys) > most_cells(rows)
    if rows ** len(keys) <= most_cells(rows):
        return False
    if grid := request.tensors(table).find(roles, every_key=True):
        return grid.cells > most_cells(rows)
    if (grid := request.tensors(table).find(roles)) and grid.is_compressed:
        return True
    counts = ", ".join(f"system.main.approx_count_distinct({quote(key)})" for key in keys)
    return math.prod(request.session.cursor.execute(f"SELECT {counts} FROM {table.sql}").fetchall()[0]) > most_cells(
        rows
    )


def are_sparse_rows(rows: pa.Table, keys: Sequence[str]) -> bool:
    if len(keys) < 2 or any(pa.types.is_nested(rows[key].type) for key in keys):
        return False
    return math.prod(len(pc.unique(rows[key])) for key in keys) > most_cells(len(rows))
