"""Variances, correlations, quantifiers, and counts and extremes of keys."""

import numpy as np
import pytest

from generate.queries import PAIRED

JOINED = "FROM a JOIN b USING (k) GROUP BY i, j"


@pytest.fixture(scope="module", autouse=True)
def tables(twins):
    twins.grid("a", i=6, k=7)
    twins.grid("b", k=7, j=5)
    twins.run("CREATE OR REPLACE TABLE gappy AS SELECT i, k, if(k = 3, NULL, v) AS v FROM a WHERE k < 2 * i - 1")
    twins.run("CREATE OR REPLACE TABLE flat AS SELECT i, k, if(i = 5, v, 0.1e0 * (i + 1)) AS v FROM a")
    day = "if(k = 0, NULL, DATE '2020-03-01' - k::INTEGER)"
    twins.run(f"CREATE OR REPLACE TABLE dated AS SELECT 'n' || i AS name, {day} AS day, k, v FROM a")


@pytest.mark.parametrize("source", ["a", "gappy", "flat"])
@pytest.mark.parametrize("name", PAIRED)
def test_a_statistic_of_pairs(twins, name, source):
    """Among the groups are those with no pair, one pair, and a value that does not vary."""
    stats = twins.check(f"SELECT x.i, y.i, {name}(x.v, y.v) FROM {source} x JOIN {source} y USING (k) GROUP BY ALL")
    assert not stats["declined"]
    assert "sql" not in [step["op"] for step in stats["steps"]]


def test_a_triangle_of_correlations_is_a_contraction(twins):
    sql = "SELECT x.i, y.i, corr(x.v, y.v) FROM a x JOIN a y USING (k) WHERE x.i < y.i GROUP BY ALL"
    assert "contract" in twins.kernels(sql)


@pytest.mark.parametrize("name", ["corr", "covar_samp", "regr_intercept"])
def test_long_series_with_gaps_are_contracted(twins, name):
    """One series is constant, one is far from 0, one has a single value, and one has only NULLs."""
    twins.grid("long", i=9, k=200, where="hash(i, k) % 9 > 0")
    value = "CASE i WHEN 0 THEN 0.1e0 WHEN 1 THEN v + 1e4 WHEN 2 THEN if(k = 5, v, NULL) WHEN 3 THEN NULL ELSE v END"
    twins.run(f"UPDATE long SET v = {value}")
    sql = f"SELECT x.i, y.i, {name}(x.v, y.v) FROM long x JOIN long y USING (k) GROUP BY ALL"
    assert twins.kernels(sql).count("contract") >= 4


def test_a_pair_whose_sums_would_cancel_goes_to_duckdb(twins):
    twins.grid("long", i=4, k=200, where="i > 0 OR k < 100")
    twins.run("UPDATE long SET v = v + 1e8 WHERE i = 1 AND k >= 100")
    stats = twins.check("SELECT x.i, y.i, corr(x.v, y.v) FROM long x JOIN long y USING (k) GROUP BY ALL")
    assert "variance" in stats["declined"][0]


def test_correlations_lose_nothing_to_a_large_mean(twins):
    values = np.random.default_rng(0).normal(size=(4, 500)) + 1e9
    twins.db.upload("far", values, dims=("i", "k"), mode="replace")
    sql = "SELECT x.i, y.i AS j, corr(x.v, y.v) FROM far x JOIN far y USING (k) GROUP BY ALL"
    np.testing.assert_allclose(twins.db.sql(sql, route="always").to_numpy(), np.corrcoef(values - 1e9), atol=1e-10)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT i, stddev(v) = 0, var_pop(v) > 0 FROM flat GROUP BY i",
        "SELECT i, k, (v - avg(v) OVER w) / nullif(stddev_pop(v) OVER w, 0) FROM flat WINDOW w AS (PARTITION BY i)",
        "SELECT i, k, variance(v) OVER (PARTITION BY i ORDER BY k ROWS 2 PRECEDING) = 0 FROM flat",
        "SELECT i, j, sign(covar_pop(a.v, b.v)) FROM flat a JOIN b USING (k) WHERE i < 5 GROUP BY ALL",
        "SELECT stddev(v) = 0 FROM flat WHERE i = 0",
    ],
)
def test_equal_values_have_a_variance_of_exactly_zero(twins, sql):
    assert twins.kernels(sql)


def test_a_layer_norm_is_still_one_step(twins):
    norm = "(v - avg(v) OVER w) / sqrt(var_pop(v) OVER w + 1e-5)"
    assert len(twins.kernels(f"SELECT i, k, {norm} FROM flat WINDOW w AS (PARTITION BY i)")) == 1


@pytest.mark.parametrize(
    "call",
    ["bool_or(a.v > 1 AND b.v > 1)", "bool_and(a.v < 1 OR b.v < 1)", "count(DISTINCT k) FILTER (a.v > 0 AND b.v > 0)"],
)
def test_a_question_about_pairs_is_a_contraction(twins, call):
    assert "contract" in twins.kernels(f"SELECT i, j, {call} {JOINED}")
    assert twins.kernels(f"SELECT i, j, {call} FROM gappy a JOIN b USING (k) GROUP BY i, j")


@pytest.mark.parametrize(
    "call",
    [
        *("min(day), max(day), max(name)", "min(day) FILTER (a.v * b.v > 1)", "max(name) FILTER (j = 1)"),
        *("count(DISTINCT day), count(DISTINCT j)", "count(DISTINCT name) FILTER (a.v > b.v)"),
    ],
)
def test_extremes_and_counts_of_keys_stand_beside_a_product(twins, call):
    stats = twins.check(f"SELECT j, sum(a.v * b.v), {call} FROM dated a JOIN b USING (k) GROUP BY j")
    assert "contract" in [step["op"] for step in stats["steps"]]
    assert not stats["declined"]


@pytest.mark.parametrize("kind", ["DATE", "TIMESTAMP", "TIMESTAMP_NS", "TIMESTAMPTZ"])
def test_times_are_ordered_with_their_infinities_and_nulls(twins, kind):
    times = "['1950-06-01', 'infinity', NULL, '2020-01-01', '-infinity', '1970-01-01', '1969-12-31'][k + 1]"
    twins.run(f"CREATE OR REPLACE TABLE timed AS SELECT i, {times}::{kind} AS t, v FROM a")
    ends = "min(t) FILTER (v > 0)::VARCHAR, max(t) FILTER (v < 1)::VARCHAR"
    assert twins.kernels(f"SELECT i, {ends} FROM timed GROUP BY i")
    for order in ("ASC", "DESC", "ASC NULLS FIRST", "DESC NULLS FIRST"):
        assert twins.kernels(f"SELECT sum(v) FROM timed GROUP BY t ORDER BY t {order}", ordered=True)


def test_a_picked_label_is_not_taken_for_its_position(twins):
    first = "SELECT name, min(day) FILTER (v > 1.5) AS day FROM dated GROUP BY name"
    assert twins.kernels(f"SELECT day, count(*) FROM ({first}) GROUP BY day")
    assert twins.kernels("SELECT i, sum(v), (SELECT max(day) FROM dated WHERE k = 2 * i AND v > 0) FROM a GROUP BY i")


@pytest.mark.parametrize(
    ("call", "advice"),
    [("count(DISTINCT a.v)", "group by it"), ("fsum(a.v * b.v)", "write SUM"), ("sum(a.v ORDER BY k)", "drop the")],
)
def test_what_is_declined_says_what_to_write(twins, call, advice):
    assert advice in twins.check(f"SELECT i, j, {call} {JOINED}")["declined"][0]
