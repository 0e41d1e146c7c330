"""SQL and einsum to tensor programs."""
