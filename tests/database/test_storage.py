"""The database file: its format version, and files made by other programs."""

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from einquery_server.errors import RequestError, StartupError
from support.objects import CHECK, EXPECTED, OBJECTS


def test_a_duckdb_file_opens_as_it_is_and_stays_one(open_engine, tmp_path):
    path = tmp_path / "my data.duckdb"
    with duckdb.connect(path) as plain:
        plain.execute(OBJECTS)
    db = open_engine(path)
    assert db.rows(CHECK) == EXPECTED
    db.upload("a", np.ones((1, 2), np.float16))
    db.upload("b", np.ones((1, 2), np.float16))
    db.engine.close()
    assert list(tmp_path.iterdir()) == [path]
    with duckdb.connect(path) as plain:
        assert plain.sql("FROM a").fetchall() == [(0, 0, 1.0), (0, 1, 1.0)]
        plain.execute("CREATE OR REPLACE TABLE b AS SELECT 1 AS other")
    db = open_engine(path)
    assert (db.describe("a")["dims"], db.describe("a")["element_types"]) == (["i", "j"], {"v": "float16"})
    assert (db.describe("b")["dims"], db.describe("b")["element_types"]) == (None, {})


def test_a_fault_in_duckdb_stops_the_database_only_if_it_was_writing(open_engine, tmp_path):
    db = open_engine(tmp_path / "db.duckdb", stand_in=True)
    db.table("CREATE TABLE t AS SELECT 1")
    too_wide = pa.Array.from_buffers(pa.decimal128(38, 0), 1, [None, pa.py_buffer(bytes(15) + b"\x80")])
    db.router.look = lambda session, sql: session.cursor.register("bad", pa.table({"x": too_wide}))
    assert db.error("SELECT x::VARCHAR FROM bad").code == "database_error"
    assert db.rows("FROM t") == [(1,)]
    assert db.error("CREATE TABLE u AS SELECT x::VARCHAR FROM bad").code == "database_error"
    assert not db.engine.readiness()["ready"]
    with pytest.raises(RequestError, match="must be restarted"):
        db.engine.tables()
    db.engine.close()
    assert (tmp_path / "db.duckdb.wal").exists()  # nothing was written from the memory that is in doubt
    assert open_engine(tmp_path / "db.duckdb").rows("FROM t") == [(1,)]


def test_a_log_that_duckdb_has_let_grow_is_folded_into_the_file(open_engine, tmp_path, monkeypatch):
    db, log = open_engine(tmp_path / "db.duckdb"), tmp_path / "db.duckdb.wal"
    monkeypatch.setattr("einquery_server.database.storage.checkpoints._LOG_BYTES", 1 << 18)
    sizes = []
    for _ in range(6):
        db.table("CREATE OR REPLACE TABLE t AS FROM range(20000)")
        sizes.append(log.stat().st_size)
    assert max(sizes) < 3 * sizes[0]

    monkeypatch.setattr("einquery_server.database.storage.checkpoints._PATIENCE_S", 0.05)
    with db.result("FROM t, range(1000000000)"):  # writes go on, though this leaves no room for a checkpoint
        for _ in range(4):
            db.table("CREATE OR REPLACE TABLE t AS FROM range(20000)")
    assert log.stat().st_size > 3 * sizes[0]


def test_a_newer_format_is_refused(open_engine, tmp_path):
    path = tmp_path / "db.duckdb"
    open_engine(path).engine.close()
    with duckdb.connect(path) as plain:
        [(newer,)] = plain.execute("UPDATE _einquery.format SET version = version + 1 RETURNING version").fetchall()
    assert newer == 3
    before = path.read_bytes()
    with pytest.raises(StartupError, match="format version 3, from a newer einquery"):
        open_engine(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["notes.duckdb", "rows.csv"])
def test_a_file_that_is_no_database_is_refused(open_engine, tmp_path, name):
    (tmp_path / name).write_text("a,b\n1,2\n")
    with pytest.raises(StartupError, match="DuckDB database"):
        open_engine(tmp_path / name)


def test_macros_that_hide_built_in_functions_do_not_stop_the_next_start(open_engine, tmp_path):
    db = open_engine(tmp_path / "db.duckdb")
    db.table("CREATE MACRO max(a, b) AS greatest(a, b); CREATE MACRO list(a, b) AS [a, b]")
    db.engine.close()
    assert open_engine(tmp_path / "db.duckdb").rows("SELECT max(1, 2), list(3, 4)") == [(2, [3, 4])]
