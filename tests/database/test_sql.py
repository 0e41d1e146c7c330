"""Any SQL gives what plain DuckDB gives: the same Arrow schema and the same rows."""

import duckdb
import pyarrow as pa
import pytest

from einquery_server.context import Context
from einquery_server.errors import RequestError
from einquery_server.requests import Options, QueryRequest

SETUP = """
CREATE OR REPLACE TABLE t AS SELECT range::INT AS i, range % 2 AS g, range * 1.5::DOUBLE AS v FROM range(4);
CREATE OR REPLACE TABLE keyed (g BIGINT PRIMARY KEY, total DOUBLE DEFAULT -1);
INSERT INTO keyed VALUES (0, 100);
"""

SCRIPTS = [
    "SELECT 1 AS a, 2 AS a, 'é' AS \"select\" -- a comment at the end",
    "; ; SELECT 1;;",
    "SELECT\u00a0i,\u3000'a\u00a0b'\u00a0FROM t ORDER BY i",
    "SELECT * EXCLUDE (date, timestamp, timestamp_s, timestamp_ms, timestamp_tz) FROM test_all_types() LIMIT 0",
    "SELECT sum(i), 'a'::ENUM('a', 'b'), uuid '00000000-0000-0000-0000-000000000001', [1, 2]::INT[2] FROM t",
    "FROM t WHERE false",
    "FROM range(200000)",
    "FROM range(200000); SELECT 2",
    "CALL range(200000)",
    "BEGIN; SELECT 1; FROM range(200000); COMMIT",
    "BEGIN; DELETE FROM t RETURNING i; COMMIT",
    "FROM t; PREPARE p AS DELETE FROM t; EXECUTE p; DROP TABLE t",
    "FROM t; WITH x AS (SELECT 1) DELETE FROM t",
    "FROM t; PREPARE p AS FROM keyed; EXECUTE p; SET VARIABLE x = 1",
    "FROM (SELECT 1) query(a)",
    "SELECT 0 AS Count WHERE false",
    "CREATE TEMP TABLE x AS FROM t; UPDATE x SET v = 0; FROM x",
    "CREATE TEMP TABLE t AS SELECT 7; FROM t",
    "CREATE OR REPLACE MACRO twice(x) AS 2 * x; SELECT twice(i) FROM t",
    "CREATE TEMP MACRO rows_of(name) AS TABLE FROM query_table(name); FROM rows_of(t)",
    "FROM query_table(['t', 't'])",
    "SET VARIABLE q = 'FROM t'; FROM query(getvariable('q') || ' WHERE i > 1')",
    "FROM histogram(t, i)",
    "SELECT histogram(g), histogram(i, [1, 5]) FROM t",
    "WITH a AS (SELECT 1), query(x) AS (SELECT 2) FROM a, query",
    "SELECT 'abc' GLOB ('a*') AS copy, 'a' SIMILAR TO 'a'",
    "SELECT count(*) FROM duckdb_tables() WHERE schema_name NOT IN ('_einquery') AND table_name = 't'",
    "PIVOT t ON g USING sum(v) GROUP BY i ORDER BY i",
    "CREATE OR REPLACE TABLE wide AS PIVOT t ON g USING sum(v); FROM wide ORDER BY i",
    "UNPIVOT t ON g, v ORDER BY ALL",
    "PREPARE p AS SELECT i FROM t WHERE i > $1; EXECUTE p(1)",
    "PREPARE p AS DELETE FROM t WHERE i > $1; EXECUTE p(1)",
    "PREPARE p AS DELETE FROM t WHERE i > $1; EXECUTE p(1); DEALLOCATE p; FROM t",
    "EXPLAIN SELECT 1",
    "EXPLAIN (FORMAT json) DELETE FROM t; FROM t",
    "EXPLAIN ANALYZE DELETE FROM t; FROM t",
    "DESCRIBE t",
    "SUMMARIZE t",
    "PRAGMA table_info('keyed')",
    "INSERT INTO t VALUES (9, 9, 9), (8, 8, 8)",
    "INSERT INTO t VALUES (9, 9, 9) RETURNING i + 1, v",
    "DELETE FROM t WHERE false",
    "DELETE FROM t WHERE false RETURNING i AS Count",
    "TRUNCATE t",
    "WITH gone AS (DELETE FROM t WHERE i < 2 RETURNING *) SELECT count(*) FROM gone; FROM t",
    "MERGE INTO keyed USING (SELECT DISTINCT g FROM t) s USING (g) WHEN MATCHED THEN UPDATE SET total = 0 "
    "WHEN NOT MATCHED THEN INSERT (g) VALUES (s.g); FROM keyed ORDER BY g",
    "CREATE TRIGGER tally AFTER INSERT ON t FOR EACH STATEMENT UPDATE keyed SET total = total + 1; "
    "INSERT INTO t VALUES (9, 9, 9); FROM keyed",
    "BEGIN; DELETE FROM t; ROLLBACK; FROM t",
    "START TRANSACTION; DELETE FROM t WHERE i = 0; SELECT 1; END; FROM t",
    "CREATE OR REPLACE SEQUENCE s; CREATE OR REPLACE VIEW ticket AS SELECT nextval('s'); FROM ticket; FROM ticket",
    "ALTER TABLE t ADD COLUMN u UUID DEFAULT uuid(); SELECT count(DISTINCT u) FROM t",
    "CREATE INDEX by_g ON t (g); COMMENT ON TABLE t IS 'x'; VACUUM; ANALYZE t; CHECKPOINT; FORCE CHECKPOINT; FROM t",
    "CREATE SCHEMA n; CREATE SCHEMA n.m; CREATE TABLE n.m.t AS SELECT 1; INSERT INTO n.m.t VALUES (2); FROM n.m.t",
    "WITH RECURSIVE r(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM r WHERE n < 5) FROM r",
    ("SELECT ?, ? * v FROM t", ["a", 0.5]),
    ("SELECT $2, $1, $2", [[1, 2], {"a": None}]),
    ("SELECT $name FROM t LIMIT $n", {"name": 2**70, "n": 2}),
    ("FROM query(? || ?)", ["FROM t ", "LIMIT 1"]),
    ("UPDATE t SET v = ? WHERE i = ?", [0.25, 1]),
]

# The stand-in router takes each of these, so its query must be cut out and put back correctly.
ROUTED_WRITES = [
    "CREATE OR REPLACE TABLE r AS SELECT g, sum(v) AS s FROM t GROUP BY g; -- done",
    'CREATE TEMP TABLE "r" ("as", b) AS (SELECT g, sum(v) FROM t GROUP BY g) ORDER BY 1',
    "CREATE OR REPLACE TABLE main.r AS /* é */ FROM t SELECT sum(v) -- no end",
    "CREATE OR REPLACE TABLE r AS WITH data AS (SELECT sum(v) FROM t) FROM data WITH NO DATA",
    "CREATE OR REPLACE TABLE t AS SELECT g, sum(v) AS v FROM t GROUP BY g",
    "INSERT INTO keyed (g) SELECT 10 + sum(i) FROM t",
    "INSERT INTO keyed (SELECT 7, sum(v) FROM t)",
    "INSERT INTO keyed BY NAME SELECT sum(v) AS total, g + 5 AS g FROM t GROUP BY g RETURNING total * 2 AS twice",
    "INSERT OR REPLACE INTO keyed SELECT g, sum(v) FROM t GROUP BY g",
    "INSERT INTO keyed AS k SELECT g, sum(t.v) FROM t JOIN t u USING (g) GROUP BY g "
    "ON CONFLICT (g) DO UPDATE SET total = k.total + excluded.total",
    "WITH t AS (SELECT g + 1 AS g, v FROM t) INSERT INTO keyed SELECT g, sum(v) FROM t GROUP BY g",
    "WITH a AS (FROM t) INSERT INTO keyed WITH b AS (FROM a) SELECT 5, sum(v) FROM b",
    ("INSERT INTO keyed SELECT g, sum(v * ?) FROM t GROUP BY g ON CONFLICT DO UPDATE SET total = ?", [2.0, 7.0]),
    ("INSERT INTO keyed SELECT g, sum(v * $2) FROM t GROUP BY g ON CONFLICT DO UPDATE SET total = $1", [2.0, 7.0]),
    ("INSERT INTO keyed SELECT $k, sum(v) FROM t ON CONFLICT DO UPDATE SET total = $k + $x", {"k": 0, "x": 1}),
    ("CREATE OR REPLACE TABLE r AS SELECT sum(v * ?) AS s FROM t", [3.0]),
]


@pytest.fixture(scope="module")
def pair(open_shared_engine):
    with duckdb.connect() as plain:
        plain.execute("SET GLOBAL TimeZone = 'UTC'")
        yield open_shared_engine(), plain


def run_both(db, plain, script):
    sql, params = script if isinstance(script, tuple) else (script, None)
    db.table(SETUP)
    with plain.cursor() as cursor:
        return db.table(sql, params), cursor.execute(SETUP).execute(sql, params).to_arrow_table()


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: str(script)[:50])
def test_a_script_gives_duckdbs_answer(pair, script):
    ours, expected = run_both(*pair, script)
    assert ours.schema == expected.schema
    assert ours.to_pylist() == expected.to_pylist()


@pytest.mark.parametrize("script", ROUTED_WRITES, ids=lambda script: str(script)[:50])
def test_the_query_of_a_write_goes_through_the_router(spied, script):
    with duckdb.connect() as plain:
        ours, expected = run_both(spied, plain, script)
        assert len(spied.router.routed) == 1
        assert ours.schema == expected.schema
        assert sorted(ours.to_pylist(), key=str) == sorted(expected.to_pylist(), key=str)
        for (name,) in plain.sql("SHOW TABLES").fetchall():
            assert spied.table(f"FROM {name} ORDER BY ALL") == plain.sql(f"FROM {name} ORDER BY ALL").to_arrow_table()


def test_a_failure_over_routed_rows_is_rerun_in_duckdb(spied):
    spied.table(SETUP)
    spied.router.detour_through("SELECT error('only on the kernels')")
    result = spied.result("SELECT sum(v) FROM t")
    assert result.to_table()[0].to_pylist() == [9.0]
    assert "only on the kernels" in result.stats.declined[0]
    assert spied.rows("CREATE TABLE r AS SELECT sum(v) FROM t; FROM r") == [(9.0,)]


@pytest.mark.parametrize(
    "sql",
    [
        "",
        "-- nothing",
        "CREATE TABLE e (i INT)",
        "DROP TABLE IF EXISTS e",
        "BEGIN; COMMIT",
        "SET VARIABLE a = 1",
        "PREPARE p AS SELECT 1",
        "CHECKPOINT",
    ],
)
def test_a_statement_with_no_result_gives_an_empty_table(pair, sql):
    assert pair[0].table(sql) == pa.table({})


@pytest.mark.parametrize(
    ("sql", "params", "code", "status", "cause"),
    [
        ("SELEC 1", None, "syntax_error", 400, "SELEC"),
        ("SELECT '\0'", None, "syntax_error", 400, "NUL"),
        ("FROM absent", None, "unknown_name", 400, "absent"),
        ("SELECT absent FROM t", None, "bind_error", 400, "absent"),
        ("CREATE TABLE t (i INT)", None, "already_exists", 409, "already exists"),
        ("INSERT INTO keyed VALUES (0, 1)", None, "constraint_violation", 409, "g: 0"),
        ("SELECT 'x'::INT", None, "conversion_error", 400, "'x'"),
        ("SELECT 127::TINYINT * 127::TINYINT", None, "out_of_range", 400, "Overflow"),
        ("SELECT if(range < 3e6, 1, error('late')) FROM range(4000000)", None, "invalid_input", 400, "late"),
        ("SELECT if(range < 3e6, 1, error('late')) FROM range(4000000); SELECT 1", None, "invalid_input", 400, "late"),
        ("SELECT ?", None, "invalid_input", 400, "parameters"),
        ("SELECT 1", [1], "invalid_parameters", 400, "no parameters"),
        ("SELECT ?; SELECT ?", [1, 2, 3], "invalid_parameters", 400, "2 parameters"),
        ("SELECT $a; SELECT $b", {"a": 1}, "invalid_parameters", 400, "$b"),
        ("COMMIT", None, "transaction_error", 400, "no transaction"),
        ("BEGIN; BEGIN", None, "transaction_error", 400, "within"),
        ("BEGIN READ ONLY; DELETE FROM t; COMMIT", None, "transaction_error", 400, "read-only"),
        ("SELECT " + "(" * 1001 + "1" + ")" * 1001, None, "too_large", 413, "max_sql_depth"),
        ("SELECT " + "1 + " * 5000 + "1", None, "too_large", 413, "max_sql_depth"),
        ("SELECT " + "[" * 70 + "1" + "]" * 70, None, "too_large", 413, "nests"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_an_error_names_its_cause(pair, sql, params, code, status, cause):
    pair[0].table(SETUP)
    error = pair[0].error(sql, params)
    assert (error.code, error.status) == (code, status)
    assert cause in error.message


def test_sql_over_the_length_limit_is_refused(open_engine):
    error = open_engine(max_sql_bytes=100).error(f"SELECT '{'é' * 50}'")
    assert (error.status, "max_sql_bytes" in error.message) == (413, True)


def test_parameters_are_dealt_out_over_a_script(db):
    assert db.rows(
        "CREATE TABLE p AS SELECT ? AS a; INSERT INTO p VALUES (?); SELECT sum(a) + ? FROM p", [1, 2, 4]
    ) == [(7,)]
    assert db.rows("UPDATE p SET a = $x; SELECT max(a) * $y + $x FROM p", {"x": 3, "y": 10}) == [(33,)]


def test_only_an_unfinished_transaction_is_rolled_back(db):
    error = db.error("CREATE TABLE p AS SELECT 1 AS a; BEGIN; INSERT INTO p VALUES (2)")
    assert error.code == "open_transaction"
    assert "rolled back" in error.message
    db.error("INSERT INTO p VALUES (3); BEGIN; INSERT INTO p VALUES (4); SELECT error('x'); COMMIT")
    db.error("INSERT INTO p VALUES (5); SELEC")
    assert db.rows("FROM p") == [(1,), (3,)]


def test_nothing_of_one_request_reaches_the_next(db):
    script = "CREATE TEMP TABLE x (a INT); SET VARIABLE v = 1; PREPARE p AS SELECT 1; SELECT hour(to_timestamp(0))"
    assert db.rows(script, timezone="Asia/Tokyo") == [(9,)]
    assert db.rows("SELECT hour(to_timestamp(0)), getvariable('v')") == [(0, None)]
    assert "does not exist" in db.error("FROM x").message
    assert "does not exist" in db.error("EXECUTE p").message
    assert db.error("SELECT 1", timezone="Mars/Olympus").code == "invalid_timezone"


def test_a_result_streams(db):
    with db.result("FROM range(1000000000000)") as result:
        assert next(result.batches())[0][5].as_py() == 5


def test_a_batch_of_parameters_is_atomic(db):
    db.table(SETUP)
    assert db.engine.execute_many("INSERT INTO keyed VALUES (?, ?)", [[1, 1.0], [2, None]], Options(), Context()) == 2
    with pytest.raises(RequestError, match="g: 1"):
        db.engine.execute_many("INSERT INTO keyed VALUES (?, ?)", [[3, 1.0], [1, 1.0]], Options(), Context())
    assert db.rows("SELECT g FROM keyed") == [(0,), (1,), (2,)]


def test_explain_and_prepare_run_nothing(db):
    db.table(SETUP)
    explained = db.engine.explain(QueryRequest(sql="SELECT i, error('ran')::TEXT AS e FROM t"), Context())
    assert explained["columns"] == [{"name": "i", "type": "INTEGER"}, {"name": "e", "type": "VARCHAR"}]
    for sql in ("DELETE FROM t", "CREATE OR REPLACE TABLE t AS SELECT 1"):
        assert db.engine.explain(QueryRequest(sql=sql), Context())["columns"] == [{"name": "Count", "type": "BIGINT"}]
        assert db.engine.prepare(sql, Context()) == (False, None, pa.schema([]))
    assert db.engine.prepare("SELECT i, v AS i FROM t", Context()).schema == db.table("SELECT i, v AS i FROM t").schema
    assert len(db.engine.prepare("SELECT $2, $1, $2", Context()).parameters) == 2
    assert db.rows("SELECT count(*) FROM t") == [(4,)]


@pytest.mark.parametrize("route", ["auto", "always", "never"])
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT i FROM",
        "FROM t WHERE;",
        "SELECT 'open",
        "SELECT sum(v) FROM t) UNION (SELECT 1",
        "SELECT g, sum(v) FROM t GROUP g",
        "FROM einsum('i->', t",
        "FROM (WITH x AS (DELETE FROM t) FROM x",
    ],
)
def test_a_select_that_does_not_parse_gets_duckdbs_message(db, sql, route):
    db.table(SETUP)
    with pytest.raises(duckdb.ParserException) as want:
        duckdb.extract_statements(sql)
    ran = db.error(sql, route=route)
    with pytest.raises(RequestError) as prepared:
        db.engine.prepare(sql, Context())
    assert [(error.code, error.message) for error in (ran, prepared.value)] == [("syntax_error", str(want.value))] * 2
    assert db.rows("SELECT count(*) FROM t") == [(4,)]
