"""Every case in tests/cases, cold and warm: DuckDB's answer, computed where the case says."""

from pathlib import Path

import pytest

CASES = sorted((Path(__file__).parents[1] / "cases").glob("*/*.sql"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.parent.name}/{case.stem}")
def test_case(twins, case):
    setup, query = case.read_text().split("\n-- query\n")
    try:
        for statement in twins.oracle.extract_statements(setup):
            twins.oracle.execute(statement.query)
            twins.db.sql(statement.query, route="always" if "SUM(" in statement.query else "never")
        ordered = query.rstrip().splitlines()[-1].startswith(("ORDER BY", "LIMIT"))
        for _ in ("cold", "warm"):
            steps = twins.check(query, ordered=ordered, tolerance=1e-5 if "FLOAT" in setup else 1e-9)["steps"]
            computing = {step["device"] for step in steps if step["op"] not in ("load", "view", "emit")}
            assert "-- expect: any" in setup or twins.device in computing
            assert "-- expect: all" not in setup or computing == {twins.device}
    finally:
        for (name,) in twins.oracle.sql("SELECT table_name FROM duckdb_tables()").fetchall():
            twins.run(f'DROP TABLE "{name}"')
        if "MACRO sum" in setup:
            twins.run("DROP MACRO main.sum")
