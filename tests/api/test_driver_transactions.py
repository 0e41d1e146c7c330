"""Flight SQL's transactions and sessions, through ADBC and SQLAlchemy."""

import contextlib
import datetime
import decimal

import pyarrow as pa
import pytest

from einquery_server.api.flight.calls import Call
from support.servers import eventually, start

dbapi = pytest.importorskip("adbc_driver_flightsql.dbapi")
sqlalchemy = pytest.importorskip("sqlalchemy")
pytest.importorskip("sqlalchemy_adbc")

COOKIES = {"adbc.flight.sql.rpc.with_cookie_middleware": "true"}


@pytest.fixture(autouse=True)
def accounts(server, db):
    db.sql("CREATE OR REPLACE TABLE acc (name TEXT PRIMARY KEY, balance INT); INSERT INTO acc VALUES ('a', 10)")
    db.sql("DROP TABLE IF EXISTS bulk")
    yield
    eventually(lambda: open_sessions(server) == 0)


@pytest.fixture(params=[{}, COOKIES], ids=["no cookies", "cookies"])
def connection(request, server):
    with dbapi.connect(server.flight_url, request.param) as connected:
        yield connected


def open_sessions(server):
    return server.engine.counters()["sessions"]


def fetch(connection, sql):
    with connection.cursor() as cursor:
        return cursor.execute(sql).fetchall()


def balances(db):
    return db.sql("FROM acc ORDER BY name").to_arrow()["balance"].to_pylist()


def test_rollback_undoes_every_kind_of_write_and_commit_keeps_it_once(connection, db):
    with connection.cursor() as cursor:
        for end, expected in ((connection.rollback, [10]), (connection.commit, [6, 1, 2, 3])):
            cursor.execute("UPDATE acc SET balance = balance - ?", (4,))
            cursor.executemany("INSERT INTO acc VALUES (?, ?)", [("b", 1), ("c", 2)])
            cursor.adbc_ingest("acc", pa.table({"name": ["d"], "balance": [3]}), "create_append")
            cursor.adbc_ingest("bulk", pa.table({"n": [1]}), "create_append")
            assert connection.adbc_get_table_schema("bulk").names == ["n"]
            assert (fetch(connection, "SELECT sum(balance) FROM acc"), balances(db)) == ([(12,)], [10])
            end()
            assert balances(db) == expected
            assert ("bulk" in [table["name"] for table in db.tables()]) == (expected != [10])
    db.drop("bulk")


def test_a_statement_that_is_run_again_belongs_to_the_transaction_of_that_time(connection, db):
    with connection.cursor() as cursor:
        for end in (connection.commit, connection.rollback, connection.commit):
            cursor.execute("UPDATE acc SET balance = balance + ?", (1,))
            end()
        cursor.execute("UPDATE acc SET balance = balance + ?", (100,))
    connection.close()
    assert balances(db) == [12]


def test_a_failed_transaction_can_be_rolled_back_but_not_committed(connection, db):
    def fail():
        fetch(connection, "UPDATE acc SET balance = 0")
        with pytest.raises(dbapi.ProgrammingError, match="Duplicate key"):
            fetch(connection, "INSERT INTO acc VALUES ('a', 1)")

    fail()
    connection.rollback()
    fetch(connection, "UPDATE acc SET balance = balance + 1")
    connection.commit()
    fail()
    with pytest.raises(dbapi.OperationalError, match="nothing was committed"):
        connection.commit()
    assert balances(db) == [11]


def test_connections_that_share_a_socket_never_get_each_others_transactions(server, db, monkeypatch):
    monkeypatch.setattr(Call, "peer", "one proxy")
    with dbapi.connect(server.flight_url) as first:
        fetch(first, "UPDATE acc SET balance = 0")
        with dbapi.connect(server.flight_url, autocommit=True) as second, second.cursor() as cursor:
            fetch(first, "SELECT 1")
            cursor.adbc_ingest("theirs", pa.table({"n": [1]}))
        first.commit()
        fetch(first, "DELETE FROM acc")
        first.rollback()
    assert balances(db) == [0]
    db.drop("theirs")


def test_a_result_can_be_read_while_the_transaction_goes_on(connection, db):
    with connection.cursor() as reading:
        batches = reading.execute("FROM range(5_000_000)").fetch_record_batch()
        count = batches.read_next_batch().num_rows
        fetch(connection, "UPDATE acc SET balance = 1")
        connection.commit()
        assert count + batches.read_all().num_rows == 5_000_000
    assert balances(db) == [1]


def test_temporary_tables_outlast_a_commit_and_belong_to_one_connection(connection, server):
    with connection.cursor() as cursor:
        cursor.adbc_ingest("mine", pa.table({"n": [1]}), temporary=True)
    connection.commit()
    assert fetch(connection, "FROM mine") == [(1,)]
    with dbapi.connect(server.flight_url) as other, pytest.raises(dbapi.ProgrammingError, match="mine"):
        fetch(other, "FROM mine")


def test_with_cookies_sql_can_begin_a_transaction_and_options_last(server, db):
    with dbapi.connect(server.flight_url, COOKIES, autocommit=True) as kept:
        for sql in ("BEGIN", "DELETE FROM acc", "ROLLBACK", "SET VARIABLE v = 5"):
            fetch(kept, sql)
        kept.adbc_connection.set_options(**{"adbc.flight.sql.session.option.timezone": "Asia/Tokyo"})
        assert fetch(kept, "SELECT hour(to_timestamp(0)), getvariable('v'), count(*) FROM acc") == [(9, 5, 1)]
        assert (kept.adbc_current_catalog, kept.adbc_current_db_schema) == ("memory", "main")
    with dbapi.connect(server.flight_url, autocommit=True) as plain, pytest.raises(dbapi.Error, match="rolled back"):
        fetch(plain, "BEGIN")


def test_an_idle_connection_holds_no_session_and_an_expired_transaction_says_so():
    with (
        start(max_sessions=1, session_timeout_s=0.5) as server,
        dbapi.connect(server.flight_url) as idle,
        dbapi.connect(server.flight_url) as slow,
    ):
        for end in (slow.rollback, slow.commit):
            fetch(slow, "CREATE TABLE t (n INT)")
            eventually(lambda: open_sessions(server) == 0)
            for _ in range(2):
                with pytest.raises(dbapi.OperationalError, match="--session-timeout-s"):
                    fetch(slow, "SELECT 1")
            with pytest.raises(dbapi.OperationalError) if end == slow.commit else contextlib.nullcontext():
                end()
        assert fetch(idle, "SELECT count(*) FROM duckdb_tables() WHERE table_name = 't'") == [(0,)]


@pytest.fixture
def engine(server):
    made = sqlalchemy.create_engine(f"adbc+flightsql://{server.flight_url.partition('://')[2]}?tls=false")
    yield made
    made.dispose()


def test_sqlalchemy_gives_its_password_as_the_token():
    with start(token="secret") as server:
        engine = sqlalchemy.create_engine(f"adbc+flightsql://anyone:secret@{server.flight_url[7:]}?tls=false")
        with engine.connect() as connection:
            assert connection.exec_driver_sql("SELECT 1").all() == [(1,)]
        engine.dispose()


def test_sqlalchemy_writes_once_rolls_back_and_lists_what_there_is(engine, db):
    sa, metadata = sqlalchemy, sqlalchemy.MetaData()
    kinds = {"s": sa.String, "f": sa.Double, "b": sa.Boolean, "d": sa.Date, "t": sa.DateTime, "m": sa.Numeric(8, 2)}
    columns = [sa.Column(name, kind) for name, kind in kinds.items()]
    table = sa.Table("typed", metadata, sa.Column("id", sa.Integer, primary_key=True, autoincrement=False), *columns)
    values = 1, "é'", 0.1, True, datetime.date(2020, 1, 2), datetime.datetime(2020, 1, 2, 3), decimal.Decimal("1.25")
    for _ in range(2):
        metadata.create_all(engine)
    with engine.begin() as connection:
        connection.execute(table.insert(), [dict(zip(table.c.keys(), (n, *values[1:]), strict=True)) for n in (1, 2)])
        connection.execute(table.update().where(table.c.id == 2).values(id=table.c.id + 1))
    with engine.connect() as connection:
        connection.execute(table.delete())
        connection.rollback()
        assert connection.execute(table.select().order_by(table.c.id)).all() == [values, (3, *values[1:])]
        for sql in ("SELEC 1", "INSERT INTO typed (id) VALUES (1)", "FROM nowhere"):
            with pytest.raises(sa.exc.ProgrammingError):
                connection.exec_driver_sql(sql)
            connection.rollback()
    db.sql("CREATE VIEW seen AS FROM acc")
    inspector = sa.inspect(engine)
    assert (inspector.get_table_names(), inspector.get_view_names()) == (["acc", "typed"], ["seen"])
    found = [(column["name"], type(column["type"])) for column in inspector.get_columns("acc")]
    assert found == [("name", sa.String), ("balance", sa.Integer)]
