"""DuckDB's bound plan as typed relations and expressions, and the way back from those to SQL."""
