"""The DuckDB file: opening it, locks, checkpoints, ingest and backups."""
