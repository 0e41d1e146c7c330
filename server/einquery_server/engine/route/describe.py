"""A table's axes and layout, as `describe` shows them."""

from __future__ import annotations

import math
from typing import Any

from einquery_kernels.layout import Strided, row_major
from einquery_server.archives import AttachedTable
from einquery_server.database import TableName
from einquery_server.engine.route.request import Request
from einquery_server.engine.route.resources import Resources
from einquery_server.frontend.bound.bound_plan import Unbound, bind
from einquery_server.graph.declined import Declined
from einquery_server.runtime.explain import layout_text
from einquery_server.tensor.grid import Grid
from einquery_server.tensor.host import Lossy
from einquery_server.tensor.load import Role, Tensors

_LABELS_SHOWN = 3


def describe_table(request: Request, table: TableName) -> dict[str, Any]:
    """Infers a grid if the table has none yet. Nothing is given for a table that is no tensor."""
    session, tensors = request.session, request.refreshed(table)
    if attached := request.attached(table):
        return _describe_attached(attached)
    if session.view_sql(table) or not request.rows(table):
        return {}
    grid = next((grid for grid in tensors.grids if grid.fully_keyed), None)
    if grid is None:
        try:
            bound = bind(session.cursor, f"SELECT * FROM {table.sql}", {})
            columns = [(name, t) for name, t in zip(bound.names, bound.types, strict=True) if t.portable]
            columns[:-1] = [(name, t) for name, t in columns[:-1] if not (t.is_vector or t.is_complex)]
            meta = session.meta(table)
            declared = meta.dims or meta.primary_key
            guessed = [name for name, t in columns[:-1] if not t.is_float]
            roles = dict.fromkeys(declared or guessed, Role.KEY)
            if not declared:
                roles |= {name: Role.OTHER for name, _ in columns[:-1] if name not in roles}
            grid = request.load_table(table, roles)
        except (Unbound, Declined, Lossy):
            return {}
    return summarise(request.resources, grid, tensors)


def _describe_attached(table: AttachedTable) -> dict[str, Any]:
    """Its layout is that of the first column over all of its axes: within a chunk, then from chunk to chunk."""
    axes = [
        {"name": dim, "extent": len(labels), "first_labels": list(map(str, labels[:_LABELS_SHOWN]))}
        for dim, labels in table.labels.items()
    ]
    column = max(table.columns.values(), key=lambda column: len(column.axes))
    counts = [len(edges) - 1 for edges in column.edges]
    strides = [mode.stride[0] for mode in row_major([*counts, *column.chunk_shape])]
    modes = [
        Strided((size, counts[n]), (strides[len(counts) + n], strides[n])) for n, size in enumerate(column.chunk_shape)
    ]
    chunks = {name: list(own.chunk_shape) for name, own in table.columns.items()}
    return {
        "axes": axes,
        "layout": layout_text(modes),
        "density": 1.0,
        "repacked": False,
        "resident": [],
        "chunks": chunks,
    }


def summarise(resources: Resources, grid: Grid, tensors: Tensors) -> dict[str, Any]:
    axes = []
    for number, extent in enumerate(grid.shape):
        key = next((key for key in grid.keys.values() if key.axis == number), None)
        labels = [] if key is None else [str(label) for label in key.labels.values[:_LABELS_SHOWN]]
        axes.append({"name": grid.axis_name(number), "extent": extent, "first_labels": labels})
    sparse = {name: len(values.dictionary or ()) for name, values in grid.values.items() if values.is_key}
    if grid.is_compressed:
        axes[0]["compressed"] = sparse
    modes = list(grid.modes)
    for name, key in grid.keys.items():
        if key.axis is None:
            axes.append({"name": name, "extent": 1, "first_labels": [str(key.labels.values[0])]})
            modes.append(Strided((1,), (0,)))
    cells = [values.cells for known in list(tensors.grids) for values in list(known.values.values())]
    holders = [device.name for device in resources.devices.all if device.is_gpu and any(map(device.holds, cells))]
    return {
        "axes": axes,
        "layout": layout_text(modes),
        "density": grid.rows / (math.prod((*sparse.values(), *grid.shape[1:])) if sparse else grid.cells),
        "repacked": grid.placement is not None,
        "resident": ["cpu"] * bool(cells) + holders,
    }
