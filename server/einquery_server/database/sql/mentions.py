"""What a piece of SQL names, calls and writes, found from its tokens alone.

Every list errs on the side of too much: a name that only looks like a call costs a check, and a missed one would
cost a wrong answer or a hole in the policy.
"""

from __future__ import annotations

from dataclasses import dataclass

from einquery_server.database.sql.names import BACKUP_CATALOG, PRIVATE_SCHEMA, fold, words
from einquery_server.database.sql.tokens import Tokens

RESERVED_NAMES = frozenset({PRIVATE_SCHEMA, BACKUP_CATALOG})

FILE_READERS = words(
    """glob parquet_bloom_probe parquet_file_metadata parquet_full_metadata parquet_kv_metadata parquet_metadata
    parquet_page_index parquet_scan parquet_schema read_blob read_csv read_csv_auto read_json read_json_auto
    read_json_objects read_json_objects_auto read_ndjson read_ndjson_auto read_ndjson_objects read_parquet read_text
    sniff_csv"""
)
TABLE_READERS = words(  # they take a table's name as text
    "duckdb_table_sample histogram histogram_values pragma_show pragma_storage_info pragma_table_info query_table"
)
_GUARDED = FILE_READERS | TABLE_READERS | {"query"}
_BEFORE_A_NAME = words(  # DuckDB takes a string for a name after these
    """schema exists to show describe desc summarize from join into update truncate copy using table view references on
    pivot unpivot pivot_wider pivot_longer call lateral ."""
)
_NEVER_BEFORE_A_SOURCE = words("select into with recursive macro function view exists references as on )")
_BEFORE_A_STATEMENT = words("( ) as explain analyze analyse verbose statement row") | {""}
_CONSTANT_WORDS = words("as case when then else end null true false")
_WRITES = words("insert merge update delete truncate")


@dataclass(frozen=True)
class Argument:
    """The first argument of a call that turns text into a file, a table or a query."""

    function: str
    strings: tuple[str, ...] | None  # its value, if it is a string or a list of them
    sql: str  # an expression that computes it, with each `?` numbered; empty if it is not self-contained
    calls: frozenset[str]
    parameters: frozenset[str]


@dataclass(frozen=True)
class Mentions:
    names: frozenset[str]
    calls: frozenset[str]
    strings_name_reserved: bool
    arguments: tuple[Argument, ...]
    targets: tuple[tuple[str, ...], ...]  # of INSERT, UPDATE, DELETE, MERGE, TRUNCATE and COPY FROM
    copies_out: bool


def find_mentions(tokens: Tokens) -> Mentions:
    names, calls, arguments, targets = set(), set(), [], []
    copies_out = strings_name_reserved = False
    for index, token in enumerate(tokens.items):
        if token.kind == "other":
            continue
        word = fold(token.text)
        strings_name_reserved = strings_name_reserved or (token.kind != "word" and names_reserved(word))
        if token.kind == "string" and tokens[index - 1].mark not in _BEFORE_A_NAME:
            continue
        names.add(word)
        if tokens[index + 1].mark == "(":
            calls.add(word)
            if word in _GUARDED and _may_be_a_source(tokens, index):
                arguments.append(_argument(tokens, word, index + 2))
        if token.kind != "word":
            continue
        if word == "copy" and tokens[index - 1].mark in _BEFORE_A_STATEMENT:
            direction, at = _copy_direction(tokens, index)
            copies_out = copies_out or direction == "to"
            if direction == "from":
                targets.append(tokens.name(index + 1)[0])
                arguments.append(_copy_source(tokens, at + 1))
        elif word in _WRITES and (target := _write_target(tokens, index)):
            targets.append(target)
    return Mentions(
        frozenset(names), frozenset(calls), strings_name_reserved, tuple(arguments), tuple(targets), copies_out
    )


def names_reserved(text: str) -> bool:
    """Whether text, read as a dotted name, has a part that is einquery's own."""
    text = fold(text)
    return PRIVATE_SCHEMA in text and any(part.strip() in RESERVED_NAMES for part in text.replace('"', "").split("."))


def _write_target(tokens: Tokens, index: int) -> tuple[str, ...]:
    word, before, at = tokens[index].text, tokens[index - 1].mark, index + 1
    if before in ("select", "distinct", ",", ".") or (before == "as" and tokens[0].mark in ("select", "from")):
        return ()  # a column's name
    if word in ("insert", "merge"):
        at += 2 * (tokens[at].mark == "or")
        return tokens.name(at + 1)[0] if tokens[at].mark == "into" else ()
    if word == "delete":
        return tokens.name(at + 1)[0] if tokens[at].mark == "from" else ()
    if word == "truncate":
        return tokens.name(tokens.skip(at, "table"))[0] if before in _BEFORE_A_STATEMENT else ()
    name, after = tokens.name(at)
    return name if any(tokens[after + offset].mark == "set" for offset in range(3)) else ()  # past `AS alias`


def _may_be_a_source(tokens: Tokens, index: int) -> bool:
    """False only where a table function cannot stand, such as `CREATE TABLE query(...)` or `SELECT histogram(x)`."""
    word, opening = fold(tokens[index].text), index + 1
    if word == "histogram" and tokens.find(
        opening + 1, ",", depth=tokens[index].depth + 1
    ) + 1 == tokens.after_brackets(opening):
        return False  # the aggregate
    if tokens.match(tokens.after_brackets(opening), "as", "("):
        return False  # a CTE
    while tokens[index - 1].mark == ".":
        index -= 2
    before = tokens[index - 1].mark
    if before in _NEVER_BEFORE_A_SOURCE or (word == "glob" and before not in _BEFORE_A_NAME | {",", "(", ":"}):
        return False
    return not (before == "table" and tokens[index - 2].mark in ("create", "replace", "temp", "temporary"))


def _argument(tokens: Tokens, function: str, start: int) -> Argument:
    stop = tokens.find(start, ",", depth=tokens[start - 1].depth + 1)
    inner = tokens.items[start:stop]
    if len(inner) > 2 and inner[0].mark == "[" and inner[-1].mark == "]":
        items, commas = inner[1:-1:2], inner[2:-1:2]
    else:
        items, commas = inner, inner[1:]
    if items and all(_is_plain_string(tokens, item.start) for item in items) and all(c.mark == "," for c in commas):
        return Argument(function, tuple(item.text for item in items), "", frozenset(), frozenset())
    return _computed_argument(tokens, function, start, stop)


def _is_plain_string(tokens: Tokens, start: int) -> bool:
    head = tokens.encoded[start : start + 2]
    return head[:1] == b"'" or head == b"$$"


def _computed_argument(tokens: Tokens, function: str, start: int, stop: int) -> Argument:
    position = sum(tokens.is_anonymous_parameter(index) for index in range(start)) if b"?" in tokens.encoded else 0
    pieces, calls, parameters = [], set(), set()
    for index in range(start, stop):
        token, before, piece = tokens[index], tokens[index - 1].mark, tokens.source(index, index + 1)
        if tokens.is_anonymous_parameter(index):
            position += 1
            parameters.add(str(position))
            piece = f"${position} "
        elif before in ("$", "?") and not tokens.is_anonymous_parameter(index - 1):
            parameters.add(fold(token.text))
        elif token.kind in ("word", "quoted"):
            if tokens[index + 1].mark == "(" and token.mark not in ("select", "from", "with", "values", "table"):
                calls.add(fold(token.text))
            elif token.mark not in _CONSTANT_WORDS and before not in ("::", "as"):
                return Argument(function, None, "", frozenset(), frozenset())
        pieces.append(piece)
    return Argument(function, None, "".join(pieces), frozenset(calls), frozenset(parameters))


def _copy_direction(tokens: Tokens, index: int) -> tuple[str, int]:
    """For `COPY name [(columns)]` or `COPY (query)`, the FROM or TO that follows, and where it is."""
    name, at = tokens.name(index + 1)
    if tokens[at].mark == "(":
        at = tokens.after_brackets(at)
    elif not name:
        return "", at
    if tokens[at].mark == "to" or (name and tokens[at].mark == "from"):
        return tokens[at].mark, at
    return "", at


def _copy_source(tokens: Tokens, index: int) -> Argument:
    if tokens[index].mark == "(":
        return _argument(tokens, "copy", index + 1)
    if tokens[index].mark in ("?", "$"):
        return _computed_argument(tokens, "copy", index, index + 2 - tokens.is_anonymous_parameter(index))
    plain = _is_plain_string(tokens, tokens[index].start)
    return Argument("copy", (tokens[index].text,) if plain else None, "", frozenset(), frozenset())
