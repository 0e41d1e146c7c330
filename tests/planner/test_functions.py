"""Functions of floats, inside and outside their domains."""

import pytest

from generate import extremes

EDGES = ["0", "1", "0.5", "2.5", "1000", "1e-310", "4503599627370497", "710", "1e300", "inf", "nan"]
CALLS = [call for call in (*extremes.UNARY, *extremes.BINARY) if call[0].isalpha() and "(" in call]
CALLS = [call for call in CALLS if not call.startswith(("nullif", "coalesce"))]  # the table has no NULL


@pytest.fixture(scope="module", autouse=True)
def tables(twins):
    edges = f"unnest({[sign + edge for edge in EDGES for sign in ('', '-')]}::DOUBLE[])"
    pairs = f"(SELECT {edges} AS x), (SELECT {edges} AS y)"
    twins.run(f"CREATE OR REPLACE TABLE edges AS SELECT row_number() OVER () AS k, x, y FROM {pairs}")
    halves = "(range - 3000) / 2000 * 10 ** (range % 7 * (range % 3))"
    twins.run(f"CREATE OR REPLACE TABLE halves AS SELECT range AS k, {halves} AS x FROM range(6000)")


def answers(twins, sql):
    result = twins.db.sql(sql, route="always")
    assert {step["device"] for step in result.stats["steps"] if step["op"] not in ("load", "emit")} == {twins.device}
    got, want = result.to_arrow(), twins.oracle.sql(sql).to_arrow_table()
    assert got.schema.types == want.schema.types
    return got.column(1).to_pylist(), want.column(1).to_pylist()


@pytest.mark.parametrize("call", CALLS)
def test_at_the_edges(twins, call):
    got, want = answers(twins, f"SELECT k, {call.format('x', 'y')} FROM edges ORDER BY k")
    assert got == pytest.approx(want, rel=1e-14, abs=1e-320, nan_ok=True)


@pytest.mark.parametrize("kind", ["DOUBLE", "FLOAT"])
@pytest.mark.parametrize("places", [0, 1, 2, 3, 9, 15, -1, -3])
def test_rounding_near_a_half_is_exact(twins, places, kind):
    for name in ("round", "trunc"):
        got, want = answers(twins, f"SELECT k, {name}(x::{kind}, {places}) FROM halves ORDER BY k")
        assert got == want
