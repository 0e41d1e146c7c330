"""DuckDB: connections, policy, versions and ingest."""
