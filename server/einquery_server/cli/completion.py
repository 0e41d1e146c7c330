"""Completes the shell's commands, the server's tables and columns, and DuckDB's keywords and functions."""

from __future__ import annotations

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import duckdb
from prompt_toolkit.completion import CompleteEvent, Completer, Completion
from prompt_toolkit.document import Document

import einquery


class SqlCompleter(Completer):
    def __init__(self, list_tables: Callable[[], Sequence[Mapping[str, Any]]], commands: list[str]) -> None:
        self._list_tables = list_tables
        self._commands = commands
        self._names: dict[str, str] | None = None

    def forget_tables(self) -> None:
        self._names = None

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterator[Completion]:
        before = document.text_before_cursor
        if re.fullmatch(r"\.\w*", before):
            yield from (Completion(name, -len(before)) for name in self._commands if name.startswith(before))
            return
        word = re.split(r"\W", before)[-1]
        is_bare = before.startswith(".describe")  # which takes a name as it is, not as SQL
        for name, kind in self._server_names().items():
            if name.lower().startswith(word.lower()):
                yield Completion(name if is_bare else _identifier(name), -len(word), display_meta=kind)
        for name, kind in _vocabulary().items() if word and not is_bare else ():
            if name.startswith(word.lower()):
                yield Completion(name.upper() if word.isupper() else name, -len(word), display_meta=kind)

    def _server_names(self) -> dict[str, str]:
        if self._names is None:
            with contextlib.suppress(einquery.Error):
                tables = self._list_tables()
                self._names = {column["name"]: "column" for table in tables for column in table["columns"]}
                for table in tables:
                    self._names[table["schema"]] = "schema"
                    self._names[table["name"].removeprefix(f"{table['schema']}.")] = table["kind"]
        return self._names or {}


@functools.cache
def _vocabulary() -> dict[str, str]:
    with duckdb.connect() as local:
        words = local.sql("""
            SELECT function_name, 'function' FROM duckdb_functions() WHERE regexp_full_match(function_name, '[a-z]\\w*')
            UNION SELECT 'einsum', 'function'
            UNION SELECT keyword_name, 'keyword' FROM duckdb_keywords() ORDER BY 2 DESC, 1
        """).fetchall()
    return dict(words)


def _identifier(name: str) -> str:
    is_plain = re.fullmatch(r"[A-Za-z_]\w*", name) and name.lower() not in _reserved()
    return name if is_plain else '"' + name.replace('"', '""') + '"'


@functools.cache
def _reserved() -> frozenset[str]:
    with duckdb.connect() as local:
        query = "SELECT keyword_name FROM duckdb_keywords() WHERE keyword_category <> 'unreserved'"
        return frozenset(name for (name,) in local.sql(query).fetchall())
