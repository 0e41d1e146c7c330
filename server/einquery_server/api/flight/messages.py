"""The protobuf messages of Flight SQL, declared here because pyarrow does not ship them."""

from __future__ import annotations

from typing import Any

from google.protobuf import any_pb2, descriptor_pb2, descriptor_pool, message, message_factory

from einquery_server.errors import RequestError

PACKAGE = "arrow.flight.protocol.sql"
_TYPE_URL = f"type.googleapis.com/{PACKAGE}."
_TABLE = ("string catalog", "string db_schema", "string table")

# Each message's fields, numbered from 1. Enums are read as their numbers.
_MESSAGES: dict[str, tuple[str, ...]] = {
    "CommandGetSqlInfo": ("repeated uint32 info",),
    "CommandGetCatalogs": (),
    "CommandGetDbSchemas": ("string catalog", "string db_schema_filter_pattern"),
    "CommandGetTables": (
        "string catalog",
        "string db_schema_filter_pattern",
        "string table_name_filter_pattern",
        "repeated string table_types",
        "bool include_schema",
    ),
    "CommandGetTableTypes": (),
    "CommandGetPrimaryKeys": _TABLE,
    "CommandGetImportedKeys": _TABLE,
    "CommandGetExportedKeys": _TABLE,
    "CommandGetCrossReference": tuple(field.replace(" ", f" {side}_") for side in ("pk", "fk") for field in _TABLE),
    "CommandStatementQuery": ("string query", "bytes transaction_id"),
    "CommandStatementUpdate": ("string query", "bytes transaction_id"),
    "CommandPreparedStatementQuery": ("bytes prepared_statement_handle",),
    "CommandPreparedStatementUpdate": ("bytes prepared_statement_handle",),
    "TableDefinitionOptions": ("int32 if_not_exist", "int32 if_exists"),
    "CommandStatementIngest": (
        "TableDefinitionOptions table_definition_options",
        "string table",
        "string schema",
        "string catalog",
        "bool temporary",
        "bytes transaction_id",
    ),
    "ActionCreatePreparedStatementRequest": ("string query", "bytes transaction_id"),
    "ActionCreatePreparedStatementResult": (
        "bytes prepared_statement_handle",
        "bytes dataset_schema",
        "bytes parameter_schema",
    ),
    "DoPutUpdateResult": ("int64 record_count",),
    "DoPutPreparedStatementResult": ("bytes prepared_statement_handle",),
    "ActionBeginTransactionResult": ("bytes transaction_id",),
    "ActionEndTransactionRequest": ("bytes transaction_id", "int32 action"),
    # Those of sessions belong to Flight itself, and are not wrapped. A map is a repeated pair of a key and a value.
    "SessionOptionValue": ("string string_value", "bool bool_value", "sfixed64 int64_value", "double double_value"),
    "SessionOption": ("string key", "SessionOptionValue value"),
    "SetSessionOptionsRequest": ("repeated SessionOption session_options",),
    "GetSessionOptionsResult": ("repeated SessionOption session_options",),
    "SessionOptionError": ("int32 value",),
    "NamedSessionOptionError": ("string key", "SessionOptionError value"),
    "SetSessionOptionsResult": ("repeated NamedSessionOptionError errors",),
    "CloseSessionResult": ("int32 status",),
}


def _declare() -> dict[str, Any]:
    kinds = descriptor_pb2.FieldDescriptorProto
    file = descriptor_pb2.FileDescriptorProto(name="flight_sql.proto", package=PACKAGE, syntax="proto2")
    for name, fields in _MESSAGES.items():
        declared = file.message_type.add(name=name)
        for number, field in enumerate(fields, 1):
            *repeated, kind, field_name = field.split()
            label = kinds.LABEL_REPEATED if repeated else kinds.LABEL_OPTIONAL
            added = declared.field.add(name=field_name, number=number, label=label)
            if kind in _MESSAGES:
                added.type, added.type_name = kinds.TYPE_MESSAGE, f".{PACKAGE}.{kind}"
            else:
                added.type = getattr(kinds, f"TYPE_{kind.upper()}")
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return {n: message_factory.GetMessageClass(pool.FindMessageTypeByName(f"{PACKAGE}.{n}")) for n in _MESSAGES}


_CLASSES = _declare()


def is_flight_sql(data: bytes) -> bool:
    """Whether these bytes are a wrapped Flight SQL message, rather than plain SQL."""
    return data[:1] == b"\n" and data[2:].startswith(_TYPE_URL.encode())


def unpack(data: bytes) -> tuple[str, Any]:
    """The name of the message that an Any wraps, and that message."""
    wrapper = _parsed(any_pb2.Any, data)
    name = wrapper.type_url.removeprefix(_TYPE_URL)
    if name not in _CLASSES:
        raise unsupported(name[:100])
    return name, decode(name, wrapper.value)


def decode(name: str, data: bytes) -> Any:
    found = _parsed(_CLASSES[name], data)
    for field, value in found.ListFields():
        if field.type == field.TYPE_STRING and isinstance(value, bytes):
            raise RequestError("invalid_request", f"{field.name} is not UTF-8")
    return found


def _parsed(kind: Any, data: bytes) -> Any:
    try:
        return kind.FromString(data)
    except message.DecodeError as error:
        raise RequestError("invalid_request", f"the command is not a Flight SQL message: {error}") from None


def encode(name: str, **fields: Any) -> bytes:
    return bytes(_CLASSES[name](**fields).SerializeToString())


def pack(name: str, **fields: Any) -> bytes:
    return any_pb2.Any(type_url=_TYPE_URL + name, value=encode(name, **fields)).SerializeToString()


def unsupported(what: str) -> RequestError:
    return RequestError("unsupported", f"{what} is not supported over Flight SQL")
