"""Backups: one committed state of a running database, as a new DuckDB file that holds nothing that was deleted."""

from einquery_server.database.backup.check import check_backup
from einquery_server.database.backup.write import write_backup

__all__ = ["check_backup", "write_backup"]
