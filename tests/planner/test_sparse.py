"""Sparse tables: joins, groups, windows, products and top-k over entries, beside DuckDB."""

import numpy as np
import pytest
import scipy.sparse

from einquery_server.frontend.sql.rules import join_entries, list_product
from einquery_server.graph import product_cells, structure

NODES = 1500
PATHS = "FROM edges a JOIN edges b ON a.dst = b.src"
SQUARED = f"SELECT a.src, b.dst, sum(a.w * b.w) AS w {PATHS} GROUP BY ALL"


def make_edges(twins, name, seed, count=4000):
    """A few nodes have most edges, some edges repeat, and the weights sum exactly in any order."""
    src, dst = (f"floor({NODES} * pow(hash({seed}, {end}, e) % 9973 / 9973, 2))::INT" for end in (1, 2))
    weight = f"(hash({seed}, e) % 32 + 1) / 8"
    twins.run(f"CREATE OR REPLACE TABLE {name} AS SELECT {src} src, {dst} dst, {weight} w FROM range({count}) t(e)")


@pytest.fixture(scope="module", autouse=True)
def tables(twins):
    make_edges(twins, "edges", 1)
    make_edges(twins, "others", 2)
    twins.grid("x", node=NODES - 100)
    twins.grid("feats", node=NODES, f=6)
    twins.grid("weights", f=6, o=3)
    twins.run(
        """CREATE OR REPLACE TABLE odd AS SELECT nullif(src, 3) AS src, nullif(dst, 0) AS dst,
        CASE hash(src, dst) % 40 WHEN 0 THEN NULL WHEN 1 THEN 'inf'::DOUBLE WHEN 2 THEN 'nan'::DOUBLE ELSE w - 2 END
        AS w FROM edges"""
    )
    twins.run("CREATE OR REPLACE TABLE named AS SELECT 'n' || src AS src, 'n' || dst AS dst, w FROM edges")
    twins.run("CREATE OR REPLACE TABLE simple AS SELECT src, dst, max(w) AS w FROM edges GROUP BY ALL ORDER BY 3, 2, 1")


@pytest.fixture(params=[1 << 24, 5000], ids=["whole", "in pieces"])
def large_products(request, monkeypatch, twins):
    """Take these small products as large ones are taken."""
    monkeypatch.setattr(join_entries, "FEW_PAIRS", 0)
    monkeypatch.setattr(list_product, "_LEAST_ROOM", 4)
    monkeypatch.setattr(product_cells, "PIECE_PAIRS", request.param)
    make_edges(twins, "edges", 1)  # which drops the kept plans


def on_kernels(twins, sql, params=None, **options):
    """The operations of a query of which DuckDB computes nothing."""
    stats = twins.check(sql, params, **options)
    assert not stats["declined"]
    ops = [step["op"] for step in stats["steps"]]
    assert "sql" not in ops
    return ops


@pytest.mark.parametrize("table", ["edges", "odd"])
@pytest.mark.parametrize(
    "sql",
    [
        "SELECT dst, sum(w * v) FROM {} JOIN x ON node = src GROUP BY dst",
        "SELECT src, sum(v * w) FROM x, {} WHERE dst = node GROUP BY 1",
        "SELECT dst, sum(w * coalesce(v, 1)), count(v) FROM {} LEFT JOIN x ON node = src GROUP BY dst",
        "SELECT dst, f, sum(w * v), avg(v), min(w + v), count(*) FROM {} JOIN feats ON node = src GROUP BY ALL",
        "SELECT f, dst, sum(-w * v / 2) FILTER (v > 0) FROM feats JOIN {} ON node = src WHERE w > 1 GROUP BY ALL",
        "SELECT dst, sum(w * v) FROM {} JOIN feats ON node = src WHERE f < 4 GROUP BY ALL HAVING count(*) > 4",
        "SELECT dst, o, sum(w * a.v * b.v) FROM {} JOIN feats a ON node = src JOIN weights b USING (f) GROUP BY ALL",
        "SELECT dst % 7, max(least(w, v)), bool_or(v > 1) FROM {} JOIN x ON node = src + 1 GROUP BY ALL",
        "SELECT dst, sum(w) FROM {} WHERE src IN (SELECT node FROM x) GROUP BY dst",
        "SELECT dst, sum(w) FROM {} ANTI JOIN x ON node = src GROUP BY dst",
        "SELECT n.node, sum(w * y.v) FROM x n LEFT JOIN {} ON dst = n.node LEFT JOIN x y ON y.node = src GROUP BY 1",
        "SELECT node, count(src), count(*), max(v) FROM x LEFT JOIN {} ON src = node GROUP BY node",
        "SELECT src, dst, sum(w) FROM {} GROUP BY ALL",
        "SELECT src, count(DISTINCT dst) FROM {} WHERE w > 0.5 GROUP BY src",
        "SELECT node, f, sum(w * v), count(*) FROM feats LEFT JOIN {} ON src = node GROUP BY ALL",
        "SELECT src, dst, w / sum(w) OVER (PARTITION BY src) FROM {}",
        "SELECT src, dst, exp(w) / sum(exp(w)) OVER (PARTITION BY dst), count(*) OVER (PARTITION BY src) FROM {}",
        "SELECT node, coalesce(s, 0) FROM x LEFT JOIN (SELECT dst, sum(w) s FROM {} GROUP BY dst) ON dst = node",
        "SELECT a.src, sum(a.w * b.w), count(*) FROM {} a JOIN simple b USING (src, dst) GROUP BY ALL",
        "SELECT b.dst, count(*), max(a.src) FROM {} a JOIN others b ON a.dst = b.src GROUP BY ALL",
    ],
)
def test_an_aggregate_over_entries_is_a_reduction_over_segments(twins, table, sql):
    assert "segments" in on_kernels(twins, sql.format(table))


def test_a_dense_side_that_is_stored_by_columns_is_gathered_by_rows(twins):
    twins.grid("columns", f=8, node=NODES)
    make_edges(twins, "many", 5, 20_000)
    steps = twins.check("SELECT dst, f, sum(w * v) FROM many JOIN columns ON node = src GROUP BY ALL")["steps"]
    assert [step["layouts"][1] for step in steps if step["op"] == "segments"] == [f"({NODES},8):(8,1)"]


def test_text_keys_and_spread(twins):
    on_kernels(twins, "SELECT dst, sum(w * v) FROM named JOIN x ON 'n' || node = src GROUP BY dst")
    on_kernels(twins, "SELECT dst, stddev(w), covar_pop(w, v) FROM edges JOIN x ON node = src GROUP BY dst")


def test_a_dense_product_is_computed_only_at_the_entries(twins):
    guess = "JOIN feats p ON p.node = src JOIN feats q ON q.node = dst AND q.f = p.f"
    ops = on_kernels(twins, f"SELECT src, dst, w - sum(p.v * q.v) FROM simple {guess} GROUP BY src, dst, w")
    assert "sample" in ops
    assert "contract" not in ops


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT sum(a.w * b.w * c.w) FROM {0} a JOIN {0} b ON a.dst = b.src JOIN {0} c ON b.dst = c.src",
        "SELECT a.src, min(a.w + b.w + c.w) FROM {0} a, {0} b, {0} c WHERE a.dst = b.src AND b.dst = c.src GROUP BY 1",
        "SELECT b.dst, sum(a.w * b.w * v) FROM x JOIN {0} a ON node = a.src JOIN {0} b ON a.dst = b.src GROUP BY 1",
    ],
)
def test_a_chain_of_joins_is_reduced_from_its_end(twins, sql, monkeypatch):
    twins.check(sql.format("odd"))
    monkeypatch.setattr(join_entries, "_listed", None)
    assert "sparse_product" not in on_kernels(twins, sql.format("edges"))


@pytest.mark.usefixtures("large_products")
@pytest.mark.parametrize(
    "sql",
    [
        SQUARED,
        f"SELECT b.dst, a.src, min(a.w + b.w), max(least(a.w, b.w)), count(*) {PATHS} GROUP BY ALL",
        f"SELECT a.src, b.dst {PATHS} GROUP BY ALL",
        f"SELECT a.src, b.dst, avg(abs(a.w - b.w)) {PATHS} WHERE a.src < b.dst AND a.w > 1 GROUP BY ALL",
        "SELECT a.src, b.dst, sum(a.w * b.w) FROM odd a JOIN edges b ON a.dst = b.src GROUP BY ALL",
        f"{SQUARED} HAVING sum(a.w * b.w) > 30",
        f"SELECT src, sum(w * w), count(*) FROM ({SQUARED}) WHERE src <> dst GROUP BY src",
        f"SELECT max(w), count(*) FROM ({SQUARED})",
        f"FROM ({SQUARED}) QUALIFY row_number() OVER (PARTITION BY src ORDER BY w DESC, dst) <= 3",
        f"FROM ({SQUARED}) QUALIFY row_number() OVER (PARTITION BY dst ORDER BY w, src DESC) = 1",
        f"FROM ({SQUARED}) WHERE src <> dst ORDER BY w DESC, src, dst LIMIT 20",
    ],
)
def test_a_product_of_sparse_tables_is_not_listed_on_the_host(twins, sql):
    assert "sparse_product" in on_kernels(twins, sql)


@pytest.mark.usefixtures("large_products")
@pytest.mark.parametrize(
    "sql",
    [
        f"SELECT count(*) {PATHS} JOIN edges c ON c.src = a.src AND c.dst = b.dst",
        f"SELECT c.src, sum(a.w * b.w * c.w) {PATHS} JOIN edges c ON c.src = b.dst AND c.dst = a.src GROUP BY 1",
        f"SELECT src, dst, p.w * s.w FROM simple s JOIN ({SQUARED}) p USING (src, dst)",
    ],
)
def test_a_product_that_is_read_at_the_entries_of_a_table_is_masked(twins, sql):
    ops = on_kernels(twins, sql)
    assert "masked_product" in ops
    assert "sparse_product" not in ops


@pytest.mark.usefixtures("large_products")
def test_a_threshold_that_keeps_more_than_before_gets_more_room(twins):
    for least in (200.0, 40.0, 1.0, 200.0):
        on_kernels(twins, f"FROM ({SQUARED}) WHERE w > $1", [least])


@pytest.mark.parametrize("pairs", [0, join_entries.FEW_PAIRS])
def test_the_cosine_of_an_item_with_itself_is_one(twins, monkeypatch, pairs):
    monkeypatch.setattr(join_entries, "FEW_PAIRS", pairs)
    twins.run("CREATE OR REPLACE TABLE rated AS SELECT src AS who, dst AS item, sin(w + src) AS r FROM simple")
    equal = twins.db.sql(
        """WITH norms AS (SELECT item, sum(r * r) AS n FROM rated GROUP BY item),
        dots AS (SELECT a.item i, b.item j, sum(a.r * b.r) d FROM rated a JOIN rated b USING (who) GROUP BY ALL)
        SELECT count(*) FROM dots JOIN norms ON item = i WHERE i = j AND d = n""",
        route="always",
    )
    assert not equal.stats["declined"]
    assert [(equal.to_arrow()[0][0].as_py(),)] == twins.oracle.sql("SELECT count(DISTINCT item) FROM rated").fetchall()


@pytest.mark.parametrize("table", ["simple", "(SELECT src, dst, max(w) AS w FROM odd GROUP BY ALL)"])
@pytest.mark.parametrize("order", ["w DESC, dst", "w NULLS FIRST, dst DESC"])
def test_the_best_entries_of_each_row(twins, table, order):
    sql = f"FROM {table} QUALIFY row_number() OVER (PARTITION BY src ORDER BY {order}) <= 2"
    assert "top_k" in on_kernels(twins, sql)


def test_new_values_need_no_planning_and_another_statement_no_new_sort(twins):
    sql = "SELECT dst, f, sum(w * (v + $1)) FROM edges JOIN feats ON node = src WHERE w > $2 GROUP BY ALL"
    assert [twins.check(sql, values)["planned"] for values in ([0.5, 1.0], [2.5, 3.0])] == [True, False]
    before = set(structure._made)
    assert "segments" in on_kernels(twins, "SELECT dst, max(w + v) FROM edges JOIN feats ON node = src GROUP BY 1")
    assert structure._sorted_order not in {make for make, _ in set(structure._made) - before}


@pytest.mark.parametrize(
    "write",
    [
        "INSERT INTO changing VALUES (5, 7, 1), (9999, -1, 2), (NULL, 3, NULL)",
        "INSERT INTO changing FROM others",
        "DELETE FROM changing WHERE src < 3",
        "UPDATE changing SET w = -w",
        "UPDATE changing SET dst = src WHERE w > 3",
    ],
)
def test_a_write_is_seen(twins, write):
    make_edges(twins, "changing", 3)
    sql = "SELECT dst, sum(w * v) FROM changing JOIN x ON node = src GROUP BY dst"
    on_kernels(twins, sql)
    twins.run(write)
    on_kernels(twins, sql)


def test_blocks_of_rows(twins):
    sql = "SELECT dst, f, sum(w * v) FROM edges JOIN feats ON node = src GROUP BY ALL"
    steps = twins.check(sql, block_size={"dst": 300})["steps"]
    assert max(step.get("blocks", 1) for step in steps if step["op"] == "segments") == 5


def test_explain_and_describe_show_the_compressed_axis(twins):
    sql = "SELECT dst, sum(w * v) FROM fresh JOIN x ON node = src GROUP BY dst"
    make_edges(twins, "fresh", 4)
    assert "entries=4000" in str(twins.db.explain(sql, route="always"))
    (axis,) = twins.db.describe("fresh")["axes"]
    assert (axis["name"], axis["extent"], set(axis["compressed"])) == ("entries", 4000, {"src", "dst"})


@pytest.mark.parametrize("count", [7, 300_000])
def test_orders_and_row_pointers_of_many_entries(count):
    codes = np.random.default_rng(0).integers(count, size=1_100_000, dtype=np.int32)
    order = structure.order_of(codes)
    assert np.array_equal(order, np.argsort(codes, kind="stable"))
    assert np.array_equal(structure.segments_of(codes, count + 2).lengths, np.bincount(codes, minlength=count + 2))
    assert np.array_equal(structure.taken(codes, order), np.sort(codes))


def test_shared_structure_goes_with_its_last_user():
    codes = np.array([2, 0, 2, 1], np.int32)
    before, order = len(structure._made), structure.order_of(codes)
    assert order.tolist() == [1, 3, 0, 2]
    assert structure.order_of(codes) is order
    del order
    assert len(structure._made) <= before


@pytest.fixture(scope="module")
def matrices(twins):
    """Too large to be spelled out. Some rows and columns are empty."""
    random = np.random.default_rng(0)
    a = scipy.sparse.random_array((90_000, 70_000), density=1e-5, rng=random, format="csr")
    b = scipy.sparse.random_array((70_000, 90_000), density=1e-5, rng=random, format="coo")
    twins.db.upload("sa", a, dims=("i", "k"), mode="replace")
    twins.db.upload("sb", b, dims=("k", "j"), mode="replace")
    return a, b, random.standard_normal((70_000, 3)), random.standard_normal((90_000, 3))


@pytest.mark.parametrize(
    ("equation", "operands", "expected"),
    [
        ("ik,kf->if", lambda x, y: ["sa", x], lambda a, b, x, y: a @ x),
        ("ik,i->k", lambda x, y: ["sa", y[:, 0]], lambda a, b, x, y: a.T @ y[:, 0]),
        ("ik->i", lambda x, y: ["sa"], lambda a, b, x, y: a.sum(1)),
        ("ik,if,kf->", lambda x, y: ["sa", y, x], lambda a, b, x, y: (y * (a @ x)).sum()),
        ("ik,kj,jf->if", lambda x, y: ["sa", "sb", y], lambda a, b, x, y: a @ (b @ y)),
        ("ik,ik->k", lambda x, y: ["sa", "sa"], lambda a, b, x, y: (a * a).sum(0)),
        ("ik,ki->", lambda x, y: ["sa", "sb"], lambda a, b, x, y: (a @ b).trace()),
    ],
)
def test_einsum_over_an_uploaded_scipy_matrix(twins, matrices, equation, operands, expected):
    result = twins.db.einsum(equation, *operands(*matrices[2:]))
    np.testing.assert_allclose(result.to_numpy(), expected(*matrices), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize(
    "statements",
    [
        [
            "CREATE OR REPLACE TABLE listed (id INT PRIMARY KEY, src INT, dst INT, w DOUBLE)",
            "INSERT INTO listed SELECT row_number() OVER (), * FROM edges",
        ],
        [
            "CREATE OR REPLACE TABLE listed AS SELECT row_number() OVER () AS id, * FROM edges",
            "SELECT id, max(w), count(*) FROM listed JOIN x ON node = id GROUP BY id",
        ],
        ["CREATE OR REPLACE TABLE listed AS SELECT src, dst, 2 * w AS w FROM (SELECT DISTINCT * FROM edges)"],
    ],
    ids=["with a primary key", "first read by its id", "made by kernels"],
)
def test_a_table_is_compressed_whatever_numbers_its_rows(twins, statements):
    for sql in statements:
        twins.oracle.execute(sql)
        twins.db.sql(sql, route="always")
    assert "segments" in on_kernels(twins, SQUARED.replace("edges", "listed"))
    assert not twins.check(SQUARED.replace("edges", "listed"))["planned"]
