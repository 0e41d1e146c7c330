"""A backup holds one committed state: everything that was stored, and nothing that was deleted."""

import json
import threading

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from einquery_server.context import Context
from einquery_server.database.backup import objects, snapshot, write
from einquery_server.errors import RequestError
from support.objects import CHECK, EXPECTED, OBJECTS

SECRET = "SECRET42"
NUMBER = int.from_bytes(SECRET.encode(), "little")  # stored as the same bytes


def back_up(db, path):
    with db.engine.backup(Context()) as file:
        path.write_bytes(file.read())
    return path


@pytest.mark.parametrize("source", [":memory:", "live.duckdb"])
def test_a_backup_taken_during_writes_restores_one_committed_state(open_engine, tmp_path, source):
    db = open_engine(source if source == ":memory:" else tmp_path / source)
    db.table(f"{OBJECTS}; CREATE TABLE first AS SELECT 0 AS n; CREATE TABLE last AS SELECT 0 AS n")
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
            back_up(db, tmp_path / "restored.duckdb")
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
    read, fills = snapshot._read, iter([1, 2, 3])

    def read_while_blocks_are_reused(database, offset, size):
        for n in fills if offset else ():
            db.table(fill.format(n))
        return read(database, offset, size)

    monkeypatch.setattr(snapshot, "_COPY_BYTES", 1 << 18)
    monkeypatch.setattr(snapshot, "_read", read_while_blocks_are_reused)
    back_up(db, tmp_path / "restored.duckdb")
    intact = "SELECT max(n), count(*) FILTER (h = hash(rowid + n)) FROM t"
    assert open_engine(tmp_path / "restored.duckdb").rows(intact) == [(3, 300_000)]


ROWS = f"""CREATE TABLE t AS SELECT range AS id, if(range = 7, '{SECRET}', 'kept' || range) AS s,
    if(range = 7, {NUMBER}, range) AS n, [s] AS list, [n]::BIGINT[1] AS vector, {{'s': s}} AS struct,
    repeat(s, 900) AS long FROM range(10)"""
ERASE = "n = {0}, s = {0}, list = NULL, vector = NULL, struct = NULL, long = {0}"
DELETIONS = {
    "table": (ROWS, "DROP TABLE t"),
    "replaced table": (ROWS, "CREATE OR REPLACE TABLE t AS SELECT 1"),
    "row": (ROWS, "DELETE FROM t WHERE id = 7"),
    "every row": (ROWS, "TRUNCATE t"),
    "indexed row": (
        f"{ROWS}; ALTER TABLE t ADD PRIMARY KEY (s); CREATE INDEX i ON t (n)",
        "DELETE FROM t WHERE id = 7",
    ),
    "old values": (ROWS, f"UPDATE t SET {ERASE.format(0)} WHERE id = 7"),
    "values under NULL": (ROWS, f"UPDATE t SET {ERASE.format('NULL')} WHERE id = 7"),
    "column": (f"CREATE TABLE t AS SELECT 1 AS id, '{SECRET}' AS {SECRET}", f"ALTER TABLE t DROP {SECRET}"),
    "definitions": (
        f"""CREATE VIEW v AS SELECT '{SECRET}'; CREATE MACRO m() AS '{SECRET}'; CREATE TYPE e AS ENUM ('{SECRET}');
        CREATE TABLE t (s VARCHAR DEFAULT '{SECRET}'); COMMENT ON TABLE t IS '{SECRET}'""",
        "DROP VIEW v; DROP MACRO m; DROP TYPE e; ALTER TABLE t ALTER s DROP DEFAULT; COMMENT ON TABLE t IS NULL",
    ),
}


@pytest.mark.parametrize(("store", "delete"), DELETIONS.values(), ids=DELETIONS)
def test_a_backup_holds_nothing_that_was_deleted(open_engine, tmp_path, store, delete):
    live, copy = tmp_path / "live.duckdb", tmp_path / "copy.duckdb"
    with duckdb.connect(live, config={"force_compression": "uncompressed"}) as plain:
        plain.execute(store)
    db = open_engine(live)
    assert SECRET.encode() in back_up(db, copy).read_bytes()
    db.table(delete)
    assert SECRET.encode() in live.read_bytes()
    assert SECRET.encode() not in back_up(db, copy).read_bytes()


@pytest.mark.parametrize("source", [":memory:", "live.duckdb"])
def test_a_backup_holds_no_statistics_of_deleted_rows_and_no_attributes_of_dropped_tables(
    open_engine, tmp_path, source
):
    db = open_engine(source if source == ":memory:" else tmp_path / source)
    db.table("CREATE SCHEMA s; CREATE TABLE t AS SELECT range AS n FROM range(1000)")
    for name in ("u", ("s", "u")):
        db.upload(name, pa.table({"i": [1]}, metadata={"einquery:attrs": json.dumps(SECRET)}))
    assert SECRET.encode() in back_up(db, tmp_path / "copy.duckdb").read_bytes()
    db.table("CHECKPOINT; DELETE FROM t WHERE n > 900; DROP TABLE u; DROP SCHEMA s CASCADE")
    assert SECRET.encode() not in back_up(db, tmp_path / "copy.duckdb").read_bytes()
    with duckdb.connect(tmp_path / "copy.duckdb") as plain:
        stats = str(plain.sql("SELECT stats(n) FROM t LIMIT 1").fetchall())
    assert "900" in stats
    assert "999" not in stats


# Each is a script that stores objects, and one that uses them.
STORED = {
    "sequences": (
        """CREATE SEQUENCE a START 5 INCREMENT 3; CREATE SEQUENCE unused; CREATE SEQUENCE round MAXVALUE 3 CYCLE;
        CREATE TABLE t (id INT DEFAULT nextval('live.main.a'), r INT DEFAULT nextval('round'), v INT);
        INSERT INTO t (v) FROM range(3); COMMENT ON SEQUENCE a IS 'c'""",
        "INSERT INTO t (v) VALUES (nextval('unused')); FROM t",
    ),
    "definitions that no longer bind": (
        """CREATE TABLE t AS SELECT 1 AS x; CREATE VIEW v AS FROM t;
        CREATE MACRO m(k := 2) AS TABLE SELECT x * k FROM t;
        COMMENT ON VIEW v IS 'c'; COMMENT ON MACRO TABLE m IS 'd'; DROP TABLE t""",
        "CREATE TABLE t AS SELECT 4 AS x; FROM v, m()",
    ),
    "tables that call macros": (
        """CREATE MACRO m() AS 1; CREATE TABLE p (id INT PRIMARY KEY DEFAULT m(), g AS (id + m()), CHECK (id >= m()));
        CREATE TABLE c (id INT REFERENCES p (id), w VARCHAR COLLATE nocase); CREATE INDEX i ON c ((id + m()));
        CREATE TABLE log (n INT); CREATE TRIGGER g AFTER INSERT ON c FOR EACH ROW INSERT INTO log VALUES (NEW.id);
        COMMENT ON TABLE p IS 'it''s'; COMMENT ON COLUMN c.w IS 'b'; COMMENT ON INDEX i IS 'c';
        INSERT INTO p DEFAULT VALUES; INSERT INTO c VALUES (1, 'A')""",
        "INSERT INTO c VALUES (1, 'a'); FROM p, c, log WHERE w = 'a' ORDER BY ALL",
    ),
    "an owned sequence": (
        "CREATE MACRO m() AS 1; CREATE SEQUENCE q; CREATE TABLE t (x INT DEFAULT m()); ALTER SEQUENCE q OWNED BY t",
        "SELECT nextval('q')",
    ),
    "types made of types": (
        """CREATE TYPE z AS ENUM ('x', 'y''s'); CREATE TYPE a AS STRUCT("q r" z); COMMENT ON TYPE a IS 'c';
        CREATE TABLE t (v a[]); INSERT INTO t VALUES ([{'q r': 'y''s'}])""",
        "SELECT v::VARCHAR, {'q r': 'x'}::a::VARCHAR FROM t",
    ),
    "nested schemas": (
        """CREATE SCHEMA s; CREATE SCHEMA s.d; CREATE SCHEMA d; CREATE TABLE d.t AS SELECT 5 AS x;
        CREATE TABLE s.d.t AS SELECT 1 AS x; CREATE UNIQUE INDEX i ON s.d.t (x);
        CREATE TRIGGER g AFTER INSERT ON s.d.t REFERENCING NEW TABLE AS n FOR EACH STATEMENT INSERT INTO d.t FROM n""",
        "INSERT INTO s.d.t VALUES (2); FROM s.d.t UNION ALL FROM d.t",
    ),
    "rows that refer to one another": (
        """CREATE TABLE t (rowid INT PRIMARY KEY, mother INT REFERENCES t (ROWID), father INT REFERENCES t);
        INSERT INTO t VALUES (9, NULL, NULL), (8, NULL, NULL); INSERT INTO t VALUES (7, 9, 8), (6, NULL, NULL);
        INSERT INTO t VALUES (5, 9, 7); INSERT INTO t VALUES (4, 5, NULL), (3, NULL, 9)""",
        "INSERT INTO t VALUES (2, 3, 4); FROM t",
    ),
    "a check that reads the clock": (
        """CREATE TABLE t (expires TIMESTAMPTZ CHECK (expires > now()), made TIMESTAMPTZ DEFAULT now());
        INSERT INTO t (expires) VALUES (now() + INTERVAL 1 MICROSECOND)""",
        "INSERT INTO t (expires) VALUES ('2999-01-01'); SELECT count(made) FROM t",
    ),
    "odd names and types": (
        """CREATE TABLE "a.'""É" AS SELECT (1, 'a') AS "É", 2 AS "é", {'a': 1}::VARIANT AS v, union_value(a := 1) AS u,
        '-0.0'::DOUBLE AS z, 'POINT(1 2)'::GEOMETRY AS g, 340282366920938463463374607431768211455::UHUGEINT AS h""",
        """SELECT COLUMNS(*)::VARCHAR FROM "a.'""É" """,
    ),
}


def catalogue(plain):
    """All that DuckDB lists of a database, but the numbers that it gives to objects."""
    kinds = ["schemas", "types", "sequences", "tables", "columns", "constraints", "indexes", "views", "triggers"]
    columns = "COLUMNS(lambda name: name NOT SIMILAR TO '.*oid|constraint_index')"
    query = "SELECT {} FROM duckdb_{}() WHERE database_name = 'live'"
    return {
        kind: sorted(map(repr, plain.sql(query.format(columns, kind)).fetchall())) for kind in [*kinds, "functions"]
    }


@pytest.mark.parametrize(("store", "use"), STORED.values(), ids=STORED)
def test_a_backup_holds_every_object(open_engine, tmp_path, store, use):
    db = open_engine(tmp_path / "live.duckdb")
    db.table(store)
    (tmp_path / "copy").mkdir()
    back_up(db, tmp_path / "copy" / "live.duckdb")
    db.engine.close()
    with duckdb.connect(tmp_path / "live.duckdb") as live, duckdb.connect(tmp_path / "copy" / "live.duckdb") as copy:
        assert catalogue(copy) == catalogue(live)
        assert copy.execute(use).fetchall() == live.execute(use).fetchall() != []


def test_restored_constraints_are_enforced(open_engine, tmp_path):
    db = open_engine(tmp_path / "live.duckdb")
    db.table(f"{OBJECTS}; {STORED['a check that reads the clock'][0]}; CREATE UNIQUE INDEX once ON log (n)")
    restored = open_engine(back_up(db, tmp_path / "copy.duckdb"))
    for sql in (
        "INSERT INTO tree VALUES (1, NULL)",
        "INSERT INTO tree VALUES (3, 99)",
        "DELETE FROM z_parent",
        "INSERT INTO log VALUES (1)",
        "INSERT INTO t (expires) VALUES ('2000-01-01')",
    ):
        assert restored.error(sql).code == "constraint_violation", sql


def test_a_backup_that_cannot_be_whole_is_refused(open_engine, tmp_path, monkeypatch):
    with duckdb.connect(tmp_path / "live.duckdb") as plain, plain.cursor() as other:
        plain.execute(
            "CREATE TABLE p (id INT PRIMARY KEY); CREATE TABLE c (id INT REFERENCES p); INSERT INTO p VALUES (1)"
        )
        plain.execute("BEGIN; INSERT INTO c VALUES (1)")
        other.execute("DELETE FROM p")  # DuckDB lets both commit
        plain.execute("COMMIT")
    db = open_engine(tmp_path / "live.duckdb")
    with pytest.raises(RequestError, match=r'cannot back up main\.c.*"id: 1"'):
        db.engine.backup(Context())
    db.table("INSERT INTO p VALUES (1); CREATE TRIGGER g AFTER DELETE ON p FOR EACH STATEMENT DELETE FROM c")
    assert open_engine(back_up(db, tmp_path / "copy.duckdb")).rows("FROM p, c") == [(1, 1)]

    monkeypatch.setattr(objects, "copy_triggers", lambda cursor, source: None)
    with pytest.raises(RequestError, match=r"would lack trigger main\.g"):
        db.engine.backup(Context())

    memory = open_engine()
    memory.table(STORED["types made of types"][0])
    with pytest.raises(RequestError, match="keep the database in a file"):
        memory.engine.backup(Context())
    assert memory.rows("SELECT count(*) FROM t") == [(1,)]


def test_a_damaged_log_fails_the_backup_until_a_checkpoint_replaces_it(open_engine, tmp_path):
    db = open_engine(tmp_path / "live.duckdb")
    db.table("CHECKPOINT; CREATE TABLE t AS SELECT 1")
    with open(tmp_path / "live.duckdb.wal", "r+b") as log:
        log.write(b"?")
    with pytest.raises(RequestError, match="replaying WAL"):
        db.engine.backup(Context())
    db.table("CHECKPOINT")
    assert open_engine(back_up(db, tmp_path / "copy.duckdb")).rows("FROM t") == [(1,)]


def test_an_index_gets_the_memory_that_it_needs(open_engine, tmp_path, monkeypatch):
    db, snapshots = open_engine(tmp_path / "live.duckdb", duckdb_memory="96MB"), []
    db.table("CREATE TABLE t (id UBIGINT PRIMARY KEY); INSERT INTO t SELECT hash(range) FROM range(200000)")
    monkeypatch.setattr(write, "_LEAST_MEMORY_BYTES", 0)
    monkeypatch.setattr(write, "copy_file", lambda *given: snapshots.append(snapshot.copy_file(*given)))
    assert open_engine(back_up(db, tmp_path / "copy.duckdb")).rows("SELECT count(*) FROM t") == [(200_000,)]
    assert len(snapshots) > 1


def test_a_cancelled_backup_leaves_nothing(open_engine, tmp_path, monkeypatch):
    db, context = open_engine(tmp_path / "live.duckdb"), Context()

    def copy_for_ever(cursor, source, target):
        context.cancel()
        cursor.execute("SELECT sum(hash(range)) FROM range(1_000_000_000_000_000)")

    monkeypatch.setattr(write, "copy_rows", copy_for_ever)
    with pytest.raises(RequestError, match="cancelled"):
        db.engine.backup(context)
    assert not list(tmp_path.rglob("backup*"))
    assert db.engine.readiness()["ready"]
