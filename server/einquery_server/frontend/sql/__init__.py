"""SQL as DuckDB binds it, as typed trees, and back to text."""
