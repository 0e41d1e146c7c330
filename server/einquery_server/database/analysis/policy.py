"""What SQL may do: not reach files, the network, extensions, settings or einquery's own schema.

DuckDB's locked configuration is the first wall. It still lets SQL read the database's own files, write into any
folder that it may read, and change a connection's state, so each statement is checked too, together with the views,
macros and triggers that it could set off.
"""

from __future__ import annotations

import fnmatch
import glob
import os
from dataclasses import dataclass, field
from pathlib import Path

from einquery_server.database.analysis import read_only
from einquery_server.database.catalog.entries import body_mentions
from einquery_server.database.failures import forbidden
from einquery_server.database.session import Session
from einquery_server.database.sql.mentions import (
    FILE_READERS,
    RESERVED_NAMES,
    TABLE_READERS,
    Argument,
    Mentions,
    names_reserved,
)
from einquery_server.database.sql.names import PRIVATE_SCHEMA, TableName, fold, words
from einquery_server.database.sql.parameters import Params, pick
from einquery_server.database.sql.statements import QUERY_STARTS, Statement
from einquery_server.errors import RequestError

_VERBS = QUERY_STARTS | words(
    """abort alter analyse analyze begin call checkpoint comment commit copy create deallocate delete desc describe drop
    end execute force insert merge pivot_longer pivot_wider pragma reset rollback set show start summarize truncate
    update vacuum"""
)
_KINDS = frozenset({"table", "view", "macro", "schema", "sequence", "type", "index", "trigger", "column"})
_PRAGMAS = words(
    """collations database_list database_size extension_versions functions metadata_info platform show show_databases
    show_tables show_tables_expanded storage_info table_info user_agent version"""
)
_TABLE_FUNCTIONS = (
    FILE_READERS
    | TABLE_READERS
    | words(
        """checkpoint force_checkpoint generate_series icu_calendar_names json_each json_tree pg_timezone_names query
        range repeat repeat_row summary test_all_types test_vector_types unnest"""
    )
)
_REFUSED_FUNCTIONS = frozenset(
    {"json_serialize_plan", "write_log", "duckdb_temporary_files", "duckdb_external_file_cache"}
)
_REASONS = {
    "attach": "attach other databases",
    "detach": "detach databases",
    "connect": "reach the network",
    "export": "write files",
    "import": "import databases",
    "install": "install extensions",
    "load": "load extensions",
    "use": "change settings; write schema.table instead of USE",
}
_STABLE_IN_A_TRANSACTION = words("getvariable now today current_date current_database current_schema")
_MAX_QUERY_NESTING = 32


@dataclass
class Reach:
    """Everything that running a statement may do."""

    targets: set[tuple[str, ...]] = field(default_factory=set)
    calls: set[str] = field(default_factory=set)
    names: set[str] = field(default_factory=set)
    opaque: bool = False  # it reads a table whose name only the binder will know


def check_statement(statement: Statement) -> None:
    """Refuse what is wrong whatever the catalogue holds."""
    verb, second = statement.words[:2]
    if verb not in _VERBS:
        raise forbidden(f"{verb.upper()} is not allowed: SQL cannot {_REASONS.get(verb, 'reach outside the database')}")
    if verb in ("set", "reset") and second != "variable":
        hint = "; the request option `timezone` sets the time zone" if {"timezone", "time"} & {*statement.words} else ""
        raise forbidden(f"{verb.upper()} is not allowed: SQL cannot change settings{hint}")
    if verb == "pragma" and second not in _PRAGMAS:
        raise forbidden(f"PRAGMA {second} is not allowed: SQL cannot change settings or reach files")
    if verb == "update" and second == "extensions" and not statement.mentions.targets:
        raise forbidden("UPDATE EXTENSIONS is not allowed: SQL cannot install extensions")
    if verb == "force" and second != "checkpoint":
        raise forbidden(f"FORCE {second.upper()} is not allowed: SQL cannot install extensions")
    if verb == "copy" and not statement.mentions.targets and not statement.mentions.copies_out:
        raise forbidden("this form of COPY is not allowed; COPY table FROM 'file' is")
    if statement.definition is not None and statement.definition.kind not in _KINDS:
        start = f"{verb} {second}".upper()
        if not (verb == "drop" and statement.definition.kind == "prepare"):
            raise forbidden(f"{start} is not allowed: SQL cannot change secrets, extensions or the database's settings")
    if verb == "pragma" and statement.mentions.strings_name_reserved:
        raise _private()
    _check_text(statement.mentions)


def check(session: Session, statement: Statement, params: Params) -> Reach:
    """Refuse a statement that could break the policy in this snapshot. Otherwise say what it may do."""
    walk = _Walk(session, params)
    # What is stored runs later, with other arguments. It is checked as it stands now, and again at each use.
    stored = statement.wrapper == "prepare" or (
        statement.verb == "create" and statement.definition is not None and statement.definition.kind != "table"
    )
    walk.visit(statement.mentions, may_compute=not stored)
    if statement.verb == "execute" and statement.prepared_name in session.prepared:
        walk.visit(session.prepared[statement.prepared_name].mentions)
    if statement.definition is not None and statement.definition.name and (stored or statement.verb != "create"):
        walk.reach.names.add(statement.definition.name[-1])  # a view that breaks the policy can be dropped or replaced
    walk.follow_names()
    if walk.reach.opaque and walk.strings_name_reserved:
        raise _private()
    read_only.check_writes(session, statement, walk.reach.targets)
    session.reach_attached(None if walk.reach.opaque or statement.verb == "pragma" else walk.reach.names)
    if walk.reach.opaque and not stored:
        _check_plan(session, statement, params)
    return walk.reach


def check_table(session: Session, table: TableName, append: bool = False) -> Reach:
    """The same for a table that a request names outside SQL. It may be a view, and an append fires triggers."""
    sql = f"INSERT INTO {table.sql}" if append else f"FROM {table.sql}"
    if not append and (session.view_sql(table) is not None or session.attachment(table)):
        return check(session, session.database.parser.parse(session.cursor, sql)[0], None)
    walk = _Walk(session, None)
    if append:
        walk.visit(body_mentions(sql))
        walk.follow_names()
    return walk.reach


class _Walk:
    def __init__(self, session: Session, params: Params) -> None:
        self.reach = Reach()
        self.strings_name_reserved = False
        self._session, self._params = session, params
        self._pending: list[Mentions] = []
        self._depth = 0

    def visit(self, mentions: Mentions, may_compute: bool = False) -> None:
        _check_text(mentions)
        for name in mentions.calls & self._session.database.builtins.table_functions:
            if name not in _TABLE_FUNCTIONS and not name.startswith(("duckdb_", "pragma_")):
                raise forbidden(f"{name}() is not allowed: SQL cannot reach files, extensions or settings")
        self.reach.calls |= mentions.calls
        self.reach.targets.update(mentions.targets)
        self.strings_name_reserved |= mentions.strings_name_reserved
        self._pending.append(mentions)
        for argument in mentions.arguments:
            self._check_argument(argument, may_compute)

    def follow_names(self) -> None:
        """Visit each view, macro and trigger that shares a name with anything visited."""
        views, macros = self._session.part("views"), self._session.part("macros")
        fired: set[str] = set()
        while self._pending:
            mentions = self._pending.pop()
            names = mentions.names - self.reach.names
            self.reach.names |= names
            entries = [entry for name in names & views.keys() for entry in views[name]]
            bodies = [entry.view_sql for entry in entries if not self._session.is_scan(entry.name)]
            bodies += [sql for name in names & macros.keys() for sql in macros[name]]
            for name in {target[-1] for target in mentions.targets} - fired:
                fired.add(name)
                bodies += self._session.part("triggers").get(name, ())
            for sql in bodies:
                self.visit(body_mentions(sql))

    def _check_argument(self, argument: Argument, may_compute: bool) -> None:
        function = argument.function
        if function in FILE_READERS | {"copy"} and not self._session.database.read_dirs:
            raise forbidden(
                f"{'COPY FROM' if function == 'copy' else function + '()'} is not allowed: SQL cannot read the "
                "server's files, but for the folders named by --read-dirs. Upload the file instead"
            )
        values = argument.strings
        if values is None and may_compute:
            values = self._compute(argument)
        if values is None and function in TABLE_READERS:
            self.reach.opaque = True
        elif values is None:
            raise forbidden(
                f"the first argument of {function}() must be a string, or be computed from constants, parameters and "
                "variables in the statement itself, so that it can be checked"
            )
        for value in values or ():
            if function == "query":
                self._check_query(value)
            elif function not in TABLE_READERS:
                _check_path(self._session, value)
            elif names_reserved(value):
                raise _private()
            else:
                self.visit(body_mentions(f"FROM {value}"))

    def _check_query(self, sql: str) -> None:
        self._depth += 1
        if self._depth > _MAX_QUERY_NESTING:
            raise RequestError("too_large", f"query() is nested over {_MAX_QUERY_NESTING} deep", 413)
        for statement in self._session.database.parser.parse(self._session.cursor, sql):
            check_statement(statement)
            self.visit(statement.mentions, may_compute=not statement.parameters)
        self._depth -= 1

    def _compute(self, argument: Argument) -> tuple[str, ...] | None:
        """Its value, if DuckDB is sure to find the same one."""
        unstable = (self._session.volatile_functions - _STABLE_IN_A_TRANSACTION) | self._session.user_macros
        if not argument.sql or argument.calls & unstable:
            return None
        query = f"SELECT ({argument.sql}\n)"
        ((value,),) = self._session.cursor.execute(query, pick(self._params, argument.parameters)).fetchall()
        values = tuple(value) if isinstance(value, list) else (value,)
        return values if all(isinstance(each, str) for each in values) else None


def _check_text(mentions: Mentions) -> None:
    if mentions.names & RESERVED_NAMES:
        raise _private()
    if mentions.copies_out:
        raise forbidden("COPY TO is not allowed: SQL cannot write the server's files. Fetch the rows instead")
    for name in mentions.calls & _REFUSED_FUNCTIONS:
        raise forbidden(f"{name}() is not allowed: it could reach the server's files or logs")


def _check_path(session: Session, pattern: str) -> None:
    database = session.database
    refusal = forbidden(f"SQL cannot read {pattern[:200]!r}: it is not a data file in a folder named by --read-dirs")
    if "://" in pattern or pattern.startswith(("~", "file:")) or "\0" in pattern or "\\" in pattern:
        raise refusal

    def allowed(name: str) -> bool:
        path = Path(os.path.realpath(name))
        return any(path.is_relative_to(folder) for folder in database.read_dirs) and not database.owns(path)

    # The log and the spill files come and go, so ask also whether the pattern could match them.
    if not allowed(pattern) or fnmatch.filter(database.passing_files, os.path.realpath(pattern)):
        raise refusal
    patterns = [pattern, os.path.join(pattern, "**")] if os.path.isdir(pattern) else [pattern]
    for each in patterns:
        if not all(map(allowed, glob.iglob(each, recursive=True, include_hidden=True))):
            raise refusal


def _check_plan(session: Session, statement: Statement, params: Params) -> None:
    """Ask the binder which tables the statement reads."""
    if "einsum" in statement.mentions.calls:
        raise forbidden("einsum() cannot share a statement with a table whose name is computed; write the name out")
    cursor, sql = session.cursor, statement.inner_text
    ((plan,),) = cursor.execute("SELECT system.main.json_serialize_plan(?, optimize := false)", [sql]).fetchall()
    if plan.startswith('{"error":true'):
        plan = str(cursor.execute(f"EXPLAIN (FORMAT json) {sql}", params).fetchall())
    plan = fold(plan)
    if f'"{PRIVATE_SCHEMA}"' in plan or f".{PRIVATE_SCHEMA}." in plan:
        raise _private()


def _private() -> RequestError:
    return forbidden(f"the schema {PRIVATE_SCHEMA} is einquery's own, and SQL cannot touch it")
