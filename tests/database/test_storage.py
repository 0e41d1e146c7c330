"""The database file: its format version, files made by other programs, and backups."""

import shutil
import threading

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from einquery_server.context import Context
from einquery_server.database.storage import backup
from einquery_server.errors import RequestError, StartupError

OBJECTS = """
CREATE TYPE mood AS ENUM ('up', 'down'); CREATE SEQUENCE ids; CREATE SCHEMA s; CREATE SCHEMA s.deeper;
CREATE TABLE z_parent (id INT PRIMARY KEY DEFAULT nextval('ids'), m mood, twice INT AS (2 * id));
CREATE TABLE child (id INT REFERENCES z_parent (id)); CREATE INDEX by_id ON child (id);
CREATE TABLE tree (id INT PRIMARY KEY, up INT REFERENCES tree (id));
INSERT INTO tree VALUES (1, NULL); INSERT INTO tree VALUES (2, 1);
CREATE TABLE s.deeper.t AS SELECT 'A' COLLATE nocase AS w; CREATE TABLE log (n INT);
CREATE TRIGGER noted AFTER INSERT ON child FOR EACH STATEMENT INSERT INTO log VALUES (1);
INSERT INTO z_parent (m) VALUES ('down'); INSERT INTO child VALUES (1);
CREATE MACRO plus(x) AS x + 1; CREATE VIEW w AS SELECT plus(id) FROM child; COMMENT ON TABLE log IS 'kept';
"""
CHECK = """INSERT INTO z_parent (m) VALUES ('up'); INSERT INTO child VALUES (2);
SELECT (SELECT list(twice) FROM z_parent), (SELECT count(*) FROM log), (SELECT max(COLUMNS(*)) FROM w),
    (SELECT w = 'a' FROM s.deeper.t), (SELECT count(*) FROM tree),
    (SELECT comment FROM duckdb_tables() WHERE table_name = 'log')"""
EXPECTED = [([2, 4], 2, 3, True, 2, "kept")]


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
        assert plain.execute("UPDATE _einquery.format SET version = version + 1 RETURNING version").fetchall() == [(2,)]
    before = path.read_bytes()
    with pytest.raises(StartupError, match="format version 2, from a newer einquery"):
        open_engine(path)
    assert path.read_bytes() == before


@pytest.mark.parametrize("name", ["notes.duckdb", "rows.csv"])
def test_a_file_that_is_no_database_is_refused(open_engine, tmp_path, name):
    (tmp_path / name).write_text("a,b\n1,2\n")
    with pytest.raises(StartupError, match="DuckDB database"):
        open_engine(tmp_path / name)


@pytest.mark.parametrize("source", [":memory:", "live.duckdb"])
def test_a_backup_taken_during_writes_restores_one_committed_state(open_engine, tmp_path, source):
    db = open_engine(source if source == ":memory:" else tmp_path / source)
    # DuckDB cannot export a table whose rows refer to one another, so only a file can hold one.
    objects = OBJECTS.replace("VALUES (2, 1)", "VALUES (2, NULL)") if source == ":memory:" else OBJECTS
    db.table(f"{objects}; CREATE TABLE first AS SELECT 0 AS n; CREATE TABLE last AS SELECT 0 AS n")
    db.upload("a", np.ones((500, 500), np.float16))
    done, writes = threading.Event(), []

    def write():
        while not done.is_set():
            writes.append(db.table("BEGIN; UPDATE first SET n = n + 1; UPDATE last SET n = n + 1; COMMIT"))

    writer = threading.Thread(target=write)
    writer.start()
    try:
        for _ in range(2):
            acknowledged = len(writes)
            with db.engine.backup(Context()) as taken, open(tmp_path / "restored.duckdb", "wb") as file:
                shutil.copyfileobj(taken, file)
    finally:
        done.set()
        writer.join()
    assert db.rows("FROM first") == [(len(writes),)]
    assert not list(tmp_path.rglob("backup*"))

    restored = open_engine(tmp_path / "restored.duckdb")
    ((first, last),) = restored.rows("FROM first, last")
    assert first == last >= acknowledged
    assert restored.rows(CHECK) == EXPECTED
    assert [restored.describe("a")[key] for key in ("rows", "dims", "element_types")] == [
        250_000,
        ["i", "j"],
        {"v": "float16"},
    ]


def test_a_checkpoint_in_the_middle_of_a_backup_does_not_spoil_it(open_engine, tmp_path, monkeypatch):
    db = open_engine(tmp_path / "live.duckdb")
    fill = "CREATE OR REPLACE TABLE t AS SELECT {0} AS n, hash(range + {0}) AS h FROM range(300000); CHECKPOINT"
    db.table(fill.format(0))
    read, fills = backup._read, iter([1, 2, 3])

    def read_while_blocks_are_reused(database, offset, size):
        for n in fills if offset else ():
            db.table(fill.format(n))
        return read(database, offset, size)

    monkeypatch.setattr(backup, "_COPY_BYTES", 1 << 18)
    monkeypatch.setattr(backup, "_read", read_while_blocks_are_reused)
    with db.engine.backup(Context()) as file:
        (tmp_path / "restored.duckdb").write_bytes(file.read())
    intact = "SELECT max(n), count(*) FILTER (h = hash(rowid + n)) FROM t"
    assert open_engine(tmp_path / "restored.duckdb").rows(intact) == [(3, 300_000)]
