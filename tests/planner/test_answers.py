"""Answers that are easy to get wrong: the clock, sums that must be equal, zeros' signs and tiny moments."""

# ruff: noqa: E501

import math
import time

import pytest

from support.statements import first_run

RANDOM = "((hash({}) % 2000003)::DOUBLE / 1000001 - 1)"


@pytest.fixture(scope="module", autouse=True)
def tables(twins):
    twins.grid("a", i=6, k=7)
    twins.run("CREATE OR REPLACE MACRO clock() AS date_trunc('microsecond', now())")
    twins.run("CREATE OR REPLACE MACRO since(t) AS epoch_us(now()) - t * 0")
    twins.run("CREATE OR REPLACE MACRO bare() AS now()")
    twins.run("CREATE OR REPLACE MACRO stamped() AS TABLE SELECT *, epoch_us(now()) AS t FROM a")
    twins.run("CREATE OR REPLACE VIEW viewed AS SELECT *, epoch_us(current_timestamp) AS t FROM a")
    twins.run("CREATE OR REPLACE VIEW deeper AS SELECT *, epoch_us(clock()) AS t FROM a")
    twins.run("CREATE OR REPLACE TABLE generated (i INT, v DOUBLE, t AS (epoch_us(now())))")
    twins.run("INSERT INTO generated SELECT i, v FROM a")
    twins.run("CREATE SCHEMA IF NOT EXISTS s; CREATE OR REPLACE VIEW s.viewed AS FROM main.viewed")


@pytest.mark.parametrize(
    "source",
    [
        *(
            f"(SELECT *, epoch_us({call}) AS t FROM a)"
            for call in (
                *("now()", "current_timestamp", "localtimestamp", "get_current_timestamp()", "transaction_timestamp()"),
                *("NOW ( )", "main.now()", "now() - INTERVAL 0 SECOND", "ago(INTERVAL 0 SECOND)", "clock()", "bare()"),
                *("current_date + current_time", "current_date + localtime", "pg_conf_load_time()"),
            )
        ),
        *(
            "(SELECT *, since(k) AS t FROM a)",
            "stamped()",
            "viewed",
            "deeper",
            "s.viewed",
            "generated",
            "query('FROM viewed')",
        ),
        "a, range(epoch_us(now()), epoch_us(now()) + 1) r(t)",
    ],
)
def test_each_request_reads_the_clock_once(twins, source):
    sql = first_run(f"SELECT i, SUM(v) AS s, MAX(v * 0 + t) AS t, epoch_us(now()) AS now FROM {source} GROUP BY i")
    for _ in range(3):
        before = time.time_ns() // 1000
        result = twins.db.sql(sql, route="always")
        (row, *_), after = result.to_arrow().to_pylist(), time.time_ns() // 1000
        assert before <= row["t"] == row["now"] <= after
        assert any("kernel" in step for step in result.stats["steps"])


def test_a_range_of_recent_rows_moves_with_the_clock_and_is_not_planned_again(twins):
    twins.db.sql(
        "CREATE OR REPLACE TABLE ticks AS SELECT now() + to_milliseconds(i) AS t, k, 1e0 AS v FROM range(60000) a(i), range(2) b(k)"
    )
    sql = "SELECT k, SUM(v) AS n, now() AS now FROM ticks WHERE t > now() - INTERVAL 1 MILLISECOND GROUP BY k"
    for number in range(3):
        result = twins.db.sql(sql, route="always")
        row = result.to_arrow().to_pylist()[0]
        count = "SELECT count(*) / 2 FROM ticks WHERE t > ? - INTERVAL 1 MILLISECOND"
        assert row["n"] == twins.db.sql(count, [row["now"]], route="never").to_arrow()[0][0].as_py()
        assert result.stats["planned"] == (not number)


def test_each_insert_stores_its_own_time(twins):
    twins.db.sql("CREATE OR REPLACE TABLE log (t TIMESTAMPTZ, s DOUBLE)")
    for _ in range(3):
        twins.db.sql("INSERT INTO log SELECT date_trunc('microsecond', now()), SUM(v) FROM a", route="always")
    assert twins.db.sql("SELECT count(DISTINCT t) FROM log").to_arrow()[0][0].as_py() == 3


@pytest.mark.parametrize("count", ["(random() * 1000)::INT + 2", "dice()"])
def test_a_random_range_is_drawn_anew(twins, count):
    twins.run("CREATE OR REPLACE MACRO dice() AS (random() * 1000)::INT + 2")
    sql = f"SELECT SUM(v * 0 + 1) FROM a, range({count})"
    results = [twins.db.sql(sql, route="always") for _ in range(5)]
    assert len({result.to_arrow()[0][0].as_py() for result in results}) > 1
    assert any("kernel" in step for step in results[-1].stats["steps"])


def test_a_column_named_as_the_clock_is_a_column(twins):
    twins.run('CREATE OR REPLACE TABLE odd AS SELECT i, k AS "current_date", v FROM a')
    twins.check("SELECT i, SUM(v * current_date) FROM odd GROUP BY i")


def test_a_variable_is_read_by_each_request(twins):
    with twins.db.session() as session:
        for factor in (1, 2, 3):
            session.sql(f"SET VARIABLE f = {factor}")
            total = session.sql("SELECT SUM(abs(v * 0 + abs(getvariable('f')))) FROM a", route="always")
            assert total.to_arrow()[0][0].as_py() == 42 * factor


NORMS = "n AS (SELECT id, SUM(v * v) AS n FROM e GROUP BY id), m AS (SELECT id, SUM(v * v) AS n FROM copy GROUP BY id)"
PAIRS = "SELECT a.id, b.id AS other, SUM(a.v * b.v) AS s FROM e a JOIN {} b USING (d) GROUP BY ALL"


@pytest.fixture(scope="module", params=["FLOAT", "DOUBLE", "DOUBLE with gaps"])
def embeddings(twins, request):
    """Rows 100 and up repeat the first ones. `copy` has some of them again, stored the other way round."""
    kind, _, gaps = request.param.partition(" ")
    value = f"({RANDOM.format('id % 100, d')} * pow(10, id % 100 % 5))::{kind}"
    where = "WHERE hash(d, id % 100) % 9 > 0" if gaps else ""
    twins.run(
        f"CREATE OR REPLACE TABLE e AS SELECT id, d, {value} AS v FROM range(131) a(id), range(333) b(d) {where} ORDER BY id, d"
    )
    twins.run("CREATE OR REPLACE TABLE copy AS FROM e WHERE id % 7 = 3 ORDER BY d, id")


@pytest.mark.parametrize(
    ("sql", "count"),
    [
        (f"WITH {NORMS} FROM ({PAIRS.format('e')}) p JOIN n x USING (id) JOIN n y ON y.id = other WHERE x.n + y.n - 2 * s = 0", 193),
        (f"WITH {NORMS} FROM ({PAIRS.format('copy')}) p JOIN n USING (id) JOIN m ON m.id = other WHERE s / sqrt(n.n * m.n) = 1", 28),
        (f"WITH {NORMS} FROM ({PAIRS.format('copy')}) p JOIN m ON m.id = other WHERE s = n", 28),
        (f"{PAIRS.format('e')} HAVING s / sqrt(SUM(a.v * a.v) * SUM(b.v * b.v)) >= 1", 193),
        (f"WITH {NORMS} FROM n JOIN m USING (id, n)", 19),
        (f"FROM ({PAIRS.format('e')}) p JOIN ({PAIRS.format('e')} HAVING a.id < 9) q USING (id, other) WHERE p.s = q.s", 9 * 131),
        (f"FROM ({PAIRS.format('e')}) p JOIN ({PAIRS.format('(FROM e WHERE id < 3)')}) q USING (id, other) WHERE p.s = q.s", 393),
        (f"FROM ({PAIRS.format('e')}) p JOIN ({PAIRS.format('e')}) q ON (p.id, p.other) = (q.other, q.id) WHERE p.s = q.s", 131**2),
        (f"FROM ({PAIRS.format('e')}) p JOIN ({PAIRS.format('e')}) q ON (p.id, p.other) = (q.id, q.other + 100) WHERE p.s = q.s", 131 * 31),
        (f"WITH p AS ({PAIRS.format('(FROM e WHERE id = 5)')}) FROM p JOIN p q ON p.id = q.id + 100 WHERE p.s = q.s", 31),
        ("FROM (SELECT id, SUM(abs(v)) AS s FROM e GROUP BY id) p WHERE s = (SELECT MAX(s) FROM (SELECT SUM(abs(v)) AS s FROM e WHERE id = 4))", 2),
        ("SELECT id FROM (SELECT id, d, exp(v / 1e4) AS v FROM e) GROUP BY id HAVING SUM(v) = SUM(abs(v))", 131),
        ("SELECT id FROM e GROUP BY id HAVING SUM(v) = SUM(v) FILTER (v < 1e9) AND SUM(v) = SUM(CASE WHEN v < 1e9 THEN v ELSE 0 END)", 131),
        ("FROM (SELECT id, SUM(v) AS s FROM e GROUP BY id) p JOIN (SELECT id, SUM(v) AS s, mode(d) FROM e GROUP BY id) q USING (id) WHERE p.s = q.s", 131),
    ],
)  # fmt: skip
def test_sums_of_the_same_terms_are_equal(twins, embeddings, sql, count):
    assert twins.db.sql(sql, route="always").to_arrow().num_rows == count


@pytest.mark.parametrize("special", ["'inf'", "'nan'", "1e308", "1e-310", "0"])
def test_reproducible_sums_of_extreme_values(twins, special):
    twins.run(f"CREATE OR REPLACE TABLE x AS SELECT i, k, if(k < i, {special}::DOUBLE, v * (i % 2)) AS v FROM a")
    assert twins.kernels("SELECT i, SUM(v), SUM(abs(v)) FROM x GROUP BY i", tolerance=1e-15)


@pytest.mark.parametrize(
    "call",
    [
        "SUM(v)",
        "AVG(v)",
        "SUM(-abs(v))",
        "SUM(v * -2)",
        "SUM(v * ?)",
        "MIN(round(v))",
        "MAX(round(v - 0.25))",
        "-SUM(v)",
        "median(v)",
        "quantile_cont(v::FLOAT, 0.3)",
        "product(v)",
    ],
)
@pytest.mark.parametrize(
    "rest",
    [
        "z GROUP BY i, k",
        "z GROUP BY i",
        "(SELECT z.i, a.i AS k, z.v * abs(a.v) AS v FROM z JOIN a USING (k)) GROUP BY i, k",
    ],
)
def test_the_sign_of_a_zero(twins, call, rest):
    twins.run("CREATE OR REPLACE TABLE z AS SELECT i, k, if(i % 2 = 0, -0e0, 0e0) AS v FROM a")
    assert twins.kernels(f"SELECT i, 1 / {call} FROM {rest}", [-1.5] if "?" in call else None)


@pytest.mark.parametrize("scale", [1e-150, 1e-160, 1e-170, 1e-200, 1e-310])
@pytest.mark.parametrize(
    "call", ["stddev(x)", "var_pop(x)", "covar_pop(x, y)", "corr(x, y)", "regr_slope(y, x)", "regr_r2(x, y)"]
)
def test_moments_whose_squares_underflow(twins, scale, call):
    twins.run(f"CREATE OR REPLACE TABLE small AS SELECT i, k, v * {scale} AS x, (v + k) * 1e90 AS y FROM a")
    sql = f"SELECT {call} FROM small GROUP BY i ORDER BY i"
    for got, want in zip(
        twins.db.sql(sql, route="always").to_arrow()[0].to_pylist(), twins.oracle.sql(sql).fetchall(), strict=True
    ):
        assert repr(got) == repr(want[0]) or math.isclose(got, want[0], rel_tol=1e-9)


@pytest.mark.parametrize(
    "form", ["stddev(v) + 1e-10", "1 / sqrt(var_pop(v) + 1e-20)", "MAX(v) / (stddev_pop(v) + 1e-12)"]
)
def test_equal_values_have_no_spread_beside_a_constant(twins, form):
    twins.run(
        "CREATE OR REPLACE TABLE flat AS SELECT i, k, 1234567.1::DOUBLE + i / 7 AS v FROM range(6) x(i), range(77) y(k)"
    )
    sql = f"SELECT {form} FROM flat GROUP BY i ORDER BY i"
    assert twins.db.sql(sql, route="always").to_arrow()[0].to_pylist() == [
        v for (v,) in twins.oracle.sql(sql).fetchall()
    ]


@pytest.mark.parametrize(("name", "other"), [("é", "É"), ("k", "\u212a"), ("ß", "ẞ"), ("i", "İ")])
def test_names_fold_by_ascii_case_only(twins, name, other):
    twins.run(f'CREATE OR REPLACE TABLE "{name}" AS SELECT i, k, v + 100 AS v FROM a')
    assert twins.kernels(f'WITH "{other}" AS (FROM a) SELECT i, SUM(v) FROM "{name}" GROUP BY i')
    twins.run(f'CREATE OR REPLACE TABLE two AS SELECT i AS "{name}x", k AS "{other}x", v FROM a')
    total = twins.db.einsum("ab->a", {"table": "two", "dims": [f"{name}x", f"{other}x"]})
    assert total.to_numpy().shape == (6,)
