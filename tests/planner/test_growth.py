"""A table that is written stays resident. The stats show that only its changes were read."""

import random
import threading

import duckdb
import numpy as np
import pyarrow as pa
import pytest

import einquery
from einquery_server.database import row_numbers
from einquery_server.engine.route import choice
from einquery_server.tensor import spare
from generate import large
from generate.compare import assert_same
from generate.growth import GrowingWorld
from generate.run import CASES_PER_WORLD
from support.servers import eventually, start
from support.statements import first_run, scans

CELLS = "SELECT day, y, x, sum(v), count(*) FROM cube GROUP BY ALL"
MEANS = "SELECT y, x, avg(v) FROM cube GROUP BY ALL"
TOTALS = "SELECT day, sum(v) FROM cube GROUP BY ALL"
SEARCH = """SELECT id, title, tag FROM docs WHERE tag <> $2
    ORDER BY array_inner_product(emb, $1::FLOAT[32]) DESC, id LIMIT 5"""


def day(number, value="v + 1", where="true"):
    return f"INSERT INTO cube SELECT {number}, y, x, {value} FROM cube WHERE day = 1 AND {where} ORDER BY y, x"


def documents(first, count):
    cells = "[(hash(hash(id, n)) % 19)::INTEGER - 9 FOR n IN range(32)]::FLOAT[32]"
    tag = "chr(97 + (id % 3 + id // 4200)::INTEGER)"
    return (
        f"SELECT id, 'title ' || id AS title, {tag} AS tag, {cells} AS emb FROM range({first}, {first + count}) t(id)"
    )


def changes(stats):
    """The rows appended, deleted and updated, of a request that loaded no table."""
    assert scans(stats) == []
    (step,) = (step for step in stats["steps"] if "appended" in step)
    return step["appended"], step["deleted"], step["updated"]


def is_sent_whole(stats):
    return any(step["op"] == "load" and not step["cached"] and step["tensor"].count(".") for step in stats["steps"])


@pytest.fixture
def cube(twins):
    twins.grid("cube", day=8, y=3, x=4)
    return twins


@pytest.mark.parametrize("query", [CELLS, MEANS, TOTALS])
@pytest.mark.parametrize(
    ("write", "counts"),
    [
        (day(8), (12, 0, 0)),
        (day(-1), (12, 0, 0)),
        (day("NULL"), (12, 0, 0)),
        (day(8, "'nan'"), (12, 0, 0)),
        (day(8, where="x < 2"), (6, 0, 0)),
        (f"{day(8, where='x < 2')}; {day(8, where='x >= 2')}; {day(9)}", (24, 0, 0)),
        ("WITH new AS (SELECT 8, 0, 0, 1) INSERT INTO cube FROM new", (1, 0, 0)),
        ("DELETE FROM cube WHERE day = 0", (0, 12, 0)),
        ("DELETE FROM cube AS c WHERE c.day = 3 AND x = 1 RETURNING v", (0, 3, 0)),
        ("DELETE FROM cube WHERE day IN (SELECT max(day) FROM cube)", (0, 12, 0)),
        ("DELETE FROM cube WHERE day > 99", (0, 0, 0)),
        ("UPDATE cube SET v = v + 1 WHERE day = 2 AND y = 1", (0, 0, 4)),
        ("DELETE FROM cube WHERE x = 0 AND day < 2; UPDATE cube SET v = 7 WHERE day = 1", (0, 6, 9)),
        (f"BEGIN; DELETE FROM cube WHERE day = 7; {day(7)}; COMMIT", (12, 12, 0)),
        (f"BEGIN; {day(8)}; UPDATE cube SET v = 0 WHERE day > 6; DELETE FROM cube WHERE x = 3; COMMIT", (9, 24, 12)),
    ],
)
def test_only_the_change_is_read(cube, query, write, counts):
    cube.check(query)
    cube.run(write)
    stats = cube.check(query)
    assert changes(stats) == counts and not is_sent_whole(stats)
    assert not any("appended" in step for step in cube.check(query)["steps"])


@pytest.mark.parametrize("query", [CELLS, MEANS, TOTALS])
@pytest.mark.parametrize("order", ["y, x, day", "day // 2, y, day, x", "hash(day, y, x)"])
def test_any_layout_can_grow_along_any_axis(twins, query, order):
    twins.grid("cube", order=order, day=8, y=3, x=4)
    twins.check(query)
    for write in day(8), day(9, "NULL"), day(10, where="x = 0"), "UPDATE cube SET v = NULL WHERE day = 4", day(11):
        twins.run(write)
        changes(twins.check(query))
    assert twins.kernels("SELECT day, y, x, v * 2 FROM cube ORDER BY ALL", ordered=True)


@pytest.mark.parametrize(
    "write",
    [
        day(1),
        "INSERT INTO cube VALUES (8, 3, 0, 1)",
        "UPDATE cube SET day = 9 WHERE day = 2",
        "UPDATE cube SET v = -v",
        "DELETE FROM cube WHERE day > 1",
        "DELETE FROM cube WHERE day = 2 AND random() < 2",
        "DELETE FROM cube WHERE day IN (SELECT day FROM cube ORDER BY 1 LIMIT 1)",
        "DELETE FROM cube USING range(2) WHERE day = range",
        "MERGE INTO cube USING (SELECT 3 AS day) new USING (day) WHEN MATCHED THEN UPDATE SET v = 0",
        f"BEGIN; {day(8)}; ALTER TABLE cube ALTER v TYPE FLOAT; {day(9)}; COMMIT",
    ],
)
def test_what_does_not_fit_is_loaded_again(cube, write):
    cube.check(CELLS)
    cube.run(write)
    assert scans(cube.check(CELLS)) == ["cube"]


def test_upserts_generated_columns_and_triggers(twins):
    query = "SELECT k % 2, sum(v), sum(w) FROM keyed GROUP BY ALL"
    twins.run("CREATE OR REPLACE TABLE keyed (k INT PRIMARY KEY, v INT, w AS (2 * v)); CREATE TABLE log (k INT)")
    twins.run("INSERT INTO keyed SELECT range, range FROM range(9)")
    twins.check(query)
    twins.run("INSERT OR IGNORE INTO keyed VALUES (1, 50), (9, 50)")
    assert changes(twins.check(query)) == (1, 0, 0)
    for write in (
        "INSERT OR REPLACE INTO keyed VALUES (1, 60)",
        "INSERT INTO keyed VALUES (2, 70), (10, 1) ON CONFLICT DO UPDATE SET v = excluded.v",
        "UPDATE keyed SET v = 80 WHERE k = 3",
        "CREATE TRIGGER zero AFTER INSERT ON log UPDATE keyed SET v = 0 WHERE k = 4; INSERT INTO log VALUES (1)",
    ):
        twins.run(write)
        twins.check(query)
    twins.run("DROP TABLE log")


def test_a_copy_that_threads_share(monkeypatch):
    monkeypatch.setattr(spare, "CORES", 7)
    monkeypatch.setattr(spare, "_THREAD_BYTES", 64)
    assert np.array_equal(spare.joined(np.arange(1000), np.arange(1000, 1003)), np.arange(1003))


def test_a_column_named_rowid_is_no_row_id(twins):
    twins.run("CREATE OR REPLACE TABLE odd AS SELECT range AS k, 9 - range AS rowid, 1e0 * range AS v FROM range(9)")
    for write in "SELECT 1", "INSERT INTO odd VALUES (9, 0, 5)", "DELETE FROM odd WHERE k = 2":
        twins.run(write)
        twins.check("SELECT k, sum(v) FROM odd GROUP BY k")


@pytest.mark.parametrize(
    ("sql", "params"),
    [
        ("UPDATE cube SET v = ? WHERE day = ? AND x = ?", [5, 1, 2]),
        ("UPDATE cube SET v = $1 WHERE day = $3 AND x = $2", [5, 2, 1]),
        ("UPDATE cube SET v = $v WHERE day = $day AND x IN (SELECT unnest($xs))", {"v": 5, "day": 1, "xs": [2]}),
    ],
)
def test_a_write_with_parameters(cube, sql, params):
    cube.check(CELLS)
    cube.oracle.execute(sql, params)
    cube.db.sql(sql, params)
    stats = cube.check(CELLS)
    assert changes(stats) == (0, 0, 3) and not stats["planned"]


def test_new_values_widen_what_planning_knows(twins):
    twins.grid("cube", "BIGINT", day=8, y=3, x=4)
    squares = "SELECT y, sum(v * v) FROM cube GROUP BY y"
    twins.check(squares)
    twins.run(day(8, "100_000_001"))
    changes(twins.check(squares))
    twins.run(day(9, "1::BIGINT << 40"))
    with pytest.raises(einquery.Error, match="Overflow"):
        twins.db.sql(squares, route="always").to_arrow()


def test_another_column_is_loaded_into_a_grid_that_has_changed(twins):
    twins.grid("cube", day=8, y=3, x=4)
    twins.run("CREATE OR REPLACE TABLE wide AS SELECT *, day * x - v AS w FROM cube ORDER BY ALL")
    twins.check("SELECT day, y, x, sum(v) FROM wide GROUP BY ALL")
    twins.run(
        "DELETE FROM wide WHERE day = x; INSERT INTO wide VALUES (8, 1, 1, 2, 3); UPDATE wide SET w = 9 WHERE y = 1"
    )
    twins.check("SELECT day, y, x, sum(v), sum(w) FROM wide GROUP BY ALL")


def test_writes_that_fail_or_are_rolled_back_leave_it_as_it_is(cube):
    cube.check(CELLS)
    cube.run(f"BEGIN; {day(8)}; DELETE FROM cube WHERE x = 1; ROLLBACK")
    for write, words in (day(8, "error('no')"), "no"), ("DELETE FROM cube WHERE nothing", "DELETE FROM cube"):
        with pytest.raises(einquery.Error, match=words):
            cube.db.sql(write)
    assert not any(step["device"] == "duckdb" for step in cube.check(CELLS)["steps"])
    cube.run(day(9))
    assert changes(cube.check(CELLS)) == (12, 0, 0)


def test_an_open_transaction_keeps_its_snapshot_resident(cube):
    with cube.db.session() as session:
        session.sql("BEGIN")
        before = session.sql(CELLS, route="always").to_arrow()
        for write in day(8), "UPDATE cube SET v = 99 WHERE x = 1", "DELETE FROM cube WHERE day = 0", day(9):
            cube.run(write)
            changes(cube.check(CELLS))
            again = session.sql(CELLS, route="always")
            assert_same(again.to_arrow(), before)
            assert scans(again.stats) == []


def test_a_transaction_that_edits_an_older_snapshot(cube):
    cube.check(CELLS)
    with cube.db.session() as session:
        session.sql("BEGIN; SELECT count(*) FROM cube")
        cube.run("DELETE FROM cube WHERE day = 0")
        session.sql("DELETE FROM cube WHERE day = 3; COMMIT")
    cube.oracle.execute("DELETE FROM cube WHERE day = 3")
    cube.check(CELLS)


def test_uploads_and_ingests_append(device_server, device_db):
    cells = np.arange(60.0).reshape(5, 3, 4)
    device_db.upload("cube", cells[:3], dims=("day", "y", "x"), mode="replace")
    y, x = (each.ravel() for each in np.indices((3, 4)))
    days = [pa.table({"day": [n] * 12, "y": y, "x": x, "v": cells[n].ravel()}) for n in range(5)]
    device_db.upload("cube", days[3], mode="append")
    result = device_db.einsum("dyx->yx", "cube")
    assert changes(result.stats) == (12, 0, 0) and np.array_equal(result.to_numpy(), cells[:4].sum(0))
    dbapi = pytest.importorskip("adbc_driver_flightsql.dbapi")
    with dbapi.connect(device_server.flight_url, autocommit=True) as connection, connection.cursor() as cursor:
        cursor.adbc_ingest("cube", days[4], mode="append")
    result = device_db.einsum("dyx->dx", "cube")
    assert changes(result.stats) == (12, 0, 0) and np.array_equal(result.to_numpy(), cells.sum(1))
    device_db.sql("DELETE FROM cube WHERE day = 0")
    assert np.array_equal(device_db.einsum("dyx->dx", "cube").to_numpy(), cells[1:].sum(1))


def test_a_table_of_vectors(twins):
    twins.run(f"CREATE OR REPLACE TABLE docs AS {documents(0, 4200)}")
    rng = np.random.default_rng(0)

    def search():
        stats = twins.check(SEARCH, [rng.integers(-9, 9, 32).tolist(), str(rng.choice(["a", "b"]))], ordered=True)
        assert "nearest" in [step["op"] for step in stats["steps"]]
        return stats

    search()
    for write, counts in [
        *((f"INSERT INTO docs {documents(4200 + 200 * n, 200)}", (200, 0, 0)) for n in range(6)),
        ("DELETE FROM docs WHERE id % 7 = 0", (0, 772, 0)),
        ("UPDATE docs SET title = 'other', tag = 'z' WHERE id < 100", (0, 0, 85)),
        ("UPDATE docs SET emb = [9 * x FOR x IN emb] WHERE id IN (1, 2, 3)", (3, 3, 0)),
    ]:
        twins.run(write)
        stats = search()
        assert changes(stats) == counts and not is_sent_whole(stats)
        for _ in range(4):  # enough for a GPU to record the run, and to replay it
            search()


def test_a_sparse_table(twins):
    edges = "SELECT hash(range) % {0} AS i, hash(range, 1) % {0} AS k, range % 7 AS v FROM range({1}, {2})"
    twins.run(f"CREATE OR REPLACE TABLE edges AS {edges.format(9000, 0, 20_000)}")
    paths = "SELECT a.i, sum(a.v * b.v) FROM edges a JOIN edges b ON a.k = b.i GROUP BY a.i"
    twins.check(paths)
    for write in (
        f"INSERT INTO edges {edges.format(9500, 19_990, 20_500)}",
        "INSERT INTO edges FROM edges WHERE i < 9",
        "DELETE FROM edges WHERE i % 100 = 0",
        "UPDATE edges SET k = 9999 - v WHERE i % 100 = 1",
    ):
        twins.run(write)
        changes(twins.check(paths))
        twins.run("CREATE OR REPLACE TABLE fresh AS FROM edges")
        got, want = (twins.db.einsum("ik->i", name).to_arrow() for name in ("edges", "fresh"))
        assert_same(got, want, ordered=True)


def test_row_ids_that_checkpoints_move(tmp_path, monkeypatch):
    monkeypatch.setattr(row_numbers, "_LISTED", 1 << 12)
    rng, query, oracle = random.Random(0), "SELECT k, sum(v * d), count(*) FROM t GROUP BY k", duckdb.connect()
    rows = "SELECT range // 500 AS d, range % 500 AS k, range % 97 AS v FROM range({}, {})"
    with start(database=str(tmp_path / "db")) as server, einquery.connect(server.flight_url, progress=False) as db:

        def both(sql):
            oracle.execute(sql)
            db.sql(sql, route="never")

        def ids():
            return db.sql("SELECT sum(rowid) FROM t", route="never").to_arrow()[0][0].as_py()

        both(f"CREATE TABLE t AS {rows.format(0, 500_000)}")
        db.sql(query, route="always")
        both("DELETE FROM t WHERE d < 490 AND k % 5 > 1")
        before = ids()
        both("CHECKPOINT")
        assert ids() < before
        for first in range(500_000, 506_000, 1000):
            some = f"hash(d, k) % 9000 = {rng.randrange(9000)}"
            both(f"INSERT INTO t {rows.format(first, first + 1000)}; DELETE FROM t WHERE {some}")
            both(f"UPDATE t SET v = v + 1 WHERE d % 250 = 0 AND k = {rng.randrange(500)}" + ";CHECKPOINT" * (first % 3))
            result = db.sql(query, route="always")
            changes(result.stats)
            assert_same(result.to_arrow(), oracle.sql(query).to_arrow_table())


def test_readers_see_whole_writes_in_order(device_server, cube):
    """Each write keeps the sum at 0, and adds a day."""
    cube.run("UPDATE cube SET v = 0")
    query, acknowledged, faults = "SELECT day, sum(v) AS v, count(*) AS n FROM cube GROUP BY day", [8], []

    def read():
        with einquery.connect(device_server.flight_url, progress=False) as db:
            while (least := acknowledged[-1]) < 30 and not faults:
                rows = db.sql(query, route="always").to_arrow().to_pydict()
                if sum(rows["v"]) or set(rows["n"]) != {12} or len(rows["day"]) < least:
                    faults.append(rows)

    readers = [threading.Thread(target=read) for _ in range(3)]
    for reader in readers:
        reader.start()
    try:
        for number in range(8, 30):
            cube.run(f"BEGIN; {day(number, '1')}; UPDATE cube SET v = v - 1 WHERE day = {number // 2}; COMMIT")
            acknowledged.append(number + 1)
    finally:
        acknowledged.append(30)
        for reader in readers:
            reader.join()
    assert not faults
    cube.check(query)


def test_auto_loads_a_table_that_is_always_written_and_keeps_it_on_kernels(cpu_twins, monkeypatch):
    monkeypatch.setattr(choice, "SESSION_S", 60)
    monkeypatch.setattr(choice, "ROWS_LOADED_A_SECOND", 3000)  # a load is worth more than one of DuckDB's runs
    cpu_twins.grid("cube", day=400, y=30, x=30)
    query, days = first_run(MEANS), iter(range(400, 4000))

    def on_kernels():
        cpu_twins.run(day(next(days)))
        stats = cpu_twins.check(query, route="auto")
        return any("kernel" in step for step in stats["steps"]) and not scans(stats)

    eventually(on_kernels, seconds=60)
    assert all(on_kernels() for _ in range(10))


@pytest.mark.parametrize("seed", range(3))
def test_random_writes_between_queries(device_db, seed):
    assert GrowingWorld(device_db, seed).run(CASES_PER_WORLD)["read only changes"]


def test_random_writes_to_large_tables(device_db):
    assert GrowingWorld(device_db, 0, large).run(CASES_PER_WORLD)["read only changes"]


def test_a_table_that_outgrows_the_budget_is_answered_all_the_same():
    with start(host_memory=3 << 20) as server, einquery.connect(server.flight_url, progress=False) as db:
        db.upload("cube", np.ones((10, 100, 100)), dims=("day", "y", "x"))
        for days in range(11, 60, 6):
            db.sql(f"INSERT INTO cube SELECT {days}, y, x, v FROM cube WHERE day = 0", route="never")
            db.sql(f"INSERT INTO cube SELECT {days} + day, y, x, v FROM cube WHERE day BETWEEN 1 AND 5", route="never")
            result = db.sql("SELECT y, sum(v) AS v FROM cube GROUP BY y", route="always")
            assert set(result.to_arrow()["v"].to_pylist()) == {100 * (days + 5)}
            assert days > 11 or changes(result.stats) == (60_000, 0, 0)
            assert server.engine.counters()["host_cache_bytes"] <= 3 << 20
