"""Subqueries, and outer, semi and anti joins, stay on kernels and give DuckDB's rows."""

import pytest

import einquery

PRODUCT = "SELECT i, j, SUM(a.v * b.v) FROM a JOIN b USING (k)"


@pytest.fixture(scope="module", autouse=True)
def tables(twins):
    twins.grid("a", i=6, k=7)
    twins.grid("b", k=7, j=5)
    twins.grid("bias", j=5, where="j <> 2")
    twins.grid("holes", i=6, j=5, where="(i + 2 * j) % 3 > 0")
    twins.run("CREATE OR REPLACE TABLE tags AS FROM (VALUES (0, 'x'), (2, 'y'), (3, 'x'), (NULL, 'z')) t(i, tag)")


@pytest.mark.parametrize(
    "sql",
    [
        f"{PRODUCT} WHERE EXISTS (FROM tags WHERE tags.i = a.i AND tag = 'x') GROUP BY ALL",
        f"{PRODUCT} WHERE NOT EXISTS (FROM tags WHERE tags.i = a.i) GROUP BY ALL",
        f"{PRODUCT} WHERE (i, j) IN (SELECT i, j FROM holes WHERE v > 0) GROUP BY ALL",
        f"{PRODUCT} WHERE (i, j) NOT IN (SELECT i, j FROM holes) GROUP BY ALL",
        f"{PRODUCT} WHERE j IN (SELECT j FROM holes WHERE holes.i = a.i) GROUP BY ALL",
        f"{PRODUCT} WHERE EXISTS (FROM tags WHERE tags.i > a.i) GROUP BY ALL",
        f"{PRODUCT} ANTI JOIN tags USING (i) GROUP BY ALL",
        f"{PRODUCT} SEMI JOIN holes USING (i, j) GROUP BY ALL",
        f"{PRODUCT} LEFT JOIN tags USING (i) WHERE tags.i IS NULL GROUP BY ALL",
        "SELECT tag, j, SUM(a.v * b.v) FROM a LEFT JOIN tags USING (i) JOIN b USING (k) GROUP BY ALL",
        "SELECT i, j, SUM(a.v * b.v) + COALESCE(bias.v, 9) FROM a JOIN b USING (k) LEFT JOIN bias USING (j) "
        "GROUP BY i, j, bias.v",
        "SELECT i, j, SUM(a.v * b.v * (SELECT v FROM bias WHERE bias.j = b.j)) FROM a JOIN b USING (k) GROUP BY ALL",
        f"SELECT i, j, s - h.v FROM ({PRODUCT} GROUP BY ALL) p(i, j, s) LEFT JOIN holes h USING (i, j)",
    ],
)
def test_the_product_is_contracted_and_nothing_is_declined(twins, sql):
    stats = twins.check(sql)
    assert "contract" in [step["op"] for step in stats["steps"]]
    assert not stats["declined"]


@pytest.mark.parametrize("right", ["holes", "(FROM holes WHERE v > 1)", "(FROM b WHERE k > 3) h(i, j, v)"])
@pytest.mark.parametrize("left", ["tags", "a"])
def test_a_left_join_keeps_a_row_with_no_match_once(twins, left, right):
    stats = twins.check(
        f"SELECT l.i, COUNT(*), COUNT(j), MAX(j) FROM {left} l LEFT JOIN {right} USING (i) GROUP BY l.i"
    )
    assert not stats["declined"]


def test_a_correlated_count_is_zero_where_nothing_matches(twins):
    count = "(SELECT COUNT(*) FROM holes WHERE holes.i = a.i AND holes.v > 1)"
    assert not twins.check(f"SELECT i, SUM(v * {count}) FROM a GROUP BY i")["declined"]


def test_a_null_in_the_list_leaves_not_in_unknown(twins):
    assert twins.kernels("SELECT i, SUM(v), i NOT IN (SELECT i FROM tags) FROM a GROUP BY i")
    twins.check("SELECT i, k, SUM(v), (i, k) IN (SELECT i, 1 FROM tags) FROM a GROUP BY i, k")


def test_each_scalar_subquery_gives_its_own_column(twins):
    """DuckDB's plan drops the first one's key, which has the type of the second one's value."""
    first, second = "(SELECT length(tag) FROM tags WHERE tags.i = a.i)", "(SELECT MAX(k) + 9 FROM b u WHERE u.j = b.j)"
    assert twins.kernels(f"SELECT i, j, SUM(a.v * b.v), {first}, {second} FROM a JOIN b USING (k) GROUP BY i, j")


def test_a_scalar_subquery_with_two_rows_is_still_an_error(twins):
    with pytest.raises(einquery.Error, match="More than one row"):
        twins.db.sql("SELECT SUM(v * (SELECT v FROM b WHERE b.k = a.k)) FROM a", route="always").to_arrow()


def test_rows_are_equal_where_both_hold_null(twins):
    twins.run("CREATE OR REPLACE TABLE n AS SELECT nullif(i, 1) AS i, k, v FROM a")
    assert twins.kernels("SELECT x.i, SUM(x.v * y.v) FROM n x JOIN n y ON (x.i, x.k) = (y.i, y.k) GROUP BY ALL")
