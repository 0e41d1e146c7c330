"""Flight SQL, through the real ADBC driver."""

import datetime
import decimal

import numpy as np
import pandas
import pyarrow as pa
import pytest
from pyarrow import flight

from einquery_server.api.flight import messages
from support.servers import eventually, is_idle

polars = pytest.importorskip("polars")
dbapi = pytest.importorskip("adbc_driver_flightsql.dbapi")

TABLE = pa.table({"i": [1, 2, 3], "s": ["a", None, "c"]})


@pytest.fixture(scope="module")
def connection(server):
    with dbapi.connect(server.flight_url, autocommit=True) as connected:
        yield connected


@pytest.fixture
def cursor(connection):
    with connection.cursor() as opened:
        yield opened


def fetch(cursor, sql, parameters=None):
    cursor.execute(sql, parameters)
    return cursor.fetchall()


def test_a_query_and_its_description(cursor):
    assert fetch(cursor, "SELECT 1 AS n, 'x'::ENUM('x') AS e, 1.5 AS d") == [(1, "x", decimal.Decimal("1.5"))]
    assert [column[0] for column in cursor.description] == ["n", "e", "d"]
    assert cursor.adbc_execute_schema("SELECT 1.0::FLOAT AS f").types == [pa.float32()]
    cursor.execute("SELECT range, repeat('x', 200) FROM range(200_000)")
    assert cursor.fetch_arrow_table().num_rows == 200_000


def test_parameters_keep_their_types_and_can_be_bound_again(cursor):
    values = (7, 0.5, "it's", b"\0", None, datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3), [1, 2])
    sql = "SELECT " + ", ".join("?" * len(values))
    assert fetch(cursor, sql, values) == [values]
    assert fetch(cursor, sql, values[::-1]) == [values[::-1]]
    assert fetch(cursor, "SELECT $2 - $1", (1, 10)) == [(9,)]
    assert fetch(cursor, "SELECT ? * 2", pa.table({"n": [1, 2, 3]})) == [(2,), (4,), (6,)]


def test_named_parameters(cursor):
    assert fetch(cursor, "SELECT $a - $b", pa.table({"b": [1], "a": [10]})) == [(9,)]


def test_a_write_happens_once_whether_or_not_it_is_fetched(connection, db):
    for sql in ("CREATE TABLE once (n INT)", "INSERT INTO once VALUES (1)"):
        with connection.cursor() as own:
            own.execute(sql)
    with connection.cursor() as own:
        assert fetch(own, "INSERT INTO once VALUES (?)", (2,)) == [(1,)]
    assert db.sql("FROM once").to_arrow()["n"].to_pylist() == [1, 2]


def test_updates_count_their_rows_and_executemany_is_atomic(cursor):
    cursor.execute("CREATE TABLE many (n INT PRIMARY KEY, s TEXT)")
    cursor.executemany("INSERT INTO many VALUES (?, ?)", [(1, "a"), (2, None), (3, "c")])
    assert cursor.rowcount == 3
    with pytest.raises(dbapi.Error, match=r"(?i)duplicate key"):
        cursor.executemany("INSERT INTO many VALUES (?, ?)", [(4, "d"), (1, "again")])
    cursor.executemany("INSERT INTO many VALUES (?, ?)", [])
    cursor.adbc_statement.set_sql_query("UPDATE many SET s = 'z' WHERE n > 1")
    assert cursor.adbc_statement.execute_update() == 2
    cursor.adbc_statement.prepare()
    assert cursor.adbc_statement.execute_update() == 2
    assert fetch(cursor, "FROM many ORDER BY n") == [(1, "a"), (2, "z"), (3, "z")]


@pytest.mark.parametrize(
    ("mode", "if_missing", "if_there"),
    [("create", 3, None), ("append", None, 6), ("replace", 3, 3), ("create_append", 3, 6)],
)
def test_ingest_in_each_mode(cursor, mode, if_missing, if_there):
    for exists, expected in ((False, if_missing), (True, if_there)):
        cursor.execute("DROP TABLE IF EXISTS bulk")
        if exists:
            cursor.adbc_ingest("bulk", TABLE)
        if expected is None:
            with pytest.raises(dbapi.Error, match="bulk"):
                cursor.adbc_ingest("bulk", TABLE, mode)
        else:
            assert cursor.adbc_ingest("bulk", TABLE, mode) == 3
            assert fetch(cursor, "SELECT count(*) FROM bulk") == [(expected,)]


def test_an_ingest_whose_source_fails_stores_nothing(cursor, server, db):
    def batches():
        yield from TABLE.to_batches()
        raise OSError("the disk went away")

    with pytest.raises(dbapi.Error):
        cursor.adbc_ingest("broken", pa.RecordBatchReader.from_batches(TABLE.schema, batches()))
    cursor.close()
    eventually(lambda: is_idle(server))
    assert "broken" not in [table["name"] for table in db.tables()]


def test_the_catalogue(connection, cursor, server):
    cursor.execute("CREATE SCHEMA lab; CREATE TABLE lab.keyed (b INT, a INT, PRIMARY KEY (a, b))")
    cursor.adbc_ingest("a.b", TABLE, db_schema_name="lab")
    cursor.execute("CREATE VIEW lab.seen AS SELECT a FROM lab.keyed")
    (catalog,) = connection.adbc_get_objects().read_all().to_pylist()
    schemas = {schema["db_schema_name"]: schema["db_schema_tables"] for schema in catalog["catalog_db_schemas"]}
    assert sorted(schemas) == ["lab", "main"]
    assert [(t["table_name"], t["table_type"], len(t["table_columns"])) for t in schemas["lab"]] == [
        ("a.b", "table", 2),
        ("keyed", "table", 2),
        ("seen", "view", 1),
    ]
    assert connection.adbc_get_table_schema("a.b", db_schema_filter="lab").equals(TABLE.schema)
    assert connection.adbc_get_table_types() == ["table", "view"]
    assert connection.adbc_get_info()["vendor_name"] == "einquery"
    with flight.connect(server.flight_url) as client:
        keys = client.do_get(flight.Ticket(messages.pack("CommandGetPrimaryKeys", table="keyed"))).read_all()
    assert (keys["column_name"].to_pylist(), keys["key_sequence"].to_pylist()) == (["a", "b"], [1, 2])


def test_pandas_and_polars_read_and_write(connection):
    frame = pandas.DataFrame({"n": [1, 2], "x": [0.5, 1.5]})
    frame.to_sql("frames", connection, index=False)
    frame.to_sql("frames", connection, index=False, if_exists="replace")
    pandas.testing.assert_frame_equal(pandas.read_sql("SELECT * FROM frames", connection), frame)
    pandas.testing.assert_frame_equal(pandas.read_sql_table("frames", connection), frame)
    polars.DataFrame({"n": [3], "x": [2.5]}).write_database("frames", connection, if_table_exists="append")
    assert polars.read_database("SELECT * FROM frames", connection).rows() == [(1, 0.5), (2, 1.5), (3, 2.5)]


def test_a_contraction_runs_on_kernels(server, db, http):
    a = np.arange(6.0).reshape(2, 3)
    db.upload("m", a)
    sql = "SELECT x.i, y.i AS j, SUM(x.v * y.v) FROM m x JOIN m y ON x.j = y.j GROUP BY ALL"
    always = {"adbc.flight.sql.rpc.call_header.einquery-route": "always"}
    with dbapi.connect(server.flight_url, always, autocommit=True) as routed, routed.cursor() as cursor:
        cursor.execute(sql)
        table = cursor.fetch_arrow_table()
    assert sorted(zip(*table.to_pydict().values(), strict=True)) == [(*at, v) for at, v in np.ndenumerate(a @ a.T)]
    assert b'"contract"' in table.schema.metadata[b"einquery:stats"]


@pytest.mark.parametrize(
    ("sql", "kind", "code"),
    [
        ("SELEC 1", dbapi.ProgrammingError, b"syntax_error"),
        ("FROM nowhere", dbapi.ProgrammingError, b"unknown_name"),
        ("SELECT if(range < 150000, 1, error('late')) FROM range(4000000)", dbapi.ProgrammingError, b"invalid_input"),
        ("EXPLAIN BEGIN", dbapi.NotSupportedError, b"not_supported"),
    ],
)
def test_an_error_has_its_class_and_no_traceback(cursor, sql, kind, code):
    with pytest.raises(kind, match=r"SELEC|nowhere|late|BEGIN") as raised:
        fetch(cursor, sql)
    details = dict(raised.value.details)
    assert details.get(b"einquery-error-code") == code
    assert "Traceback" not in f"{raised.value} {details}"


def test_a_temporary_table_needs_something_to_keep_it(cursor):
    with pytest.raises(dbapi.NotSupportedError, match="temporary"):
        cursor.adbc_ingest("brief", TABLE, temporary=True)


@pytest.mark.parametrize(
    ("value", "text"),
    [
        (pa.array([1_000_000_123], pa.timestamp("ns")), "1970-01-01 00:00:01.000000123"),
        (pa.array([-1], pa.timestamp("ns", "Asia/Tokyo")), "1969-12-31 23:59:59.999999999+00"),
        (pa.array([1000], pa.timestamp("ns")), "1970-01-01 00:00:00.000001"),
        (pa.array([123], pa.time64("ns")), "00:00:00.000000123"),
        (pa.array([[123]], pa.list_(pa.timestamp("ns"))), "['1970-01-01 00:00:00.000000123']"),
        (pa.array([(1, 2, 3000)], pa.month_day_nano_interval()), "1 month 2 days 00:00:00.000003"),
        (pa.array([1001], pa.duration("ns")), None),
    ],
)
def test_nanoseconds_are_kept_or_refused(cursor, value, text):
    if text is None:
        with pytest.raises(dbapi.ProgrammingError, match="microseconds"):
            fetch(cursor, "SELECT ?::TEXT", pa.table([value], ["v"]))
    else:
        assert fetch(cursor, "SELECT ?::TEXT", pa.table([value], ["v"])) == [(text,)]
