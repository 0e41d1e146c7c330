"""Whole-model operators run as the fused steps that they should be."""

import pytest

SCORES = "s AS (SELECT h, i, j, SUM(q.v * k.v) / sqrt(8) AS s FROM q JOIN k USING (h, d) {} GROUP BY ALL)"


@pytest.fixture(scope="module", autouse=True)
def tables(twins):
    twins.grid("x", t=9, d=8)
    twins.grid("gain", d=8)
    twins.grid("q", h=2, i=7, d=8)
    twins.grid("k", h=2, j=9, d=8)
    twins.grid("val", h=2, j=9, e=3)


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT t, d, exp(v - MAX(v) OVER w) FROM x WINDOW w AS (PARTITION BY t)",
        "SELECT t, d, e / SUM(e) OVER (PARTITION BY t) FROM (SELECT *, exp(v - MAX(v) OVER (PARTITION BY t)) e FROM x)",
        "SELECT t, d, v / sqrt(AVG(v * v) OVER (PARTITION BY t) + 1e-6) FROM x",
        "WITH m AS (SELECT t, AVG(v) mu FROM x GROUP BY t), "
        "s AS (SELECT t, AVG(power(v - mu, 2)) var FROM x JOIN m USING (t) GROUP BY t) "
        "SELECT t, d, gain.v * (x.v - mu) / sqrt(var + 1e-5) FROM x JOIN m USING (t) JOIN s USING (t) JOIN "
        "gain USING (d)",
        "SELECT t, d, (v - AVG(v) OVER w) / sqrt(var_pop(v) OVER w + 1e-5) FROM x WINDOW w AS (PARTITION BY t)",
        "SELECT t, d, x.v / (1 + exp(-x.v)) * gain.v FROM x JOIN gain USING (d)",
    ],
)
def test_norms_and_activations_are_one_kernel(twins, sql):
    assert twins.kernels(sql) == ["map"]


@pytest.mark.parametrize("mask", ["", "WHERE j <= i", "WHERE i > j"])
@pytest.mark.parametrize(
    "rest",
    [
        "m AS (SELECT h, i, MAX(s) m FROM s GROUP BY ALL) SELECT h, i, e, SUM(exp(s - m) * v) / SUM(exp(s - m)) "
        "FROM s JOIN m USING (h, i) JOIN val USING (h, j) GROUP BY ALL",
        "w AS (SELECT h, i, j, exp(s - MAX(s) OVER (PARTITION BY h, i)) w FROM s), "
        "z AS (SELECT h, i, SUM(w) z FROM w GROUP BY ALL) "
        "SELECT h, i, e, SUM(v * (w / z)) FROM w JOIN z USING (h, i) JOIN val USING (h, j) GROUP BY ALL",
    ],
)
def test_attention_never_stores_its_scores(twins, mask, rest):
    assert twins.kernels(f"WITH {SCORES.format(mask)}, {rest}") == ["attention"]


def test_a_softmax_over_the_wrong_axis_is_not_attention(twins):
    rest = (
        "w AS (SELECT h, i, j, exp(s - MAX(s) OVER (PARTITION BY h, j)) w FROM s), "
        "p AS (SELECT h, i, j, w / SUM(w) OVER (PARTITION BY h, j) p FROM w) "
        "SELECT h, i, e, SUM(p * v) FROM p JOIN val USING (h, j) GROUP BY ALL"
    )
    assert "attention" not in twins.kernels(f"WITH {SCORES.format('')}, {rest}")


@pytest.mark.parametrize(("stride", "dilation", "padding"), [(1, 1, 0), (1, 1, 1), (2, 1, 1), (1, 2, 2)])
def test_convolution_makes_no_unrolled_copy(twins, stride, dilation, padding):
    twins.grid("image", c=3, y=9, x=9)
    twins.grid("taps", o=4, c=3, p=3, q=3)
    size = (9 + 2 * padding - 2 * dilation - 1) // stride + 1
    stats = twins.check(
        f"SELECT o, oy, ox, SUM(image.v * taps.v) FROM range({size}) a(oy), range({size}) b(ox), taps JOIN "
        "image USING (c) "
        f"WHERE y = {stride} * oy + {dilation} * p - {padding} AND x = {stride} * ox + {dilation} * q - {padding} "
        "GROUP BY ALL"
    )
    before = stats["steps"][: [step["op"] for step in stats["steps"]].index("contract")]
    assert all(sorted(step["shape"]) <= [3, 9 + 2 * padding, 9 + 2 * padding] for step in before if "shape" in step)
    assert sum("shape" in step for step in before) == bool(padding)


@pytest.mark.parametrize("padding", [0, 1])
@pytest.mark.parametrize(
    "join",
    [
        "JOIN line a ON a.i = y JOIN line b ON b.i = x JOIN taps ON taps.c = image.c AND p = a.tap AND q = b.tap",
        "JOIN (SELECT a.at AS a, b.at AS b, a.tap AS p, b.tap AS q, a.i AS y, b.i AS x FROM line a, line b) "
        "USING (y, x) JOIN taps USING (c, p, q)",
        "JOIN plane USING (y, x) JOIN taps USING (c, p, q)",
    ],
)
def test_convolution_by_tap_tables_makes_no_unrolled_copy(twins, join, padding):
    twins.grid("image", c=3, y=9, x=9)
    twins.grid("taps", o=4, c=3, p=3, q=3)
    twins.run(
        f'CREATE OR REPLACE TABLE line AS SELECT n AS "at", tap, n + tap - {padding} AS i '
        f"FROM range({7 + 2 * padding}) a(n), range(3) b(tap) WHERE i BETWEEN 0 AND 8 ORDER BY ALL; "
        "CREATE OR REPLACE TABLE plane AS "
        "SELECT a.at AS a, b.at AS b, a.tap AS p, b.tap AS q, a.i AS y, b.i AS x FROM line a, line b ORDER BY ALL"
    )
    where = "a.at, b.at" if join.startswith("JOIN line") else "a, b"
    steps = twins.check(f"SELECT o, {where}, SUM(image.v * taps.v) FROM image {join} GROUP BY ALL")["steps"]
    made = [step for step in steps if "shape" in step]
    assert [step["op"] for step in made][: 1 + padding] == ["map"] * padding + ["contract"]
    assert not padding or sorted(made[0]["shape"]) == [3, 11, 11]


def test_convolution_grouped_by_a_difference_makes_no_unrolled_copy(twins):
    twins.grid("image", c=3, y=9, x=9)
    twins.grid("taps", o=4, c=3, p=3, q=3)
    steps = twins.check(
        "SELECT o, y - p + 1 AS oy, x - q + 1 AS ox, SUM(image.v * taps.v) FROM image JOIN taps USING (c) "
        "WHERE oy BETWEEN 0 AND 8 AND ox BETWEEN 0 AND 8 GROUP BY ALL"
    )["steps"]
    pad, contract, *_ = (step for step in steps if "shape" in step)
    assert (sorted(pad["shape"]), contract["op"]) == ([3, 11, 11], "contract")


def test_pooling_reads_in_place(twins):
    twins.grid("image", c=3, y=8, x=8)
    steps = twins.check("SELECT c, y // 2, x // 2, MAX(v) FROM image GROUP BY ALL")["steps"]
    assert [step["op"] for step in steps if "shape" in step] == ["reduce"]


def test_distances_do_not_cancel(twins):
    twins.run("CREATE OR REPLACE TABLE far AS SELECT t, d, 1e9 + v / 1024 AS v FROM x")
    sql = "SELECT a.t, b.t, 1e6 * SUM(power(a.v - b.v, 2)) FROM far a JOIN far b USING (d) GROUP BY ALL"
    assert "contract" not in twins.kernels(sql, tolerance=1e-12)


@pytest.mark.parametrize("direction", ["ASC", "DESC"])
@pytest.mark.parametrize("ties", ["d", "d DESC", "'n' || (9 - d)"])
@pytest.mark.parametrize("where", ["true", "d <> t", "v > 1.5"])
def test_top_k_breaks_ties_as_the_query_says(twins, direction, ties, where):
    scores = f"(SELECT t, d, floor(v) AS s FROM x WHERE {where})"
    rank = f"row_number() OVER (PARTITION BY t ORDER BY s {direction}, {ties})"
    assert "top_k" in twins.kernels(f"FROM {scores} QUALIFY {rank} <= 3")
    assert "top_k" in twins.kernels(f"FROM (SELECT *, {rank} AS r FROM {scores}) WHERE r < 3")
    assert "top_k" in twins.kernels(f"FROM {scores} ORDER BY s {direction}, {ties}, t LIMIT 4 OFFSET 1", ordered=True)


def test_top_k_with_nulls_and_infinities(twins):
    scores = "(SELECT t, d, CASE WHEN d < t THEN NULL WHEN d = 7 THEN '-inf' ELSE v END AS s FROM x WHERE d > 0)"
    for order in ("s DESC", "s", "s DESC NULLS FIRST"):
        twins.check(f"FROM {scores} QUALIFY row_number() OVER (PARTITION BY t ORDER BY {order}, d) <= 3")


def test_top_k_of_a_score_that_is_never_there(twins):
    twins.check("SELECT t, SUM(v) FILTER (false) AS s FROM x GROUP BY t QUALIFY row_number() OVER (ORDER BY s, t) < 3")
