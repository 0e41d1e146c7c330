"""`arg_min` and `arg_max`. Of tied rows, DuckDB takes a small table's first, and kernels the grid's."""

import pytest


@pytest.fixture(scope="module", autouse=True)
def tables(twins):
    twins.grid("x", i=5, j=3, t=40)
    untied = "(v * 8)::INTEGER * 120 + j * 40 + t"
    twins.run(f"CREATE OR REPLACE TABLE holes AS SELECT i, j, t, {untied} AS v FROM x WHERE (i + j + t) % 4 > 0")
    odd = "CASE WHEN t % 7 = 0 OR i = 4 THEN NULL WHEN i < 3 THEN ['inf', '-inf', 'nan'][i + 1]::FLOAT ELSE v END"
    twins.run(f"CREATE OR REPLACE TABLE odd AS SELECT i, j, t, ({odd})::FLOAT AS v FROM x")


@pytest.mark.parametrize("source", ["x", "holes", "odd"])
@pytest.mark.parametrize(
    "call",
    [
        "arg_min(t, v)",
        "max_by('t' || t, v)",
        "argmax(v, t * 3 + j)",
        "arg_max_null(v, t * 3 - j)",
        "min_by(nullif(t % 3, 1), v) FILTER (t > 2)",
        "arg_max(v * 2, DATE '2020-01-01' - (t * 3 + j)::INTEGER)",
        "arg_min(j * 100 + t, v)",
        "arg_min(i + t, -v)",
    ],
)
def test_grouped(twins, call, source):
    for keys in ("i", "i, j", "i, t // 7"):
        stats = twins.check(f"SELECT {keys}, {call} FROM {source} GROUP BY {keys}")
        assert not stats["declined"]
        assert "top_k" in [step["op"] for step in stats["steps"]]


@pytest.mark.parametrize("source", ["x", "holes", "odd"])
@pytest.mark.parametrize("name", ["first", "last", "any_value"])
@pytest.mark.parametrize("direction", ["", "DESC", "NULLS FIRST", "DESC NULLS FIRST"])
def test_the_first_or_last_in_an_order(twins, source, name, direction):
    calls = (f"{name}(v ORDER BY {key} {direction})" for key in ("t", "nullif(t * 7 % 40, 21)", "'t' || t"))
    sql = f"SELECT i, j, {', '.join(calls)}, {name}(t ORDER BY t {direction}) FILTER (v > 1) FROM {source} GROUP BY ALL"
    assert not twins.check(sql)["declined"]


@pytest.mark.parametrize("order", ["v, t", "v DESC NULLS LAST, t DESC", "abs(v) NULLS FIRST, t"])
def test_distinct_on_keeps_the_first_row_of_each_group(twins, order):
    for source in ("x", "holes", "odd"):
        sql = f"SELECT DISTINCT ON (i, j) i, j, t, v FROM {source} ORDER BY i, j, {order}"
        assert "top_k" in twins.kernels(sql, ordered=True) or source == "odd"  # DuckDB sorts its NULLs


def test_over_a_partition_and_over_no_rows(twins):
    assert "top_k" in twins.kernels("SELECT *, arg_max(t, v) OVER (PARTITION BY i, j) FROM x WHERE j < 2 AND t < 3")
    assert "top_k" in twins.kernels("SELECT arg_max(t, v) FROM x WHERE v > 9")


def test_one_plan_serves_any_range(twins):
    sql = "SELECT i, j, arg_min(t, v) FROM odd WHERE t BETWEEN $1 AND $2 GROUP BY ALL"
    assert [twins.check(sql, ends)["planned"] for ends in ([0, 9], [7, 7], [20, 35])] == [True, False, False]
