"""DuckDB's parse tree: reading it, binding its blocks, and editing it."""
