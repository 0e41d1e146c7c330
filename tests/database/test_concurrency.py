import threading
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pyarrow as pa
import pytest

from einquery_server.context import Context
from einquery_server.errors import RequestError

ENDLESS = "SELECT max(hash(range)) FROM range(1000000000000000)"


def test_writers_of_one_table_all_succeed_and_readers_see_committed_states(open_engine, tmp_path):
    db = open_engine(tmp_path / "db.duckdb")
    db.table("CREATE TABLE a AS SELECT 0 AS n; CREATE TABLE b AS SELECT 0 AS n; CREATE TABLE log AS SELECT 0 AS n")
    db.table("CREATE TABLE c (n INT); CREATE TRIGGER g AFTER INSERT ON c FOR EACH STATEMENT UPDATE log SET n = n + 1")

    def work(worker):
        first, second = ("a", "b") if worker % 2 else ("b", "a")
        for _ in range(8):
            replace = f"CREATE OR REPLACE TABLE {second} AS SELECT n + 1 AS n FROM {second}"
            db.table(f"BEGIN; UPDATE {first} SET n = n + 1; {replace}; COMMIT")
            db.table("UPDATE log SET n = n + 1; INSERT INTO c VALUES (1); CREATE OR REPLACE VIEW w AS FROM a")
            db.upload("u", np.full(3, worker), "replace")
            assert db.rows("SELECT a.n = b.n, (SELECT count(DISTINCT v) FROM u) FROM a, b") == [(True, 1)]
        db.table("CHECKPOINT")

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert db.rows("FROM a, b, log") == [(48, 48, 96)]


def test_a_stream_keeps_its_snapshot(db):
    db.table("CREATE TABLE t AS SELECT 1 AS n FROM range(3000000)")
    with db.result("FROM t") as result:
        db.table("CREATE OR REPLACE TABLE t AS SELECT 2 AS n")
        assert db.rows("FROM t") == [(2,)]
        assert sum(batch[0].to_numpy().sum() for batch in result.batches()) == 3_000_000


@pytest.mark.parametrize("sql", [ENDLESS, f"CREATE TABLE t AS {ENDLESS}", "FROM range(1000000000000000); SELECT 1"])
def test_a_request_stops_when_it_times_out_or_is_cancelled(db, sql):
    assert db.error(sql, timeout_s=0.05).code == "timeout"
    assert db.error(sql, context=Context(timeout_s=0.05), timeout_s=1000).code == "timeout"
    context = Context()
    threading.Timer(0.05, context.cancel).start()
    assert db.error(sql, context=context).code == "cancelled"
    assert db.engine.tables() == []


def test_a_stream_stops_when_it_is_cancelled(db):
    context = Context()
    batches = db.result("FROM range(1000000000000000)", context=context).batches()
    next(batches)
    context.cancel()
    with pytest.raises(RequestError, match="cancelled"):
        sum(1 for _ in batches)


def test_a_stalled_upload_holds_up_only_the_writers_of_its_table(db):
    rows = pa.table({"n": [1]})
    db.upload("t", rows)

    def stalled():
        assert db.rows("CREATE TABLE other AS FROM t; FROM other") == [(1,)]
        assert db.error("DELETE FROM t", timeout_s=0.05).code == "timeout"
        yield from rows.to_batches()

    db.upload("t", pa.RecordBatchReader.from_batches(rows.schema, stalled()), "append")
    assert db.rows("DELETE FROM t") == [(2,)]


def test_progress_is_reported(db):
    context = Context(track_progress=True, timeout_s=30)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(db.error, "SELECT max(hash(range)) FROM range(100000000000)", context=context)
        while not (progress := context.progress()) and not running.done():
            threading.Event().wait(0.02)
        context.cancel()
    assert 0 < progress < 1


def test_a_finished_lookup_is_not_reported_as_the_request_being_done():
    context = Context(track_progress=True)
    with duckdb.connect() as cursor:
        context.attach(cursor)
        cursor.execute("SET enable_progress_bar_print = false; SET enable_progress_bar = true")
        cursor.execute("SELECT max(hash(range)) FROM range(1000000)")
        assert cursor.query_progress() == 100
        assert context.progress() is None
