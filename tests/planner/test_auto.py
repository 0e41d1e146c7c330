"""`auto` starts from estimates, and then goes by a statement's own times. The tests say what those times are."""

import pytest

from einquery_server.engine.route import choice
from einquery_server.engine.route.history import History
from support.servers import eventually
from support.statements import first_run, scans

PRODUCT = "SELECT i, j, SUM(a.v * b.v) AS v FROM a JOIN b USING (k) GROUP BY i, j"


@pytest.fixture
def slow_duckdb(monkeypatch):
    """Each of DuckDB's runs is taken to last a minute."""
    monkeypatch.setattr(choice, "SESSION_S", 60)


def on_kernels(stats):
    return any("kernel" in step for step in stats["steps"])


def simulate(duckdb, kernels, estimates, runs, setup=0.0, writes_every=None):
    """The routes of a statement whose runs take these seconds. The first goes by the estimates."""
    history, routes, loaded = History(), "", None
    for run in range(runs):
        version = run // writes_every if writes_every else 0
        history.runs += 1
        history.note_tables(version, version, 1000)
        if estimates[0] > estimates[1] if history.is_new else history.objection(setup * (loaded != version), 0):
            history.start_duckdb()
            history.ran_duckdb(duckdb)
            routes += "d"
        else:
            history.ran_kernels(kernels, 0, estimates)
            routes, loaded = routes + "k", version
    return routes


@pytest.mark.parametrize("estimates", [(1, 2), (2, 1), (1.5, 2), (3, 0.5)])
@pytest.mark.parametrize(("duckdb", "kernels", "quicker"), [(55, 1, "k"), (1, 6, "d")])
def test_it_settles_on_the_quicker_route_by_the_third_run(estimates, duckdb, kernels, quicker):
    assert set(simulate(duckdb, kernels, estimates, 20)[2:]) == {quicker}


def test_a_close_loser_is_timed_again_but_seldom():
    routes = simulate(1.2, 1, (2, 1), 300)
    assert routes.count("d") == 3


def test_duckdb_is_not_tried_where_it_should_be_far_slower():
    assert set(simulate(100, 1, (1, 100), 20)) == {"k"}


def test_a_table_is_loaded_only_as_often_as_that_pays():
    assert simulate(1, 0.1, (2, 1), 100, setup=10, writes_every=1).count("k") == 0
    assert simulate(1, 0.1, (2, 1), 100, setup=10, writes_every=50).count("k") > 90
    assert simulate(1, 0.1, (2, 1), 100, setup=0.5, writes_every=1).count("k") == 99


def test_times_are_forgotten_when_the_tables_have_grown():
    history = History()
    history.note_tables(1, 1, 1000)
    history.start_duckdb()
    history.note_tables(2, 2, 1500)
    assert not history.is_new
    history.note_tables(3, 3, 2500)
    assert history.is_new


@pytest.mark.parametrize(
    "sql",
    [
        PRODUCT,
        "SELECT k, SUM(v) FROM a GROUP BY k",
        "SELECT a.i, a.k, a.v + 0.2 * (n.v - a.v) AS v FROM a JOIN a n ON n.i = (a.i + 1) % 6 AND n.k = a.k",
        "SELECT i, k, exp(v) FROM a",
    ],
)
def test_what_duckdb_ran_first_goes_to_kernels_once_it_proves_slow(cpu_twins, slow_duckdb, sql):
    cpu_twins.grid("a", i=6, k=8)
    cpu_twins.grid("b", k=8, j=3)
    sql = first_run(sql)
    first, second = (cpu_twins.check(sql, route="auto") for _ in range(2))
    assert not on_kernels(first) and not first["planned"] and "timed first" in first["declined"][0]
    assert on_kernels(second) and not second["declined"]


def test_a_join_that_multiplies_its_rows_goes_to_kernels_at_once(cpu_twins):
    cpu_twins.grid("a", i=90, k=90)
    cpu_twins.grid("b", k=90, j=90)
    assert cpu_twins.kernels(first_run(PRODUCT), route="auto") == ["contract"]


def test_a_large_join_of_sparse_tables_is_taken_and_a_scan_of_a_dense_one_is_not(cpu_twins):
    entries = "hash(n) % 3000 AS i, (hash(n, 1) % 3000)::BIGINT AS k, 1e0 AS v FROM range(40000) t(n)"
    cpu_twins.run(f"CREATE OR REPLACE TABLE a AS SELECT {entries}")
    cpu_twins.grid("b", k=3000, j=24)
    assert cpu_twins.kernels(first_run(PRODUCT), route="auto") == ["segments"]
    cpu_twins.grid("wide", i=600, k=600)
    (reason,) = cpu_twins.check(first_run("SELECT k, SUM(v) FROM wide GROUP BY k"), route="auto")["declined"]
    assert reason.startswith("loading wide takes longer")


def test_a_long_load_is_done_in_the_background(cpu_twins, slow_duckdb, monkeypatch):
    monkeypatch.setattr(choice, "ROWS_LOADED_A_SECOND", 1000)
    cpu_twins.grid("wide", i=600, k=600)
    sql = first_run("SELECT k, SUM(v) FROM wide GROUP BY k")

    def routed():
        stats = cpu_twins.check(sql, route="auto")
        assert scans(stats) == []
        return on_kernels(stats)

    eventually(routed, seconds=60)


def test_a_first_run_does_not_wait_for_another_column_of_a_resident_table(cpu_twins):
    cpu_twins.grid("wide", i=600, k=600)
    cpu_twins.run("CREATE OR REPLACE TABLE wider AS SELECT *, -v AS w FROM wide")
    assert cpu_twins.kernels("SELECT k, SUM(v) FROM wider GROUP BY k")
    assert cpu_twins.kernels("SELECT k, AVG(v) FROM wider GROUP BY k", route="auto")
    stats = cpu_twins.check("SELECT k, SUM(w) FROM wider GROUP BY k", route="auto")
    assert scans(stats) == [] and not on_kernels(stats)


def test_a_plain_look_up_is_never_planned(cpu_twins, slow_duckdb):
    cpu_twins.grid("a", i=60, k=80)
    for key in range(4):
        stats = cpu_twins.check(f"SELECT * FROM a WHERE i = {key}", route="auto")
        assert not stats["planned"] and not stats["declined"]


@pytest.mark.parametrize("route", ["auto", "always"])
def test_long_statements(cpu_twins, slow_duckdb, route):
    cpu_twins.run(
        "CREATE OR REPLACE TABLE t0 AS SELECT i, k, (k = 3 - i)::DOUBLE AS v FROM range(4) a(i), range(4) b(k)"
    )
    link = "t{} AS (SELECT x.i, y.k, SUM(x.v * y.v) AS v FROM t{} x JOIN t0 y ON x.k = y.i GROUP BY ALL)"
    chain = f"WITH {', '.join(link.format(n + 1, n) for n in range(200))} FROM t200"
    arms = " ".join(f"WHEN v + k < {n / 250} THEN v * {n}" for n in range(1000))
    for sql in (chain, f"SELECT i, SUM(CASE {arms} ELSE 0 END) FROM t0 GROUP BY i"):
        want = cpu_twins.oracle.sql(sql).order("ALL").fetchall()
        for _ in range(3):
            result = cpu_twins.db.sql(sql, route=route)
        assert sorted(tuple(row.values()) for row in result.to_arrow().to_pylist()) == want
        assert on_kernels(result.stats) and not result.stats["planned"]


def test_a_reason_blames_nothing_that_the_user_did_not_write(cpu_twins):
    cpu_twins.grid("a", i=6, k=8)
    stats = cpu_twins.check("SELECT i, SUM(v * (SELECT v FROM a WHERE i = 2 AND k = 3)) FROM a GROUP BY i")
    assert not any("error" in reason for reason in stats["declined"])
    assert on_kernels(stats)
