"""The query inside CREATE TABLE AS or INSERT, cut out so that it can be routed and put back."""

from __future__ import annotations

from dataclasses import dataclass

import duckdb

from einquery_server.database.sql.tokens import Tokens

_STARTS = frozenset({"select", "from", "with", "(", "values", "table"})
_ENDS = [(";",), ("on", "conflict"), ("returning",)]


@dataclass(frozen=True)
class EmbeddedQuery:
    head: str
    query: str
    tail: str
    parameters: frozenset[str]  # of the query
    tail_parameters: frozenset[str]  # as the tail alone would name them
    fills_new_table: bool  # the statement makes a table of exactly the query's columns and rows

    def around(self, query: str) -> str:
        return f"{self.head}\n({query}\n) {self.tail}"


def find_embedded_query(cursor: duckdb.DuckDBPyConnection, tokens: Tokens) -> EmbeddedQuery | None:
    first = 0 if tokens.match(0, "create") else _find_insert(tokens)
    start = _after_create(tokens) if tokens.match(0, "create") else _after_insert(tokens, first)
    if start is None or tokens[start].mark not in _STARTS - {"values"}:
        return None
    stop = min(tokens.find(start, *end) for end in _ENDS)
    for clause in (("with", "data"), ("with", "no", "data")):
        stop -= len(clause) * tokens.match(stop - len(clause), *clause)
    query, tail = tokens.source(start, stop), tokens.source(stop, tokens.find(stop, ";"))
    if first:  # WITH ... INSERT: the CTEs go with the query, so the tail must not need them
        if any(token.mark in ("select", "from", "table") for token in tokens.items[stop:]):
            return None
        query = f"SELECT * FROM ({query}\n)" if tokens[start].mark in ("with", "(") else query
        query = f"{tokens.source(0, first)}\n{query}"
    head = tokens.source(first, start)
    try:
        (inner,) = cursor.extract_statements(query)
        (outer,) = cursor.extract_statements(f"{head}\n(SELECT 1) {tail}")
    except duckdb.Error:
        return None
    if inner.type != duckdb.StatementType.SELECT:
        return None
    plain_create = tokens.match(0, "create") and tokens[start - 2].mark != ")" and not tail.strip()
    return EmbeddedQuery(
        head, query, tail, frozenset(inner.named_parameters), frozenset(outer.named_parameters), plain_create
    )


def _find_insert(tokens: Tokens) -> int:
    return min(tokens.find(0, "insert", "into"), tokens.find(0, "insert", "or"))


def _after_create(tokens: Tokens) -> int | None:
    at = tokens.skip(1, "or", "replace")
    while tokens[at].mark in ("temp", "temporary", "local", "global"):
        at += 1
    if not tokens.match(at, "table"):
        return None
    _, at = tokens.name(tokens.skip(at + 1, "if", "not", "exists"))
    at = tokens.after_brackets(at) if tokens.match(at, "(") else at
    return at + 1 if tokens.match(at, "as") else None


def _after_insert(tokens: Tokens, first: int) -> int | None:
    _, at = tokens.name(tokens.find(first, "into") + 1)
    at += 2 * tokens.match(at, "as")
    at = tokens.skip(tokens.skip(at, "by", "name"), "by", "position")
    if tokens.match(at, "(") and (tokens[at + 1].mark not in _STARTS or tokens[at + 2].mark in (",", ")")):
        at = tokens.after_brackets(at)
    return at
