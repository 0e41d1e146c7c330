"""ARRAY and LIST columns: each way of asking for the nearest gives DuckDB's answer, through the fused search."""

import copy

import duckdb
import numpy as np
import pytest

import einquery
from einquery_server.engine.route import choice
from einquery_server.frontend.bound.vector_calls import DISTANCES
from generate.compare import assert_same
from generate.vectors import VectorWorld

LENGTH = 16
V = f"FLOAT[{LENGTH}]"
NEAR = "array_distance(d.emb, q.emb)"
PROBE = f"$1::{V}"
_RNG = np.random.default_rng(0)


def vector(seed):
    return f"list_transform(range({LENGTH}), lambda k: (hash({seed}, k) % 20011)::INTEGER / 10007 - 1)"


def probe():
    return _RNG.normal(size=LENGTH).astype(np.float32).tolist()


@pytest.fixture(scope="module")
def t(twins):
    twins.run(
        f"CREATE OR REPLACE TABLE docs AS SELECT (i * 7 % 5003)::INTEGER AS id, 'title ' || i AS title, "
        f"['a', 'b', 'c'][1 + i % 3] AS kind, (i % 5)::INTEGER AS shelf, DATE '2024-01-01' + i::INTEGER AS day, "
        f"(hash(i) % 100) / 4 AS price, {vector('i')}::{V} AS emb FROM range(5003) t(i)"
    )
    twins.run("CREATE OR REPLACE TABLE lists AS SELECT id, title, emb::FLOAT[] AS emb FROM docs")
    twins.run(f"CREATE OR REPLACE TABLE doubles AS SELECT id, emb::DOUBLE[{LENGTH}] AS emb FROM docs")
    twins.run(
        f"CREATE OR REPLACE TABLE qs AS SELECT i AS qid, 'query ' || i AS text, ['a', 'b', 'z'][1 + i % 3] AS kind, "
        f"{vector('-1 - i')}::{V} AS emb FROM range(20) t(i)"
    )
    twins.run("CREATE OR REPLACE TABLE few AS SELECT * FROM docs WHERE id < 300")
    twins.run("CREATE OR REPLACE TABLE shelves AS SELECT i AS shelf, 'shelf ' || i AS name FROM range(4) t(i)")
    twins.run(  # each vector four times, and then some that are NULL or zero
        f"CREATE OR REPLACE TABLE odd AS SELECT 999 - i AS id, CASE WHEN i % 97 = 5 THEN NULL WHEN i % 101 = 7 "
        f"THEN list_resize([0], {LENGTH}, 0) ELSE {vector('i % 250')} END::{V} AS emb FROM range(1000) t(i)"
    )
    return twins


def searched(t, sql, params=None, op="nearest", **options):
    """Check an answer, and that the fused search gave it."""
    stats = t.check(sql, params, tolerance=2e-5, **options)
    assert op in [step["op"] for step in stats["steps"]], stats["declined"]
    return stats


def is_warm(stats):
    return not stats["planned"] and all(step["op"] != "sql" or step.get("cached") for step in stats["steps"])


@pytest.mark.parametrize("name", DISTANCES)
def test_each_function_in_both_directions(t, name):
    table, cast = ("docs", V) if name.startswith("array") else ("lists", "FLOAT[]")
    score = f"{name}(emb, $1::{cast})" if name[0] != "<" else f"emb {name} $1::{cast}"
    for direction in ("ASC", "DESC"):
        searched(t, f"SELECT id, {score} AS s FROM {table} ORDER BY s {direction} LIMIT 4", [probe()], ordered=True)


ONE_PROBE = [
    f"SELECT title FROM docs ORDER BY array_distance({PROBE}, emb) LIMIT 5",
    f"SELECT * FROM docs ORDER BY array_cosine_distance(emb, {PROBE}), id DESC LIMIT 5 OFFSET 3",
    f"SELECT id FROM docs ORDER BY array_distance(emb, {PROBE}), title LIMIT 1",
    f"SELECT id, 1 - (emb <=> {PROBE}) AS s FROM docs ORDER BY s DESC LIMIT 5",
    f"SELECT id, -array_inner_product(emb, {PROBE}) AS s FROM docs ORDER BY 2 LIMIT 5",
    f"SELECT id, 1 - (emb <=> {PROBE}) AS s, emb <-> {PROBE} AS d FROM docs ORDER BY emb <=> {PROBE} LIMIT 5",
    "SELECT id FROM lists ORDER BY emb <-> $1 LIMIT 5",
    "SELECT id, list_cosine_similarity(emb, $1) AS s FROM docs ORDER BY s DESC LIMIT 5",
    f"SELECT id FROM lists ORDER BY array_distance(emb::{V}, {PROBE}) LIMIT 5",
    f"SELECT id, array_inner_product(emb, $1::DOUBLE[{LENGTH}]) AS s FROM doubles ORDER BY s DESC LIMIT 5",
    f"SELECT id, title FROM docs WHERE kind = 'b' AND price < 9 ORDER BY emb <-> {PROBE} LIMIT 5",
    f"SELECT id FROM docs WHERE title LIKE '%7%' OR day < '2024-03-01' ORDER BY emb <-> {PROBE} LIMIT 5",
    f"SELECT id FROM docs WHERE id % 1000 = 1 AND price >= 0 ORDER BY emb <-> {PROBE} LIMIT 3",
    f"SELECT id, round(emb <-> {PROBE}, 2) AS d FROM docs ORDER BY emb <-> {PROBE} LIMIT 5",
    f"SELECT id, name FROM docs JOIN shelves USING (shelf) WHERE name <> 'shelf 1' ORDER BY emb <-> {PROBE} LIMIT 5",
    f"SELECT id FROM docs WHERE shelf IN (SELECT shelf FROM shelves) ORDER BY emb <-> {PROBE} LIMIT 5",
    f"SELECT id FROM docs WHERE emb IS NOT NULL AND emb <=> {PROBE} < 0.3 ORDER BY emb <=> {PROBE} LIMIT 50",
    f"WITH q AS (SELECT {PROBE} AS v) SELECT id, title FROM docs, q ORDER BY array_distance(emb, v) LIMIT 5",
    f"WITH s AS (SELECT id, title, emb <=> {PROBE} AS d FROM docs) SELECT title, d FROM s ORDER BY d LIMIT 5",
    f"FROM (SELECT *, array_cosine_similarity(emb, {PROBE}) AS s FROM docs) WHERE s > 0.5 ORDER BY s DESC LIMIT 9",
    f"SELECT id FROM docs ORDER BY emb <-> {PROBE} NULLS LAST FETCH FIRST 3 ROWS ONLY",
    f"SELECT id, row_number() OVER (ORDER BY emb <-> {PROBE}) AS n FROM docs QUALIFY n <= 5 ORDER BY n",
    f"SELECT min_by(title, emb <-> {PROBE}, 4), min(emb <-> {PROBE}, 4) FROM docs",
    f"SELECT arg_max(id, array_cosine_similarity(emb, {PROBE})) FROM docs WHERE kind = 'a'",
    f"SELECT id, array_distance(emb, {PROBE}) AS d FROM odd ORDER BY d, id LIMIT 6",
    f"SELECT id FROM odd ORDER BY array_cosine_similarity(emb, {PROBE}) DESC, id DESC LIMIT 15",
]


@pytest.mark.parametrize("sql", ONE_PROBE)
def test_one_probe_is_bound_and_not_planned(t, sql):
    searched(t, sql, [probe()], ordered=True)
    assert is_warm(searched(t, sql, [probe()], ordered=True))


@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT id, upper(title), printf('%.1f', emb <-> {PROBE}) FROM docs ORDER BY emb <-> {PROBE} LIMIT 3",
        f"SELECT id::VARCHAR || title AS t, id, id FROM docs ORDER BY emb <=> {PROBE}, id LIMIT 3 OFFSET 1",
        f"SELECT min_by(docs, array_distance(emb, {PROBE}), 3) FROM docs",
    ],
)
def test_duckdb_computes_other_outputs_for_the_winners_only(t, sql):
    steps = searched(t, sql, [probe()], ordered=True)["steps"]
    assert all(step.get("rows", 0) <= 4 for step in steps if step["op"] == "emit")


@pytest.mark.parametrize("literal", ["{}::" + V, "'{}'::" + V, "CAST({} AS FLOAT[])", "{}"])
def test_a_probe_written_into_the_text(t, literal):
    for _ in range(3):
        text = f"[{', '.join(f'{x:.6f}' for x in probe())}]"
        sql = f"SELECT id, title FROM docs ORDER BY emb <=> {literal.format(text)} LIMIT 3"
        stats = searched(t, sql, ordered=True)
    assert is_warm(stats)


@pytest.mark.parametrize(
    ("test", "values"),
    [
        ("kind = $2", ["a", "c", "none"]),
        ("id <> $2", [3, 4000, -1]),
        ("id > $2", [3, 5000, 9000]),
        ("day >= $2::DATE", ["2024-05-01", "2030-01-01", "2037-09-01"]),
        ("price < $2", [3.0, 20.0, 0.1]),
        ("shelf = ANY($2)", [[1, 2], [3], [0, 4]]),
        ("title LIKE $2", ["%1", "title 4%", "%99%"]),
    ],
)
def test_a_filter_with_a_parameter(t, test, values):
    sql = f"SELECT id, title FROM docs WHERE {test} ORDER BY emb <-> {PROBE} LIMIT 5"
    assert is_warm([searched(t, sql, [probe(), value], ordered=True) for value in values][-1])


def test_a_limit_and_an_offset_that_vary(t):
    sql = f"SELECT id FROM docs ORDER BY emb <-> {PROBE} LIMIT $2 OFFSET $3"
    for page in (5, 0), (5, 5), (40, 3), (1, 0):
        searched(t, sql, [probe(), *page], ordered=True)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT id FROM docs WHERE id <> $1 ORDER BY emb <=> (SELECT emb FROM docs WHERE id = $1) LIMIT 5",
        f"SELECT d.title, {NEAR} AS s FROM docs d, docs q WHERE q.id = $1 ORDER BY s LIMIT 5",
        f"WITH q AS (SELECT emb FROM qs WHERE qid = $1) SELECT id FROM docs d CROSS JOIN q ORDER BY {NEAR} LIMIT 5",
        "SELECT id FROM docs ORDER BY emb <-> (SELECT emb FROM qs WHERE text = 'query ' || $1 LIMIT 1) LIMIT 5",
    ],
)
def test_a_probe_from_a_table(t, sql):
    for key in (3, 11, 7):
        searched(t, sql, [key], ordered=True)
    assert t.db.sql(sql, [10**6], route="always").to_arrow().num_rows in (0, 5)


BEST = f"SELECT id, title, {NEAR} AS s FROM docs d"
MANY_PROBES = [
    f"SELECT qid, text, n.* FROM qs q, LATERAL ({BEST} ORDER BY s LIMIT 3) n",
    f"SELECT qid, n.* FROM qs q CROSS JOIN LATERAL ({BEST} WHERE price < 5 ORDER BY s, id LIMIT 2 OFFSET 1) n",
    f"SELECT qid, n.* FROM qs q LEFT JOIN LATERAL ({BEST} WHERE d.kind = q.kind ORDER BY s LIMIT 2) n ON true",
    f"SELECT qid, n.* FROM qs q JOIN LATERAL ({BEST} WHERE d.kind = q.kind ORDER BY s LIMIT 2) n ON true",
    f"SELECT q.id, n.* FROM few q, LATERAL ({BEST} WHERE d.id <> q.id ORDER BY s LIMIT 2) n WHERE q.id < 9",
    "SELECT qid, id FROM qs q, LATERAL (SELECT id FROM lists d ORDER BY d.emb <=> q.emb LIMIT 2)",
    f"SELECT q.id, n.* FROM (FROM odd WHERE emb NOTNULL) q, LATERAL (SELECT {NEAR} s FROM few d ORDER BY s LIMIT 1) n",
    f"SELECT qid, avg(s) FROM qs q, LATERAL ({BEST} ORDER BY s LIMIT 5) GROUP BY qid",
    f"SELECT qid, (SELECT title FROM docs d ORDER BY {NEAR} LIMIT 1) FROM qs q",
    f"SELECT qid, (SELECT min({NEAR}) FROM docs d) FROM qs q",
    f"SELECT qid FROM qs q WHERE EXISTS (SELECT 1 FROM docs d WHERE {NEAR} < 1.6)",
    "SELECT qid FROM qs q WHERE NOT EXISTS (SELECT 1 FROM docs d WHERE d.emb <=> q.emb < 0.22)",
    f"SELECT qid, id FROM qs q, docs d QUALIFY row_number() OVER (PARTITION BY qid ORDER BY {NEAR}, id) <= 3",
    f"SELECT text, title FROM docs d, qs q QUALIFY row_number() OVER (PARTITION BY text ORDER BY {NEAR}) = 1",
    f"FROM (SELECT qid, id, row_number() OVER (PARTITION BY qid ORDER BY {NEAR}) n FROM qs q, docs d) WHERE n < 4",
    f"SELECT id FROM qs q JOIN docs d USING (kind) QUALIFY row_number() OVER (PARTITION BY qid ORDER BY {NEAR}) < 3",
    f"SELECT qid, id, row_number() OVER (PARTITION BY qid ORDER BY {NEAR}) AS n FROM qs q, docs d QUALIFY n <= 3",
    f"SELECT qid, first(title ORDER BY {NEAR} DESC, id) FROM qs q, docs d GROUP BY qid",
    f"SELECT qid, min_by({{'id': id, 's': {NEAR}}}, {NEAR}, 3) FROM qs q, docs d GROUP BY qid",
    f"SELECT qid FROM qs q SEMI JOIN docs d ON {NEAR} < 1.6",
    f"SELECT qid FROM qs q ANTI JOIN docs d ON {NEAR} < 1.7 AND d.kind = q.kind",
    f"SELECT DISTINCT ON (qid) qid, id FROM qs q, docs d ORDER BY qid, {NEAR}",
    f"SELECT qid, min_by(id, {NEAR}, 3) FROM qs q, docs d GROUP BY qid",
    "SELECT text, max_by(title, array_inner_product(d.emb, q.emb), 3) FROM qs q, docs d WHERE price > 20 GROUP BY ALL",
    f"SELECT qid, unnest(arg_min(id, {NEAR}, 3)) FROM qs q, docs d GROUP BY qid",
    f"SELECT qid, arg_min(title, {NEAR}), min({NEAR}) FROM qs q, docs d GROUP BY qid",
    f"SELECT id, arg_min(qid, {NEAR}) FROM qs q, docs d GROUP BY id",
    f"SELECT qid, id, {NEAR} AS s FROM qs q, docs d ORDER BY s LIMIT 7",
    f"SELECT d.id, q.id FROM few d JOIN few q ON d.id < q.id ORDER BY {NEAR} LIMIT 7",
    f"SELECT qid, id FROM qs q JOIN docs d NEAREST 3 BY DISTANCE {NEAR}",
    "SELECT text, title FROM qs q LEFT JOIN docs d EXACT NEAREST 2 BY SIMILARITY array_cosine_similarity(q.emb, d.emb)",
    "SELECT qid, id FROM qs q JOIN (FROM docs WHERE kind = 'a') d APPROX NEAREST BY DISTANCE q.emb <=> d.emb",
]


@pytest.mark.parametrize("sql", MANY_PROBES)
def test_many_probes(t, sql):
    searched(t, sql)


@pytest.mark.parametrize(
    "probes",
    [
        f"(SELECT unnest($1::{V}[]) AS emb, generate_subscripts($1::{V}[], 1) AS qid) q",
        f"unnest($1::{V}[]) WITH ORDINALITY q(emb, qid)",
        f"(SELECT unnest($1)::{V} AS emb, unnest(range(len($1))) AS qid) q",
    ],
)
@pytest.mark.parametrize(
    "form",
    [
        "SELECT qid, n.* FROM {}, LATERAL (" + BEST + " ORDER BY s LIMIT 3) n",
        "SELECT qid, id FROM {}, docs d QUALIFY row_number() OVER (PARTITION BY qid ORDER BY " + NEAR + ") <= 2",
    ],
)
def test_many_probes_as_one_parameter(t, probes, form):
    for _ in range(2):
        stats = searched(t, form.format(probes), [[probe() for _ in range(6)]])
    assert is_warm(stats)


def test_probes_as_numpy_arrays(t):
    matrix = _RNG.normal(size=(3, LENGTH)).astype(np.float32)
    many = f"SELECT id FROM unnest($1::{V}[]) q(emb), LATERAL ({BEST} ORDER BY s LIMIT 1) ORDER BY id"
    for sql, value in (ONE_PROBE[0], matrix[0]), (ONE_PROBE[7], matrix[1].astype(float)), (many, matrix):
        wanted = t.oracle.execute(sql, [value.tolist()]).to_arrow_table()
        for route in ("always", "never"):
            assert_same(t.db.sql(sql, [value], route=route).to_arrow(), wanted, ordered=True)


def test_probes_in_a_temporary_table(t):
    with t.db.session() as session:
        own = copy.copy(t)
        own.db = session
        for seed in range(3):
            own.run(
                f"CREATE OR REPLACE TEMP TABLE mine AS SELECT i, {vector(f'i, {seed}')}::{V} emb FROM range(9) t(i)"
            )
            stats = searched(own, f"SELECT i, n.* FROM mine q, LATERAL ({BEST} ORDER BY s LIMIT 3) n")
    assert is_warm(stats)


THRESHOLDS = [
    "SELECT a.id, b.id FROM few a JOIN few b ON a.id < b.id AND array_cosine_similarity(a.emb, b.emb) > 0.6",
    "SELECT a.title, b.title, a.emb <-> b.emb AS d FROM few a, few b WHERE a.id <> b.id AND d <= 2 ORDER BY d, 1",
    "SELECT qid, id FROM qs q, docs d WHERE 1 - (q.emb <=> d.emb) >= 0.7",
    "SELECT qid, title FROM qs q JOIN docs d ON q.kind = d.kind AND 3.5 < array_inner_product(q.emb, d.emb)",
    f"SELECT qid, id FROM qs q JOIN docs d ON {NEAR} BETWEEN 1.7 AND 1.9",
    f"SELECT qid, id FROM qs q JOIN docs d ON {NEAR} < 1.5 + qid / 50",
    "SELECT a.id, b.id FROM odd a JOIN odd b ON a.id > b.id AND array_distance(a.emb, b.emb) <= 0",
    "SELECT a.id, b.id FROM odd a JOIN odd b ON a.id > b.id AND array_cosine_similarity(a.emb, b.emb) > 0.99",
    "SELECT a.id, b.id FROM odd a JOIN odd b ON a.id > b.id AND array_cosine_distance(a.emb, b.emb) < 0.01",
]


@pytest.mark.parametrize("sql", THRESHOLDS)
def test_a_join_on_a_threshold(t, sql):
    searched(t, sql, op="within")


def test_a_threshold_that_outgrows_its_room(t):
    sql = f"SELECT qid, id FROM qs q JOIN docs d ON {NEAR} < $1"
    for limit in (1.5, 2.75, 0.0, 1.6):
        searched(t, sql, [limit], op="within")


@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT id, emb <-> {PROBE} FROM docs",
        f"SELECT id FROM docs QUALIFY rank() OVER (ORDER BY emb <-> {PROBE}) <= 3",
        f"SELECT title FROM docs WHERE emb <=> {PROBE} < 0.4",
        f"SELECT count(*) FROM docs WHERE array_inner_product(emb, {PROBE}) > 1",
        f"SELECT kind, avg(emb <-> {PROBE}), max(emb <=> {PROBE}) FROM docs GROUP BY kind",
        f"SELECT id FROM docs ORDER BY (emb <-> {PROBE}) + price LIMIT 5",
        f"SELECT id FROM docs WHERE emb <-> {PROBE} > 4 ORDER BY emb <-> {PROBE} LIMIT 5",
        f"SELECT id FROM docs ORDER BY emb <-> {PROBE} LIMIT 1500",
        f"SELECT kind, arg_min(id, emb <-> {PROBE}) FROM docs GROUP BY kind",
        f"SELECT id, array_cosine_distance(emb, {PROBE}) FROM odd",
        "SELECT id FROM docs ORDER BY list_distance(emb[1:4], $1[1:4]) LIMIT 5",
        "SELECT id FROM docs ORDER BY [price, emb[1]] <-> $1[1:2] LIMIT 5",
        "SELECT id, [shelf * 0.1, 0.3]::FLOAT[2] <-> $1[1:2]::FLOAT[2] AS d FROM docs ORDER BY d, id LIMIT 5",
        f"SELECT qid, count(*) FROM qs q, docs d WHERE {NEAR} < 2 + $1[1] * 0 GROUP BY qid",
    ],
)
def test_distances_mix_with_everything_else(t, sql):
    assert t.kernels(sql, [probe()], tolerance=2e-5)


CELLS = "(SELECT id, kind, unnest(emb) AS x, generate_subscripts(emb, 1) AS k FROM docs)"


@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT k, avg(x) FROM {CELLS} GROUP BY k",
        f"SELECT id, sum(x * x) FROM {CELLS} WHERE k > 3 GROUP BY id",
        f"SELECT kind, list(m ORDER BY k) FROM (SELECT kind, k, avg(x) m FROM {CELLS} GROUP BY ALL) GROUP BY kind",
        f"SELECT list(m ORDER BY k DESC)::{V} FROM (SELECT k, max(x) m FROM {CELLS} GROUP BY k)",
        f"SELECT id, list(2 * x ORDER BY k) FROM {CELLS} GROUP BY id",
        "SELECT k, sum(x) FROM lists, unnest(emb) WITH ORDINALITY u(x, k) GROUP BY k",
        f"SELECT k, sum(emb[k]) FROM docs, range(0, {LENGTH + 2}) r(k) GROUP BY k",
        "SELECT k, avg(emb[k]) FROM docs, generate_series(1, len(emb)) r(k) GROUP BY k",
        "SELECT k, count(*), sum(emb[k + 1]) FROM odd, range(len(emb)) r(k) GROUP BY k",
        "SELECT sum(emb[1] * emb[-1]), count(emb[99]), max(len(emb)), count(emb) FROM odd",
        "SELECT k, count(*), sum(x) FROM (SELECT unnest(emb) x, generate_subscripts(emb, 1) k FROM odd) GROUP BY k",
        f"WITH c AS (SELECT kind, list(m ORDER BY k)::{V} emb FROM (SELECT kind, k, avg(x) m FROM {CELLS} "
        f"GROUP BY ALL) GROUP BY kind) SELECT q.kind, min_by(id, {NEAR}, 2) FROM c q, docs d GROUP BY ALL",
    ],
)
def test_a_vectors_elements(t, sql):
    assert t.kernels(sql, tolerance=2e-5)


@pytest.mark.parametrize("table", ["docs", "doubles"])
def test_equal_things_are_equal(t, table):
    pairs = f"(FROM {table} WHERE id < 40) q, {table} d"
    assert t.kernels(f"SELECT q.id, d.id FROM {pairs} WHERE {NEAR} = 0")
    searched(t, f"SELECT q.id, min({NEAR}) = 0 FROM {pairs} GROUP BY ALL")
    score = "array_inner_product(d.emb, q.emb)"
    best = f"SELECT q.id AS a, max({score}) AS s FROM {pairs} GROUP BY ALL"
    assert t.kernels(f"SELECT q.id, d.id FROM {pairs}, ({best}) WHERE a = q.id AND {score} = s")


@pytest.mark.parametrize(
    "sql",
    [
        f"ORDER BY array_distance(emb, {PROBE}) NULLS FIRST, id LIMIT 15",
        f"WHERE id > 990 ORDER BY array_distance(emb, {PROBE}), id LIMIT 8",
        f"WHERE id % 97 = 24 OR id < 2 ORDER BY array_distance(emb, {PROBE}), id LIMIT 4",
        f"ORDER BY array_cosine_distance(emb, {PROBE}) DESC, id LIMIT 15",
        f"WHERE array_cosine_similarity(emb, {PROBE}) > 0.4 ORDER BY array_cosine_distance(emb, {PROBE}), id LIMIT 99",
    ],
)
def test_nulls_and_zeros(t, sql):
    for value in probe(), [0.0] * LENGTH, None, [float("nan")] * LENGTH:
        t.check(f"SELECT id FROM odd {sql}", [value], ordered=True)


@pytest.mark.parametrize("last", ["[1, 2]", "[1, NULL, 3]", "[]"])
def test_a_list_of_another_length_or_with_a_null_raises_as_in_duckdb(t, last):
    t.run(f"CREATE OR REPLACE TABLE ragged AS SELECT i, if(i < 400, [i, 1, 2], {last})::FLOAT[] v FROM range(401) t(i)")
    sql = "SELECT i FROM ragged WHERE i < $1 ORDER BY v <-> [7.25, 1, 1] LIMIT 3"
    with pytest.raises(duckdb.Error) as theirs:
        t.oracle.execute(sql, [401]).fetchall()
    with pytest.raises(einquery.Error) as ours:
        t.db.sql(sql, [401], route="always").to_arrow()
    assert str(theirs.value).splitlines()[0] in str(ours.value)


def test_a_probe_of_another_length_raises(t):
    for sql in ONE_PROBE[0], ONE_PROBE[7]:
        searched(t, sql, [probe()])
        with pytest.raises(einquery.Error, match=r"(?i)length|dimensions|size"):
            t.db.sql(sql, [[1.0, 2.0]], route="always").to_arrow()


@pytest.mark.parametrize("sql", [ONE_PROBE[1], ONE_PROBE[11], *MANY_PROBES[:3], *THRESHOLDS[:4]])
def test_in_blocks(t, sql):
    op, params = "within" if sql in THRESHOLDS else "nearest", [probe()] if "$1" in sql else None
    searched(t, sql, params, op, block_size=128 if "few" in sql else 2000)


def test_auto_takes_a_search_by_its_second_run_and_a_join_at_once(cpu_twins, monkeypatch):
    monkeypatch.setattr(choice, "SESSION_S", 60)  # each of DuckDB's runs is taken to last a minute
    rows = f"SELECT i AS id, {vector('i')}::{V} AS emb FROM range(20000) t(i)"
    cpu_twins.run(f"CREATE OR REPLACE TABLE fresh AS {rows}")
    sql = f"SELECT id FROM fresh ORDER BY emb <=> {PROBE} LIMIT 3"
    assert ["nearest" in cpu_twins.kernels(sql, [probe()], route="auto") for _ in range(2)] == [False, True]
    for best in (
        "LATERAL (SELECT id FROM fresh d ORDER BY d.emb <=> q.emb LIMIT 1)",
        "LATERAL (SELECT arg_min(id, d.emb <=> q.emb) AS id FROM fresh d)",
    ):
        cpu_twins.run(f"CREATE OR REPLACE TABLE fresh AS {rows}")
        sql = f"SELECT id FROM unnest($1::{V}[]) q(emb), {best}"
        assert "nearest" in cpu_twins.kernels(sql, [[probe() for _ in range(60)]], route="auto")


@pytest.mark.parametrize("seed", range(4))
def test_random_searches_and_writes(device_db, seed):
    assert VectorWorld(device_db, seed).run(25)["routed"] > 10


def test_einsum_reads_a_vector_column_as_a_last_axis(t):
    matrix = _RNG.integers(9, size=(30, 5)).astype(np.float32)
    t.db.upload("m", matrix, ("id",), "replace", vector="emb")
    np.testing.assert_array_equal(t.db.einsum("ik,jk->ij", "m", "m").to_numpy(), matrix @ matrix.T)
    np.testing.assert_array_equal(t.db.sql("FROM einsum('ik->k', m)").to_numpy(), matrix.sum(0))
    t.db.sql("CREATE OR REPLACE TABLE m AS SELECT 29 - id AS id, if(id > 0, emb::INTEGER[], NULL) AS emb FROM m")
    wanted = (matrix @ matrix[0])[::-1] * (np.arange(30) < 29)
    np.testing.assert_array_equal(t.db.einsum("ik,k->i", "m", matrix[0]).to_numpy(), wanted)
    t.db.sql("INSERT INTO m VALUES (30, [1])")
    with pytest.raises(einquery.Error, match="unequal lengths"):
        t.db.einsum("ik->", "m")
    t.db.sql("CREATE OR REPLACE TABLE m (id INTEGER, emb FLOAT[5])")
    assert t.db.einsum("ik->k", "m").to_numpy().tolist() == [0] * 5


def test_a_null_array_as_a_list_raises_as_in_duckdb(t):
    t.run("CREATE OR REPLACE TABLE gappy AS SELECT id, if(id = 5, NULL, emb) AS emb FROM docs")
    sql = f"SELECT id FROM gappy WHERE {{}} ORDER BY emb <=> {PROBE}, id LIMIT 3"
    for run, error in ((t.oracle.execute, duckdb.Error), (lambda *a: t.db.sql(*a, route="always"), einquery.Error)):
        with pytest.raises(error, match="can not contain NULL"):
            run(sql.format("true"), [probe()])
    assert t.kernels(sql.format("emb IS NOT NULL"), [probe()])
