"""DuckDB, which owns the data: connections, the policy on SQL, table versions and ingest."""

from einquery_server.database.catalog.meta import TableMeta
from einquery_server.database.lookup import find
from einquery_server.database.session import Session
from einquery_server.database.sql.names import TableName, literal, quote
from einquery_server.database.storage.connection import Database

__all__ = ["Database", "Session", "TableMeta", "TableName", "find", "literal", "quote"]
