"""A script, split into statements, each with what can be known of it without the catalogue."""

from __future__ import annotations

import re
from dataclasses import dataclass

import duckdb

from einquery_server import memory
from einquery_server.database.sql.embedded import EmbeddedQuery, find_embedded_query
from einquery_server.database.sql.footprint import parsing_bytes
from einquery_server.database.sql.mentions import Mentions, find_mentions
from einquery_server.database.sql.names import fold, words
from einquery_server.database.sql.tokens import Tokens, with_plain_spaces
from einquery_server.errors import RequestError

QUERY_STARTS = frozenset({"select", "from", "with", "values", "table", "(", "pivot", "unpivot"})
_MODIFIERS = frozenset({"or", "replace", "temp", "temporary", "local", "global", "unique", "recursive", "secure"})
_WRITES = words("insert update delete merge truncate copy")
_SILENT = words("set reset deallocate vacuum analyze analyse begin start commit end rollback abort")
_NOT_PLAIN = re.compile(rb"[;?$]|pivot", re.IGNORECASE)  # a PIVOT may become several statements


@dataclass(frozen=True)
class Definition:
    """What a CREATE, DROP, ALTER or COMMENT statement acts on."""

    kind: str  # table, view, macro, schema...
    name: tuple[str, ...]  # folded
    spelling: str  # of the name's last part
    keyed: bool = False  # it may declare a primary key
    temporary: bool = False
    replace: bool = False
    if_clause: bool = False
    cascade: bool = False
    new_name: str | None = None  # of RENAME TO
    renamed_column: tuple[str, str] | None = None


@dataclass(frozen=True, eq=False)
class Statement:
    text: str
    parsed: duckdb.Statement | str  # to execute
    parameters: frozenset[str]
    anonymous_parameters: bool  # they are written `?`
    is_select: bool
    counts_rows: bool  # it is a write with no RETURNING
    wrapper: str  # "", "explain", "analyze" or "prepare": the rest describes the statement inside it
    words: tuple[str, ...]  # how it starts
    prepared_name: str  # of PREPARE or EXECUTE
    inner_text: str  # without the wrapper
    mentions: Mentions
    assigned: frozenset[str] | None  # the columns that a plain UPDATE may set
    definition: Definition | None
    embedded: EmbeddedQuery | None

    @property
    def verb(self) -> str:
        return self.words[0]

    @property
    def returns_rows(self) -> bool:
        """If not, DuckDB gives a Count or Success column, with no row unless it has something to count."""
        if self.wrapper in ("explain", "analyze"):
            return True
        if self.definition is not None or self.verb in _SILENT:
            return False
        return not self.counts_rows


class Parser:
    """Splits scripts."""

    def __init__(self, max_bytes: int, max_depth: int) -> None:
        self._max_bytes, self._max_depth = max_bytes, max_depth

    def parse(self, cursor: duckdb.DuckDBPyConnection, sql: str, runs_now: bool = False) -> tuple[Statement, ...]:
        """With `runs_now`, a plain SELECT's syntax is left for DuckDB to check as it runs it, which saves a parse."""
        try:
            size = len(sql.encode())
        except UnicodeEncodeError:
            raise RequestError("syntax_error", "the SQL is not valid Unicode: it holds a lone surrogate") from None
        if size > self._max_bytes:
            message = f"the SQL is {size:,} bytes long, over the limit max_sql_bytes of {self._max_bytes:,}"
            raise RequestError("too_large", message, 413)
        if "\0" in sql:
            raise RequestError("syntax_error", "the SQL holds a NUL character; write chr(0) or pass a parameter")
        with memory.reserve(parsing_bytes(sql), "parsing the SQL"):
            return self._split(cursor, with_plain_spaces(sql), runs_now)

    def _split(self, cursor: duckdb.DuckDBPyConnection, sql: str, runs_now: bool) -> tuple[Statement, ...]:
        tokens = Tokens(sql)
        if (depth := _nesting(tokens)) > self._max_depth:
            message = f"the SQL nests {depth:,} deep, over the limit max_sql_depth of {self._max_depth:,}"
            raise RequestError("too_large", message, 413)
        if runs_now and _is_plain_select(tokens):
            return (_describe(cursor, None, sql, tokens, sql),)
        found = cursor.extract_statements(sql)
        if len(found) == 1 and tokens[0].mark != ";":
            return (_describe(cursor, found[0], sql, tokens, found[0]),)
        # Each is run from the text that was checked.
        texts = [each.query.strip() for each in found]
        return tuple(_describe(cursor, each, text, Tokens(text), text) for each, text in zip(found, texts, strict=True))


def _is_plain_select(tokens: Tokens) -> bool:
    """Whether it can only be one SELECT with no parameters, or a syntax error."""
    return tokens[0].mark in ("select", "from") and not _NOT_PLAIN.search(tokens.encoded.rstrip().removesuffix(b";"))


def _nesting(tokens: Tokens) -> int:
    deepest = cases = 0
    for token in tokens.items:
        if token.kind == "word":
            cases = max(cases + (token.text == "case") - (token.text == "end"), 0)
        deepest = max(deepest, token.depth + cases)
    return deepest


def _describe(
    cursor: duckdb.DuckDBPyConnection,
    found: duckdb.Statement | None,  # None for a plain SELECT
    text: str,
    tokens: Tokens,
    parsed: duckdb.Statement | str,
) -> Statement:
    wrapper, at, prepared_name = _unwrap(tokens)
    verb = tokens[at].mark
    if verb == "execute":
        prepared_name = fold(tokens[at + 1].text)
    mentions = find_mentions(tokens)
    kind = duckdb.StatementType.SELECT if found is None else _kind(found)
    is_select = kind == duckdb.StatementType.SELECT and not mentions.targets
    routable = kind in (duckdb.StatementType.CREATE, duckdb.StatementType.INSERT) and len(mentions.targets) < 2
    return Statement(
        text=tokens.source(0, tokens.find(0, ";")) if is_select else text,
        parsed=parsed,
        parameters=frozenset(() if found is None or wrapper == "prepare" else found.named_parameters),
        anonymous_parameters="?" in text and any(map(tokens.is_anonymous_parameter, range(len(tokens)))),
        is_select=is_select,
        counts_rows=_counts_rows(tokens, at),
        wrapper=wrapper,
        words=tuple(fold(tokens[at + offset].text) for offset in range(4)),
        prepared_name=prepared_name,
        inner_text=tokens.source(at, len(tokens)) if wrapper else text,
        mentions=mentions,
        assigned=_assigned_columns(tokens) if tokens.match(0, "update") else None,
        definition=_definition(tokens, at) if verb in ("create", "drop", "alter", "comment") else None,
        embedded=find_embedded_query(cursor, tokens) if routable else None,
    )


def _kind(found: duckdb.Statement) -> duckdb.StatementType | None:
    try:
        return found.type
    except ValueError:  # DuckDB parses some statements, such as CONNECT, that its Python package has no name for
        return None


def _counts_rows(tokens: Tokens, at: int) -> bool:
    if tokens.match(at, "with"):  # the statement proper follows the last CTE's bracket
        while at < len(tokens) and not (
            tokens[at].depth == 0 and tokens[at].mark == ")" and tokens[at + 1].mark in _WRITES
        ):
            at += 1
        at += 1
    return tokens[at].mark in _WRITES and tokens.find(at, "returning") == len(tokens)


def _assigned_columns(tokens: Tokens) -> frozenset[str]:
    """Of an UPDATE: every name to the left of an assignment."""
    assigned: set[str] = set()
    start = tokens.find(0, "set")
    while start < len(tokens):
        assigned.update(fold(token.text) for token in tokens.items[start + 1 : tokens.find(start, "=")])
        start = tokens.find(start + 1, ",")
    return frozenset(assigned)


def _unwrap(tokens: Tokens) -> tuple[str, int, str]:
    """Step over EXPLAIN and PREPARE: the outermost's kind, the index of the statement inside, the prepared name."""
    wrapper, at, name = "", 0, ""
    while tokens[at].mark in ("explain", "prepare"):
        start = at
        if tokens[at].mark == "prepare":
            name, at = fold(tokens[at + 1].text), tokens.find(at + 2, "as") + 1
            wrapper = wrapper or "prepare"
            continue
        at += 1
        while tokens[at].mark in ("analyze", "analyse", "verbose"):
            at += 1
        if tokens[at].mark == "(" and tokens[at + 1].mark not in QUERY_STARTS:
            at = tokens.after_brackets(at)
        analyzed = any(fold(token.text) in ("analyze", "analyse") for token in tokens.items[start:at])
        wrapper = wrapper or ("analyze" if analyzed else "explain")
    return wrapper, at, name


def _definition(tokens: Tokens, at: int) -> Definition:
    start = at = tokens.skip(at + 1, "on")
    while tokens[at].mark in _MODIFIERS:
        at += 1
    modifiers = {token.text for token in tokens.items[start:at]}
    kind = "macro" if tokens[at].mark == "function" else tokens[at].mark
    at += 2 if kind == "macro" and tokens[at + 1].mark == "table" else 1
    named = tokens.skip(tokens.skip(at, "if", "not", "exists"), "if", "exists")
    name, after = tokens.name(named)
    new_name, renamed_column = None, None
    if tokens.match(after, "rename", "to"):
        new_name = tokens.spelling(after + 2)
    elif tokens.match(after, "rename"):
        column = tokens.skip(after + 1, "column")
        renamed_column = (tokens[column].text, tokens[column + 2].text)
    return Definition(
        kind,
        name,
        tokens.spelling(after - 1),
        keyed=b"primary" in tokens.encoded.lower(),
        temporary=bool(modifiers & {"temp", "temporary"}),
        replace="replace" in modifiers,
        if_clause=named > at,
        cascade=tokens.match(after, "cascade"),
        new_name=new_name,
        renamed_column=renamed_column,
    )
