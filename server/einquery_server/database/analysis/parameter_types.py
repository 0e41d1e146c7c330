"""The types of a statement's parameters, for drivers that must know them before they can send a value.

DuckDB's binder types a parameter that is cast, compared or stored. It leaves one that is a function's argument, as in
`balance - ?`, to the value; then the type is the first of a few candidates with which the statement binds.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import pyarrow as pa

from einquery_server.database.analysis import policy
from einquery_server.database.attached import as_tables
from einquery_server.database.session import Session
from einquery_server.database.sql.names import fold
from einquery_server.database.sql.statements import Statement
from einquery_server.database.sql.tokens import Tokens
from einquery_server.errors import RequestError

ANY_NUMBER = {b"einquery:number": b"any"}  # the metadata of a float64 field that stands for a number of any type

_MOST_PROBED = 64  # parameters; each takes a few bindings of the statement
_UNKNOWN = pa.field("", pa.null())
_CANDIDATES = {
    "VARCHAR": _UNKNOWN,  # what takes text may well take anything
    "DOUBLE": pa.field("", pa.float64(), metadata=ANY_NUMBER),
    "INTEGER": pa.field("", pa.int64()),
    "TIMESTAMP": pa.field("", pa.timestamp("us")),
    "DOUBLE[]": pa.field("", pa.list_(pa.float64())),
}
_ARROW_TYPES = {
    "BOOLEAN": pa.bool_(),
    "TINYINT": pa.int8(),
    "SMALLINT": pa.int16(),
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "HUGEINT": pa.decimal128(38, 0),
    "UTINYINT": pa.uint8(),
    "USMALLINT": pa.uint16(),
    "UINTEGER": pa.uint32(),
    "UBIGINT": pa.uint64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
    "VARCHAR": pa.string(),
    "ENUM": pa.string(),
    "UUID": pa.string(),
    "BLOB": pa.binary(),
    "DATE": pa.date32(),
    "TIME": pa.time64("us"),
    "TIME_NS": pa.time64("ns"),
    "TIMESTAMP_S": pa.timestamp("s"),
    "TIMESTAMP_MS": pa.timestamp("ms"),
    "TIMESTAMP": pa.timestamp("us"),
    "TIMESTAMP_NS": pa.timestamp("ns"),
    "TIMESTAMP WITH TIME ZONE": pa.timestamp("us", "UTC"),
    "INTERVAL": pa.month_day_nano_interval(),
}


class Placeholders:
    """A statement's text, cut at its parameters."""

    def __init__(self, text: str) -> None:
        tokens = Tokens(text)
        self.names: list[str] = []  # of each place in turn; a `?` has its number
        self.casts: dict[str, str] = {}  # the type that the text casts a parameter to
        self._between: list[str] = []
        start = anonymous = 0
        for at, token in enumerate(tokens.items):
            if token.mark not in ("?", "$"):
                continue
            anonymous += (bare := tokens.is_anonymous_parameter(at))
            self.names.append(str(anonymous) if bare else fold(tokens[at + 1].text))
            self._between.append(tokens.source(start, at))
            start = at + (1 if bare else 2)
            if cast := _cast_after(tokens, at, start):
                self.casts.setdefault(self.names[-1], cast)
        self._between.append(tokens.source(start, len(tokens)))

    def fill(self, given: Mapping[str, str]) -> str:
        """The text with this SQL for some parameters, and NULL for the others."""
        values = [*(f" {given.get(name, 'NULL')} " for name in self.names), ""]
        return "".join(text + value for text, value in zip(self._between, values, strict=True))


def parameter_fields(session: Session, statement: Statement) -> dict[str, pa.Field]:
    """A field for each parameter, by its folded name or number. The null type stands for one that is not known."""
    places = Placeholders(statement.text)
    found = dict.fromkeys(places.names, _UNKNOWN)
    if _may_bind(session, statement, places):
        if (bound := _bound_fields(session, statement.text)) is not None:
            return found | bound
        if len(found) <= _MOST_PROBED and plan_of(session, places.fill({})) is not None:
            return {name: _probe(session, places, name) for name in found}
    for name, cast in places.casts.items():  # it may need a table that an earlier statement makes, or einsum()
        found[name] = (_bound_fields(session, f"SELECT $1::{cast}") or {}).get("1", _UNKNOWN)
    return found


def plan_of(session: Session, sql: str) -> str | None:
    """The bound plan as JSON, or None. Unlike any other way to bind, a failure leaves the transaction usable."""
    with as_tables(session.cursor):
        query = "SELECT system.main.json_serialize_plan(?, optimize := false)"
        ((plan,),) = session.cursor.execute(query, [sql]).fetchall()
    return plan if plan.startswith('{"error":false') else None


def _may_bind(session: Session, statement: Statement, places: Placeholders) -> bool:
    """Binding opens the files that a statement names, so the policy must allow it first."""
    if statement.mentions.arguments or statement.wrapper:
        return False
    try:
        for each in session.database.parser.parse(session.cursor, places.fill({})):
            policy.check(session, each, None)
    except RequestError:
        session.context.check()
        return False
    return True


def _probe(session: Session, places: Placeholders, name: str) -> pa.Field:
    if bound := _bound_fields(session, places.fill({name: "$1"})):
        return bound["1"]
    for kind, field in _CANDIDATES.items():
        if plan_of(session, places.fill({name: f"$1::{kind}"})) is not None:
            return field
    return _UNKNOWN


def _bound_fields(session: Session, sql: str) -> dict[str, pa.Field] | None:
    fields: dict[str, pa.Field] = {}

    def note(node: dict[str, Any]) -> dict[str, Any]:
        if node.get("expression_class") == "BOUND_PARAMETER":
            fields.setdefault(fold(node["identifier"]), pa.field("", _arrow_type(node["return_type"])))
        return node

    try:
        json.loads(plan_of(session, sql) or "", object_hook=note)
    except (ValueError, RecursionError):  # no plan, or one that holds a bare NAN
        return None
    return fields


def _arrow_type(kind: dict[str, Any]) -> pa.DataType:
    details = kind["type_info"]
    if kind["id"] == "DECIMAL":
        return pa.decimal128(details["width"], details["scale"])
    if kind["id"] in ("LIST", "ARRAY"):
        return pa.list_(_arrow_type(details["child_type"]))
    return _ARROW_TYPES.get(kind["id"], pa.null())


def _cast_after(tokens: Tokens, start: int, stop: int) -> str:
    """The type in `?::TYPE` or `CAST(? AS TYPE)`, around the parameter that has these tokens."""
    if not (tokens.match(stop, "::") or (tokens.match(start - 2, "cast", "(") and tokens.match(stop, "as"))):
        return ""
    end = stop + 2
    while tokens[end].mark in ("(", "["):
        end = tokens.after_brackets(end)
    return tokens.source(stop + 1, end) + "\n"
