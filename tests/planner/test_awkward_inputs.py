"""Keys, values and names at the edges of what SQL allows."""

import numpy as np
import pytest

import einquery
from einquery_server.graph.axes import Axis, Index
from einquery_server.graph.declined import NoRoom
from einquery_server.graph.terms import Substitution

PRODUCT = "SELECT i, j, SUM(a.v * b.v) AS s FROM a JOIN b USING (k) GROUP BY i, j"

ROUTED_KEYS = {
    "BOOLEAN": "true, false, NULL",
    "UBIGINT": "0, 18446744073709551615, 9223372036854775808",
    "BIGINT": "-9223372036854775808, 9223372036854775807, 9007199254740993",
    "TINYINT": "-128, 127, 0",
    "HUGEINT": "'170141183460469231731687303715884105727', '-170141183460469231731687303715884105727', 1",
    "DECIMAL(38, 10)": "'1234567890123456789012345678.0123456789', '-0.0000000001', NULL",
    "DECIMAL(4, 1)": "-0.1, 999.9, 0",
    "FLOAT": "'-0.0', '0.0', 'nan', '-nan', '-inf', 0.1",
    "VARCHAR": "'', 'a', 'A', 'a' || chr(0), 'é', NULL",
    "BLOB": "'', '\\x00', '\\xFF'",
    "DATE": "'infinity', '-infinity', '0001-01-01'",
    "TIME": "'00:00:00', '24:00:00', '12:00:00.000001'",
    "TIMESTAMP": "'infinity', '1600-01-01', '2020-01-01 00:00:00.000001'",
    "TIMESTAMP_S": "'1600-01-01', '2020-01-01'",
    "TIMESTAMP_NS": "'2020-01-01 00:00:00.000000001', '2020-01-01'",
    "TIMESTAMPTZ": "'2020-01-01 00:00:00+05', '2019-12-31 19:00:00+00', '2020-06-01'",
    "INTERVAL": "'1 month', '31 days', '-1 microsecond', '1000 years'",
    "JSON": "'1', '[1]', '[ 1]'",
    "INTEGER[]": "[], [NULL], [1, 2], NULL",
    "DOUBLE[2]": "[0.5, 1], [NULL, 1], ['nan'::DOUBLE, 1]",
    "STRUCT(x INT, y VARCHAR)": "{'x': 1, 'y': NULL}, {'x': NULL, 'y': 'a'}, NULL",
}
OTHER_KEYS = {
    "UHUGEINT": "'340282366920938463463374607431768211455', 0",
    "TIMETZ": "'12:00:00+01', '11:00:00+00', '12:00:00+00'",
    "BIT": "'0', '00', '1'",
    "MAP(INT, INT)": "MAP {1: 2}, MAP {}",
    "INTERVAL ": "to_hours(3000000), to_hours(3000001), to_hours(1)",  # more nanoseconds than Arrow holds
    "VARCHAR COLLATE NOCASE": "'a', 'B'",
}


@pytest.mark.parametrize("sql_type", [*ROUTED_KEYS, *OTHER_KEYS])
def test_keys_of_any_type(cpu_twins, sql_type):
    labels = f"SELECT {(ROUTED_KEYS | OTHER_KEYS)[sql_type]}"
    rows = [f"#{n + 1}, {n} FROM ({labels})" for n in range(len(cpu_twins.oracle.sql(labels).columns))]
    cpu_twins.run(
        f"CREATE OR REPLACE TABLE labels (x {sql_type}, n INT);"
        + "".join(f"INSERT INTO labels SELECT {row};" for row in rows)
        + "CREATE OR REPLACE TABLE a AS SELECT p.x AS i, q.x AS k, 1e0 + p.n + 8 * q.n AS v FROM labels p, labels q;"
        "CREATE OR REPLACE TABLE b AS SELECT x AS k, j, n - 2e0 * j AS v FROM labels, range(2) t(j) ORDER BY n DESC, j"
    )
    routed = cpu_twins.kernels(
        f"SELECT n, j, s FROM ({PRODUCT}) JOIN labels ON x IS NOT DISTINCT FROM i ORDER BY n, j, s"
    )
    assert "contract" in routed or sql_type in OTHER_KEYS
    cpu_twins.check(f"SELECT s FROM ({PRODUCT} ORDER BY i DESC, j)", ordered=True)
    if sql_type not in ("FLOAT", "DOUBLE[2]"):  # which of two equal labels stands for a group is open
        cpu_twins.check(f"SELECT i::VARCHAR, j, s FROM ({PRODUCT}) WHERE random() < 2")


@pytest.mark.parametrize(
    ("sql_type", "values"),
    [
        ("UTINYINT", "0, 15, 3"),
        ("UBIGINT", "0, 4294967295, 1"),
        ("BIGINT", "-3037000499, 3037000499, 0"),
        ("HUGEINT", "'1e18', -1, 7"),
        ("DECIMAL(4, 1)", "-999.9, 0.1, 999.9"),
        ("DECIMAL(18, 9)", "0.999999999, -0.000000001, 0"),
        ("DECIMAL(19, 2)", "12345.67, -1, 0"),
        ("FLOAT", "1e-30, 1e-30, 0"),
        ("FLOAT", "3e38, -3e38, 1"),
        ("DOUBLE", "1e200, -1e200, 1"),
        ("DOUBLE", "5e-324, '-0.0', 1e-200"),
    ],
)
def test_values_at_the_ends_of_their_types(twins, sql_type, values):
    cell = f"[{', '.join(f'({value})::{sql_type}' for value in values.split(', '))}]"
    twins.run(
        f"CREATE OR REPLACE TABLE a AS SELECT i, k, {cell}[1 + (i + k) % 3] AS v FROM range(3) x(i), range(2) y(k);"
        "CREATE OR REPLACE TABLE b AS SELECT k, i AS j, v FROM a WHERE i + k > 0"
    )
    twins.check(PRODUCT)
    twins.check("SELECT i, j, MIN(a.v * b.v), MAX(a.v), COUNT(b.v) FROM a JOIN b USING (k) GROUP BY ALL")
    twins.check("SELECT i, SUM(v), AVG(v), MAX(v::DOUBLE), SUM(v) > 0, MIN(v) = MAX(v) FROM a GROUP BY i")


def test_names_stay_names(cpu_twins):
    cpu_twins.grid("t", c1=3, c0=4)
    cpu_twins.run(
        'CREATE SCHEMA "o\'d d";'
        'CREATE TABLE "o\'d d"."l""r" AS SELECT c0 AS "a""; --", c1 AS "SELECT", v AS "É" FROM t;'
        'CREATE VIEW "o\'d d".t AS FROM "o\'d d"."l""r";'
        'CREATE VIEW "AS (" ("x AS (", "y)") AS SELECT c1, SUM(v) FROM t GROUP BY 1;'
        "CREATE TABLE derived (i INT, twice AS (2 * v), k INT, v DOUBLE); INSERT INTO derived FROM t"
    )
    for sql in [
        'SELECT "SELECT", c1, SUM("É" * v), median(1) OVER () '
        'FROM "o\'d d".t l JOIN main.t r ON c0 = "a""; --" GROUP BY 1, 2',
        'SELECT "x AS (", "y)" + 1 FROM "AS ("',
        "SELECT i, SUM(twice * v) FROM derived GROUP BY i",
        'SELECT x, "X_1" FROM (SELECT c0 AS x, SUM(v) AS "X" FROM t GROUP BY c0)',
        "WITH t AS (SELECT c0, SUM(v) AS v FROM t GROUP BY c0), u AS (WITH t AS (SELECT 2 * v AS v FROM t) "
        "FROM t) FROM u",
        "SELECT t FROM (SELECT c0, SUM(v) AS s FROM t GROUP BY c0) t",
        "CREATE TEMP TABLE t AS SELECT c0, c1, v + 1 AS v FROM t; SELECT c0, SUM(v) FROM t GROUP BY c0",
    ]:
        assert cpu_twins.kernels(sql), sql
    cpu_twins.oracle.execute("DROP TABLE temp.t")
    assert cpu_twins.kernels("SELECT c0, SUM(v) FROM t GROUP BY c0")


def test_a_scalar_subquery_of_many_rows_still_raises(cpu_twins):
    cpu_twins.grid("a", i=3, k=4)
    with pytest.raises(einquery.Error, match="More than one row"):
        cpu_twins.db.sql("SELECT v / (SELECT SUM(v) FROM a GROUP BY i) FROM a", route="always").to_arrow()
    cpu_twins.check("SELECT i, k, v / (SELECT SUM(v) FROM a WHERE v > 9) FROM a")
    cpu_twins.check("SELECT i, k, v + (SELECT SUM(v) FROM a HAVING SUM(v) > 99) FROM a")


def test_a_sequence_advances_once(cpu_twins):
    cpu_twins.grid("a", i=3, k=4)
    cpu_twins.run("CREATE SEQUENCE counter")
    cpu_twins.check("SELECT MAX(n), SUM(s) FROM (SELECT nextval('counter') AS n, SUM(v) AS s FROM a GROUP BY i)")
    cpu_twins.check("SELECT nextval('counter')")


def test_an_integer_that_is_null_in_the_only_row(twins):
    twins.run("CREATE OR REPLACE TABLE lone AS SELECT 1 AS k, NULL::INTEGER AS v")
    assert twins.kernels("SELECT k, greatest(v, v + 1), least(v, v + 1) FROM lone")


@pytest.mark.parametrize("key", ["i * 100 + k", "i - 1000 * k", "(i * 100 + k)::VARCHAR"])
def test_many_groups_of_one_row_each_among_holes(twins, key):
    twins.grid("a", i=300, k=90, where="(i + k) % 3 <> 0")
    assert twins.kernels(f"SELECT {key} AS cell, SUM(v * v) FROM a WHERE i + k <> 7 GROUP BY ALL")


def test_a_float_that_tells_many_rows_of_repeated_keys_apart(twins):
    columns = "hash(n) % 300 AS i, hash(n, 2) % 30 AS k, (hash(n, 1) % 1000000)::DOUBLE AS x, n::DOUBLE AS v"
    twins.run(f"CREATE OR REPLACE TABLE a AS SELECT {columns} FROM range(10000) t(n)")
    assert twins.kernels("SELECT i, k, x, SUM(v * v) FROM a GROUP BY ALL")


def test_regrouping_declines_before_it_tabulates_more_than_memory_holds():
    x, y = Axis("x", 2), Axis("y", 2)
    regrouped = {axis: Index((Axis("group", 300_000),), np.arange(300_000) % 2) for axis in (x, y)}
    with pytest.raises(NoRoom):
        Substitution(regrouped).position(Index((x, y), np.arange(4).reshape(2, 2)))


def test_an_expression_that_duckdb_evaluates_by_a_join_keeps_each_value_with_its_key(cpu_twins):
    cpu_twins.run("CREATE OR REPLACE TABLE long AS SELECT range AS id FROM range(1_500_000)")
    wanted = ", ".join(map(str, range(7, 1_500_000, 5003)))
    assert cpu_twins.kernels(f"SELECT sum(id) FROM long WHERE id IN ({wanted})")
