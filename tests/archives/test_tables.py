"""An attached table is a read-only table to everything else in the server."""

import adbc_driver_flightsql.dbapi as adbc
import pytest
import xarray as xr

import einquery
from einquery import Error
from einquery_server.cli import main
from support.servers import http_client, refusal, rows, start
from support.stores import on_kernels, reads, weather, write_store

WEATHER = weather(40)
TOTAL = pytest.approx(WEATHER.rain.sum().item())
SUM = "SELECT sum(rain) FROM t"


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    return write_store(tmp_path_factory.mktemp("stores") / "2020 weather.zarr", WEATHER, time=10)


@pytest.fixture
def attached(db, store):
    db.attach("t", store)
    return db


def test_it_is_listed_and_described(attached, store):
    (listed,), described = attached.tables(), attached.describe("t")
    for each in (listed, described):
        assert (each["kind"], each["rows"], each["dims"], each["location"]) == (
            "table",
            2800,
            list(WEATHER.dims),
            store,
        )
        assert [column["type"] for column in each["columns"]] == [
            "TIMESTAMP_NS",
            "DOUBLE",
            "FLOAT",
            "FLOAT",
            "SMALLINT",
            "DOUBLE",
        ]
    assert [axis["extent"] for axis in described["axes"]] == [40, 7, 10]
    assert described["chunks"]["heat"] == [10, 7, 10] and described["layout"] in repr(described)
    xr.testing.assert_identical(attached.sql("FROM t").to_xarray(value=list(WEATHER)), WEATHER)
    for sql in (
        "DESCRIBE t",
        "PRAGMA table_info('t')",
        "SUMMARIZE t",
        "FROM information_schema.columns WHERE table_name = 't'",
    ):
        assert attached.sql(sql).to_arrow().num_rows == 6
    assert attached.sql("SHOW TABLES").to_arrow().to_pylist() == [{"name": "t"}]
    assert attached.sql("SELECT sum(rain) FROM query_table(?)", ["t"]).to_numpy() == TOTAL


def test_flight_sql_lists_it_as_a_table_and_types_its_parameters(attached, server):
    with adbc.connect(server.flight_url, autocommit=True) as connection, connection.cursor() as cursor:
        (catalog,) = connection.adbc_get_objects().read_all().to_pylist()
        (table,) = catalog["catalog_db_schemas"][0]["db_schema_tables"]
        assert (table["table_name"], table["table_type"], len(table["table_columns"])) == ("t", "table", 6)
        assert cursor.adbc_prepare(f"{SUM} WHERE lat > ?").types == ["double"]
        cursor.execute(f"{SUM} WHERE lat > ?", [-90.0])
        assert cursor.fetchone() == (TOTAL,)


@pytest.mark.parametrize(
    "sql",
    [
        "INSERT INTO t FROM t",
        "UPDATE main.T SET rain = 0",
        "DELETE FROM t",
        "TRUNCATE t",
        "ALTER TABLE t ADD COLUMN x INT",
        "CREATE OR REPLACE TABLE t AS SELECT 1",
        "CREATE OR REPLACE VIEW t AS SELECT 1",
    ],
)
def test_sql_cannot_write_it(attached, sql):
    with pytest.raises(Error, match="attached, and so read-only"):
        attached.sql(sql)
    assert attached.sql(SUM).to_numpy() == TOTAL


def test_nothing_else_can_write_it(attached, store):
    for mode in ("create", "replace", "append"):
        with pytest.raises(Error, match="attached"):
            attached.upload("t", WEATHER, mode=mode)
    with pytest.raises(Error, match="read-only"):
        attached.einsum("i->i", [1.0], into="t")
    with pytest.raises(Error, match="already exists"):
        attached.attach("T", store)


def test_it_is_renamed_and_dropped_and_its_files_stay(attached, store):
    attached.sql("COMMENT ON TABLE t IS 'kept'; ALTER TABLE t RENAME TO u; BEGIN; DROP TABLE u; ROLLBACK")
    assert on_kernels(attached.sql("SELECT sum(rain) FROM u").stats) and attached.describe("u")["location"] == store
    attached.sql("CREATE SCHEMA s")
    for name, drop in [("t", "DROP TABLE IF EXISTS t"), ("t", "DROP VIEW t"), ("s.t", "DROP SCHEMA s CASCADE")]:
        attached.attach(name, store)
        assert attached.sql(f"SELECT sum(rain) FROM {name}").to_numpy() == TOTAL
        attached.sql(drop)
    attached.drop("u")
    attached.sql("CREATE VIEW t AS SELECT 1 AS rain; CREATE VIEW u AS FROM t")
    assert [(each["kind"], each["dims"]) for each in attached.tables()] == [("view", None)] * 2


def test_sessions_see_it_in_transactions_and_under_their_own_names(attached, store):
    with attached.session() as session:
        session.sql("CREATE TEMP VIEW early AS FROM t WHERE day(time) = 1; PREPARE total AS SELECT sum(rain) FROM t")
        assert reads(session.sql("SELECT mad(rain) FROM early").stats) == {"rain": 2}
        assert session.sql("EXECUTE total").to_numpy() == TOTAL
        session.sql("BEGIN")
        session.attach("u", store)
        for route in ("auto", "never"):
            assert session.sql("SELECT sum(rain) FROM u", route=route).to_numpy() == TOTAL
        assert [table["name"] for table in attached.tables()] == ["t"]
        session.sql("ROLLBACK; CREATE TEMP TABLE t AS SELECT 5 AS rain; INSERT INTO t VALUES (1)")
        assert session.sql(SUM).to_numpy() == 6
        assert [table["name"] for table in session.tables()] == ["early", "t", "t"]
        assert session.sql("SELECT sum(rain) FROM memory.main.t").to_numpy() == TOTAL


def test_it_survives_a_restart_and_a_backup(tmp_path, store):
    settings = {"read_dirs": [store], "token": "write", "read_token": "read"}
    for database in (":memory:", str(tmp_path / "db.duckdb")):
        with start(database=database, **settings) as server, http_client(server, "write") as http:
            reply = http.post("/v1/attach", json={"name": "t", "location": store})
            assert reply.json() == {"tables": ["t"], "rows": 2800, "notes": []}
            rows(http, "CREATE VIEW wet AS SELECT rain FROM t")
            (tmp_path / f"backup{len(database)}.duckdb").write_bytes(http.get("/v1/backup").content)
    for path in tmp_path.glob("*.duckdb"):
        with start(database=str(path), **settings) as server, einquery.connect(server.flight_url, "read") as db:
            assert [(each["kind"], len(each["columns"])) for each in db.tables()] == [("table", 6), ("view", 1)]
            for route in ("auto", "never"):
                assert db.sql("SELECT sum(rain) FROM wet", route=route).to_numpy() == TOTAL
            with pytest.raises(Error, match="only reading"):
                db.attach("u", store)
            with http_client(server, "read") as http:
                assert "only reading" in refusal(http.post("/v1/attach", json={"name": "u", "location": store}), 403)


def test_the_command_names_it_after_the_store(db, server, store, capsys):
    assert main(["attach", store, "--url", server.flight_url]) == 0
    assert capsys.readouterr().out == "Attached 2,800 rows as t_2020_weather\n"
    assert main(["attach", f"{store}/none", "--table", "t", "--url", server.flight_url]) == 1
    assert "no Zarr store or NetCDF file" in capsys.readouterr().err
