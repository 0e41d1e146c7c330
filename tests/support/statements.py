"""Helpers for tests of routing."""

import itertools

_numbers = itertools.count()


def first_run(sql):
    """The same query as a statement that the server has not seen, and so has no times for."""
    return f"{sql} /* {next(_numbers)} */"


def scans(stats):
    """The tables that a request loaded whole from DuckDB."""
    loads = (step for step in stats["steps"] if step["op"] == "load" and step["device"] == "duckdb")
    return sorted(step["tensor"] for step in loads if not step["cached"])
