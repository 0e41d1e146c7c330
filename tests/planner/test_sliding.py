"""Running and moving windows, `lag` and `lead`."""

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
@pytest.mark.parametrize("frame", ["", "DESC", "RANGE BETWEEN 40 PRECEDING AND 1 PRECEDING"])
def test_a_long_sum_is_a_contraction(twins, frame, source):
    assert "contract" in on_kernels(twins, f"sum(v) OVER ({OVER} {frame})", source)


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
        (f"sum(v) OVER ({OVER} ROWS 2 PRECEDING)", "holes", "no gaps"),
        (f"lag(v) OVER ({OVER})", "holes", "no gaps"),
        (f"max(v) OVER ({OVER})", "x", "at most 32 rows"),
        ("sum(v) OVER (ORDER BY t, i)", "x", "one axis"),
        (f"lag(v IGNORE NULLS) OVER ({OVER})", "odd", "IGNORE NULLS"),
        (f"sum(v) OVER ({OVER} ROWS i PRECEDING)", "x", "constants"),
        (f"sum(v) OVER ({OVER} ROWS 2 PRECEDING EXCLUDE CURRENT ROW)", "x", "EXCLUDE"),
    ],
)
def test_other_windows_say_why_duckdb_runs_them(twins, call, source, reason):
    assert reason in twins.check(f"SELECT i, t, {call} FROM {source}")["declined"][0]
