"""What a script takes and gives, found without running it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from einquery_server.database.session import Session
from einquery_server.database.sql import policy, writes
from einquery_server.database.sql.statements import Statement


class Signature(NamedTuple):
    returns_rows: bool
    schema: pa.Schema | None  # of those rows, if it can be known beforehand
    parameters: pa.Schema


def signature(session: Session, statements: Sequence[Statement]) -> Signature:
    anonymous = sum(len(statement.parameters) for statement in statements if statement.anonymous_parameters)
    count = anonymous or len(frozenset().union(*(statement.parameters for statement in statements)))
    parameters = pa.schema([(f"${at + 1}", pa.null()) for at in range(count)])
    returns_rows = any(writes.returns_rows(session, statement) for statement in statements)
    if count or len(statements) != 1 or not statements[0].is_select:
        return Signature(returns_rows, None, parameters)
    (statement,) = statements
    session.begin()
    if writes.advances_sequence(policy.check(session, statement, None)) or "einsum" in statement.mentions.calls:
        return Signature(True, None, parameters)
    relation = session.cursor.sql(statement.text)
    schema = relation.limit(0).to_arrow_table().schema
    fields = [field.with_name(name) for field, name in zip(schema, relation.columns, strict=True)]
    return Signature(True, pa.schema(fields), parameters)
