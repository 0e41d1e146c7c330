"""Checks that a file is a backup that can be read from end to end."""

from __future__ import annotations

from pathlib import Path

import duckdb

from einquery_server.database.backup.listing import dotted, stored_columns
from einquery_server.database.sql.names import PRIVATE_SCHEMA, literal, quote
from einquery_server.database.storage.connection import CONFIG


def check_backup(path: Path) -> dict[str, int]:
    """Reads every value, which makes DuckDB verify its block's checksum. Returns each table's number of rows."""
    rows = {}
    with duckdb.connect(config={**CONFIG, "memory_limit": "512MB", "threads": 2, "temp_directory": ""}) as cursor:
        cursor.execute(
            f"""ATTACH {literal(str(path))} AS _copy (TYPE duckdb, READ_ONLY);
            SET enable_external_access = false; SET enable_progress_bar = false;
            FROM _copy.{PRIVATE_SCHEMA}.format"""
        )
        for _, _, table, column in stored_columns(cursor, "_copy"):
            query = f"SELECT count(*), bit_xor(hash({quote(column)})) FROM {dotted(['_copy', *table])}"
            ((count, _),) = cursor.execute(query).fetchall()
            if table[0] != PRIVATE_SCHEMA:
                rows[dotted(table)] = count
    return rows
