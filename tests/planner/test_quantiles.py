"""Quantiles, products, skewness and kurtosis, over groups and partitions."""

import pytest

import einquery

QUANTILES = [
    "median(v) {}",
    "quantile_cont(v, 0.3) {}",
    "quantile_cont(v, -0.9e0) {}",
    "quantile_disc(v, 0.7) {}",
    "quantile(v, 0) {}",
    "quantile_disc(v, -0.3e0) {}",
    "quantile_disc(day, 0.4) FILTER (v > 0) {}",
]


@pytest.fixture(scope="module", autouse=True)
def tables(twins):
    twins.grid("x", i=40, t=21, where="hash(i, t) % 5 > 0 AND t <= i")
    special = "['inf', '-inf', 'nan'][i % 3 + 1]::DOUBLE"
    odd = f"CASE WHEN t % 7 = 1 OR i = 9 THEN NULL WHEN i % 4 = 0 AND v > 0 THEN {special} ELSE v * 1.1 END"
    twins.run(f"CREATE OR REPLACE TABLE odd AS SELECT i, t, {odd} AS v FROM x")


def on_kernels(twins, calls, source, tolerance=1e-9):
    """Grouped, over partitions and over everything. Gives the operations."""
    selects = {"": "SELECT i, {} FROM {} GROUP BY i", "OVER (PARTITION BY i)": "SELECT i, t, {} FROM {}"}
    for over, select in [*selects.items(), ("", "SELECT {} FROM {}")]:
        stats = twins.check(select.format(", ".join(c.format(over) for c in calls), source), tolerance=tolerance)
        assert not stats["declined"]
        ops = [step["op"] for step in stats["steps"]]
        assert "sql" not in ops
    return ops


@pytest.mark.parametrize("kind", ["DOUBLE", "FLOAT", "INTEGER", "DECIMAL(9, 2)"])
def test_quantiles_have_duckdbs_very_bits(twins, kind):
    day = "DATE '2020-01-01' + t::INTEGER AS day"
    twins.run(f"CREATE OR REPLACE TABLE typed AS SELECT i, t, {day}, TRY_CAST(v * 5 AS {kind}) AS v FROM odd")
    assert "quantile" in on_kernels(twins, QUANTILES, "typed", tolerance=0)


def test_within_group(twins):
    calls = "percentile_cont(0.9) WITHIN GROUP (ORDER BY v), percentile_disc(0.2) WITHIN GROUP (ORDER BY v DESC)"
    assert twins.kernels(f"SELECT i, {calls} FROM odd GROUP BY i").count("quantile") == 2


def test_a_list_of_quantiles(twins):
    calls = "quantile_cont(v, [0.9, 0.1, 0.5]), quantile_disc(v, [-0.25, -1])"
    assert twins.kernels(f"SELECT i, {calls} FROM odd WHERE isfinite(v) OR v IS NULL GROUP BY i").count("quantile") == 2


def test_each_fraction_gets_its_own_answer_and_one_plan_serves_any_range(twins):
    for fraction in ("0.1", "0.2", "0.75", "0.1"):
        assert "quantile" in twins.kernels(f"SELECT i, quantile_cont(v, {fraction}) FROM x GROUP BY i")
        assert "quantile" in twins.kernels("SELECT i, quantile_cont(v, ?) FROM x GROUP BY i", [float(fraction)])
    sql = "SELECT i, median(v) FROM odd WHERE t BETWEEN $1 AND $2 GROUP BY i"
    assert [twins.check(sql, ends)["planned"] for ends in ([0, 9], [7, 7], [5, 35])] == [True, False, False]


def test_products(twins):
    on_kernels(twins, ["product(v) {}", "product(v * 1e200) FILTER (v <> 0) {}"], "odd")


def test_a_product_whose_order_decides_whether_it_overflows_is_left_to_duckdb(twins):
    twins.run("CREATE OR REPLACE TABLE far AS FROM (VALUES (0, 1e300), (1, 1e300), (2, 1e-300), (3, 1e-300)) t(t, v)")
    assert twins.check("SELECT product(v) FROM far")["declined"]


@pytest.mark.parametrize("value", ["v", "nullif(v, 1) + 288", "i / 10"])
def test_skewness_and_kurtosis(twins, value):
    on_kernels(twins, [f"{name}({value}) {{}}" for name in ("skewness", "kurtosis", "kurtosis_pop")], "x")


@pytest.mark.parametrize("name", ["skewness", "kurtosis"])
def test_a_moment_that_is_not_finite_is_an_error(twins, name):
    with pytest.raises(einquery.Error, match="out of range"):
        twins.db.sql(f"SELECT i, {name}(v) FROM odd GROUP BY i", route="always").to_arrow()
