"""Flight SQL, through Arrow's JDBC driver. JdbcBridge.java makes the calls."""

import contextlib
import datetime
import decimal
import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from support.servers import eventually, start

DRIVER = "org.apache.arrow:flight-sql-jdbc-driver:18.3.0"
MAVEN_JAR = (
    Path.home() / ".m2/repository/org/apache/arrow/flight-sql-jdbc-driver/18.3.0/flight-sql-jdbc-driver-18.3.0.jar"
)


class JdbcError(Exception):
    pass


class Connection:
    def __init__(self, ask, server, properties="useEncryption=false"):
        self._ask = ask
        self._number = ask("connect", f"jdbc:arrow-flight-sql://{server.flight_url.partition('://')[2]}?{properties}")

    def __getattr__(self, command):
        return lambda *words: self._ask(command, str(self._number), *words)


@pytest.fixture(scope="module")
def ask():
    """With JDBC_DRIVER_JAR set, as it is in CI, nothing is skipped."""
    jar = os.environ.get("JDBC_DRIVER_JAR")
    if not jar and not (shutil.which("javac") and MAVEN_JAR.exists()):
        pytest.skip(f"needs a JDK, and the driver: mvn dependency:get -Dartifact={DRIVER}")
    flags = ["--add-opens=java.base/java.nio=ALL-UNNAMED", "-Duser.timezone=UTC", "-XX:TieredStopAtLevel=1"]
    command = ["java", *flags, "-cp", jar or MAVEN_JAR, Path(__file__).with_name("JdbcBridge.java")]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, encoding="utf-8") as bridge:

        def send(*words):
            print(*words, sep="\t", file=bridge.stdin, flush=True)
            reply = json.loads(bridge.stdout.readline())
            if "error" in reply:
                raise JdbcError(reply["error"])
            return reply["value"]

        yield send


@pytest.fixture
def jdbc(ask, server, db):
    db.sql("CREATE OR REPLACE TABLE acc (name TEXT PRIMARY KEY, balance INT); INSERT INTO acc VALUES ('a', 10)")
    connection = Connection(ask, server)
    yield connection
    connection.close()


def stored(db, sql):
    return [tuple(row.values()) for row in db.sql(sql).to_arrow().to_pylist()]


@pytest.mark.parametrize("call", ["execute", "executeUpdate", "update", "run"])
def test_every_kind_of_write_takes_effect_once(jdbc, db, call):
    db.sql("DROP VIEW IF EXISTS seen; DROP TABLE IF EXISTS made; CREATE OR REPLACE SEQUENCE turns")
    for sql, count in {
        "BEGIN; UPDATE acc SET balance = balance - 4; COMMIT": 1,
        "INSERT INTO acc VALUES ('b', 1); INSERT INTO acc SELECT 'c', nextval('turns')": 2,
        "CREATE TABLE made (n INT)": 0,
        "ALTER TABLE made ADD COLUMN m INT": 0,
        "CREATE VIEW seen AS FROM made": 0,
        "MERGE INTO acc USING (SELECT 'b' AS name) USING (name) WHEN MATCHED THEN UPDATE SET balance = balance + 1": 1,
        "DELETE FROM acc WHERE name = 'nobody'": 0,
        "CREATE OR REPLACE TABLE made AS SELECT count(*) AS n FROM made": 1,
        "CHECKPOINT": 0,
    }.items():
        outcome = getattr(jdbc, call)(sql)
        assert call == "run" or outcome in (count, [count]), sql
    assert stored(db, "FROM acc ORDER BY name") == [("a", 6), ("b", 2), ("c", 1)]
    assert stored(db, "FROM made") == [(0,)]


def test_statements_that_return_rows_return_them_and_run_once(jdbc, db):
    db.upload("x", np.arange(3.0), mode="replace")
    db.sql("CREATE OR REPLACE SEQUENCE turns")
    assert jdbc.execute("UPDATE acc SET balance = balance - 4 RETURNING balance") == [[6]]
    assert jdbc.execute("INSERT INTO acc VALUES ('b', 1); SELECT sum(balance) FROM acc; DELETE FROM x WHERE false") == [
        [7]
    ]
    assert jdbc.execute("PIVOT acc ON name USING sum(balance)") == [[6, 1]]
    assert jdbc.execute("FROM einsum('i,i->', x, x)") == [[5.0]]
    assert jdbc.execute("SELECT nextval('turns')") == [[1]]
    assert jdbc.execute("DESCRIBE acc")[0][:2] == ["name", "VARCHAR"]
    assert jdbc.query("DELETE FROM acc WHERE name = ? RETURNING balance", "string:b") == [[[1]]]


def test_a_connection_keeps_its_transaction_and_temporary_tables(ask, jdbc, server, db):
    for end, left in (("ROLLBACK", [("a", 10)]), ("COMMIT", [])):
        jdbc.execute("BEGIN")
        assert jdbc.update("DELETE FROM acc WHERE name = ?", "string:a") == [1]
        assert (jdbc.execute("FROM acc"), stored(db, "FROM acc")) == ([], [("a", 10)])
        jdbc.execute(end)
        assert stored(db, "FROM acc") == left
    eventually(lambda: server.engine.counters()["sessions"] == 0)
    keeper = Connection(ask, server, "useEncryption=false&catalog=memory")  # with a catalog, close() tells the server
    keeper.execute("CREATE TEMP TABLE mine AS SELECT 1 AS n")
    assert keeper.query("SELECT n + ? FROM mine", "int:1") == [[[2]]]
    with pytest.raises(JdbcError, match="NOT_FOUND"):
        jdbc.execute("FROM mine")
    with contextlib.suppress(JdbcError):  # the driver then tells it again, over the channel that it has closed
        keeper.close()
    assert server.engine.counters()["sessions"] == 0


def test_a_transaction_that_timed_out_is_not_continued_in_silence(ask):
    with start(session_timeout_s=0.5) as server:
        jdbc = Connection(ask, server)
        jdbc.execute("CREATE TABLE t (n INT); BEGIN; INSERT INTO t VALUES (1)")
        eventually(lambda: server.engine.counters()["sessions"] == 0)
        with pytest.raises(JdbcError, match=r"UNAVAILABLE.*--session-timeout-s"):
            jdbc.execute("INSERT INTO t VALUES (2)")
        assert jdbc.execute("FROM t") == []
    with start(flight_port=int(server.flight_url.rpartition(":")[2])):
        with pytest.raises(JdbcError, match="restarted"):
            jdbc.execute("SELECT 1")
        assert jdbc.execute("SELECT 1") == [[1]]
        jdbc.close()


@pytest.mark.parametrize(
    ("column", "parameter", "value"),
    [
        ("BOOLEAN", "boolean:true", True),
        ("SMALLINT", "int:-7", -7),
        ("BIGINT", "int:7", 7),
        ("BIGINT", f"long:{2**62 + 1}", 2**62 + 1),
        ("UTINYINT", "int:200", 200),
        ("FLOAT", "float:0.1", float(np.float32(0.1))),
        ("DOUBLE", "double:0.1", 0.1),
        ("DECIMAL(10, 2)", "decimal:1.1", decimal.Decimal("1.10")),
        ("DECIMAL(30, 2)", f"decimal:{10**25}.01", decimal.Decimal(f"{10**25}.01")),
        ("TEXT", "string:it's é", "it's é"),
        ("ENUM('x', 'y')", "string:y", "y"),
        ("BLOB", "bytes:ab", b"ab"),
        ("DATE", "date:2020-01-02", datetime.date(2020, 1, 2)),
        ("TIME", "time:03:04:05", datetime.time(3, 4, 5)),
        ("TIMESTAMP", "timestamp:2020-01-02 03:04:05.678", datetime.datetime(2020, 1, 2, 3, 4, 5, 678000)),
        ("TIMESTAMPTZ", "timestamp:2020-01-02 03:04:05", datetime.datetime(2020, 1, 2, 3, 4, 5, tzinfo=datetime.UTC)),
        ("FLOAT[2]", "doubles:0.5,1.5", [0.5, 1.5]),
    ],
)
def test_a_parameter_is_stored_and_found_again(jdbc, db, column, parameter, value):
    db.sql(f"CREATE OR REPLACE TABLE typed (v {column})")
    assert jdbc.update("INSERT INTO typed VALUES (?)", parameter, "null:") == [1, 1]
    assert stored(db, "FROM typed") == [(value,), (None,)]
    assert jdbc.query("SELECT count(*) FROM typed WHERE v = ?", parameter) == [[[1]]]


def test_parameters_whose_types_duckdb_leaves_open(jdbc, db):
    assert jdbc.update("UPDATE acc SET balance = balance - ? WHERE name = ?", "int:4", "string:a") == [1]
    assert jdbc.query("SELECT balance * ? FROM acc", "double:1.5", "int:2") == [[[9]], [[12]]]
    assert jdbc.query("SELECT ?, upper(?), ?::INT", "string:a", "string:b", "int:3") == [[["a", "B", 3]]]
    assert jdbc.query("SELECT (DATE '2020-01-01' + ?)::TEXT", "int:1") == [[["2020-01-02"]]]
    assert jdbc.query("SELECT list_inner_product([1.0, 2.0], ?)", "doubles:3,4") == [[[11]]]
    script = "CREATE OR REPLACE TABLE later (n INT); INSERT INTO later VALUES (?::INT); UPDATE acc SET balance = ?"
    assert jdbc.update(script, "int:1", "int:2") == [2]
    assert stored(db, "FROM later, acc") == [(1, "a", 2)]
    with pytest.raises(JdbcError, match="rounded"):
        jdbc.query("SELECT balance + ? FROM acc", f"long:{2**62 + 1}")
    with pytest.raises(JdbcError, match="out of range"):
        jdbc.update("UPDATE acc SET balance = ?", f"long:{2**40}")


def test_a_batch_is_stored_whole_or_not_at_all(jdbc, db):
    assert jdbc.batch("INSERT INTO acc VALUES (?, ?)", "string:b", "int:1", "string:c", "int:2") == 2
    with pytest.raises(JdbcError, match=r"INVALID_ARGUMENT.*Duplicate key"):
        jdbc.batch("INSERT INTO acc VALUES (?, ?)", "string:d", "int:1", "string:a", "int:2")
    assert stored(db, "SELECT count(*) FROM acc") == [(3,)]


@pytest.mark.parametrize(
    ("sql", "value"),
    [
        ("'y'::ENUM('x', 'y')", "y"),
        ("['y'::ENUM('x', 'y')]", ["y"]),
        ("{'e': 'y'::ENUM('x', 'y')}", '{"e":"y"}'),
        ("[1, 2]::INT[2]", [1, 2]),
        ("200::UTINYINT", 200),
        ("4000000000::UINTEGER", 4 * 10**9),
        ("18446744073709551615::UBIGINT", 2**64 - 1),
        ("1.25", 1.25),
        ("DATE '2020-01-02'", "2020-01-02"),
        ("TIMESTAMP '2020-01-02 03:04:05.000006'", "2020-01-02 03:04:05.000006"),
    ],
)
def test_a_value_is_read_as_it_is(jdbc, sql, value):
    assert jdbc.execute(f"SELECT {sql}") == [[value]]


def test_a_long_result_has_an_enums_labels(jdbc):
    assert jdbc.execute("SELECT 'y'::ENUM('x', 'y') FROM range(140000)") == [["y"]] * 140_000


def test_metadata(jdbc, db):
    db.sql("""CREATE SCHEMA shop; CREATE TABLE shop.item (id INT PRIMARY KEY, price DECIMAL(8, 2), kind ENUM('a'));
        CREATE TABLE shop.sale (item INT REFERENCES shop.item (id)); CREATE VIEW shop.cheap AS FROM shop.item""")
    count, failures = jdbc.getters()
    assert (count > 130, failures) == (True, [])
    assert [jdbc.metadata(name) for name in ("getDatabaseProductName", "supportsTransactions")] == ["einquery", False]
    tables = jdbc.metadata("getTables", "", "shop", "", "")
    assert [row[2:4] for row in tables] == [["cheap", "VIEW"], ["item", "TABLE"], ["sale", "TABLE"]]
    columns = [(row[3], row[5], row[17]) for row in jdbc.metadata("getColumns", "", "shop", "item", "")]
    assert columns == [("id", "INTEGER", "NO"), ("price", "DECIMAL(8,2)", "YES"), ("kind", "ENUM('a')", "YES")]
    assert [row[3] for row in jdbc.metadata("getPrimaryKeys", "", "shop", "item")] == ["id"]
    for keys in (
        jdbc.metadata("getImportedKeys", "", "shop", "sale"),
        jdbc.metadata("getExportedKeys", "", "shop", "item"),
        jdbc.metadata("getCrossReference", "", "shop", "item", "", "shop", "sale"),
    ):
        assert [(*row[2:4], *row[6:9]) for row in keys] == [("item", "id", "sale", "item", 1)]
    assert jdbc.metadata("getImportedKeys", "", "shop", "item") == []


@pytest.mark.parametrize(
    ("sql", "status"),
    [
        ("SELEC 1", "INVALID_ARGUMENT"),
        ("INSERT INTO acc VALUES ('a', 1)", "INVALID_ARGUMENT"),
        ("FROM nowhere", "NOT_FOUND"),
        ("INSTALL httpfs", "UNAUTHORIZED"),
    ],
)
def test_an_error_has_its_status_and_no_traceback(jdbc, sql, status):
    with pytest.raises(JdbcError, match=status) as raised:
        jdbc.execute(sql)
    assert ".py" not in str(raised.value)


def test_a_token_or_a_password_logs_in_over_tls(ask, server, authority):
    tls = {"tls_cert": authority / "cert.pem", "tls_key": authority / "key.pem"}
    with start(token="full", read_token="read", **tls) as guarded:
        trust = f"tlsRootCerts={authority / 'ca.pem'}"
        for login in ("token={}", "user=anyone&password={}"):
            writer, reader = (Connection(ask, guarded, f"{trust}&{login.format(token)}") for token in ("full", "read"))
            writer.execute("CREATE OR REPLACE TABLE t AS SELECT 1")
            assert reader.execute("FROM t") == [[1]]
            with pytest.raises(JdbcError, match="UNAUTHORIZED"):
                reader.execute("DELETE FROM t")
            with pytest.raises(JdbcError, match="UNAUTHENTICATED"):
                Connection(ask, guarded, f"{trust}&{login.format('wrong')}")
            writer.close()
            reader.close()
    needless = Connection(ask, server, "useEncryption=false&user=anyone&password=anything")
    assert needless.execute("SELECT 1") == [[1]]
    needless.close()
