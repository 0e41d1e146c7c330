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
