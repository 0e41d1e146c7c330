"""What a script takes and gives, found without running it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from einquery_server.database.analysis import policy, writes
from einquery_server.database.analysis.parameter_types import parameter_fields, plan_of
from einquery_server.database.session import Session
from einquery_server.database.sql.statements import Statement
from einquery_server.errors import RequestError


class Signature(NamedTuple):
    returns_rows: bool
    schema: pa.Schema | None  # of those rows, if it can be known beforehand
    parameters: pa.Schema


def signature(session: Session, statements: Sequence[Statement]) -> Signature:
    returns_rows = any(
        writes.returns_rows(session, each) and each.verb not in ("checkpoint", "force") for each in statements
    )
    with session.snapshot():
        plain_query = len(statements) == 1 and statements[0].is_select and not statements[0].parameters
        schema = _result_schema(session, statements[0]) if plain_query else None
        return Signature(returns_rows, schema, _parameters(session, statements))


def outlasts_request(statements: Sequence[Statement]) -> bool:
    """Whether a script leaves something that only a session keeps: an open transaction, or a name of its own."""
    verbs = [statement.verb for statement in statements if statement.verb in writes.TRANSACTION_VERBS]
    if verbs and verbs[-1] in writes.BEGIN_VERBS:
        return True
    return any(
        each.verb == "set" or each.wrapper == "prepare" or (each.definition is not None and each.definition.temporary)
        for each in statements
        if not _serves_pivot(each)
    )


def _serves_pivot(statement: Statement) -> bool:
    """DuckDB splits a PIVOT in two, and the first part makes a temporary type of the column's values."""
    return statement.definition is not None and statement.definition.spelling.startswith("__pivot_enum")


def _result_schema(session: Session, statement: Statement) -> pa.Schema | None:
    """In a user's transaction, which any error would end, a statement that does not bind only has no schema."""
    try:
        reach = policy.check(session, statement, None)
    except RequestError:
        if session.in_user_transaction:
            return None
        raise
    if writes.advances_sequence(reach) or "einsum" in statement.mentions.calls:
        return None
    if (session.in_user_transaction or "grad" in statement.mentions.calls) and plan_of(session, statement.text) is None:
        return None
    relation = session.cursor.sql(statement.text)
    schema = relation.limit(0).to_arrow_table().schema
    return pa.schema([field.with_name(name) for field, name in zip(schema, relation.columns, strict=True)])


def _parameters(session: Session, statements: Sequence[Statement]) -> pa.Schema:
    """In the order in which `parameters.deal` takes a list of values."""
    fields: dict[str, pa.Field] = {}
    for statement in (each for each in statements if each.parameters):
        earlier = len(fields) if statement.anonymous_parameters else 0
        for name, field in parameter_fields(session, statement).items():
            fields.setdefault(f"${earlier + int(name)}" if name.isdecimal() else name, field)
    names = sorted(fields, key=lambda name: int(name[1:]) if name[0] == "$" else 0)
    return pa.schema([fields[name].with_name(name) for name in names])
