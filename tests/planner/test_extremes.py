"""Values at the ends of their types give DuckDB's answers, or its errors."""

import pytest

import einquery
from generate import extremes


def test_random_formulas(device_db, request):
    results = [extremes.check(device_db, seed) for seed in range(800 if request.config.getoption("full") else 25)]
    assert [case for _, wrong in results for case in wrong] == []
    assert sum(routed for routed, _ in results) > 10 * len(results)


@pytest.mark.parametrize("wider", ["HUGEINT", "DECIMAL(20,0)"])
def test_an_unsigned_value_past_63_bits_keeps_its_sign(twins, wider):
    twins.run(f"CREATE OR REPLACE TABLE u AS FROM (VALUES (0, 0::UBIGINT), (1, {2**64 - 1})) t(i, v)")
    twins.run("ALTER TABLE u ALTER v TYPE UBIGINT")
    got = twins.db.sql(f"SELECT v::{wider} FROM u", route="always").to_arrow()
    assert got.column(0).to_pylist() == [0, 2**64 - 1]


def test_a_remainder_of_wide_decimals_by_zero_is_an_error(twins):
    twins.run("CREATE OR REPLACE TABLE d AS SELECT 1.5 + range::DECIMAL(4,1) AS x, range::HUGEINT AS y FROM range(3)")
    with pytest.raises(einquery.Error, match="Division by zero"):
        twins.db.sql("SELECT MAX(x % y) FROM d", route="always").to_arrow()
