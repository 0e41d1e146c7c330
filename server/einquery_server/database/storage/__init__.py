"""The DuckDB file: opening it, locks, checkpoints and recovery."""
