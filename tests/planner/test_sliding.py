"""Running and moving windows, ranks, and the values of other rows."""

import numpy as np
import pytest

OVER = "PARTITION BY i ORDER BY t"


@pytest.fixture(scope="module", autouse=True)
def tables(twins):
    twins.grid("x", i=3, t=50, order="t DESC, i")
    twins.grid("n", "INTEGER", i=3, t=50)
    twins.grid("holes", i=3, t=50, where="(i + t) % 4 > 0")
    odd = "CASE WHEN t % 7 = i THEN NULL WHEN t = 20 THEN ['inf', '-inf', 'nan'][i + 1]::DOUBLE ELSE v END"
    twins.run(f"CREATE OR REPLACE TABLE odd AS SELECT i, t, {odd} AS v FROM x")


def on_kernels(twins, call, source):
    stats = twins.check(f"SELECT i, t, {call} FROM {source}")
    assert not stats["declined"]
    assert "sql" not in [step["op"] for step in stats["steps"]]
    return [step["op"] for step in stats["steps"]]


@pytest.mark.parametrize("source", ["x", "n", "odd"])
@pytest.mark.parametrize("name", ["sum", "avg", "min", "max", "count"])
def test_a_short_frame(twins, name, source):
    frames = ["2 PRECEDING AND 1 FOLLOWING", "3 FOLLOWING AND 5 FOLLOWING", "1 PRECEDING AND 1 PRECEDING"]
    on_kernels(twins, ", ".join(f"{name}(v) OVER ({OVER} ROWS BETWEEN {frame})" for frame in frames), source)


@pytest.mark.parametrize("source", ["x", "n", "odd", "holes"])
@pytest.mark.parametrize(
    "frame",
    [
        "",
        "DESC",
        "RANGE BETWEEN 40 PRECEDING AND 1 PRECEDING",
        "ROWS BETWEEN 37 PRECEDING AND 2 FOLLOWING EXCLUDE CURRENT ROW",
        "// 3 GROUPS BETWEEN 2 FOLLOWING AND UNBOUNDED FOLLOWING",
        "// 3 GROUPS BETWEEN 1 PRECEDING AND 1 FOLLOWING EXCLUDE TIES",
        "ROWS i PRECEDING",
    ],
)
def test_any_frame(twins, frame, source):
    calls = (f"{name}(v) OVER ({OVER} {frame})" for name in ("sum", "avg", "max", "count", "product"))
    assert "window" in on_kernels(twins, ", ".join(calls), source)


def test_a_long_axis_forgets_a_huge_value_and_an_infinity(twins):
    odd = "CASE t WHEN 10 THEN 1e300 WHEN 500 THEN 'inf' WHEN 900 THEN 'nan' ELSE t END::DOUBLE"
    twins.run(f"CREATE OR REPLACE TABLE record AS SELECT range AS t, {odd} AS v FROM range(70000)")
    sql = "SELECT t, sum(v) OVER (ORDER BY t ROWS 89 PRECEDING) AS s FROM record ORDER BY t"
    result = twins.db.sql(sql, route="always")
    assert "window" in [step["op"] for step in result.stats["steps"]]
    np.testing.assert_array_equal(result.to_numpy(), twins.oracle.sql(sql).fetchnumpy()["s"])


@pytest.mark.parametrize("source", ["x", "holes"])
@pytest.mark.parametrize("frame", ["", "ROWS 36 PRECEDING", "RANGE BETWEEN 2 PRECEDING AND 2 FOLLOWING"])
def test_a_spread(twins, frame, source):
    calls = ("stddev(v + 1e6)", "var_pop(i + 0.1e0) = 0", "corr(v, t)")
    over = f"OVER ({OVER} {frame})"
    on_kernels(
        twins,
        ", ".join(call.replace(" = ", f" {over} = ") if "=" in call else f"{call} {over}" for call in calls),
        source,
    )


@pytest.mark.parametrize("call", ["median(v)", "quantile_disc(v, 0.9)", "arg_max(t, v + t / 999)", "kurtosis(v)"])
def test_any_aggregate_of_a_short_frame(twins, call):
    on_kernels(twins, f"{call} OVER ({OVER} ROWS BETWEEN 35 PRECEDING AND 1 FOLLOWING)", "x")
    on_kernels(twins, f"{call} OVER ({OVER} RANGE 6 PRECEDING)", "holes")


@pytest.mark.parametrize("source", ["odd", "holes"])
@pytest.mark.parametrize(
    "window",
    [OVER, "ORDER BY t DESC, i", "PARTITION BY i ORDER BY v DESC NULLS FIRST, t", "PARTITION BY t // 7 ORDER BY i, t"],
)
def test_the_values_of_other_rows(twins, window, source):
    calls = [
        "last_value(v {})",
        "first_value(v {})",
        "nth_value(v, 2 {})",
        "lag(v {})",
        "lead(v, 2, 7 {})",
        "lag('t' || t {})",
    ]
    over = f"OVER ({window} ROWS BETWEEN 5 PRECEDING AND 1 PRECEDING)"
    for nulls in ("", "IGNORE NULLS"):
        on_kernels(twins, ", ".join(f"{call.format(nulls)} {over}" for call in calls), source)


@pytest.mark.parametrize("source", ["n", "odd", "holes"])
@pytest.mark.parametrize(
    "window", ["PARTITION BY i ORDER BY v DESC", "ORDER BY i, v NULLS FIRST", "PARTITION BY v > 0 ORDER BY t // 2"]
)
def test_ranks(twins, window, source):
    ranks = [f"{name}() OVER ({window})" for name in ("rank", "dense_rank", "percent_rank", "cume_dist")]
    places = [f"{call} OVER ({window}, t, i)" for call in ("row_number()", "ntile(7)")]
    on_kernels(twins, ", ".join([*ranks, *places, f"sum(t) OVER ({window})"]), source)


@pytest.mark.parametrize("window", ["PARTITION BY i // 2 ORDER BY v DESC", "ORDER BY v, t // 9", "ORDER BY v, -v"])
def test_a_bounded_rank_of_long_partitions_with_gaps(twins, window):
    twins.grid("long", i=5, t=300, where="hash(i, t) % 3 > 0 AND (i < 4 OR t < 4)")
    for test in ("rank() OVER w = 1", "dense_rank() OVER w < 4"):
        assert twins.kernels(f"SELECT i, t, v + 1 FROM long WHERE t <> 9 WINDOW w AS ({window}) QUALIFY {test}")


@pytest.mark.parametrize("name", ["rank", "dense_rank"])
@pytest.mark.parametrize("value", ["v", "v + t / 9999"])
def test_a_bounded_rank_keeps_every_tie_of_a_top_k(twins, name, value):
    twins.grid("long", i=3, t=1500)
    sql = f"SELECT *, {name}() OVER (PARTITION BY i ORDER BY {value}) AS r FROM long QUALIFY r <= 2"
    for _ in range(2):
        stats = twins.check(sql)
    assert not stats["planned"]
    assert max(step["shape"][-1] for step in stats["steps"] if step["op"] == "top_k") < 750


@pytest.mark.parametrize(
    "call",
    [
        "max(v) OVER (PARTITION BY i ORDER BY t // 3 RANGE 1 PRECEDING)",
        "avg(v) OVER (PARTITION BY i ORDER BY DATE '2020-01-01' + (t * t)::INTEGER RANGE INTERVAL 60 DAY PRECEDING)",
        f"count(*) FILTER (v > 0) OVER ({OVER} RANGE 4 PRECEDING)",
        f"regr_slope(v, t) OVER ({OVER} RANGE 6 PRECEDING)",
    ],
)
def test_a_range_allows_ties_and_gaps(twins, call):
    on_kernels(twins, call, "holes")


def test_a_key_that_is_also_computed_with_stays_an_axis(twins):
    twins.grid("fresh", i=3, t=50)
    assert "top_k" not in on_kernels(twins, f"(v - lag(v) OVER ({OVER})) / (t - lag(t) OVER ({OVER}))", "fresh")


@pytest.mark.parametrize("source", ["n", "odd"])
@pytest.mark.parametrize("call", ["v - lag(v)", "lead(v, 2, 7)", "lag(v, -3, v)", "lead(v, 99)", "lag('t' || t, 2)"])
def test_a_shift(twins, call, source):
    on_kernels(twins, f"{call} OVER ({OVER} DESC)", source)


def test_a_stencil_shifts_along_each_axis(twins):
    on_kernels(twins, f"lag(v) OVER ({OVER}) + lead(v) OVER (PARTITION BY t ORDER BY i) - 2 * v", "x")


def test_a_running_total_of_an_aggregate_comes_in_its_order(twins):
    assert twins.kernels("SELECT t, sum(sum(v)) OVER (ORDER BY t) FROM x GROUP BY t", ordered=True)


@pytest.mark.parametrize(
    ("call", "source", "reason"),
    [
        ("sum(v) OVER (PARTITION BY i ORDER BY t // 2 ROWS 2 PRECEDING)", "x", "has ties"),
        (f"median(v) OVER ({OVER})", "x", "adjacent cells"),
        ("count(*) OVER (PARTITION BY i ORDER BY v RANGE 1 PRECEDING)", "x", "along a key"),
        (f"lag(v, i) OVER ({OVER})", "x", "constant"),
    ],
)
def test_other_windows_say_why_duckdb_runs_them(twins, call, source, reason):
    assert reason in twins.check(f"SELECT i, t, {call} FROM {source}")["declined"][0]
