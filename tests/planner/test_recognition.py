"""The same contraction is found however it is spelled and whatever surrounds it."""

import pytest

import einquery

PRODUCT = "SELECT i, j, SUM(a.v * b.v) AS s FROM a JOIN b USING (k) GROUP BY i, j"
JOIN = "FROM a JOIN b USING (k) GROUP BY i, j"


@pytest.fixture(scope="module", autouse=True)
def tables(twins):
    twins.grid("a", i=6, k=7)
    twins.grid("b", k=7, j=5)
    twins.grid("c", j=5, l=4)
    twins.grid("bias", j=5)
    twins.run("CREATE OR REPLACE TABLE names AS SELECT i, 'row ' || i AS name FROM range(6) t(i)")
    twins.run(f"CREATE OR REPLACE VIEW product AS {PRODUCT}")
    twins.run("CREATE OR REPLACE VIEW renamed (x, y) AS WITH a AS (FROM product) SELECT i, s FROM a")
    twins.run("CREATE OR REPLACE MACRO dot(x, y) AS SUM(x * y)")
    twins.run(f"CREATE OR REPLACE MACRO above(n) AS TABLE FROM ({PRODUCT}) WHERE s > n")


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT a.i, b.j, SUM(b.v * a.v) FROM b, a WHERE b.k = a.k GROUP BY 1, 2",
        "FROM a JOIN b ON a.k = b.k SELECT j, i, 2 * SUM(a.v * b.v / 4) GROUP BY ALL",
        "SELECT i, j, SUM(x * y) FROM a t(i, k, x) NATURAL JOIN b u(k, j, y) GROUP BY ALL",
        "SELECT i, j, SUM(p) FROM (SELECT i, j, a.v * b.v AS p FROM a JOIN b USING (k)) GROUP BY ALL",
        f"SELECT i, j, dot(a.v, b.v) {JOIN}",
        f"SELECT i, j, AVG(a.v * b.v), COUNT(*), SUM(a.v * b.v) FILTER (a.v > 0) {JOIN}",
        f"SELECT i, j, SUM(CASE WHEN k < 4 THEN a.v * b.v ELSE 0 END) {JOIN}",
        f"SELECT i, j, SUM(exp(a.v) * b.v - a.v * abs(b.v)) {JOIN}",
        "SELECT i, j, SUM(a.v * b.v) + bias.v FROM a JOIN b USING (k) JOIN bias USING (j) GROUP BY i, j, bias.v",
        "SELECT i, j, SUM(a.v * b.v) FROM a JOIN b USING (k) WHERE j <= i GROUP BY ALL",
        "SELECT i // 2, j, SUM(a.v * b.v) FROM a JOIN b ON a.k + 1 = b.k GROUP BY ALL",
        "SELECT i, l, SUM(a.v * b.v * c.v) FROM a JOIN b USING (k) JOIN c USING (j) GROUP BY ALL",
        "SELECT x.i, y.i, j, SUM(x.v * y.v * b.v) FROM a x JOIN a y USING (k) JOIN b USING (k) GROUP BY ALL",
        "SELECT name, j, SUM(a.v * b.v) FROM a JOIN names USING (i) JOIN b USING (k) GROUP BY ALL",
        "SELECT i, j, SUM(a.v * b.v) FROM a JOIN b USING (k) WHERE j IN (SELECT j FROM bias WHERE v > 0) GROUP BY ALL",
        "SELECT i, j, SUM(a.v * b.v) FROM a JOIN b USING (k) SEMI JOIN names USING (i) GROUP BY ALL",
        "SELECT i, j, SUM(v * w) FROM a JOIN (VALUES (0, 0, 0.5), (1, 0, 2), (1, 1, 3)) t(k, j, w) USING (k) "
        "GROUP BY ALL",
        "SELECT i, j, SUM(a.v * u.v) FROM a JOIN (FROM b UNION ALL FROM b) u USING (k) GROUP BY ALL",
        "SELECT i, l, SUM(a.v * c.v) FROM a JOIN (b LEFT JOIN c USING (j)) USING (k) GROUP BY ALL",
        "SELECT i, j, SUM(a.v * b.v) FROM a LEFT JOIN b USING (k) GROUP BY ALL",
        "SELECT i, j, SUM(a.v * b.v) FROM a FULL JOIN b USING (k) GROUP BY ALL",
        "SELECT i, j, SUM(a.v * b.v) FROM a, b WHERE (a.k // 2, a.k % 2) = (b.k // 2, (b.k % 2)::INT) GROUP BY ALL",
        "FROM product",
        "SELECT x, SUM(y) FROM renamed GROUP BY x",
        "FROM above(0)",
        f"WITH b AS (SELECT 1) FROM product UNION ALL ({PRODUCT.replace('JOIN b', 'JOIN main.b')})",
        f"{PRODUCT} HAVING s > (SELECT AVG(v) FROM a)",
        f"{PRODUCT} HAVING EXISTS (FROM bias WHERE bias.j = b.j AND bias.v > 0)",
        f"SELECT i, j, SUM(a.v * b.v), (SELECT name FROM names WHERE names.i = a.i) {JOIN}",
        f"SELECT i, j, SUM(SUM(a.v * b.v)) OVER (PARTITION BY i ORDER BY j ROWS 1 PRECEDING) {JOIN}",
        f"SELECT i, j, AVG(SUM(a.v * b.v)) OVER (ORDER BY i RANGE BETWEEN 1 PRECEDING AND 1 FOLLOWING) {JOIN}",
        f"SELECT i, j, lag(SUM(a.v * b.v)) OVER w, dense_rank() OVER w {JOIN} WINDOW w AS (ORDER BY i, j)",
        f"SELECT DISTINCT i, SUM(a.v * b.v) > 0 {JOIN}",
        f"SELECT DISTINCT ON (i) i, j, SUM(a.v * b.v) AS s {JOIN} ORDER BY i, s DESC, j",
        f"SELECT i, j, unnest([SUM(a.v * b.v), 1]) {JOIN}",
        f"SELECT {{'at': [i, j], 'sum': SUM(a.v * b.v)}} AS cell, printf('%.2f', SUM(a.v * b.v)) {JOIN}",
        f"SELECT i, j, round(SUM(a.v * b.v), 1)::DECIMAL(8, 2) * 1.5, typeof(i), NULL::DATE {JOIN}",
        f"SELECT i AS x, j AS x, SUM(a.v * b.v), random() < 2 {JOIN} -- the end",
        f"SELECT list(s ORDER BY i, j), median(s) FROM ({PRODUCT})",
        f"SELECT i, list_transform(list(s ORDER BY j), lambda x: x + 1) FROM ({PRODUCT}) GROUP BY ROLLUP (i)",
        f"FROM names LEFT JOIN ({PRODUCT} HAVING s > 3) USING (i)",
        f"FROM names n, LATERAL (SELECT MAX(s) FROM ({PRODUCT}) p WHERE p.i = n.i)",
        f"SELECT name FROM names WHERE i IN (SELECT i {JOIN} HAVING SUM(a.v * b.v) > 3)",
        f"FROM ({PRODUCT}) PIVOT (first(s) FOR j IN (0, 1))",
        f"WITH RECURSIVE r AS (SELECT 0 AS n, * FROM ({PRODUCT}) UNION ALL SELECT n + 1, i, j, s / 2 FROM r WHERE "
        "n < 2) FROM r",
        f"WITH p AS ({PRODUCT}) SELECT i, j FROM p WHERE s = (SELECT MAX(s) FROM p)",
        f"SELECT COLUMNS('^[ij]$'), s::VARCHAR COLLATE NOCASE FROM ({PRODUCT}) EXCEPT SELECT 0, 0, '1'",
    ],
)
def test_the_product_is_contracted(twins, sql):
    assert "contract" in twins.kernels(sql)


@pytest.mark.parametrize(
    "sql",
    [
        f"{PRODUCT} ORDER BY j DESC, i",
        f"{PRODUCT} ORDER BY s, i, j LIMIT 4 OFFSET 1",
        f"SELECT s FROM ({PRODUCT} ORDER BY s DESC, j, i) LIMIT 7",
        f"SELECT i, j, s * 2 FROM ({PRODUCT} ORDER BY j, i DESC) WHERE s > 0",
        f"SELECT SUM(a.v * b.v) {JOIN} ORDER BY (i + j) % 3, i, j",
        f"SELECT row_number() OVER (), * FROM ({PRODUCT} ORDER BY j, i)",
    ],
)
def test_order_is_kept(twins, sql):
    assert "contract" in twins.kernels(sql, ordered=True)


def test_rows_keep_their_stored_order_without_order_by(twins):
    twins.grid("shuffled", i=6, k=7, order="hash(i, k)")
    twins.grid("chunked", i=6, k=8, order="i // 3, k // 4, i, k")
    for table in ("a", "shuffled", "chunked"):
        twins.check(f"SELECT i, SUM(v) FROM {table} GROUP BY i, k")
        twins.check(f"SELECT i, k, exp(v) FROM {table} WHERE v > 0", ordered=True)


@pytest.mark.parametrize("params", [[0.5, 3], [2, "3"], [-1.5, 2.5]])
def test_parameters(twins, params):
    sql = "SELECT i, j, SUM(a.v * b.v * ?) FROM a JOIN b USING (k) WHERE k < ? GROUP BY ALL"
    assert "contract" in twins.kernels(sql, params)


def test_named_and_list_parameters(twins):
    sql = "SELECT i, j, $x + SUM(a.v * b.v) FROM a JOIN b USING (k) WHERE list_contains($ks, k) GROUP BY ALL"
    assert "contract" in twins.kernels(sql, {"x": 1, "ks": [1, 3, 4]})


@pytest.mark.parametrize(
    "write",
    [
        "CREATE OR REPLACE TABLE made AS {}",
        "CREATE OR REPLACE TABLE made (j, i, t) AS {}",
        "CREATE OR REPLACE TABLE made (i INT, j INT, s FLOAT); INSERT INTO made {}",
        "CREATE OR REPLACE TABLE made (s DOUBLE, j INT, i INT); INSERT INTO made BY NAME {}",
    ],
)
def test_writes_are_contracted_and_read_back(twins, write):
    twins.oracle.execute(write.format(PRODUCT))
    steps = twins.db.sql(write.format(PRODUCT), route="always").stats["steps"]
    assert "contract" in [step["op"] for step in steps]
    twins.check("FROM made")
    twins.check("SELECT i, SUM(#3) FROM made GROUP BY i")


@pytest.mark.parametrize(
    ("sql", "reason"),
    [
        (f"SELECT i, j, mad(a.v * b.v) {JOIN}", "mad runs in DuckDB"),
        (f"SELECT i, j, SUM(DISTINCT a.v * b.v) {JOIN}", "DISTINCT"),
        ("SELECT i, l, SUM(a.v * c.v) FROM a LEFT JOIN c ON k < j GROUP BY ALL", "LEFT JOIN"),
        ("SELECT k, SUM(a.v * bias.v) FROM bias FULL JOIN a ON k = j GROUP BY ALL", "FULL JOIN"),
        ("SELECT i, SUM(a.v) FROM a ANTI JOIN bias ON k < j GROUP BY ALL", "an ANTI JOIN"),
        ("SELECT i, SUM(v * n) FROM a JOIN range(2, 5) WITH ORDINALITY t(k, n) USING (k) GROUP BY i", "CTE"),
        (f"SELECT i, j, SUM(a.v * b.v * floor(1 + random() / 2)) {JOIN}", "volatile"),
        ("SELECT i, j, SUM(a.v * b.v) FROM a TABLESAMPLE 100% JOIN b USING (k) GROUP BY ALL", "sample"),
        (f"SELECT i, j, SUM(atan2(a.v, b.v)) {JOIN}", None),
        ("SELECT i, j, median(a.v * b.v) FROM a JOIN b USING (k) GROUP BY CUBE (i, j)", "CUBE"),
        (f"WITH a AS (SELECT i, k, 1 AS v FROM main.a) FROM query('{PRODUCT}')", None),
    ],
)
def test_the_rest_is_declined_with_a_reason(twins, sql, reason):
    stats = twins.check(sql)
    assert reason is None or any(reason in declined for declined in stats["declined"])


@pytest.mark.parametrize("rows", ["true", "v > 1.5", "v > 99", "v IS NULL"])
def test_every_aggregate_over_nulls_and_over_no_rows(twins, rows):
    calls = (
        "count_if(v > 0), sum(v > 0), min(v > 0), avg(i), avg(v::DECIMAL(9, 3)), variance(v), stddev_pop(v), mean(v)"
    )
    source = f"(SELECT i, CASE WHEN i > 0 AND k > i THEN v END AS v FROM a) WHERE {rows}"
    twins.check(f"SELECT {calls} FROM {source}")
    twins.check(f"SELECT i, {calls} FROM {source} GROUP BY i")
    assert twins.kernels(f"SELECT i, count_if(v > 0), variance(v), any_value(i + 1) FROM {source} GROUP BY i")


@pytest.mark.parametrize("frame", ["PARTITION BY i", "PARTITION BY i ORDER BY j"])
def test_a_window_keeps_its_filter(twins, frame):
    assert twins.kernels(f"SELECT i, j, SUM(SUM(a.v * b.v)) FILTER (j > 1) OVER ({frame}) {JOIN}")


def test_errors_are_duckdbs(twins):
    twins.run("CREATE OR REPLACE TABLE tiny AS SELECT i, k, 100::TINYINT AS v FROM a")
    for sql, message in [
        ("SELECT x.i, y.i, SUM(x.v * y.v) FROM tiny x JOIN tiny y USING (k) GROUP BY ALL", "Overflow"),
        (f"SELECT (SUM(a.v * b.v) * 1e300)::FLOAT {JOIN}", "out of range"),
        (f"SELECT (SUM(a.v * b.v) * 1000)::TINYINT {JOIN}", "out of range"),
        (f"SELECT SUM(a.v * b.nothing) {JOIN}", "nothing"),
    ]:
        with pytest.raises(einquery.Error, match=message):
            twins.db.sql(sql, route="always").to_arrow()


def test_an_input_that_raises_only_on_its_own_does_not_fail_the_query(twins):
    twins.run("CREATE OR REPLACE TABLE texts AS SELECT i, k, v::VARCHAR AS v FROM a UNION ALL SELECT 0, 99, 'n/a'")
    inner = "SELECT i, k, v::DOUBLE AS v FROM texts UNION ALL SELECT 0, 0, 0"
    sql = f"SELECT i, j, SUM(t.v * b.v) FROM ({inner}) t JOIN b USING (k) WHERE k < 7 GROUP BY ALL"
    twins.check(sql)
    twins.check(f"BEGIN; CREATE OR REPLACE TABLE kept AS {sql}; COMMIT; FROM kept")


def test_nor_does_one_that_raises_after_its_first_rows(twins):
    twins.run(
        "CREATE OR REPLACE TABLE late AS SELECT range % 3 AS i, range // 3 AS k, "
        "if(range = 599999, 'n/a', '1') AS v FROM range(600000)"
    )
    inner = "SELECT i, k, v::DOUBLE AS v FROM late UNION ALL SELECT 0, 0, 0"
    stats = twins.check(f"SELECT i, j, SUM(t.v * b.v) FROM ({inner}) t JOIN b USING (k) WHERE k < 7 GROUP BY ALL")
    assert any("on its own (Conversion Error" in reason for reason in stats["declined"])


def test_inside_a_transaction_duckdb_joins_no_result_of_kernels(twins):
    """Its plan could then differ, and an error there cannot be retried."""
    for rest, routed in (("SELECT round(s, 1) FROM p", True), ("FROM p LEFT JOIN names ON p.i < names.i", False)):
        stats = twins.check(f"BEGIN; WITH p AS ({PRODUCT}) {rest}; COMMIT")
        assert any(step["op"] == "contract" for step in stats["steps"]) == routed


def test_time_zone_decides_computed_keys(twins):
    twins.run("CREATE OR REPLACE TABLE z AS SELECT TIMESTAMPTZ '2020-01-01 00:00Z' + to_hours(5 * i) AS t, k, v FROM a")
    for zone in ("Asia/Tokyo", "UTC"):
        twins.oracle.execute(f"SET TimeZone = '{zone}'")
        assert twins.kernels("SELECT date_trunc('day', t), k, SUM(v) FROM z GROUP BY ALL", timezone=zone)


def test_integers_and_decimals_are_exact_past_float64(twins):
    twins.run("CREATE OR REPLACE TABLE big AS SELECT i, k, (hash(i, k) % 900000007)::BIGINT AS v FROM a")
    twins.run("CREATE OR REPLACE TABLE money AS SELECT i, k, (v / 100)::DECIMAL(9, 2) AS v FROM big")
    for table in ("big", "money"):
        sql = f"SELECT x.i, y.i, SUM(x.v * y.v) FROM {table} x JOIN {table} y USING (k) GROUP BY ALL"
        assert "contract" in twins.kernels(sql)


def test_a_chain_stays_on_the_device(twins):
    twins.run("CREATE OR REPLACE TABLE t0 AS SELECT i, k, (k = (i + 1) % 6)::DOUBLE AS v FROM a WHERE k < 6")
    link = "t{} AS (SELECT x.i, y.k, SUM(x.v * y.v) AS v FROM t{} x JOIN t0 y ON x.k = y.i GROUP BY ALL)"
    steps = twins.check(f"WITH {', '.join(link.format(n + 1, n) for n in range(40))} FROM t40")["steps"]
    assert [step["op"] for step in steps if step["op"] not in ("load", "emit", "view")] == ["contract"] * 40
