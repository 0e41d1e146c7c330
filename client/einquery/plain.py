"""Arrow arrays in the plain forms that DuckDB reads correctly.

DuckDB misreads or fails on dictionaries and runs inside other types, on most unions, and on some values at the edges
of their types. Some of those failures are internal errors, which end a database's service. So every array is rebuilt
from a short list of types, and a value that SQL cannot hold is refused here, with its cause.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import types

from einquery import names
from einquery.errors import Error
from einquery.sizes import own_buffer

_MAX_DIGITS = 38
_MAX_ARRAY_SIZE = 100_000  # of an ARRAY type in SQL
_INFINITY = 2**63 - 1  # as DuckDB writes an infinite timestamp
_MICROSECONDS = {"s": 10**6, "ms": 10**3}
_DAY_MS = 86_400_000
_CASTS = {pa.float16(): pa.float32(), pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_DUCKDB_TYPES = {  # those that DuckDB sends as opaque, with their storage
    "hugeint": pa.binary(16),
    "uhugeint": pa.binary(16),
    "time_tz": pa.binary(8),
    "bit": pa.binary(),
    "bignum": pa.binary(),
}


def plain_schema(schema: pa.Schema) -> pa.Schema:
    """That of the batches from `plain_batch`."""
    fields = [_field(field, field.name, plain_column(field.name, _empty(field.type)).type) for field in schema]
    return pa.schema(fields, schema.metadata)


def plain_batch(batch: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """`schema` is the plain schema. A batch of plain numbers and text is not copied."""
    return pa.RecordBatch.from_arrays(list(map(plain_column, schema.names, batch.columns)), schema=schema)


def plain_column(name: str, array: pa.Array) -> pa.Array:
    try:
        return plain(array)
    except (ValueError, pa.ArrowNotImplementedError) as error:
        raise Error(f"cannot store the column {name!r}: {error}", "invalid_upload") from None


def plain(array: pa.Array) -> pa.Array:
    """The same values. Raises ValueError for one that SQL cannot hold."""
    kind = array.type
    if isinstance(kind, pa.BaseExtensionType):
        return array if _is_known_extension(kind) else plain(array.storage)
    if types.is_dictionary(kind):
        return _take(array.dictionary, array.indices)
    if types.is_run_end_encoded(kind):
        places = np.arange(array.offset, array.offset + len(array))
        return _take(array.values, pa.array(np.searchsorted(array.run_ends.to_numpy(), places, "right")))
    if types.is_union(kind):
        return _union(array)
    if types.is_struct(kind):
        # Not `flatten`, which aborts the process on a union or on runs.
        members = [_where(array.field(at), array) for at in range(kind.num_fields)]
        kind = pa.struct(_members(kind, members))
        return pa.Array.from_buffers(kind, len(array), [_validity(array)], children=members)
    if types.is_nested(kind):
        return _list(array)
    if types.is_decimal(kind):
        return _decimal(array)
    if str(kind) == "day_time_interval":  # pyarrow has no name for this type, and DuckDB takes it for a count of days
        days, milliseconds = own_buffer(array, 1, "(2,)i4")[: len(array)].astype(np.int64).T
        parts = pa.py_buffer(np.stack([days << 32, milliseconds * 10**6], axis=1))  # no months, then days; nanoseconds
        return pa.Array.from_buffers(pa.month_day_nano_interval(), len(array), [_validity(array), parts])
    if types.is_temporal(kind):
        _check_times(array)
    return array.cast(_CASTS[kind]) if kind in _CASTS else array


def _is_known_extension(kind: pa.BaseExtensionType) -> bool:
    if isinstance(kind, pa.OpaqueType):
        return bool(kind.vendor_name == "DuckDB" and _DUCKDB_TYPES.get(kind.type_name) == kind.storage_type)
    if kind.extension_name == "geoarrow.wkb":
        return kind.storage_type in (pa.binary(), pa.large_binary())
    return kind.extension_name in ("arrow.uuid", "arrow.json", "arrow.bool8")


def _field(old: pa.Field, name: str, kind: pa.DataType) -> pa.Field:
    """An extension type that Arrow does not know is a field's metadata, which DuckDB would act on."""
    extension = (old.metadata or {}).get(b"ARROW:extension:name")
    is_geometry = extension == b"geoarrow.wkb" and kind in (pa.binary(), pa.large_binary())
    return pa.field(name, kind, metadata=old.metadata if is_geometry else None)


def _members(kind: pa.DataType, arrays: list[pa.Array]) -> list[pa.Field]:
    if any("\0" in field.name for field in kind):
        raise ValueError("the name of one of its fields holds a NUL character")
    named = names.distinct([field.name or f"element{at}" for at, field in enumerate(kind, 1)])
    return [_field(field, name, array.type) for field, name, array in zip(kind, named, arrays, strict=True)]


def _empty(kind: pa.DataType) -> pa.Array:
    """`pa.nulls` fails on some nestings."""
    if isinstance(kind, pa.BaseExtensionType):
        return pa.ExtensionArray.from_storage(kind, _empty(kind.storage_type))
    if types.is_dictionary(kind):
        return pa.DictionaryArray.from_arrays(_empty(kind.index_type), _empty(kind.value_type), ordered=kind.ordered)
    buffers = [None, *[pa.py_buffer(bytes(8))] * (kind.num_buffers - 1)]
    children = [_empty(kind.field(at).type) for at in range(kind.num_fields)]
    try:
        return pa.Array.from_buffers(kind, 0, buffers, children=children)
    except KeyError:
        raise Error(f"pyarrow {pa.__version__} has no arrays of {kind}; upgrade it", "invalid_upload") from None


def _validity(array: pa.Array) -> pa.Buffer | None:
    return array.is_valid().buffers()[1] if array.null_count else None


def _where(values: pa.Array, parent: pa.Array, each: int = 1) -> pa.Array:
    """The values made plain, and NULL under a NULL parent, where Arrow allows anything. A parent has `each` of them."""
    if not parent.null_count:
        return plain(values)
    hidden = np.repeat(parent.is_null().to_numpy(zero_copy_only=False), each)
    return _take(values, pa.array(np.arange(len(values)), mask=hidden))


def _take(values: pa.Array, indices: pa.Array) -> pa.Array:
    """The values at these indices, made plain. No other value is decoded."""
    try:
        return plain(values.take(indices))
    except pa.ArrowNotImplementedError:  # Arrow takes from nothing that holds runs or string views
        used = np.unique(indices.drop_null().to_numpy())
        spans = np.split(used, np.flatnonzero(np.diff(used) > 1) + 1)
        decoded = pa.concat_arrays([plain(values.slice(int(s[0]) if len(s) else 0, len(s))) for s in spans])
        return decoded.take(pc.index_in(indices, pa.array(used)))


def _list(array: pa.Array) -> pa.Array:
    kind = array.type
    if types.is_fixed_size_list(kind) and 0 < (size := kind.list_size) <= _MAX_ARRAY_SIZE:
        items = _where(array.values.slice(array.offset * size, len(array) * size), array, size)
        kind = pa.list_(_field(kind.value_field, "item", items.type), size)
        return pa.Array.from_buffers(kind, len(array), [_validity(array)], children=[items])
    starts, lengths = _spans(array)
    offsets = np.concatenate([[0], lengths.cumsum()])
    shifts = (starts - offsets[:-1])[lengths > 0]
    if (shifts == shifts[:1]).all():  # the items lie end to end
        items = plain(array.values.slice(int(shifts[:1].sum()), int(offsets[-1])))
    else:
        items = _take(array.values, pa.array(np.repeat(shifts, lengths[lengths > 0]) + np.arange(offsets[-1])))
    if types.is_map(kind):
        kind = pa.map_(items.type[0].with_name("key").with_nullable(False), items.type[1].with_name("value"))
        items = pa.StructArray.from_arrays([items.field(0), items.field(1)], fields=list(kind.field(0).type))
        offsets = offsets.astype(np.int32)
    else:
        kind = pa.large_list(_field(kind.value_field, "item", items.type))
    return pa.Array.from_buffers(kind, len(array), [_validity(array), pa.py_buffer(offsets)], children=[items])


def _spans(lists: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """Where each list starts among the values, and its length, which for NULL is 0."""
    kind, size = lists.type, len(lists)
    if types.is_fixed_size_list(kind) or not size:
        lengths = np.full(size, getattr(kind, "list_size", 0))
        starts = (lists.offset + np.arange(size)) * lengths
    else:
        starts = lists.offsets.to_numpy()
        lengths = lists.sizes.to_numpy() if hasattr(lists, "sizes") else np.diff(starts)
    return starts[:size].astype(np.int64), lengths.astype(np.int64) * lists.is_valid().to_numpy(zero_copy_only=False)


def _union(array: pa.Array) -> pa.Array:
    """A sparse union whose members are numbered from 0, and are NULL in each other's rows."""
    kind, size = array.type, len(array)
    if not kind.num_fields:
        raise ValueError("it has a union with no members")
    codes, tags, members = own_buffer(array, 1, "i1")[:size], np.zeros(size, np.int8), []
    places = own_buffer(array, 2, "i4")[:size] if kind.mode == "dense" else np.arange(size)
    for at, code in enumerate(kind.type_codes):
        tags[codes == code] = at
        members.append(_take(array.field(at), pa.array(places, mask=codes != code)))
    kind = pa.sparse_union(_members(kind, members))
    return pa.Array.from_buffers(kind, size, [None, pa.py_buffer(tags)], children=members)


def _decimal(array: pa.Array) -> pa.Array:
    """SQL's have up to 38 digits, and a scale from 0 to that number. A wider type is stored if its values fit."""
    kind = array.type
    scale = max(kind.scale, 0)
    digits = min(max(kind.precision - min(kind.scale, 0), scale), _MAX_DIGITS)
    if not -_MAX_DIGITS <= kind.scale <= _MAX_DIGITS:
        raise ValueError(f"it is {kind}, and SQL's decimals have up to {_MAX_DIGITS} digits")
    try:
        return array.cast(pa.decimal128(digits, scale))
    except pa.ArrowInvalid:
        raise ValueError(f"it has a {kind} of more than the {_MAX_DIGITS} digits that SQL's decimals have") from None


def _check_times(array: pa.Array) -> None:
    kind = array.type
    unit = "day" if types.is_date64(kind) else getattr(kind, "unit", None)
    finer = kind == pa.month_day_nano_interval() or (types.is_duration(kind) and unit == "ns")
    if not finer and (types.is_time(kind) or unit not in (*_MICROSECONDS, "day")):
        return
    counts = own_buffer(array, 1, "(2,)i8")[:, 1] if unit is None else own_buffer(array, 1, "i8")
    counts = counts[: len(array)][array.is_valid().to_numpy(zero_copy_only=False)]
    if finer:
        if (counts % 1000).any():
            raise ValueError("SQL's intervals are whole microseconds, and it has finer ones; round them first")
        return
    most = (2**31 - 1) * _DAY_MS if unit == "day" else _INFINITY // _MICROSECONDS[str(unit)]
    beyond = (counts > most) | (counts < -most)
    if types.is_timestamp(kind) and kind.tz is None:
        beyond &= np.abs(counts) != _INFINITY
    if beyond.any():
        raise ValueError(f"it has the {kind} {counts[beyond][0]:,}, which is beyond the range of SQL's type")
