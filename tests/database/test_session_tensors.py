"""Temporary tables that live as tensors, beside plain DuckDB given the same statements."""

import duckdb
import numpy as np
import pytest

import einquery
from einquery_server.runtime import devices, opening
from generate.compare import assert_same
from support.blocks import MockCard
from support.servers import eventually, start

N = 200  # so that a table is too large to come back from a GPU with its run
STORED = f"""
    CREATE OR REPLACE TABLE a AS SELECT i, j, ((i * 7 + j * 3) % 17 - 8) / 8 AS v FROM range({N}) r(i), range({N}) s(j)
    ORDER BY i, j"""
MAKE = "CREATE OR REPLACE TEMP TABLE w AS SELECT i, j, v * 2 AS v FROM a"
STEP = "CREATE OR REPLACE TEMP TABLE w AS SELECT i, j, w.v / 2 + a.v AS v FROM w JOIN a USING (i, j)"
TOTALS = "SELECT i, sum(v) AS s FROM w GROUP BY i"


class Pair:
    def __init__(self, server, session):
        self.server, self.session, self.oracle = server, session, duckdb.connect()
        self.oracle.execute(STORED)

    def run(self, *statements, route="always"):
        for sql in statements:
            result, expected = self.session.sql(sql, route=route), self.oracle.execute(sql).to_arrow_table()
            if expected.num_rows or expected.column_names not in (["Count"], ["Success"]):
                assert_same(result.to_arrow(), expected, False, 1e-12)
        return result.stats

    @property
    def deferred_bytes(self):
        return self.server.engine.counters()["session_tensor_bytes"]


@pytest.fixture
def pair(device_server, device_db):
    device_db.sql(STORED)
    with device_db.session() as session:
        yield Pair(device_server, session)
    eventually(lambda: not device_server.engine.counters()["session_tensor_bytes"])


def test_a_result_stays_where_it_was_made_and_new_values_plan_nothing(pair, device):
    pair.run(MAKE, STEP, STEP, TOTALS)
    for sql in (STEP, TOTALS, STEP, STEP, STEP, STEP, TOTALS):
        stats = pair.run(sql)
        assert not stats["planned"]
        assert {step["device"] for step in stats["steps"] if step["op"] != "emit"} == {device}
        assert device == "cpu" or all(step["cached"] for step in stats["steps"] if step["op"] == "load")
    assert N * N * 8 <= pair.deferred_bytes < N * N * 16
    assert [(t["name"], t["rows"]) for t in pair.session.tables() if t["temporary"]] == [("w", N * N)]
    assert pair.session.describe("w")["rows"] == N * N
    pair.run("DROP TABLE w")
    assert not pair.deferred_bytes


@pytest.mark.parametrize(
    "statements",
    [
        ["FROM w"],
        ['FROM temp.main."W" LIMIT 5 OFFSET 777'],
        ["SELECT i, string_agg(v, ',' ORDER BY j) FROM w GROUP BY i"],
        ["SELECT i, s, (SELECT max(v::VARCHAR) FROM w) FROM (SELECT i, sum(v) AS s FROM a GROUP BY i)"],
        ["SELECT sum(a.v) FROM a JOIN (SELECT DISTINCT i FROM w WHERE v::VARCHAR LIKE '2%') USING (i)"],
        ["SELECT v, count(*) FROM w GROUP BY v"],
        ["CREATE TEMP VIEW seen AS FROM w", MAKE, STEP, "FROM seen"],
        ["CREATE TEMP MACRO peak() AS (SELECT mode(v ORDER BY v) FROM w)", MAKE, STEP, "SELECT peak()"],
        ["CREATE TEMP MACRO rows_of(t) AS TABLE FROM query_table(t)", "FROM rows_of('w')"],
        ["FROM query('FROM w')"],
        ["PREPARE p AS FROM w WHERE i = $1", MAKE, STEP, "EXECUTE p(3)"],
        ["SET VARIABLE n = (SELECT count(*) FROM w)", "SELECT getvariable('n')"],
        ["SELECT column_name, min, count FROM (SUMMARIZE w)"],
        ["SELECT estimated_size FROM duckdb_tables() WHERE temporary"],
        ["DESCRIBE w", "SELECT column_name, data_type FROM information_schema.columns WHERE table_name = 'w'"],
        ["INSERT INTO w VALUES (0, 0, 5)"],
        ["INSERT INTO w SELECT i, j, v + 1 FROM w"],
        ["UPDATE w SET v = 0 WHERE i < 5"],
        ["DELETE FROM w WHERE j > 3"],
        ["SELECT rowid, * FROM w WHERE j = 3"],
        ["DELETE FROM w WHERE rowid < 500"],
        ["CREATE OR REPLACE TABLE numbered AS SELECT rowid AS n FROM w", "SELECT max(n) FROM numbered"],
        ["SELECT count(*) > 0 FROM pragma_storage_info('w')"],
        ["TRUNCATE w"],
        ["ALTER TABLE w RENAME TO x", "CREATE TEMP TABLE w AS FROM x"],
        ["ALTER TABLE w ADD COLUMN u INTEGER DEFAULT 4"],
        ["CREATE INDEX by_i ON w (i)", STEP, "SELECT count(*) FROM duckdb_indexes()"],
        ["CREATE OR REPLACE TEMP TABLE w AS FROM w WHERE v::VARCHAR LIKE '1%'"],
        ["CREATE OR REPLACE TEMP TABLE w AS SELECT 1 AS i, 2 AS v"],
        ["CREATE OR REPLACE TEMP TABLE w AS SELECT j AS i, sum(v)::FLOAT AS v FROM w GROUP BY j"],
        ["CREATE OR REPLACE TEMP TABLE w AS SELECT i, sum((v * 4)::INTEGER) AS v FROM w GROUP BY i", "DESCRIBE w"],
        ["CREATE OR REPLACE TEMP TABLE w AS SELECT i, j, nullif(v, 1) * 2 AS v FROM w WHERE v > 0 AND i > j"],
        ["CREATE TEMP TABLE IF NOT EXISTS w AS SELECT i, j, v * 3 AS v FROM a"],
        ["CREATE OR REPLACE TABLE memory.main.w AS SELECT 1 AS i", "DROP TABLE memory.main.w"],
        ["BEGIN", STEP, "FROM w", STEP, "ROLLBACK"],
        ["BEGIN", "FROM w", "ROLLBACK"],
        ["BEGIN", "DELETE FROM w", MAKE, STEP, "COMMIT"],
        ["BEGIN", "DROP TABLE w", "ROLLBACK"],
        ["FROM w", "BEGIN", STEP, "ROLLBACK"],
        [f"BEGIN; {STEP}; UPDATE w SET v = v + 1; ROLLBACK; {STEP}; SELECT max(v) FROM w"],
    ],
    ids=lambda statements: statements[0][:40],
)
def test_duckdb_has_the_rows_whenever_it_needs_them(pair, statements):
    pair.run(MAKE)
    assert pair.deferred_bytes
    pair.run(*statements)
    pair.run(TOTALS)
    pair.run("FROM w", "FROM w", route="never")


def test_rows_are_given_to_duckdb_once_and_only_for_the_tables_that_it_reads(pair):
    pair.run(MAKE, MAKE.replace("TABLE w", "TABLE x"))
    both = pair.deferred_bytes
    pair.run(f"{TOTALS} ORDER BY s::VARCHAR, i LIMIT 3", "CREATE TEMP TABLE log (s DOUBLE)")
    pair.run("INSERT INTO log SELECT sum(v) FROM w")
    assert pair.deferred_bytes == both
    pair.run("FROM x")
    assert pair.deferred_bytes == both / 2
    assert "duckdb" not in {step["device"] for step in pair.run("SELECT sum(v) FROM x")["steps"]}


def test_a_statement_that_fails_loses_nothing(pair):
    pair.run(MAKE)
    for sql in ("SELECT error('no') FROM w", "UPDATE w SET i = 'x' || i", MAKE.replace("OR REPLACE ", "")):
        with pytest.raises(einquery.Error):
            pair.session.sql(sql, route="always").to_arrow()
    pair.run(TOTALS, "FROM w")


def test_arrays_and_einsum_results_stay_tensors_too(pair):
    session, x = pair.session, np.random.default_rng(0).integers(-4, 4, (N, N)) / 4
    assert session.upload("x", x, dims=("i", "j"), temporary=True) == N * N
    session.upload("y", np.eye(N), dims=("i", "j"), temporary=True)
    for _ in range(2):
        session.einsum("ik,kj->ij", "x", "y", into="y")
    assert pair.deferred_bytes >= 2 * x.nbytes
    np.testing.assert_array_equal(session.einsum("ij->ij", "y").to_numpy(), x @ x)
    session.sql("CREATE TEMP VIEW seen AS FROM y")
    assert session.describe("seen")["rows"] == N * N
    np.testing.assert_array_equal(session.sql("FROM y").to_numpy(), x @ x)
    session.upload("x", x, dims=("i", "j"), mode="append")
    assert session.sql("SELECT count(*) AS n FROM x").to_arrow()["n"][0].as_py() == 2 * N * N


def test_a_card_holds_a_table_until_it_goes_and_reports_it_lost_if_it_fails(monkeypatch):
    card = MockCard(0, None, None, "off")
    monkeypatch.setattr(opening, "CudaBackend", lambda *given: card)
    monkeypatch.setattr(devices, "Measurer", lambda chosen: None)
    with start(device="cuda:0") as server, einquery.connect(server.flight_url, progress=False) as db:
        db.sql(STORED)
        with db.session() as session:
            session.sql(f"{MAKE}; {STEP}", route="always")
            used = card.info().memory_used
            session.sql("DROP TABLE w")
            assert card.info().memory_used == used - N * N * 8
            session.sql(MAKE, route="always")
            card.broken = True
            monkeypatch.setattr(card, "download", lambda view: card.synchronize())
            with pytest.raises(einquery.Error, match="'w' must be made again"):
                session.sql(TOTALS, route="always")
            session.sql(MAKE, route="always")
            assert session.sql("FROM w").to_numpy().shape == (N, N)


def test_tables_past_the_budgets_move_to_the_host_and_then_to_duckdb(device):
    cells = 512 * 512
    server = start(device=device, device_memory=12 * 8 * cells, host_memory=40 * 8 * cells)
    with server, einquery.connect(server.flight_url, progress=False) as db, db.session() as session:
        session.upload("t0", np.ones((512, 512)), dims=("i", "j"), temporary=True)
        for n in range(1, 22):
            session.sql(f"CREATE TEMP TABLE t{n} AS SELECT i, j, v + 1 AS v FROM t{n - 1}", route="always")
        assert 16 * 8 * cells < server.engine.counters()["session_tensor_bytes"] <= 20 * 8 * cells
        for n in range(22):
            total = session.sql(f"SELECT sum(v) AS s FROM t{n}", route=("always", "never")[n % 2])
            assert total.to_arrow()["s"][0].as_py() == (n + 1) * cells
