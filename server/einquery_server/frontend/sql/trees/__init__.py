"""The one place that reads and edits DuckDB's JSON trees."""
