"""The Arrow types that the JDBC driver reads and writes without changing a value."""

from __future__ import annotations

import pyarrow as pa

from einquery_server.database.analysis.parameter_types import ANY_NUMBER

_DOUBLE_DIGITS = 15  # any decimal of this many survives a trip through a double
_SIGNED = {pa.uint8(): pa.int16(), pa.uint16(): pa.int32(), pa.uint32(): pa.int64(), pa.uint64(): pa.decimal128(20, 0)}


def result_schema(schema: pa.Schema) -> pa.Schema:
    """The driver reads a dictionary's indices in place of its values, and an unsigned number as a signed one."""
    return pa.schema(map(_readable_field, schema), schema.metadata)


def parameter_schema(schema: pa.Schema) -> pa.Schema:
    return pa.schema(map(_writable_field, schema))


def _readable_field(field: pa.Field) -> pa.Field:
    return field.with_type(_readable(field.type))


def _readable(kind: pa.DataType) -> pa.DataType:
    if pa.types.is_dictionary(kind):
        return _readable(kind.value_type)
    if pa.types.is_map(kind):
        return pa.map_(_readable_field(kind.key_field), _readable_field(kind.item_field))
    if pa.types.is_list(kind):
        return pa.list_(_readable_field(kind.value_field))
    if pa.types.is_fixed_size_list(kind):
        return pa.list_(_readable_field(kind.value_field), kind.list_size)
    if pa.types.is_struct(kind):
        return pa.struct(map(_readable_field, kind))
    return _SIGNED.get(kind, kind)


def _writable_field(field: pa.Field) -> pa.Field:
    """The driver refuses a BigDecimal whose scale is not the field's, but takes any number for a double."""
    if pa.types.is_decimal(field.type) and field.type.precision <= _DOUBLE_DIGITS:
        return pa.field(field.name, pa.float64(), metadata=ANY_NUMBER)
    return field.with_type(_writable(field.type))


def _writable(kind: pa.DataType) -> pa.DataType:
    """The driver drops the high bits of an integer, and writes milliseconds whatever the unit."""
    if pa.types.is_integer(kind) or kind == pa.decimal128(38, 0):
        return pa.int64()
    if pa.types.is_timestamp(kind):
        return pa.timestamp("ms")
    if pa.types.is_time(kind):
        return pa.time32("ms")
    if pa.types.is_list(kind):
        return pa.list_(_writable(kind.value_type))
    return pa.string() if pa.types.is_null(kind) or pa.types.is_interval(kind) else kind
