"""Groups and joins by a key that kernels compute."""

import numpy as np
import pytest

AGGREGATES = "count(*), sum(t), avg(t), min(t), stddev(t)"


@pytest.fixture(scope="module", autouse=True)
def tables(twins):
    twins.grid("x", i=6, t=50)
    twins.grid("lut", k=4, n=3, where="k + n > 0")
    odd = "CASE WHEN t % 7 = i THEN NULL WHEN t = 20 THEN ['inf', '-inf', 'nan'][i % 3 + 1]::FLOAT ELSE v + 0.01 END"
    twins.run(f"CREATE OR REPLACE TABLE odd AS SELECT i, t, ({odd})::FLOAT AS v FROM x WHERE (i + t) % 9 > 0")
    twins.run("CREATE OR REPLACE TABLE daily AS SELECT i, DATE '2020-01-01' + t::INT AS d, v + t / 999 AS v FROM x")
    twins.run("CREATE OR REPLACE VIEW peaks AS SELECT t, arg_max(i, v + i / 99) AS k, max(v) AS v FROM x GROUP BY t")


def all_on_kernels(twins, sql, params=None):
    stats = twins.check(sql, params)
    assert not stats["declined"]
    ops = [step["op"] for step in stats["steps"]]
    assert "sql" not in ops
    return ops


@pytest.mark.parametrize("source", ["x", "odd"])
@pytest.mark.parametrize(
    "key",
    [
        "floor(v)",
        "floor(v / 0.5) * 0.5 + 0.25",
        "round(v::DOUBLE + 3, 1)",
        "floor(log10(abs(v)))",
        "v > 0",
        "sign(v), floor(v * v)",
        "CASE WHEN v < 0 THEN 'cold' WHEN v < 1 THEN 'mild' END",
    ],
)
def test_a_histogram(twins, key, source):
    assert "bins" in all_on_kernels(twins, f"SELECT i, {key}, {AGGREGATES} FROM {source} GROUP BY ALL")


@pytest.mark.parametrize(
    "key",
    [
        "floor(v - avg(v) OVER (PARTITION BY i) + 1e-6)",
        "floor(v / stddev(v) OVER (PARTITION BY i))",
        "count(*) FILTER (v > 0) OVER (PARTITION BY t)",
        "ntile(4) OVER (ORDER BY v, i, t)",
    ],
)
def test_a_kernels_result_as_a_key(twins, key):
    assert "bins" in all_on_kernels(
        twins, f"SELECT b, {AGGREGATES}, median(v) FROM (SELECT *, {key} AS b FROM x) GROUP BY b"
    )


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT k, i, avg(x.v) FROM x JOIN peaks USING (t) GROUP BY ALL",
        "SELECT n, sum(peaks.v * lut.v) FROM peaks JOIN lut USING (k) GROUP BY n",
        "SELECT 'k' || k // 2, sum(v) FROM peaks WHERE k <> 1 GROUP BY ALL",
        "SELECT t, v - avg(v) OVER (PARTITION BY k), rank() OVER (PARTITION BY k ORDER BY v) FROM peaks",
        "SELECT k, n, sum(lut.v * t) FROM odd JOIN lut ON k = floor(odd.v) GROUP BY ALL",
        "SELECT i, t, x.v * lut.v FROM x JOIN lut ON k / 4 = abs(x.v)",
        "SELECT month(d), max(d) FROM (SELECT arg_min(d, v) AS d FROM daily GROUP BY i) GROUP BY 1",
    ],
)
def test_picked_and_computed_keys_need_no_duckdb(twins, sql):
    all_on_kernels(twins, sql)


def test_a_join_that_needs_the_labels_runs_in_two_stages(twins):
    stats = twins.check("SELECT n, sum(v) FROM lut WHERE k IN (SELECT k FROM peaks WHERE t < 3) GROUP BY n")
    assert not stats["declined"]
    assert [step["op"] for step in stats["steps"]].count("sql") == 1


def test_a_wrong_estimate_of_the_range_costs_one_more_plan(twins):
    sql = "SELECT floor(1e6 / s) AS b, count(*) FROM (SELECT sum(v) AS s FROM x GROUP BY t) GROUP BY b"
    assert "reduce" in twins.kernels(sql)
    assert not twins.check(sql)["planned"]


def test_new_values_in_the_assumed_range_keep_the_plan_and_the_same_values_their_bits(twins):
    rng, planned = np.random.default_rng(0), []
    sql = "SELECT floor(v) AS b, sum(v) AS v FROM changing GROUP BY b"
    for scale in (10, 9, 11, 500):
        cells = rng.random((40, 500)) * scale
        twins.db.upload("changing", cells, dims=("i", "t"), mode="replace")
        first, again = (twins.db.sql(sql, route="always") for _ in range(2))
        np.testing.assert_allclose(first.to_numpy(), np.bincount(cells.astype(int).ravel(), cells.ravel()), 1e-13)
        assert first.to_numpy().tobytes() == again.to_numpy().tobytes()
        planned.append(first.stats["planned"])
    assert planned == [True, False, False, True]


def test_the_width_of_a_bin_may_be_an_argument(twins):
    for width in (0.5, 0.25, 0.5):
        assert "bins" in all_on_kernels(twins, "SELECT floor(v / $1) * $1 AS b, count(*) FROM x GROUP BY b", [width])
