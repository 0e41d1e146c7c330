import json

import ml_dtypes
import numpy as np
import pyarrow as pa
import pytest

from einquery_server.context import Context
from einquery_server.errors import RequestError

ROWS = pa.table({"k": ["a", "b"], "n": [1, None]})


def meta(db, name="a"):
    return db.peek(lambda session: session.meta(session.resolve((name,))))


def test_the_three_modes(db):
    assert db.upload("t", ROWS, dims=["K"]) == 2
    assert db.upload("T", ROWS.select(["n", "k"]), "append") == 2
    assert db.table("FROM t") == pa.concat_tables([ROWS, ROWS])
    assert db.describe("t")["dims"] == ["k"]
    assert db.upload("t", ROWS.slice(0, 0), "replace") == 0
    assert db.table("FROM t") == ROWS.slice(0, 0)
    assert db.describe("t")["dims"] is None


def test_an_array_is_stored_in_row_major_order(db):
    array = np.random.default_rng(0).random((400, 700)).T
    assert db.upload("a", array) == array.size
    table = db.table("FROM a")
    assert np.array_equal(table["v"], array.reshape(-1))
    assert np.array_equal(table["i"].to_numpy() * 400 + table["j"].to_numpy(), np.arange(array.size))


@pytest.mark.parametrize("kind", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_floats_appear_as_float_and_are_remembered(db, kind):
    db.upload("a", np.array([1.5, -np.inf], kind))
    assert db.table("SELECT v FROM a") == pa.table({"v": pa.array([1.5, -np.inf], pa.float32())})
    assert db.describe("a")["element_types"] == {"v": np.dtype(kind).name}


def test_16_bit_floats_in_rows(db):
    half = pa.array(np.array([1.5, 2], np.float16))
    db.upload("a", pa.table({"v": half, "list": pa.FixedSizeListArray.from_arrays(half, 1)}))
    assert db.rows("FROM a") == [(1.5, [1.5]), (2.0, [2.0])]
    db.upload("a", pa.table({"v": half}), "append")
    assert db.describe("a")["element_types"] == {"v": "float16"}
    db.upload("a", pa.table({"v": [0.1]}), "append")
    assert db.describe("a")["element_types"] == {}


@pytest.mark.parametrize(
    ("sql", "dims", "positional", "half"),
    [
        ("SELECT 1", ("i", "j"), {"i": 2, "j": 1}, ["v"]),
        ("UPDATE a SET v = v / 3 WHERE j = 0", ("i", "j"), {"i": 2, "j": 1}, []),
        ("UPDATE a SET (i, v) = (7, 0.1)", ("i", "j"), {"j": 1}, []),
        ("DELETE FROM a WHERE i = 1", ("i", "j"), {}, ["v"]),
        ("INSERT INTO a VALUES (5, 5, 0.1)", ("i", "j"), {}, []),
        ("BEGIN; INSERT INTO a VALUES (5, 5, 0.1); ROLLBACK", ("i", "j"), {"i": 2, "j": 1}, ["v"]),
        ("ALTER TABLE a RENAME TO b; ALTER TABLE b RENAME TO A", ("i", "j"), {"i": 2, "j": 1}, ["v"]),
        ("ALTER TABLE a RENAME I TO x; ALTER TABLE a RENAME COLUMN v TO w", ("x", "j"), {"x": 2, "j": 1}, ["w"]),
        ("ALTER TABLE a ALTER i TYPE INT USING i + 1", ("i", "j"), {}, []),
        ("ALTER TABLE a DROP j", None, {}, []),
        ("CREATE OR REPLACE TABLE a AS FROM a", None, {}, []),
        ("ALTER TABLE a RENAME TO b; CREATE TABLE a AS FROM b", None, {}, []),
        ("DROP TABLE a; CREATE TABLE a (i INT, j INT, v FLOAT)", None, {}, []),
    ],
)
def test_what_an_upload_declared_lasts_while_it_is_true(spied, sql, dims, positional, half):
    spied.upload("a", np.ones((2, 1), np.float16))
    spied.table(sql)
    found = meta(spied)
    assert (found.dims, found.positional, list(found.element_types)) == (dims, positional, half)


def test_an_empty_axis_keeps_the_others_extents(spied):
    assert spied.upload("a", np.ones((0, 3))) == 0
    assert meta(spied).positional == {"i": 0, "j": 3}


def test_rows_can_declare_positions(spied):
    def rows(positions):
        return pa.table({"i": positions, "v": [1.0, 2.0]}, metadata={"einquery:positional": '{"i": 5}'})

    spied.upload("a", rows([0, 3]), dims=["i"])
    assert meta(spied).positional == {"i": 5}
    for positions in ([0, 5], [-1, 0], [None, 0], [0.0, 1.0]):
        with pytest.raises(RequestError, match="position"):
            spied.upload("a", rows(positions), "replace", ["i"])


def test_several_tables_are_stored_together_or_not_at_all(db):
    def upload(dims):
        uploads = [(ROWS.to_reader(), None), (ROWS.to_reader(), dims)]
        return db.engine.upload_all("set", ["x", "y"], uploads, "create", Context())

    with pytest.raises(RequestError, match="absent"):
        upload(["absent"])
    assert db.rows("FROM duckdb_schemas() WHERE schema_name = 'set'") == []
    assert upload(["k"]) == 4
    assert [table["name"] for table in db.engine.tables()] == ["set.x", "set.y"]


def test_names_stay_text(db):
    name, column, attrs = "x\"; DROP TABLE t; -- é.'?", "a\"b'", {"title": "it's"}
    db.upload("t", ROWS)
    db.upload(name, pa.table({column: [1]}, metadata={"einquery:attrs": json.dumps(attrs)}), dims=[column])
    db.upload(name, pa.table({column: [2.0]}), "append")
    described = db.describe(name)
    assert (described["rows"], described["dims"], described["attrs"]) == (2, [column], attrs)
    assert [table["name"] for table in db.engine.tables()] == ["t", name]
    db.engine.drop(name, Context())
    assert [table["name"] for table in db.engine.tables()] == ["t"]


def test_a_table_in_another_schema(db):
    db.table("CREATE SCHEMA s")
    db.upload("s.t", ROWS)
    db.upload(("S", "t"), ROWS, "append")
    assert db.rows("SELECT count(*) FROM s.t") == [(4,)]
    assert [(table["name"], table["rows"]) for table in db.engine.tables()] == [("s.t", 4)]


def test_an_append_fires_triggers(spied):
    spied.upload("t", ROWS)
    spied.table(
        "CREATE TABLE log (n INT); CREATE TRIGGER g AFTER INSERT ON t FOR EACH STATEMENT INSERT INTO log SELECT 1"
    )
    spied.upload("t", ROWS, "append")
    assert spied.rows("FROM log") == [(1,)]
    assert spied.router.invalidated[-1] == ["log", "t"]


def bad_utf8():
    return pa.table({"k": pa.array([b"\xff"]).view(pa.string())})


@pytest.mark.parametrize(
    ("name", "data", "mode", "dims", "status", "cause"),
    [
        ("t", ROWS, "create", None, 409, "already exists"),
        ("w", ROWS, "replace", None, 409, "view"),
        ("absent", ROWS, "append", None, 404, "no table"),
        (("absent", "t"), ROWS, "create", None, 404, "no schema"),
        ("", ROWS, "create", None, 400, "name"),
        ("t", ROWS, "replace", ["z"], 400, "'z'"),
        ("t", ROWS, "replace", ["k", "K"], 400, "twice"),
        ("t", pa.table({}), "replace", None, 400, "no columns"),
        ("t", bad_utf8(), "replace", None, 400, "UTF8"),
        ("t", ROWS.replace_schema_metadata({"einquery:attrs": "{"}), "replace", None, 400, "JSON"),
        ("t", pa.table({"other": [1]}), "append", None, 400, "other"),
        ("t", pa.table({"n": [1.0, 2.5]}), "append", None, 400, "2.5"),
    ],
)
def test_a_bad_upload_changes_nothing(db, name, data, mode, dims, status, cause):
    db.upload("t", ROWS)
    db.table("CREATE VIEW w AS FROM t")
    with pytest.raises(RequestError, match=cause) as caught:
        db.upload(name, data, mode, dims)
    assert caught.value.status == status
    assert db.table("FROM t") == ROWS
    assert len(db.engine.tables()) == 2


@pytest.mark.parametrize(("name", "mode"), [("new", "create"), ("t", "replace"), ("t", "append")])
def test_an_upload_in_many_chunks_is_atomic_and_unseen_until_it_ends(db, monkeypatch, name, mode):
    monkeypatch.setattr("einquery_server.database.ingest.uploads._CHUNK_BYTES", 1 << 20)
    rows = pa.table({"n": np.arange(500_000)})
    db.upload("t", rows.slice(0, 1))

    def batches(cut):
        for batch in rows.to_batches(70_000):
            assert db.rows("SELECT count(*) FROM t") == [(1,)]
            yield batch
        if cut:
            raise RequestError("invalid_upload", "cut off")

    with pytest.raises(RequestError, match="cut off"):
        db.upload(name, pa.RecordBatchReader.from_batches(rows.schema, batches(True)), mode)
    assert [(table["name"], table["rows"]) for table in db.engine.tables()] == [("t", 1)]
    assert db.upload(name, pa.RecordBatchReader.from_batches(rows.schema, batches(False)), mode) == rows.num_rows
    assert db.table(f"FROM {name} OFFSET {int(mode == 'append')}") == rows
