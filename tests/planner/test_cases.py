"""Every case in tests/cases, cold and warm: DuckDB's answer, computed where the case says."""

import json
import re
from pathlib import Path

import duckdb
import pytest

import einquery

CASES = sorted((Path(__file__).parents[1] / "cases").glob("*/*.sql"))


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.parent.name}/{case.stem}")
def test_case(twins, case):
    setup, query = case.read_text().split("\n-- query\n")
    query, _, plain = query.partition("\n-- same as\n")
    route, runs = ("auto", 3) if "-- route: auto" in setup else ("always", 2)
    listed = re.search(r"^-- params: (.*)", setup, re.MULTILINE)
    calls = (json.loads(listed[1]) if listed else [None]) * runs
    ordered = query.rstrip().splitlines()[-1].startswith(("ORDER BY", "LIMIT"))
    try:
        for statement in twins.oracle.extract_statements(setup):
            twins.oracle.execute(statement.query)
            twins.db.sql(statement.query, route="always" if "SUM(" in statement.query else "never")
        for params in calls:
            if case.stem.endswith("_raises"):
                with pytest.raises(duckdb.InvalidInputException):
                    twins.oracle.execute(query, params)
                with pytest.raises(einquery.Error, match="NULL"):
                    twins.db.sql(query, params, route=route)
                continue
            steps = twins.check(query, params, ordered, 1e-5 if "FLOAT" in setup else 1e-9, plain, route=route)["steps"]
            computing = {step["device"] for step in steps if step["op"] not in ("load", "view", "emit")}
            if route == "always":  # where `auto` settles depends on measured times
                assert "-- expect: any" in setup or twins.device in computing
                assert "-- expect: loop" not in setup or "loop" in [step["op"] for step in steps]
                assert "-- expect: all" not in setup or computing == {twins.device}
    finally:
        for (name,) in twins.oracle.sql("SELECT table_name FROM duckdb_tables()").fetchall():
            twins.run(f'DROP TABLE "{name}"')
        if "MACRO sum" in setup:
            twins.run("DROP MACRO main.sum")
