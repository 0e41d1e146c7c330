"""DuckDB, which owns the data: connections, the policy on SQL, table versions and ingest."""

from .connection import Database
from .lookup import find
from .meta import TableMeta
from .names import TableName, literal, quote
from .session import Session

__all__ = ["Database", "Session", "TableMeta", "TableName", "find", "literal", "quote"]
