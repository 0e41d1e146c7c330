"""Sessions through the Python client and HTTP: what they keep, who sees it, and how they end."""

import contextlib
import gc
import random
import time
from concurrent.futures import ThreadPoolExecutor

import duckdb
import numpy as np
import pyarrow as pa
import pytest
from pyarrow import flight

import einquery
from support.servers import ENDLESS, eventually, http_client, is_idle, query, refusal, rows, start
from support.uploads import npy

PRODUCT = "SELECT a.i, b.j, sum(a.v * b.v) AS v FROM w a JOIN w b ON a.j = b.i GROUP BY ALL"


def values(db, sql, **options):
    return list(zip(*(column.to_pylist() for column in db.sql(sql, **options).to_arrow().columns), strict=True))


def failure(call, *args, **kwargs):
    with pytest.raises(einquery.Error) as raised:
        call(*args, **kwargs)
    return raised.value


def open_sessions(server):
    return server.engine.counters()["sessions"]


@pytest.fixture
def accounts(db):
    db.sql("CREATE OR REPLACE TABLE acc AS SELECT 10 AS n; CREATE OR REPLACE TABLE other AS SELECT 0 AS n")


@pytest.fixture(scope="module")
def strict_server(tmp_path_factory):
    """Two workers and short limits."""
    file = str(tmp_path_factory.mktemp("sessions") / "db.duckdb")
    with start(
        database=file, workers=2, max_sessions=3, lock_timeout_s=0.3, token="full", read_token="read"
    ) as running:
        yield running


@pytest.fixture
def strict(strict_server):
    with einquery.connect(strict_server.flight_url, "full") as client:
        client.sql("CREATE OR REPLACE TABLE acc AS SELECT 10 AS n; CREATE OR REPLACE TABLE other AS SELECT 0 AS n")
        yield client


def test_what_a_session_makes_lasts_and_only_it_sees_it(server, db):
    with db.session() as mine, db.session() as theirs:
        for sql in ("CREATE TEMP TABLE x AS SELECT 1 AS n", "CREATE TEMP MACRO m(a) AS a + 1", "SET VARIABLE v = 5"):
            mine.sql(sql)
        mine.sql("PREPARE p AS SELECT m(n) + getvariable('v') + $1 FROM x")
        assert values(mine, "EXECUTE p(10)") == [(17,)]
        assert [(table["name"], table["temporary"], table["rows"]) for table in mine.tables()] == [("x", True, 1)]
        for outsider in (db, theirs):
            assert failure(outsider.sql, "FROM x").code == "unknown_name"
            assert values(outsider, "SELECT getvariable('v')") == [(None,)]
            assert outsider.tables() == []
    assert failure(mine.sql, "SELECT 1").code == "unknown_session"
    assert open_sessions(server) == 0


def test_a_pivot_can_be_repeated_over_new_values(db):
    with db.session() as session:
        session.sql("CREATE TEMP TABLE sales (shop TEXT, n INT)")
        for count, shop in enumerate("ab", 1):
            session.sql("INSERT INTO sales VALUES (?, 1)", [shop])
            assert values(session, "PIVOT sales ON shop USING sum(n)") == [(1,) * count]


def test_options_belong_to_a_call_and_not_to_its_session(db):
    with db.session() as session:
        assert values(session, "SELECT hour(to_timestamp(0))", timezone="Asia/Tokyo") == [(9,)]
        assert failure(session.sql, "SELECT 1", timezone="Mars/Olympus").code == "invalid_timezone"
        assert values(session, "SELECT hour(to_timestamp(0))") == [(0,)]


def test_a_repeated_query_reads_the_sessions_own_table_and_snapshot(db):
    stored = np.arange(9.0).reshape(3, 3)
    db.upload("w", stored, mode="replace")
    with db.session() as hiding, db.session() as reading:
        hiding.sql("CREATE TEMP TABLE w AS SELECT i, j, -2 * v AS v FROM w")
        reading.sql("BEGIN; FROM w")
        db.sql("UPDATE w SET v = v + 1")
        for _ in range(3):
            for client, w in ((db, stored + 1), (hiding, -2 * stored), (reading, stored)):
                assert np.array_equal(client.sql(PRODUCT, route="always").to_numpy(), w @ w)
                operand = {"table": "w", "dims": ["i", "j"]}
                assert np.array_equal(client.einsum("ik,kj", operand, operand).to_numpy(), w @ w)
    db.drop("w")


def test_a_temporary_upload_keeps_its_axes_and_leaves_a_stored_namesake_alone(db, http):
    stored, own = np.ones((2, 2)), np.arange(6.0).reshape(2, 3)
    db.upload("w", stored)
    assert "needs a session" in failure(db.upload, "w", own, temporary=True).message
    with db.session() as session:
        session.upload("w", own, dims=("y", "x"), temporary=True)
        assert np.array_equal(session.einsum("ab->ba", "w").to_numpy(), own.T)
        session.sql("BEGIN")
        session.upload("w", 3 * stored, mode="replace")
        session.upload("w", np.ones(5), mode="replace", temporary=True)
        assert session.describe("w")["dims"] == ["i"]
        session.sql("COMMIT; BEGIN; DROP TABLE w; ROLLBACK")
        session.upload("w", pa.table({"i": [5], "v": [2.0]}), mode="append")
        assert session.einsum("i->", "w").to_numpy() == 7
        assert np.array_equal(db.einsum("ij->ij", "w").to_numpy(), 3 * stored)
    headers = {"Einquery-Session": http.post("/v1/sessions").json()["id"]}
    assert http.put("/v1/tables/w?temporary=true", content=npy(own), headers=headers).json()["rows"] == 6
    assert http.post("/v1/query", json={"sql": "SELECT sum(v) FROM w"}, headers=headers).json()["rows"] == [[15]]
    assert rows(http, "SELECT sum(v) FROM w") == [[12]]
    http.delete(f"/v1/sessions/{headers['Einquery-Session']}")
    db.drop("w")


def test_a_transaction_spans_calls(db, accounts):
    with db.session() as session:
        for end, expected in (("ROLLBACK", [(10,)]), ("COMMIT", [(6,), (1,)])):
            session.sql("BEGIN")
            session.sql("UPDATE acc SET n = n - 4")
            session.upload("acc", pa.table({"n": [1]}), mode="append")
            session.einsum("i->i", np.ones(2), into="made")
            session.drop("other")
            assert values(session, "FROM acc") == [(6,), (1,)]
            assert values(db, "FROM acc, other") == [(10, 0)]
            session.sql(end)
            assert values(db, "FROM acc") == values(session, "FROM acc") == expected
            assert {table["name"] for table in db.tables()} == {"acc", "made" if end == "COMMIT" else "other"}
    db.drop("made")


@pytest.mark.parametrize(
    "fail",
    [
        lambda session: session.sql("SELEC 1"),
        lambda session: session.sql("SELECT error('x')"),
        lambda session: session.sql("SELECT if(range < 3e6, 1, error('late')) FROM range(4000000)"),
        lambda session: session.sql(ENDLESS, timeout_s=0.05),
        lambda session: session.upload("acc", pa.table({"n": [0.5]}), mode="append"),
    ],
)
def test_after_a_failure_nothing_more_of_a_transaction_runs_or_commits(db, accounts, fail):
    with db.session() as session:
        session.sql("BEGIN; DELETE FROM acc")
        failure(fail, session)
        db.sql("UPDATE acc SET n = n + 1", timeout_s=5)  # its tables are free at once
        assert failure(session.sql, "UPDATE other SET n = 1").code == "transaction_aborted"
        assert "nothing was committed" in failure(session.sql, "COMMIT").message
        assert values(session, "FROM acc, other") == [(11, 0)]


def test_a_row_changed_since_the_snapshot_is_a_conflict_and_no_lost_update(db, accounts):
    with db.session() as session:
        session.sql("BEGIN; FROM acc")
        db.sql("UPDATE acc SET n = n + 1")
        assert failure(session.sql, "UPDATE acc SET n = n + 100").code == "write_conflict"
        session.sql("ROLLBACK; BEGIN")
        db.sql("UPDATE acc SET n = n + 1")  # the snapshot is taken at the first statement
        session.sql("UPDATE acc SET n = n + 100; COMMIT")
    assert values(db, "FROM acc") == [(112,)]


def test_one_side_of_a_deadlock_fails_and_the_other_goes_on(db, accounts):
    with db.session() as first, db.session() as second, ThreadPoolExecutor() as pool:
        first.sql("BEGIN; INSERT INTO acc VALUES (1)")
        second.sql("BEGIN; INSERT INTO other VALUES (1)")
        calls = [pool.submit(first.sql, "INSERT INTO other VALUES (1); COMMIT")]
        calls.append(pool.submit(second.sql, "INSERT INTO acc VALUES (1); COMMIT"))
        assert sorted(getattr(call.exception(5), "code", "") for call in calls) == ["", "write_conflict"]
    assert values(db, "SELECT (SELECT count(*) FROM acc), (SELECT count(*) FROM other)") == [(2, 2)]


def test_overlapping_writers_cannot_leave_a_row_without_its_parent(server, db):
    db.sql("CREATE TABLE parent (id INT PRIMARY KEY); INSERT INTO parent VALUES (1)")
    db.sql("CREATE TABLE child (id INT REFERENCES parent (id))")
    with db.session() as session, ThreadPoolExecutor() as pool:
        session.sql("BEGIN; INSERT INTO child VALUES (1)")
        assert failure(db.sql, "DELETE FROM parent", timeout_s=0.1).code == "timeout"
        deleting = pool.submit(db.sql, "DELETE FROM parent")
        eventually(lambda: not is_idle(server))
        session.sql("COMMIT")
        assert deleting.exception(5).code == "constraint_violation"
    db.sql("DROP TABLE child; DROP TABLE parent")


def test_temporary_tables_of_one_name_do_not_wait_for_each_other(db):
    with db.session() as first, db.session() as second:
        for session in (first, second):
            session.sql("CREATE TEMP TABLE w (n INT); BEGIN")
            session.sql("INSERT INTO w VALUES (1); DROP TABLE w", timeout_s=5)


@pytest.mark.parametrize("waiter", ["UPDATE acc SET n = n + 1", "UPDATE other SET n = 1; CHECKPOINT"])
def test_an_idle_transaction_that_is_in_the_way_is_rolled_back(strict, waiter):
    with strict.session() as session:
        session.sql("CREATE TEMP TABLE kept AS SELECT 1; BEGIN")
        session.sql("FROM acc" if "CHECKPOINT" in waiter else "DELETE FROM acc")
        time.sleep(0.45)
        session.sql("FROM acc")  # it kept nobody waiting
        strict.sql(waiter, timeout_s=5)
        assert "--lock-timeout-s" in failure(session.sql, "COMMIT").message
        assert values(session, "SELECT count(*) FROM acc, kept") == [(1,)]


def test_a_writer_waits_for_a_busy_transaction_only_until_the_limit(strict):
    with ThreadPoolExecutor() as pool, strict.session() as session:
        session.sql("BEGIN; DELETE FROM acc")
        running = pool.submit(session.sql, ENDLESS)
        error = failure(strict.sql, "UPDATE acc SET n = 0", timeout_s=20)
        assert (error.code, "--lock-timeout-s" in error.message) == ("busy", True)
        session.close()
        assert running.exception(5).code == "cancelled"
    assert values(strict, "FROM acc") == [(10,)]


def test_a_transaction_can_finish_while_every_worker_waits_for_it():
    with start(workers=1) as server, einquery.connect(server.flight_url) as db, ThreadPoolExecutor() as pool:
        session = db.session()
        session.sql("CREATE TABLE acc AS SELECT 10 AS n; BEGIN; UPDATE acc SET n = n * 2")
        waiting = pool.submit(db.sql, "UPDATE acc SET n = n + 1")
        eventually(lambda: not is_idle(server))
        session.sql("COMMIT")
        waiting.result(5)
        assert values(db, "FROM acc") == [(21,)]


def test_an_abandoned_session_ends_and_a_stop_does_not_wait_for_one(tmp_path):
    file = str(tmp_path / "db.duckdb")
    with start(database=file, session_timeout_s=0.3) as server, http_client(server) as http:
        rows(http, "CREATE TABLE acc AS SELECT 10 AS n")
        for last in (False, True):
            headers = {"Einquery-Session": http.post("/v1/sessions").json()["id"]}
            assert http.post("/v1/query", json={"sql": "BEGIN; DELETE FROM acc"}, headers=headers).is_success
            if not last:
                eventually(lambda: open_sessions(server) == 0)
                late = http.post("/v1/query", json={"sql": "COMMIT"}, headers=headers)
                assert "--session-timeout-s" in refusal(late, 404)
    assert server.ended_cleanly
    assert not (tmp_path / "db.duckdb.wal").exists()
    with duckdb.connect(file) as plain:
        assert plain.sql("FROM acc").fetchall() == [(10,)]


def test_sessions_are_limited_and_end_with_their_python_objects(strict_server, strict):
    sessions = [strict.session() for _ in range(3)]
    error = failure(strict.session)
    assert (error.status, "--max-sessions" in error.message) == (429, True)
    sessions.pop()
    gc.collect()
    assert open_sessions(strict_server) == 2
    strict.close()
    assert open_sessions(strict_server) == 0


def test_a_session_serves_only_its_token_and_keeps_its_rights(strict_server, strict):
    with http_client(strict_server, "full") as full, http_client(strict_server, "read") as read:
        for owner, stranger in ((full, read), (read, full)):
            session = owner.post("/v1/sessions").json()["id"]
            refusal(stranger.post("/v1/query", json={"sql": "SELECT 1"}, headers={"Einquery-Session": session}), 404)
            refusal(stranger.delete(f"/v1/sessions/{session}"), 404)
            assert owner.delete(f"/v1/sessions/{session}").json() == {"id": session}
    with einquery.connect(strict_server.flight_url, "read") as reader, reader.session() as session:
        session.sql("CREATE TEMP TABLE x AS FROM acc; BEGIN; DELETE FROM x")
        assert failure(session.sql, "DELETE FROM acc").code == "read_only"
        session.sql("ROLLBACK")
        assert values(session, "FROM x") == [(10,)]
        session.upload("x", np.ones(3), mode="replace", temporary=True)
        assert session.einsum("i->", "x").to_numpy() == 3
        session.drop("x")
        assert failure(session.drop, "acc").code == failure(session.upload, "y", np.ones(1)).code == "read_only"


def test_an_unread_result_neither_holds_up_its_session_nor_loses_rows(server, http, accounts):
    session = http.post("/v1/sessions").json()["id"]
    options = flight.FlightCallOptions(headers=[(b"einquery-session", session.encode())], timeout=30)
    with flight.connect(server.flight_url) as client:

        def get(sql):
            return client.do_get(flight.Ticket(sql), options)

        get("BEGIN; UPDATE acc SET n = 1").read_all()
        unread = get("SELECT range AS n, 'a'::ENUM('a') AS e FROM range(6_000_000)")
        assert get("UPDATE acc SET n = n + 1").read_all()["Count"].to_pylist() == [1]
        assert np.array_equal(unread.read_all()["n"], np.arange(6_000_000))
        given_up = get("FROM range(1_000_000_000_000)")
        given_up.read_chunk()
        given_up.cancel()
        get("COMMIT").read_all()
    assert rows(http, "FROM acc") == [[2]]
    http.delete(f"/v1/sessions/{session}")


@pytest.mark.parametrize(
    ("script", "told"),
    [
        ("DELETE FROM other; SELECT 1; FROM absent", "statement 3 of 3. Statement 1 was already committed."),
        ("BEGIN; DELETE FROM acc; FROM absent; COMMIT", "statement 3 of 4. None of its statements was committed."),
        (
            "DELETE FROM other; " * 3 + "BEGIN; DELETE FROM acc; ROLLBACK; BEGIN; DELETE FROM acc; COMMIT; "
            "SELECT if(range < 100000, 1, error('late')) FROM range(4000000)",
            "statement 10 of 10. Statements 1 to 3 and 8 were already committed.",
        ),
    ],
)
def test_a_failed_script_says_what_it_had_committed(db, http, accounts, script, told):
    assert refusal(query(http, script), 400).endswith(told)
    assert failure(db.sql, script).message.endswith(told)


def test_random_calls_in_a_session_give_duckdbs_answers(db):
    rng, total = random.Random(0), "SELECT i % 2 AS g, sum(v) AS v FROM r GROUP BY ALL ORDER BY g"
    with db.session() as session, duckdb.connect() as plain:
        for _ in range(250):
            n, temp = rng.randrange(2, 9), rng.choice(["", "TEMP"])
            sql = rng.choice(
                [
                    *("BEGIN", "COMMIT", "ROLLBACK", total, total, total),
                    f"CREATE OR REPLACE {temp} TABLE r AS SELECT range AS i, {n}::DOUBLE AS v FROM range({n})",
                    f"CREATE OR REPLACE {temp} MACRO sum(x) AS max(x) + {n}",
                    f"UPDATE r SET v = v + {n}",
                    f"INSERT INTO r SELECT max(i) + 1, {n} FROM r",
                    "DROP TABLE IF EXISTS r",
                    "DROP MACRO IF EXISTS sum",
                ]
            )
            try:
                expected = plain.execute(sql).fetchall()
            except duckdb.Error:
                failure(session.sql, sql, route="always")
                for end in (plain.execute, session.sql):
                    with contextlib.suppress(duckdb.Error, einquery.Error):
                        end("ROLLBACK")
            else:
                assert values(session, sql, route="always") == expected, sql
