"""Recursive CTEs on kernels, beside plain DuckDB."""

import runpy
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import einquery
from generate.loops import SessionWorld
from generate.run import CASES_PER_WORLD
from support.servers import start

WALK = """WITH RECURSIVE t(s, k, v) AS (
    SELECT 0, k, v * {scale} FROM x
    UNION ALL SELECT s + 1, i, sum(m.v * t.v) / 8 FROM t JOIN m USING (k) WHERE s < {rounds} GROUP BY s, i) """
HALVING = """WITH RECURSIVE t(s, k, v) AS (
    SELECT 0, k, (k + 1) * $1 FROM x UNION ALL SELECT s + 1, k, v / 2 FROM t WHERE v > 1) """
ENDLESS = "WITH RECURSIVE t(s, k, v) AS (SELECT 0, k, v FROM x UNION ALL SELECT s + 1, k, -v FROM t) "
LAST = "SELECT * FROM t WHERE s = (SELECT max(s) FROM t)"


@pytest.fixture(scope="module", autouse=True)
def tables(twins):
    twins.grid("m", i=24, k=24)
    twins.grid("x", k=24)
    twins.grid("plane", i=200, k=200)
    twins.run(
        "CREATE TABLE link AS SELECT range AS a, (range * 7 + n) % 60 AS b FROM range(50), (VALUES (1), (2)) s(n)"
    )


def loop_of(twins, sql, params=None, **options):
    stats = twins.check(sql, params, **options)
    (step,) = [step for step in stats["steps"] if step["op"] == "loop"] or pytest.fail(str(stats["declined"]))
    assert step["device"] == twins.device
    return step | {"planned": stats["planned"]}


def reason_of(twins, sql, params=None):
    stats = twins.check(sql, params)
    assert "loop" not in [step["op"] for step in stats["steps"]]
    return " ".join(stats["declined"])


def test_one_plan_serves_any_start_and_any_number_of_rounds(twins):
    sql = WALK.format(scale="$1", rounds="$2") + "SELECT k, v FROM t WHERE s = $3"
    loop_of(twins, sql, [1.5, 3, 3])
    for params in ([2.5, 0, 0], [0.5, 300, 300], [0.25, 77, 20], [1.5, 5, 6], *([n / 2, 70, 70] for n in range(5))):
        step = loop_of(twins, sql, params)
        assert (step["rounds"], step["planned"]) == (params[1], False)
    assert [each["op"] for each in step["body"]] == ["contract", "map"]


def test_a_round_holds_neither_its_counter_nor_what_never_changes(twins):
    sql = """WITH RECURSIVE t(s, k, v) AS (
        SELECT 0, k, v FROM x UNION ALL
        SELECT s + 1, i, sum(m.v * t.v / size) FROM t JOIN m USING (k)
        JOIN (SELECT i, sum(abs(v)) AS size FROM m GROUP BY i) USING (i) WHERE s < 9 GROUP BY s, i)
        FROM t WHERE s = 9"""
    assert len(loop_of(twins, sql)["body"]) == 1
    twins.run("UPDATE m SET v = -v WHERE i = 3")
    loop_of(twins, sql)
    (explained,) = [step for step in twins.db.explain(sql, route="always")["steps"] if step["op"] == "loop"]
    assert "rounds" not in explained


@pytest.mark.parametrize("reading", [LAST, "FROM t", "SELECT k, max(s) FROM t GROUP BY k", "FROM t WHERE s % 16 = 1"])
def test_it_ends_when_its_rows_run_out(twins, reading):
    for size, rounds in ((1.0, 5), (2.0**70, 75), (2.0**-9, 0), (2.0**300, 305)):
        assert loop_of(twins, HALVING + reading, [size])["rounds"] == rounds


def test_a_bound_that_changes_loses_no_round(twins):
    sql = HALVING.replace("v > 1", "v > 1 AND s < $2") + "SELECT s, sum(v) FROM t GROUP BY s"
    for most in (5, 31, 32, 40, 63, 64, 90, 500, 7):
        assert twins.check(sql, [2.0**100, most])["declined"] == []


def test_it_ends_when_a_value_that_all_rows_share_settles(twins):
    sql = """WITH RECURSIVE t(s, i, k, v, change) AS (
        SELECT 0, i, k, v, 1::DOUBLE FROM plane
        UNION ALL SELECT s + 1, i, k, v / 2, max(abs(v / 2)) OVER () FROM t WHERE change > $1) """
    for _ in range(4):
        assert loop_of(twins, sql + LAST, [2.0**-10])["rounds"] == 11
    assert loop_of(twins, sql + "SELECT s, sum(v) FROM t GROUP BY s", [2.0**-5])["rounds"] == 6


def test_rounds_that_meet_an_infinity_are_done_with_care(twins):
    twins.grid("holes", where="(i + k) % 5 > 0", i=24, k=24)
    sql = """WITH RECURSIVE t(s, k, v) AS (
        SELECT 0, k, v FROM x UNION ALL
        SELECT s + 1, i, if(s = $1 AND i = 2, 'inf'::DOUBLE, sum(abs(holes.v) * t.v) / 24)
        FROM t JOIN holes USING (k) WHERE s < 60 GROUP BY s, i) FROM t WHERE s = $2"""
    for params in ([99, 60], [0, 2], [37, 39], [58, 60], [3, 60], [99, 60]):
        assert loop_of(twins, sql, params)["rounds"] == 60


def test_using_key_keeps_the_latest_row_of_each_key_from_any_start(twins):
    hops = """WITH RECURSIVE t(id, hops) USING KEY (id) AS (
        SELECT $1::BIGINT, 0 UNION ALL
        SELECT b, min(hops) + 1 FROM t JOIN link ON a = id WHERE b NOT IN (SELECT id FROM recurring.t) GROUP BY b)
        FROM t"""
    assert [loop_of(twins, hops, [start])["planned"] for start in (1, 9, 58, 22)] == [True, False, False, False]
    components = """WITH RECURSIVE t(id, part) USING KEY (id) AS (
        SELECT a, a FROM link GROUP BY a UNION
        SELECT b, least(min(t.part), min(old.part)) FROM t JOIN link ON a = id LEFT JOIN recurring.t old ON old.id = b
        GROUP BY b) FROM t"""
    loop_of(twins, components)


@pytest.mark.parametrize("start", [0, 2, 99, None])
def test_a_starting_key_is_never_taken_for_null(twins, start):
    twins.run("CREATE OR REPLACE TABLE loose AS FROM (VALUES (1, 2), (2, 3), (2, NULL), (3, 4)) t(a, b)")
    sql = """WITH RECURSIVE t(s, id) AS (
        SELECT 0, $1::INTEGER UNION ALL SELECT s + 1, b FROM t JOIN loose ON a = id WHERE s < 5 GROUP BY ALL) FROM t"""
    twins.check(sql, [start])


def test_keys_may_be_text(twins):
    twins.run("CREATE TABLE road AS SELECT 'n' || a AS a, 'n' || b AS b, (a % 4 + 1) / 2 AS length FROM link")
    sql = """WITH RECURSIVE t(id, cost) USING KEY (id) AS (
        SELECT 'n1', 0::DOUBLE UNION ALL
        SELECT b, min(t.cost + length) FROM t JOIN road ON a = t.id LEFT JOIN recurring.t old ON old.id = b
        WHERE old.id IS NULL OR t.cost + length < old.cost GROUP BY b) FROM t"""
    assert loop_of(twins, sql)["rounds"] > 3


@pytest.mark.parametrize("growth", [1, 9])
def test_a_round_may_group_by_its_values_even_past_the_bins_that_were_planned(twins, growth):
    sql = f"""WITH RECURSIVE t(s, k, v) AS (
        SELECT 0, k, v FROM x UNION ALL
        SELECT s + 1, k, v * {growth} + count(*) OVER (PARTITION BY floor(v)) FROM t WHERE s < 6) FROM t WHERE s = 6"""
    assert ("loop" in twins.kernels(sql)) == (growth == 1)


@pytest.mark.parametrize(
    "cte",
    [
        pytest.param("t(k) AS (VALUES (1::BIGINT) UNION SELECT b FROM t JOIN link ON a = k)", id="one VALUES row"),
        pytest.param(
            "t(k) AS (VALUES (1::BIGINT), (8), (8) UNION SELECT b FROM t JOIN link ON a = k)", id="repeated first rows"
        ),
        pytest.param(
            "t(s, k) AS (SELECT 0, 3::BIGINT UNION ALL SELECT DISTINCT s + 1, b FROM t JOIN link ON a = k WHERE s < 5)",
            id="DISTINCT",
        ),
        pytest.param(
            "t(s, k) AS (SELECT 0, 3::BIGINT UNION SELECT s + 1, b FROM t JOIN link ON a = k WHERE s < 5)",
            id="UNION of keys and a counter",
        ),
        pytest.param(
            "t(s, k, v) AS (SELECT 0, k, v FROM x UNION SELECT s + 1, k, v / 2 + 1 FROM t WHERE s < 5)",
            id="UNION of values and a counter",
        ),
        pytest.param(
            "t(s, k, v) AS (SELECT 0, k, v FROM x UNION ALL (SELECT s + 1, k, v - s FROM t WHERE s < 5 ORDER BY v))",
            id="ORDER BY",
        ),
        pytest.param(
            """t(s, k, v) AS (SELECT 0, k, v FROM x UNION ALL SELECT s + 1, k, sum(v) FROM (
                SELECT s, k, v / 2 AS v FROM t UNION ALL SELECT s, i, m.v * t.v / 8 FROM t JOIN m USING (k))
                WHERE s < 4 GROUP BY s, k)""",
            id="a sum over UNION ALL",
        ),
        pytest.param(
            """t(s, k, v) AS (SELECT 0, k, v FROM x UNION ALL
                SELECT s + 1, t.k, t.v + m.v FROM t JOIN m ON m.k = t.k AND m.i = s WHERE s < 40)""",
            id="a row of input for each round",
        ),
        pytest.param(
            """t(s, k, v) AS (SELECT 0, k, v FROM x UNION ALL SELECT s + 1, x.k, 1 + coalesce(sum(t.v), 0) / 2
                FROM (SELECT DISTINCT s FROM t) CROSS JOIN x LEFT JOIN link ON b = x.k LEFT JOIN (SELECT k, v FROM t) t
                ON t.k = a WHERE s < 4 GROUP BY s, x.k)""",
            id="LEFT JOIN to the edges",
        ),
        pytest.param(
            """t(s, k, v) AS (SELECT 0, k, v FROM x UNION ALL
                SELECT s + 1, k, v + (SELECT count(*) FROM m WHERE m.k = t.k AND m.v > 1.9) FROM t WHERE s < 3)""",
            id="a correlated count",
        ),
        pytest.param(
            "t(s, k, v) AS (SELECT 0, k, mad(v) FROM m GROUP BY k UNION ALL SELECT s + 1, k, -v FROM t WHERE s < 3)",
            id="first rows from DuckDB",
        ),
        pytest.param(
            """t(s, k, part) AS (SELECT 0, k, k % 3 FROM x UNION ALL
                SELECT s + 1, t.k, arg_min(o.part, abs(m.v - 1) * 32 + o.k / 32) FROM t JOIN m USING (k)
                JOIN t o USING (s) WHERE o.k = m.i AND s < 3 GROUP BY s, t.k)""",
            id="a key that each round picks",
        ),
    ],
)
def test_other_spellings_are_one_loop(twins, cte):
    loop_of(twins, f"WITH RECURSIVE {cte} FROM t")


def test_one_loop_can_read_another(twins):
    second = """, u(s, k, v) AS (SELECT 0, k, v FROM t WHERE s = 4 UNION ALL
        SELECT u.s + 1, k, u.v - t.v FROM u JOIN t USING (k) WHERE t.s = 2 AND u.s < 3) FROM u"""
    assert twins.kernels(WALK.format(scale=1, rounds=4) + second).count("loop") == 2


@pytest.mark.parametrize(
    "body",
    [
        "SELECT s + 1, k, v * 1000 FROM t WHERE s < 5",
        "SELECT s + 1, k, (v * 1e3::DOUBLE)::INTEGER FROM t WHERE s < 5",
        "SELECT s + 1, k, v FROM t",
    ],
)
def test_an_overflow_is_an_error_even_in_a_round_that_is_not_read(twins, body):
    sql = f"WITH RECURSIVE t(s, k, v) AS (SELECT 0::TINYINT, k, k::INTEGER FROM x UNION ALL {body}) "
    with pytest.raises(einquery.Error, match=r"Overflow|out of range"):
        twins.db.sql(sql + "SELECT sum(v) FROM t WHERE s = 1", route="always").to_arrow()


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        ("SELECT s + 1, i, m.v * t.v FROM t JOIN m USING (k) WHERE s < 2", "several rows with the same keys"),
        ("SELECT s + 1, k + 1, sum(v) FROM t WHERE s < 3 GROUP BY ALL", "new values of the key k"),
        ("SELECT s + 1, k, v + floor(random()) FROM t WHERE s < 3", "volatile"),
        ("SELECT s + 1, k, length(v::VARCHAR) FROM t WHERE s < 3", "in its rounds"),
    ],
)
def test_what_is_not_array_shaped_is_declined(twins, body, reason):
    sql = f"WITH RECURSIVE t(s, k, v) AS (SELECT 0, k, v FROM x UNION ALL {body}) SELECT s, max(v) FROM t GROUP BY s"
    assert reason in reason_of(twins, sql)


def test_duckdb_runs_an_endless_loop_that_a_limit_ends(twins):
    assert "may end it early" in reason_of(twins, ENDLESS + "SELECT count(*) FROM (FROM t WHERE s = 9 LIMIT 3)")


def test_an_endless_loop_meets_the_timeout(twins):
    started = time.monotonic()
    with pytest.raises(einquery.Error, match="timed out"):
        twins.db.sql(ENDLESS + "SELECT sum(v) FROM t WHERE s = 5", route="always", timeout_s=0.5)
    assert time.monotonic() - started < 10


def test_only_the_rounds_that_are_read_take_memory(device):
    with start(device=device, max_dense_bytes=1 << 20) as server, einquery.connect(server.flight_url) as db:
        counting = """WITH RECURSIVE t(s, k, v) AS (
            SELECT 0, range, 0::DOUBLE FROM range(5000) UNION ALL SELECT s + 1, k, v + 1 FROM t WHERE v < 100) """
        for reading, total in (("WHERE s = 70", 70), ("WHERE s = (SELECT max(s) FROM t)", 100), ("", 5050)):
            result = db.sql(f"{counting} SELECT sum(v) AS v FROM t {reading}", route="always")
            assert result.to_arrow()["v"][0].as_py() == 5000 * total
            assert ("more than memory allows" in str(result.stats["declined"])) == (not reading)


def test_the_default_route_takes_a_long_loop_at_once(twins):
    sql = """WITH RECURSIVE t(s, i, k, v) AS (
        SELECT 0, i, k, v FROM plane UNION ALL SELECT s + 1, i, k, v * 0.99 + 1 FROM t WHERE s < 200)
        FROM t WHERE s = 200"""
    loop_of(twins, sql, route="auto")


@pytest.mark.parametrize("seed", range(4))
def test_random_loops_and_session_tables_give_duckdbs_answers(device_db, seed):
    with device_db.session() as session:
        assert SessionWorld(session, seed).run(CASES_PER_WORLD)["routed"]


def test_the_pagerank_example_solves_its_linear_system(device_db, device):
    pagerank = SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "pagerank.py")))
    edges = pagerank.random_edges(1500, 4000)
    nodes = pagerank.store(device_db, edges)
    ids, (src, dst) = np.unique([edges["src"], edges["dst"]], return_inverse=True)
    links = np.zeros((nodes, nodes))
    np.add.at(links, (dst, src), 1)
    links[:, ~links.any(0)] = 1
    ranks = np.linalg.solve(np.eye(nodes) - 0.85 * links / links.sum(0), np.full(nodes, 0.15 / nodes))
    result = pagerank.rank(device_db, nodes, 10, route="always")
    assert result.to_arrow()["id"].to_pylist() == ids[np.argsort(-ranks)[:10]].tolist()
    np.testing.assert_allclose(result.to_arrow()["rank"], -np.sort(-ranks)[:10], rtol=1e-7)
    assert [step["device"] for step in result.stats["steps"] if step["op"] in ("loop", "sql")] == [device]
