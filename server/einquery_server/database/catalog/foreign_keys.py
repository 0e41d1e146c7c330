"""The tables that foreign keys tie together. DuckDB checks a key only against what is committed, so two transactions
that overlap could leave a row without its parent. Their writers must take turns.
"""

from __future__ import annotations

from collections import defaultdict
from weakref import WeakKeyDictionary

import duckdb

from einquery_server.database.catalog.entries import Part
from einquery_server.database.sql.names import fold

Ties = dict[str, set[str]]  # for a table's folded name, those of its parents and children

# Kept beside the catalogue's part "triggers", which a new foreign key or a renamed table replaces too.
_kept: WeakKeyDictionary[Part, Ties] = WeakKeyDictionary()


def known_ties(triggers: Part | None) -> Ties | None:
    return None if triggers is None else _kept.get(triggers)


def read_ties(cursor: duckdb.DuckDBPyConnection, triggers: Part | None) -> Ties:
    """`triggers` is the part that the cursor's snapshot shares with others, if there is one."""
    query = """SELECT table_name, referenced_table FROM system.main.duckdb_constraints()
        WHERE constraint_type = 'FOREIGN KEY' AND database_name <> 'temp'"""
    ties: Ties = defaultdict(set)
    for child, parent in cursor.execute(query).fetchall():
        ties[fold(child)].add(fold(parent))
        ties[fold(parent)].add(fold(child))
    if triggers is not None:
        _kept[triggers] = ties
    return ties
