"""Uploads: Arrow rows or a dense array, into a table, inside the session's transaction."""

from __future__ import annotations

import contextlib
import dataclasses
import json
from collections.abc import Callable, Iterator
from typing import Any

import duckdb
import pyarrow as pa
import pyarrow.compute as pc

import einquery
from einquery import names, sizes
from einquery.dense import Cells, Dense, Labels
from einquery.origins import calendars_of
from einquery.plain import plain_batch, plain_column, plain_schema
from einquery_server import memory
from einquery_server.database.analysis import read_only
from einquery_server.database.analysis.definitions import defining_table
from einquery_server.database.analysis.edits import appending
from einquery_server.database.analysis.policy import check_table
from einquery_server.database.analysis.writes import wrote_rows
from einquery_server.database.catalog.meta import TableMeta
from einquery_server.database.ingest.categories import Categories
from einquery_server.database.lookup import check_name
from einquery_server.database.session import Session
from einquery_server.database.sql.names import TableName, fold, literal, quote
from einquery_server.database.sql.statements import Definition
from einquery_server.database.temporaries import DeferredRows
from einquery_server.errors import RequestError
from einquery_server.requests import Mode

ATTRS_KEY = b"einquery:attrs"
POSITIONAL_KEY = b"einquery:positional"

_SOURCE = "_einquery_upload"
_INTEGERS = {sign + kind for sign in ("", "u") for kind in ("tinyint", "smallint", "integer", "bigint", "hugeint")}
_ROW_GROUP = 122_880  # DuckDB writes whole row groups in parallel, and must merge partial ones
_CHUNK_BYTES = 96 << 20
_UNRESERVED_BYTES = 1 << 20
_ARRAY_OVERHEAD_BYTES = 512

Defer = Callable[[TableName, Dense], DeferredRows | None]
"""Keeps an array as a temporary table's tensor, if it can."""


def store(
    session: Session,
    table: TableName,
    data: Dense | pa.RecordBatchReader,
    mode: Mode,
    dims: list[str] | None,
    defer: Defer | None = None,
) -> int:
    """Returns the number of rows stored."""
    try:
        return _store(session, table, data, mode, dims, defer)
    except einquery.Error as error:
        raise RequestError(error.code, error.message) from None


def insert_rows(session: Session, table: TableName, data: Dense) -> None:
    """Into a table that has just these columns. Nothing notes it as a write."""
    _load(session, f"INSERT INTO {table.sql}", _dense_rows(data, plain_schema(data.schema), Categories()))


def _store(
    session: Session,
    table: TableName,
    given: Dense | pa.RecordBatchReader,
    mode: Mode,
    dims: list[str] | None,
    defer: Defer | None,
) -> int:
    data = _named(given)
    renamed = {old: new for old, new in zip(given.schema.names, data.schema.names, strict=True) if old != new}
    dims = dims and [dim if dim in data.schema.names else renamed.get(dim, dim) for dim in dims]
    meta = _describe(data, dims)
    existing = session.entry((table.catalog, table.schema, table.name))
    if mode != "create" and session.attachment(table):
        raise read_only.refusal(table)
    if existing is not None and (mode == "create" or existing.is_view):
        kind = "attached" if session.attachment(table) else "a view"
        advice = f"it is {kind}, which an upload cannot change" if existing.is_view else "use mode replace or append"
        raise RequestError("already_exists", f"the table {str(table)!r} already exists: {advice}", 409)
    if mode == "append":
        if existing is None:
            raise RequestError("not_found", f"there is no table {str(table)!r} to append to", 404)
        with appending(session, table):
            return _append(session, table, data, meta, dims, renamed)
    categories = Categories()
    deferred = defer(table, data) if defer and table.temporary and isinstance(data, Dense) else None
    chunks = _chunks(session, _reader(data.schema.empty_table()) if deferred else data, meta, categories)
    name = tuple(map(fold, (table.catalog, table.schema, table.name)))
    with defining_table(
        session, "create", Definition("table", name, table.name, replace=True), from_query=True, keep_meta=True
    ):
        chunk = next(chunks)
        casts = [f"{quote(column)}::{kind} AS {quote(column)}" for column, kind in categories.changed_types()]
        select = f"* REPLACE ({', '.join(casts)})" if casts else "*"
        count = _load(session, f"CREATE OR REPLACE {'TEMP ' * table.temporary}TABLE {table.sql} AS", chunk, select)
        for chunk in chunks:
            for column, kind in categories.changed_types():
                session.cursor.execute(f"ALTER TABLE {table.sql} ALTER {quote(column)} TYPE {kind}")
            count += _load(session, f"INSERT INTO {table.sql}", chunk)
    session.set_meta(table, meta)
    if deferred:
        session.temporaries.defer(deferred)
        return deferred.count
    if isinstance(data, Dense) and not table.temporary:
        session.changes.stored[table.key] = data
    return count


def _append(
    session: Session,
    table: TableName,
    data: Dense | pa.RecordBatchReader,
    meta: TableMeta,
    dims: list[str] | None,
    renamed: dict[str, str],
) -> int:
    old = session.stored_meta(table)
    if dims is not None and old.dims is not None and {*map(fold, dims)} != {*map(fold, old.dims)}:
        raise RequestError("invalid_upload", f"the table {str(table)!r} has dims {list(old.dims)}, not {dims}")
    _check_calendars(table, old.attrs, meta.attrs)
    targets = check_table(session, table, append=True).targets
    relation = session.cursor.sql(f"FROM {table.sql}")
    for given, name in renamed.items():
        if name not in relation.columns:  # matched without regard to case, t and T could change places
            message = f"the column {given!r} would be appended as {name!r}, which {str(table)!r} does not have"
            raise RequestError("invalid_upload", message)
    select = _checked_casts(relation, table, data.schema)
    chunks = _chunks(session, data, meta, Categories())
    count = sum(_load(session, f"INSERT INTO {table.sql} BY NAME", chunk, select) for chunk in chunks)
    for target in targets:
        wrote_rows(session, target)
    if not session.part("triggers"):
        kept = {name: kind for name, kind in old.element_types.items() if meta.element_types.get(name) == kind}
        session.set_meta(table, TableMeta(old.dims, element_types=kept, attrs=old.attrs))
    return count


def _check_calendars(table: TableName, old: Any, new: Any) -> None:
    """The same count of microseconds is another date in another calendar."""
    stored, given = calendars_of(old), calendars_of(new)
    for name in stored.keys() & given.keys():
        if stored[name] != given[name]:
            message = f"{name!r} of {str(table)!r} is in the {stored[name]} calendar, and the upload's in {given[name]}"
            raise RequestError("invalid_upload", message)


def _checked_casts(relation: duckdb.DuckDBPyRelation, table: TableName, schema: pa.Schema) -> str:
    """A select list that refuses a fraction bound for an integer column, which DuckDB would round."""
    integers = {fold(name) for name, kind in zip(relation.columns, relation.types, strict=True) if kind.id in _INTEGERS}
    items = []
    for field in schema:
        item = name = quote(field.name)
        if fold(field.name) in integers and (pa.types.is_floating(field.type) or pa.types.is_decimal(field.type)):
            message = literal(f"the column {field.name!r} of {str(table)!r} holds integers, and the upload has ")
            item = f"CASE WHEN {name} <> floor({name}) THEN error({message} || {name}) ELSE {name} END AS {name}"
        items.append(item)
    return ", ".join(items)


def _named(data: Dense | pa.RecordBatchReader) -> Dense | pa.RecordBatchReader:
    """With column names that SQL can tell apart."""
    given = data.schema.names
    if not given:
        raise RequestError("invalid_upload", "the upload has no columns")
    named = names.columns(given)
    for name in named:
        check_name(name, "column")
    if named == given:
        return data
    schema = pa.schema(map(pa.Field.with_name, data.schema, named), data.schema.metadata)
    if isinstance(data, Dense):
        return dataclasses.replace(data, schema=schema)
    return pa.RecordBatchReader.from_batches(schema, (pa.record_batch(batch.columns, schema) for batch in data))


def _describe(data: Dense | pa.RecordBatchReader, dims: list[str] | None) -> TableMeta:
    schema = data.schema
    element_types = {field.name: "float16" for field in schema if pa.types.is_float16(field.type)}
    declared = None if dims is None else _spell_dims(dims, schema)
    if isinstance(data, Dense):
        columns = list(zip(schema.names, data.columns, strict=True))
        axes = sorted(((c.axis, name, c) for name, c in columns if isinstance(c, Labels)), key=lambda each: each[0])
        declared = tuple(name for _, name, _ in axes) if declared is None else declared
        positional = {name: len(labels.values) for _, name, labels in axes if labels.positional and name in declared}
        for name, column in columns:
            if isinstance(column, Cells) and column.dtype.name in ("float16", "bfloat16"):
                element_types[name] = column.dtype.name
    else:
        positional = _extents(schema, declared or ())
    return TableMeta(declared, positional, element_types, attrs=_metadata(schema, ATTRS_KEY))


def _extents(schema: pa.Schema, dims: tuple[str, ...]) -> dict[str, int]:
    """Rows can say that a key holds positions. Then an axis keeps its extent even where no row reaches its end."""
    extents = _metadata(schema, POSITIONAL_KEY) or {}
    if not isinstance(extents, dict) or not all(
        name in schema.names and pa.types.is_integer(schema.field(name).type) and type(n) is int and 0 <= n < 1 << 63
        for name, n in extents.items()
    ):
        raise RequestError("invalid_upload", f"{POSITIONAL_KEY.decode()} must map integer columns to their extents")
    return {name: extent for name, extent in extents.items() if name in dims}


def _spell_dims(dims: list[str], schema: pa.Schema) -> tuple[str, ...]:
    columns = {fold(name): name for name in schema.names}
    for dim in dims:
        if fold(dim) not in columns:
            raise RequestError("invalid_upload", f"dims names {dim!r}, but the columns are {schema.names}")
    if len({*map(fold, dims)}) < len(dims):
        raise RequestError("invalid_upload", f"dims names a column twice: {dims}")
    return tuple(columns[fold(dim)] for dim in dims)


def _metadata(schema: pa.Schema, key: bytes) -> Any:
    try:
        return json.loads((schema.metadata or {}).get(key, b"null"))
    except (ValueError, RecursionError) as error:
        raise RequestError("invalid_upload", f"the metadata {key.decode()} is not JSON: {error}") from None


def _chunks(
    session: Session, data: Dense | pa.RecordBatchReader, meta: TableMeta, categories: Categories
) -> Iterator[pa.RecordBatchReader]:
    """The rows in one piece or more, none of which waits on a client: DuckDB's shared threads will read them."""
    schema = plain_schema(data.schema)
    if isinstance(data, Dense):
        yield _dense_rows(data, schema, categories)
        return
    held: list[pa.RecordBatch] = []
    room = _UNRESERVED_BYTES
    size, first, chunk_bytes = 0, True, min(_CHUNK_BYTES, 4 * session.database.batch_bytes)
    for batch in _validated(session, data, meta.positional):
        for name, column in zip(schema.names, batch.columns, strict=True):
            categories.observe(name, column)
        for piece, piece_size in sizes.pieces(batch):
            session.context.check()
            if size + piece_size > room:
                memory.expect(chunk_bytes + 2 * piece_size, "storing the upload")
                room = chunk_bytes + piece_size
            held.append(plain_batch(piece, schema))
            size += piece_size + _ARRAY_OVERHEAD_BYTES * piece.num_columns
            if size >= chunk_bytes:
                rows = pa.Table.from_batches(held, schema)
                whole = rows.num_rows // _ROW_GROUP * _ROW_GROUP or rows.num_rows
                yield _reader(rows.slice(0, whole))
                held = rows.slice(whole).to_batches()
                size, first, room = sum(map(sizes.decoded_bytes, held)), False, 0
                del rows
    if held or first:
        yield _reader(pa.Table.from_batches(held, schema))


def _reader(rows: pa.Table) -> pa.RecordBatchReader:
    """Unlike `to_reader`, it lets go of the rows once they are read."""
    return pa.RecordBatchReader.from_batches(rows.schema, iter(rows.to_batches(_ROW_GROUP)))


def _dense_rows(data: Dense, schema: pa.Schema, categories: Categories) -> pa.RecordBatchReader:
    """Each row repeats its labels, so long ones make for short batches."""
    columns, row_bytes = list(data.columns), 0.0
    for at, (field, column) in enumerate(zip(schema, data.columns, strict=True)):
        if isinstance(column, Labels) and not column.positional:
            categories.observe(field.name, column.values)
            columns[at] = Labels(column.axis, plain_column(field.name, column.values))
            row_bytes += sizes.longest(column.values)
    rows = Dense(schema, data.shape, tuple(columns), data.present)
    count = max(1, min(_ROW_GROUP, int(sizes.PIECE_BYTES // max(row_bytes, 1))))
    return pa.RecordBatchReader.from_batches(schema, rows.batches(count))


def _validated(session: Session, reader: pa.RecordBatchReader, positional: dict[str, int]) -> Iterator[pa.RecordBatch]:
    try:
        for batch in reader:
            session.context.check()
            batch.validate(full=True)
            for dim, extent in positional.items() if batch.num_rows else ():
                least, most = pc.min_max(batch.column(dim)).as_py().values()
                if batch.column(dim).null_count or least < 0 or most >= extent:
                    raise RequestError("invalid_upload", f"{dim!r} has a position that is not from 0 to {extent - 1}")
            yield batch
    except (pa.ArrowException, OSError) as error:
        raise RequestError("invalid_upload", f"the upload is damaged or cut off: {error}") from None


def _load(session: Session, statement: str, rows: pa.RecordBatchReader, select: str = "*") -> int:
    session.context.check()
    # A bare stream is read as it is. A reader would go through a pyarrow scanner, which reads far ahead.
    session.cursor.register(_SOURCE, rows.__arrow_c_stream__())
    try:
        ((count,),) = session.cursor.execute(f"{statement} SELECT {select} FROM temp.main.{_SOURCE}").fetchall()
    finally:
        with contextlib.suppress(duckdb.Error):  # a failed transaction takes no statement, and its rollback drops it
            session.cursor.unregister(_SOURCE)
    return int(count)
