"""Values as text, spelled as DuckDB spells them, and CSV."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from einquery.plain import plain

if TYPE_CHECKING:
    import duckdb

_TEXT = pa.large_string()
_FORMULA = r"^([\t\r\n]|\s*[=+\-@\x{FF1D}\x{FF0B}\x{FF0D}\x{FF20}])"  # the last four are the full-width forms


def is_text(kind: pa.DataType) -> bool:
    return pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)


def is_numeric(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind)


def as_text(column: pa.Array) -> pa.Array:
    """Each value as `CAST(value AS VARCHAR)` gives it. NULL stays NULL."""
    kind = column.type
    whole = pa.types.is_integer(kind) or (pa.types.is_decimal(kind) and not kind.scale)
    if whole or is_text(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind):
        return column.cast(_TEXT)
    import duckdb

    for retry in (True, False):
        try:
            return _cast_in_duckdb(column)
        except duckdb.Error as error:
            # An internal error, as from the least HUGEINT inside a list, spoils the instance for every thread.
            _scratch.cache_clear()
            if not (retry and isinstance(error, duckdb.FatalException)):
                break
    return pa.array([None if value is None else str(value) for value in column.to_pylist()], _TEXT)


def _cast_in_duckdb(column: pa.Array) -> pa.Array:
    readable = plain(column) if pa.types.is_nested(column.type) and _holds_dictionary(column.type) else column
    with _scratch().cursor() as cursor:
        zone = getattr(column.type, "tz", None)
        if zone or pa.types.is_nested(column.type):
            cursor.execute("SET TimeZone = '{}'".format((zone or "UTC").replace("'", "''")))
        texts = cursor.from_arrow(pa.table({"c": readable})).project("CAST(c AS VARCHAR)").to_arrow_table()
    return texts.column(0).cast(_TEXT).combine_chunks()


def _holds_dictionary(kind: pa.DataType) -> bool:
    return pa.types.is_dictionary(kind) or any(_holds_dictionary(kind.field(at).type) for at in range(kind.num_fields))


def sql_type(kind: pa.DataType) -> str:
    with _scratch().cursor() as cursor:
        return str(cursor.from_arrow(pa.table({"c": pa.nulls(0, kind)})).types[0])


@functools.cache
def _scratch() -> duckdb.DuckDBPyConnection:
    import duckdb

    return duckdb.connect(config={"enable_external_access": False, "threads": 1})


def csv_chunks(
    schema: pa.Schema, batches: Iterable[pa.RecordBatch], spreadsheet_safe: bool = False
) -> Iterator[memoryview]:
    """UTF-8 CSV with a header. NULL is an empty field, and the empty string is `""`.

    With `spreadsheet_safe`, text that a spreadsheet would run as a formula gets an apostrophe in front.
    """
    if not schema.names:
        return
    yield _lines([pa.array([name]) for name in schema.names], spreadsheet_safe)
    for batch in batches:
        if batch.num_rows:
            yield _lines(batch.columns, spreadsheet_safe)


def _lines(columns: list[pa.Array], spreadsheet_safe: bool) -> memoryview:
    fields = [_field(column, spreadsheet_safe) for column in columns]
    lines = _join(_join(*fields, between=","), "\n")
    offsets = np.frombuffer(lines.buffers()[1], np.int64, len(lines) + 1, 8 * lines.offset)
    return memoryview(lines.buffers()[2]).cast("B")[offsets[0] : offsets[-1]]


def _field(column: pa.Array, spreadsheet_safe: bool) -> pa.Array:
    text = as_text(column)
    if not is_numeric(column.type):
        special = r'[,"\r\n]|^$'
        if spreadsheet_safe:
            text = pc.replace_substring_regex(text, _FORMULA, r"'\1", max_replacements=-1)
            text = pc.replace_substring_regex(text, r"([;\t])(\s*[=+\-@])", r"\1'\2")  # where ; or tab splits cells
            special += r"|[;\t]"
        quoted = _join('"', pc.replace_substring(text, '"', '""'), '"')
        text = pc.if_else(pc.match_substring_regex(text, special), quoted, text)
    return text.fill_null("")


def _join(*parts: pa.Array | str, between: str = "") -> pa.Array:
    return pc.binary_join_element_wise(*(pa.scalar(p, _TEXT) if isinstance(p, str) else p for p in (*parts, between)))
