"""Seeded generators of tables, queries and writes, and the comparison of their answers with plain DuckDB's."""
