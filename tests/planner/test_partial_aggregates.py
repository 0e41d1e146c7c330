"""Kernels do the finest level of a ROLLUP, or each arm of a UNION ALL, and DuckDB merges their rows."""

import pytest

JOIN = "FROM a JOIN b USING (k)"
CALLS = "sum(a.v * b.v), avg(a.v * b.v), count(*), count(b.v) FILTER (i > 9), min(a.v), max(b.v), bool_or(a.v > b.v)"


@pytest.fixture(scope="module", autouse=True)
def tables(twins):
    twins.grid("whole", i=6, k=7)
    twins.run("CREATE OR REPLACE TABLE a AS SELECT nullif(i, 2) AS i, k, nullif(v, 1) AS v FROM whole WHERE k <> i")
    twins.grid("b", k=7, j=5)


def contractions(twins, sql):
    stats = twins.check(sql)
    assert not stats["declined"]
    return [step["op"] for step in stats["steps"]].count("contract")


@pytest.mark.parametrize("sets", ["ROLLUP (i, j)", "CUBE (i, j)", "GROUPING SETS ((i), (j), (), ())", "j, ROLLUP (i)"])
def test_grouping_sets(twins, sets):
    assert contractions(twins, f"SELECT i, j, {CALLS}, GROUPING(j, i), GROUPING(i) {JOIN} GROUP BY {sets}")


@pytest.mark.parametrize("kind", ["FLOAT", "SMALLINT", "BIGINT", "DECIMAL(9, 2)"])
def test_a_total_has_the_type_of_its_parts(twins, kind):
    twins.grid("c", kind, i=6, k=7)
    calls = "sum(x.v * y.v), avg(x.v * y.v), min(x.v)"
    assert contractions(twins, f"SELECT x.i, y.i, {calls} FROM c x JOIN c y USING (k) GROUP BY ROLLUP (1, 2)")


def test_a_total_of_no_rows_is_still_a_row(twins):
    assert twins.kernels(f"SELECT j, count(*), sum(a.v * b.v) {JOIN} WHERE a.v * b.v > 99 GROUP BY ROLLUP (j)")


def test_what_cannot_be_merged_is_declined(twins):
    assert "ROLLUP" in twins.check(f"SELECT j, count(DISTINCT i) {JOIN} GROUP BY ROLLUP (j)")["declined"][0]


@pytest.mark.parametrize("grouping", ["i, j", "ROLLUP (i, j)"])
def test_each_arm_of_a_union_is_contracted(twins, grouping):
    arms = [f"SELECT i, j, a.v * b.v AS v {JOIN}", "SELECT i, j, -whole.v * b.v FROM whole JOIN b USING (k)"]
    rows = f"({' UNION ALL '.join(arms)} UNION ALL SELECT k, j, v FROM b)"
    assert contractions(twins, f"SELECT i, j, sum(v) FROM {rows} WHERE j > 0 GROUP BY {grouping}") >= 2


def test_a_union_of_tables_is_loaded_once(twins):
    twins.grid("narrow", "FLOAT", i=6, k=7)
    sql = "SELECT i, sum(v) FROM (FROM whole UNION ALL FROM narrow) GROUP BY i"
    assert twins.kernels(sql)
    assert [step.get("cached") for step in twins.check(sql)["steps"] if step["op"] == "sql"] == [True]


def test_a_union_without_all_is_not_split(twins):
    arm = f"SELECT i, j, a.v * b.v AS v {JOIN}"
    twins.check(f"SELECT i, j, sum(v) FROM ({arm} UNION {arm}) GROUP BY ALL")
    twins.check(f"SELECT i, j, sum(v) FROM ({arm} UNION ALL {arm} ORDER BY ALL LIMIT 50) GROUP BY ALL")


@pytest.mark.parametrize("call", ["sum", "median"])
def test_one_column_may_be_two_keys(twins, call):
    scaled = "v * (SELECT sum(a.v * b.v) FROM a JOIN b USING (k) WHERE b.j = whole.i)"
    twins.check(f"SELECT i AS x, i AS y, {call}({scaled}) FROM whole GROUP BY ROLLUP (x, y)")
