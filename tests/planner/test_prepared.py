"""A statement is planned once. New arguments, new literals and new values over the same keys are bound."""

import datetime
import decimal
import random
import uuid

import numpy as np
import pytest

import einquery
from support.statements import first_run

JOIN = "FROM a JOIN b USING (k)"


@pytest.fixture(scope="module", autouse=True)
def tables(twins):
    twins.grid("a", i=20, k=40, where="hash(i, k) % 7 > 0")
    twins.grid("b", k=40, j=30)
    twins.grid("wide", t=400, x=2000)
    twins.run(
        "CREATE OR REPLACE TABLE named AS SELECT 'n' || i AS name, DATE '2020-01-01' + i::INT AS day, "
        "TIMESTAMP '2020-01-01' + to_hours(i) AS time, (i / 4)::FLOAT AS lat, i::TINYINT AS tiny, k, v FROM a"
    )
    twins.run("CREATE OR REPLACE TABLE daily AS SELECT day, k, v FROM named")


def plans(twins, calls, ordered=False):
    """Which of the calls had to plan. Kernels must do all of each."""
    planned = []
    for sql, params in calls:
        stats = twins.check(sql, params, ordered)
        assert any("kernel" in step for step in stats["steps"]), stats["declined"]
        assert "sql" not in [step["op"] for step in stats["steps"]]
        planned.append(stats["planned"])
    return planned


@pytest.mark.parametrize(
    ("sql", "calls"),
    [
        (f"SELECT j, SUM(a.v * b.v) {JOIN} WHERE i = ? GROUP BY j", [[3], [7], [99], [0]]),
        (f"SELECT i, j, SUM(a.v * b.v) {JOIN} WHERE i = $i GROUP BY ALL", [{"i": 3}, {"i": 99}, {"i": 7}]),
        (f"SELECT i, j, AVG(a.v * b.v) {JOIN} WHERE k BETWEEN ? AND ? GROUP BY ALL", [[3, 9], [0, 39], [9, 3]]),
        (f"SELECT i, j, SUM(a.v * b.v * ?) {JOIN} GROUP BY ALL", [[0.5], [-2.0], [0.0], [1e300]]),
        (f"SELECT i, j, tanh(SUM(a.v * b.v) / $1) + $1 {JOIN} GROUP BY ALL", [[2], [30], [7]]),
        (f"SELECT j, SUM(a.v * b.v) {JOIN} WHERE i IN (?, ?) GROUP BY j", [[1, 2], [5, 5], [19, 77]]),
        (f"SELECT j, SUM(a.v * b.v) {JOIN} WHERE i IN ? GROUP BY j", [[[1, 2]], [[5]], [[0, 4, 19, 77]]]),
        (f"SELECT j, SUM(a.v * b.v) {JOIN} WHERE i = ANY(?) GROUP BY j", [[[1, 2]], [[5]], [[0, 4, 19]]]),
        ("SELECT i, SUM(v) FILTER (k < ?), MAX(v) FROM a WHERE v > ? GROUP BY i", [[5, 0.5], [30, -1.0], [0, 9.0]]),
        ("SELECT i, SUM(v * exp(-k / ?)) FROM a WHERE k % ? = 0 GROUP BY i", [[5.0, 2], [30.0, 3]]),
        ("SELECT k, SUM(v) FROM named WHERE name = ? GROUP BY k", [["n1"], ["n12"], ["it's"]]),
        ("SELECT k, SUM(v) FROM named WHERE name LIKE ? GROUP BY k", [["n1%"], ["%2"], ["x"]]),
        ("SELECT k, SUM(v) FROM named WHERE time >= ? GROUP BY k", [["2020-01-01 03:00:00"], ["2020-1-1 7:00"]]),
        ("SELECT k, SUM(v) FROM named WHERE lat < ? AND tiny > ? GROUP BY k", [[2.6, 3], [0.1, -200], [9.0, 7]]),
        ("SELECT k, SUM(v) FROM named WHERE day < ? GROUP BY k", [[datetime.date(2020, 1, n)] for n in (4, 9, 1)]),
        ("SELECT i, SUM(v * $1[k - 3]) FROM a GROUP BY i", [[[n / 8 - seed for n in range(30)]] for seed in range(3)]),
        (
            "SELECT k, SUM(v * exp((day - ?) / 7)) FROM daily GROUP BY k",
            [[datetime.date(2020, 1, n)] for n in (9, 4, 25)],
        ),
        ("SELECT k, SUM(v * jaro_similarity(name, ?)) FROM named GROUP BY k", [["n1"], ["n12"], ["x"]]),
        ("SELECT ? AS tag, ? AS n, k, SUM(v) FROM a GROUP BY k", [["x", 1], ["y'z", 200_000]]),
        ("WITH p AS (SELECT ? AS low) SELECT i, SUM(v) FROM a, p WHERE k > low GROUP BY i", [[3], [20]]),
        (
            "WITH q AS (SELECT generate_subscripts(l, 1) - 1 AS k, unnest(l) AS v FROM (SELECT ?::FLOAT[] AS l)) "
            "SELECT j, SUM(b.v * q.v) FROM b JOIN q USING (k) GROUP BY j",
            [[[n / 8 - seed for n in range(40)]] for seed in range(3)],
        ),
    ],
)
def test_new_arguments_are_bound(twins, sql, calls):
    sql = first_run(sql)
    assert plans(twins, [(sql, params) for params in calls]) == [True] + [False] * (len(calls) - 1)


@pytest.mark.parametrize(
    ("tail", "calls"),
    [
        ("ORDER BY s DESC, j LIMIT ?", [[3], [10], [1], [0]]),
        ("ORDER BY s, j LIMIT ? OFFSET ?", [[3, 0], [2, 5], [4, 9]]),
        ("QUALIFY row_number() OVER (ORDER BY s, j) <= ?", [[3], [9], [1]]),
    ],
)
def test_a_limit_is_bound(twins, tail, calls):
    sql = first_run(f"SELECT j, SUM(a.v * b.v) AS s {JOIN} GROUP BY j {tail}")
    assert not any(plans(twins, [(sql, params) for params in calls], ordered="LIMIT" in tail)[1:])
    twins.check(sql, [25] * len(calls[0]), ordered="LIMIT" in tail)


@pytest.mark.parametrize(
    ("text", "values"),
    [
        (f"SELECT j, SUM(a.v * b.v) AS s {JOIN} WHERE i = {{}} GROUP BY j", [1, 2, 3, 17, 99]),
        (f"SELECT j, SUM(a.v * b.v * {{}}) {JOIN} GROUP BY j", ["0.25", "1.75", "3.10", "9.99"]),
        (f"SELECT j, {{0}} * SUM(a.v * b.v) {JOIN} GROUP BY j HAVING {{0}} * SUM(a.v * b.v) > 0", [-1, -2, -3, -4]),
        ("SELECT k, SUM(v) FROM named WHERE name > '{}' GROUP BY k", ["n1", "n2", "n''", "-- /*"]),
        ("SELECT k, SUM(v) FROM named WHERE day > DATE '2020-01-0{}' GROUP BY k", [1, 2, 3, 9]),
        ("SELECT k, SUM(v) FROM named WHERE time < day + INTERVAL {} HOUR AND k < 50 GROUP BY k", [1, 2, 3, 9]),
        ("SELECT k, SUM(v) FROM named WHERE tiny = {} GROUP BY k", [1, 2, 3, 9]),
        (
            "WITH q AS (SELECT generate_subscripts(l, 1) AS k, unnest(l) AS v FROM (SELECT {}::FLOAT[] AS l)) "
            "SELECT j, SUM(b.v * q.v) AS s FROM b JOIN q USING (k) GROUP BY j",
            ["[0.25, -1.5, 2.0]", "[1.25, 0.5, -3.0]", "[-0.75, 1.5, 1.0]", "[2.25, 2.5, 2.0]"],
        ),
    ],
)
def test_literals_that_change_are_bound_from_the_third_call(twins, text, values):
    text = first_run(text)
    for value in values[:2]:
        twins.check(text.format(value))
    assert not any(plans(twins, [(text.format(value), None) for value in values[2:]]))


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("SELECT i, k % 3, SUM(v) FROM a GROUP BY 1, 2 ORDER BY {}, 1, 2", [1, 2, 3]),
        ("SELECT k // {0}, SUM(v) FROM a GROUP BY k // {0}", [2, 3, 4]),
        ("SELECT n, SUM(v * n) FROM a, range({}) t(n) GROUP BY n", [2, 3, 4]),
        ("SELECT i, round(SUM(v::DECIMAL(9, 3)), {}) FROM a GROUP BY i", [0, 1, 2]),
        ("SELECT date_part('{}', time), SUM(v) FROM named GROUP BY ALL", ["hour", "day", "epoch"]),
        ("SELECT k, SUM(v), typeof(MAX(tiny + {})) FROM named GROUP BY k", [1, 2, 300, 3, 2**40, 4]),
        ("SELECT k, SUM(v), MAX(tiny * {}) FROM named GROUP BY k", ["1.5", "2.5", "1.25", "1e0", "10.5"]),
        ("SELECT i, SUM(v * {}), SUM(v * 2) FROM a GROUP BY i", [2, 3, 2, 4]),
        ("SELECT i, SUM(v) - {} ** 2 AS s FROM a GROUP BY i", [2, 3, -2, -3]),
        ("SELECT i, SUM(v) * {}::INT AS s FROM a GROUP BY i", [2, 3, -2, -3]),
        ("SELECT i, k, AVG(v) OVER (PARTITION BY i ORDER BY k RANGE {} PRECEDING) AS s FROM a", [1, 2, 3]),
        ("SELECT i, SUM(v) AS s /* /* {} */ */ FROM a GROUP BY i", [1, 2, 3]),
        ("SELECT i, SUM(v) AS s, $$ {0} $$ AS t, E'\\'{0}' AS \"{0}\" FROM a GROUP BY i", [1, 2, 3]),
        ("SELECT i, SUM(v) AS s, INTERVAL '{}' DAY FROM a GROUP BY i", [1, 2, 3]),
        ("SELECT * FROM (SELECT i, SUM(v + {}) FROM a GROUP BY i)", [1, 2, 3]),
    ],
)
def test_a_literal_that_decides_the_plan_is_not_taken_for_another(twins, text, values):
    text = first_run(text)
    for value in values * 2:
        assert twins.kernels(text.format(value), ordered="ORDER BY {}" in text)


def test_long_decimals_become_the_same_floats_as_in_duckdb(twins):
    rng = random.Random(0)
    text = first_run("SELECT i, SUM(v * 0) + {0}::DOUBLE AS d, (SUM(v * 0) + {0}::FLOAT) AS f FROM a GROUP BY i")
    for digits in (7, 16, 22):
        for _ in range(20):
            twins.check(text.format(f"{rng.uniform(1, 9):.{digits}f}"), tolerance=0)
    twins.check(text.format("1.0000000596046447753906250001"), tolerance=0)  # just over half way between two floats


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 7, -(2**31) - 1, 2**63, 2**70, 0.5, float("inf"), float("nan"), -0.0, "3", ""),
        *(decimal.Decimal("1.50"), decimal.Decimal("15"), datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 1, 5)),
        *(datetime.datetime(2020, 1, 1, 5, tzinfo=datetime.UTC), datetime.time(1, 2), datetime.timedelta(hours=30)),
        *(uuid.UUID(int=5), [uuid.UUID(int=5)], b"\0'", [], [1, None], [1, 2.5], [[1], [2]], ["a'"], [2**40], {"x": 1}),
    ],
    ids=repr,
)
def test_parameters_of_every_type(twins, value):
    for sql in [
        "SELECT k, SUM(v), $1 AS p, typeof($1), $1::VARCHAR FROM named GROUP BY k",
        "SELECT k, SUM(v * $1) FROM named GROUP BY k",
        "SELECT k, SUM(v), SUM(~(tiny + $1)) FROM named GROUP BY k",
        *(f"SELECT k, SUM(v) FROM named WHERE {key} <= $1 GROUP BY k" for key in ("tiny", "lat", "name", "time")),
    ]:
        try:
            twins.oracle.execute(sql, [value]).fetchall()
        except Exception:
            with pytest.raises(einquery.Error):
                twins.db.sql(sql, [value], route="always").to_arrow()
        else:
            twins.check(sql, [value])


def shapes(stats):
    return [np.prod(step["shape"]) for step in stats["steps"] if "kernel" in step]


@pytest.mark.parametrize(
    ("sql", "calls"),
    [
        ("SELECT i, SUM(v * $1[k + 1]) FROM a GROUP BY i", [[0.5] * 40, [1.0, None] * 20, [0.25], []]),
        ("SELECT $1[k + 1] AS g, SUM(v) FROM a GROUP BY g", [[1, 2] * 20, [3, 4] * 20]),
        ("SELECT k, SUM(v * levenshtein(name, ?)) FROM named GROUP BY k", ["n1", "x" * 300, None, "n2"]),
        ("SELECT i, SUM(k // ?) FROM a GROUP BY i", [2, -3, 50, 1]),
    ],
)
def test_weights_that_leave_what_was_planned_for(twins, sql, calls):
    for value in calls:
        twins.check(sql, [value])


def test_a_range_reads_only_a_window_of_its_axis(twins):
    sql = first_run("SELECT x, AVG(v) FROM wide WHERE t BETWEEN ? AND ? GROUP BY x")
    ranges = [(10, 40), (369, 399), (390, 420), (7, 7), (9, 3), (100, 140)]
    assert plans(twins, [(sql, list(limits)) for limits in ranges]) == [True] + [False] * 5
    assert max(shapes(twins.check(sql, [0, 30]))) < 2000 * 100
    for limits in ([0, 150], [0, 399], [5, 6]):
        twins.check(sql, limits)


@pytest.mark.parametrize("tail", ["GROUP BY ALL", "GROUP BY ALL ORDER BY s DESC, q.x LIMIT 5"])
def test_a_key_costs_one_row_of_a_product(twins, tail):
    sql = first_run(f"SELECT p.x, q.x, SUM(p.v * q.v) AS s FROM wide p JOIN wide q USING (t) WHERE p.x = ? {tail}")
    assert plans(twins, [(sql, [key]) for key in (5, 1999, -1)], ordered="LIMIT" in tail) == [True, False, False]
    assert max(shapes(twins.check(sql, [7]))) < 2000 * 100


def test_a_bound_filter_gives_the_array_that_its_rows_would(twins):
    sql = "SELECT t, x, v * 2 AS v FROM wide WHERE t BETWEEN ? AND ? AND x IN ?"
    for params in ([3, 5, [1, 9]], [390, 500, [0]], [5, 3, [1]]):
        got, want = (twins.db.sql(sql, params, route=route).to_xarray(("t", "x")) for route in ("always", "never"))
        assert got.equals(want)


@pytest.mark.parametrize("kind", ["DOUBLE", "FLOAT", "INTEGER"])
def test_new_values_over_the_same_keys_are_bound(twins, kind):
    twins.grid("w", kind, k=40, j=6, where="k + j > 0")
    sql, calls = first_run("SELECT x.j, y.j, SUM(x.v * y.v) FROM w x JOIN w y USING (k) GROUP BY ALL"), []
    for write in ["UPDATE w SET v = -v", "UPDATE w SET v = v + 1", "CREATE OR REPLACE TABLE w AS FROM w", "FROM w"]:
        calls += plans(twins, [(sql, None)])
        twins.run(write)
    assert calls == [True, False, False, False]
    for change in ["v = NULL WHERE k = 3", "v = 40000 WHERE k = 4", "j = 9 WHERE j = 2"]:
        twins.run(f"UPDATE w SET {change}")
        twins.check(sql)


def test_a_stored_result_is_the_next_statements_input_where_it_lies(twins):
    twins.db.sql("CREATE OR REPLACE TABLE doubled AS SELECT t, x, v * 2 AS v FROM wide", route="always")
    steps = twins.db.sql("SELECT t, MAX(v) FROM doubled GROUP BY t", route="always").stats["steps"]
    (load,) = (step for step in steps if step["op"] == "load")
    assert load["device"] == twins.device and (load["cached"] or twins.device == "cpu")


def test_what_duckdb_computes_from_an_argument_is_computed_again_and_not_planned_again(twins):
    rows = "SELECT k, mad(v + ?) AS v FROM b GROUP BY k"
    sql = first_run(f"SELECT i, SUM(a.v * m.v) FROM a JOIN ({rows} ORDER BY k) m USING (k) GROUP BY i")
    for number, shift in enumerate((1.0, 2.0, 2.0)):
        stats = twins.check(sql, [shift])
        assert stats["planned"] == (not number)
        assert [step.get("cached") for step in stats["steps"] if step["op"] == "sql"] == [None]


def test_a_temporary_table_is_planned_for_once_and_serves_only_its_session(twins):
    sql = "SELECT k, SUM(v * ?) AS v FROM own GROUP BY k ORDER BY k"
    with twins.db.session() as first, twins.db.session() as second:
        for round_ in range(3):
            for number, session in enumerate((first, second)):
                cells = np.arange(12.0).reshape(3, 4) + 10 * round_ + number
                session.upload("own", cells, dims=("i", "k"), temporary=True, mode="replace")
                result = session.sql(sql, [2.0], route="always")
                np.testing.assert_array_equal(result.to_numpy(), 2 * cells.sum(0))
                assert result.stats["planned"] == (not round_)


@pytest.mark.parametrize("dtype", ["float64", "float32", "int16"])
def test_an_inline_array_is_bound(twins, dtype):
    rng, b = np.random.default_rng(0), twins.db.sql("FROM b").to_numpy()
    for number in range(3):
        x = rng.integers(64, 99, 40).astype(dtype)
        result = twins.db.einsum("k,kj->j", x, "b")
        np.testing.assert_allclose(result.to_numpy(), x @ b)
        assert result.stats["planned"] == (not number)


def test_stats_account_for_the_request(twins):
    stats = twins.check(first_run(f"SELECT i, j, SUM(a.v * b.v) {JOIN} GROUP BY ALL"))
    assert (
        0
        < stats["planning_ms"] + sum(step.get("elapsed_ms", 0) for step in stats["steps"])
        <= stats["elapsed_ms"] + 0.1
    )


def test_what_duckdb_computes_from_values_is_a_step(twins):
    twins.run("CREATE OR REPLACE TABLE lists AS SELECT i, list(v ORDER BY k) AS l FROM a GROUP BY i")
    sql = "SELECT x.i, MAX(len(list_intersect(x.l, y.l))) FROM lists x, lists y GROUP BY x.i"
    first, second = ([step for step in twins.check(sql)["steps"] if step["op"] == "sql"] for _ in range(2))
    assert first[0]["elapsed_ms"] > 0 and second


@pytest.mark.parametrize("test", ["<", ">=", "=", "<>"])
def test_an_enum_is_compared_in_its_own_order(twins, test):
    kind = "ENUM('low', 'mid', 'high')"
    twins.run(
        f"CREATE OR REPLACE TABLE graded AS SELECT ['low', 'mid', 'high'][i + 1]::{kind} AS grade, k, v "
        "FROM a WHERE i < 3"
    )
    for grade in ("mid", "high", "low"):
        twins.check(f"SELECT SUM(v), COUNT(*) FROM graded WHERE grade {test} ?::{kind}", [grade])


@pytest.mark.parametrize("test", ["i IN ", "i not in", "-i * 3000000000 IN "])
def test_a_written_set_of_keys_may_change_its_length(twins, test):
    rng, scale = random.Random(0), -3_000_000_000 if "*" in test else 1
    sets = [tuple(scale * rng.randrange(-2, 400) for _ in range(count)) for count in (8, 30, 9, 500)]
    calls = [(f"SELECT k, SUM(v) FROM a WHERE {test}{(*keys, scale)} GROUP BY k", None) for keys in sets]
    assert plans(twins, calls)[2:] == [False, False]


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT k, SUM(v) FROM (SELECT i::VARCHAR AS i, k, v FROM a) WHERE i IN {} GROUP BY k",
        "SELECT k, SUM(v) FROM named WHERE lat IN {} GROUP BY k",
        "SELECT k, SUM(v) FROM named WHERE tiny IN {} GROUP BY k",
        "SELECT i IN {}, SUM(v) FROM a GROUP BY ALL",
        "SELECT k, SUM(v) FROM (SELECT nullif(i, 3) AS i, k, v FROM a) WHERE i NOT IN {} GROUP BY k",
        "PIVOT (SELECT i, k, SUM(v) AS v FROM a GROUP BY ALL) ON i IN {} USING MAX(v)",
    ],
)
def test_a_written_set_of_keys_anywhere(twins, sql):
    for first in range(3):
        twins.check(sql.format(tuple(range(first, 9 + 2 * first))))
