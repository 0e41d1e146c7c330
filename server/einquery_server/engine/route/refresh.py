"""Bring a table's resident tensors up to a snapshot's version, by reading only what has changed."""

from __future__ import annotations

import contextlib
import time

import pyarrow as pa

from einquery_server import memory
from einquery_server.database import Session, TableName
from einquery_server.database.catalog.lineage import Lineage
from einquery_server.database.row_numbers import has_row_ids, last_rows
from einquery_server.engine.route.resources import Resources
from einquery_server.stats import Stats, milliseconds_since
from einquery_server.tensor.cache import Key
from einquery_server.tensor.delta import Delta, DoesNotFit
from einquery_server.tensor.host import Lossy
from einquery_server.tensor.load import Tensors
from einquery_server.tensor.revise import Reviser

_FEW_ROWS = 1 << 18  # more than this, and than the table had, are loaded in less memory along with the rest


def earlier(resources: Resources, session: Session, key: Key) -> tuple[Lineage, int, Tensors] | None:
    """The newest resident version from which the table's changes are known."""
    lineage = session.database.versions.lineages.get(key[0].key)
    if lineage is None or key[0].temporary:
        return None
    versions = reversed(resources.cache.resident(key[0]).items())
    return next(((lineage, v, own) for v, own in versions if lineage.since <= v < key[1] and own.grids), None)


def origin(session: Session, key: Key | None) -> Key | None:
    """While this stays the same, a table that has been loaded once need not be loaded again."""
    lineage = key and not key[0].temporary and session.database.versions.lineages.get(key[0].key)
    return (key[0], lineage.origin) if key and lineage else key


def refresh(resources: Resources, session: Session, key: Key, tensors: Tensors, stats: Stats) -> None:
    """Give a version's tensors, which know its row count, each earlier grid that can follow the changes."""
    cache, (table, version) = resources.cache, key
    with cache.turn(table):
        if tensors.grids or (found := earlier(resources, session, key)) is None:
            return
        (lineage, base_version, base), started = found, time.perf_counter()
        assert base.rows is not None and tensors.rows is not None
        delta = Delta(base.rows, lineage.between(base_version, version))
        delta.count = tensors.rows - base.rows + len(delta.deleted)
        reviser = Reviser(table.name, delta, resources.max_bytes // 8, session.stored_meta(table).element_types)
        next_id = _read_appended(session, table, base, delta)
        grids = []
        for grid in list(base.grids) if next_id is not None else ():
            with contextlib.suppress(DoesNotFit, Lossy, memory.NoMemory, pa.ArrowInvalid, pa.ArrowCapacityError):
                grids.append(reviser.revise(grid))
        if len(grids) < len(base.grids):
            lineage.origin = version
        memory.settle()
        for successor in reviser.successors if grids else ():
            for device in resources.devices.working:
                device.follow(*successor)
        tensors.grids += grids
        tensors.next_id = next_id or 0
        cache.supersede(key, tensors, session.database.versions.in_use(table.key))
    if grids:
        counts = {"appended": delta.count, "deleted": len(delta.deleted), "updated": delta.updated}
        stats.step("load", "duckdb", tensor=table.name, **counts, cached=True, elapsed_ms=milliseconds_since(started))


def _read_appended(session: Session, table: TableName, base: Tensors, delta: Delta) -> int | None:
    """Into the delta. Returns a guess at the next new row's id, or None if the rows could not be read."""
    assert base.rows is not None
    guess = max(base.next_id, base.rows)
    if not delta.count:
        return guess
    if not 0 < delta.count <= max(_FEW_ROWS, base.rows) or not has_row_ids(session, table):
        return None
    try:
        found = last_rows(session, table, base.columns, base.rows - len(delta.deleted), delta.count, guess)
    except memory.NoMemory:
        return None
    if found is not None:
        delta.appended = found[0]
    return found and found[1]
