"""`grad(loss, v)`, against finite differences of the same loss in plain DuckDB."""

import duckdb
import numpy as np
import pytest

import einquery
from einquery_server.frontend.sql.rules import join_entries
from generate.losses import check_case, check_gradient

PRODUCT = "z AS (SELECT n, j, SUM(x.v * w.v) AS v FROM x JOIN w USING (k) GROUP BY ALL)"
SQUARES = "loss AS (SELECT SUM(v * v) AS l FROM w)"
FUNCTIONS = """sqrt(P) cbrt(P) exp(v) ln(P) log2(P) log10(P) log(P,P+2) sin(v) cos(v) tan(v) cot(P) asin(v/2) acos(v/2)
    atan(v) atan2(v,P) sinh(v) cosh(v) tanh(v) asinh(v) acosh(P) atanh(v/2) abs(v) pow(P,v) pow(v,3) 2^v v/P (7*v)%P
    fmod(7*v,P) radians(v) degrees(v) v*floor(3*v) v*round(3*v) v*sign(v) greatest(v,-v/2,0.1) least(v,P/4) nullif(v,3)
    coalesce(nullif(k%2,0)*v,P) if(v>0,v*v,-v) v*(v>0)::INTEGER"""
LOSSES = {
    "a product": f"{PRODUCT}, loss AS (SELECT AVG(power(tanh(v) - j / 5, 2)) FROM z)",
    "a table read twice": "loss AS (SELECT SUM(a.v * tanh(b.v)) FROM w a JOIN w b ON a.j = b.k)",
    "a diagonal": "loss AS (SELECT SUM(exp(v)) FROM w WHERE k = j)",
    "one cell": "loss AS (SELECT SUM(a.v * b.v) FROM w a, w b WHERE b.k = 2 AND b.j = 1)",
    "a penalty": f"{PRODUCT}, loss AS (SELECT (SELECT MAX(v) FROM z) + 0.01 * (SELECT SUM(abs(v)) FROM w))",
    "a row count": "loss AS (SELECT SUM(v * v) / (SELECT count(*) FROM x) FROM w)",
    "a softmax": f"""{PRODUCT}, e AS (SELECT n, j, exp(v - MAX(v) OVER (PARTITION BY n)) AS e FROM z),
        p AS (SELECT n, j, e / SUM(e) OVER (PARTITION BY n) AS p FROM e),
        loss AS (SELECT -AVG(ln(p)) FROM p WHERE j = n % 5)""",
    "a layer norm": f"""{PRODUCT}, y AS (SELECT j, (v - AVG(v) OVER r) / sqrt(var_pop(v) OVER r + 1e-5) AS v FROM z
        WINDOW r AS (PARTITION BY n)), loss AS (SELECT SUM(sin(v + j)) FROM y)""",
    "attention": """s AS (SELECT q.k AS i, u.k AS t, SUM(q.v * u.v) / 2 AS s FROM w q JOIN w u USING (j)
        WHERE u.k <= q.k GROUP BY ALL), e AS (SELECT i, t, exp(s - MAX(s) OVER (PARTITION BY i)) AS e FROM s),
        o AS (SELECT i, j, SUM(e * v) / SUM(e) AS v FROM e JOIN w ON k = t GROUP BY ALL),
        loss AS (SELECT SUM(sin(v + i)) FROM o)""",
    "a convolution's image": """y AS (SELECT a, b, SUM(w.v * x.v) AS v FROM range(4) r(a), range(5) s(b), x, w
        WHERE x.n < 3 AND x.k < 3 AND w.k = 2 * a + x.n - 1 AND w.j = b + x.k - 1 GROUP BY ALL),
        loss AS (SELECT SUM(v * v) FROM y)""",
    "a convolution's taps": """y AS (SELECT a, b, SUM(w.v * x.v) AS v FROM range(9) r(a), range(4) s(b), x, w
        WHERE x.n = a + w.k - 2 AND x.k = b + w.j GROUP BY ALL), loss AS (SELECT SUM(v * v) FROM y)""",
    "pooling": "y AS (SELECT k // 2, j // 2, MAX(v) AS v FROM w GROUP BY ALL), loss AS (SELECT SUM(v * v) FROM y)",
    "a lookup that mostly finds one row": """loss AS (SELECT SUM(sin(v + t))
        FROM range(400) r(t) JOIN w ON k = CASE WHEN t < 8 THEN t ELSE 3 END)""",
    "a top-k": """y AS (SELECT v FROM w QUALIFY row_number() OVER (PARTITION BY j ORDER BY v DESC, k) <= 3),
        loss AS (SELECT SUM(exp(v)) FROM y)""",
    "arg_max": "y AS (SELECT arg_max(v, sin(9 * v)) AS v FROM w GROUP BY j), loss AS (SELECT SUM(v * v) FROM y)",
    "lag": """y AS (SELECT v - lag(v) OVER (PARTITION BY j ORDER BY k) AS d FROM w),
        loss AS (SELECT SUM(d * d) FROM y)""",
    "ranks as weights": """y AS (SELECT v * rank() OVER (PARTITION BY j ORDER BY v) AS v FROM w),
        loss AS (SELECT SUM(v) FROM y)""",
    "a left join to itself": "loss AS (SELECT SUM(a.v * b.v) FROM w a LEFT JOIN w b ON a.k = b.k + 1 AND a.j = b.j)",
    "k-means": """d AS (SELECT n, j, SUM(power(x.v - w.v, 2)) AS d FROM x JOIN w USING (k) GROUP BY ALL),
        c AS (SELECT n, arg_min(j, d) AS j FROM d GROUP BY n),
        loss AS (SELECT SUM(power(x.v - w.v, 2)) FROM x JOIN c USING (n) JOIN w USING (k, j))""",
    "a running sum": """y AS (SELECT SUM(v) OVER (PARTITION BY j ORDER BY k) AS v FROM w),
        loss AS (SELECT SUM(sin(v)) FROM y)""",
    "a correlation": "loss AS (SELECT corr(x.v, w.v) + stddev(w.v) FROM x JOIN w USING (k) WHERE n = j)",
    "distances": """d AS (SELECT n, j, sqrt(SUM(power(x.v - w.v, 2))) AS d FROM x JOIN w USING (k) GROUP BY ALL),
        m AS (SELECT MIN(d) AS d FROM d GROUP BY n), loss AS (SELECT AVG(d) FROM m)""",
    "rows that have no slope and are left out": """y AS (SELECT k, SUM(sqrt(CASE WHEN k < 4 THEN 0 * v ELSE v * v END))
        AS v FROM w GROUP BY k), loss AS (SELECT SUM(v) FILTER (v > 0) FROM y)""",
    "an input that DuckDB computes": """m AS (SELECT k, length(string_agg(n::VARCHAR)) AS m FROM x GROUP BY k),
        loss AS (SELECT SUM(m * v * v) FROM w JOIN m USING (k))""",
    "another table alone": "loss AS (SELECT SUM(v) FROM x)",
}
SPARSE = {
    "a graph convolution": """z AS (SELECT dst, j, SUM(edge.v * node.v * w.v) AS v
        FROM edge JOIN node ON id = src JOIN w USING (k) GROUP BY ALL), loss AS (SELECT SUM(sin(v)) FROM z)""",
    "observed cells": """z AS (SELECT src, dst, ANY_VALUE(edge.v) - SUM(a.v * b.v) AS v FROM edge
        JOIN node a ON a.id = src JOIN node b ON b.id = dst AND b.k = a.k GROUP BY ALL),
        loss AS (SELECT SUM(v * v) FROM z)""",
    "a softmax over neighbours": """e AS (SELECT src, dst, exp(v - MAX(v) OVER (PARTITION BY dst)) AS e FROM edge),
        p AS (SELECT src, dst, e / SUM(e) OVER (PARTITION BY dst) AS p FROM e),
        z AS (SELECT dst, k, SUM(p * v) AS v FROM p JOIN node ON id = src GROUP BY ALL),
        loss AS (SELECT SUM(sin(v)) FROM z)""",
    "a sparse product": """z AS (SELECT a.src, b.dst, SUM(a.v * b.v) AS v FROM edge a JOIN edge b ON a.dst = b.src
        GROUP BY ALL), loss AS (SELECT SUM(sin(v)) FROM z)""",
    "two hops at least cost": """z AS (SELECT a.src, MIN(a.v + b.v) AS v FROM edge a JOIN edge b ON a.dst = b.src
        GROUP BY ALL), loss AS (SELECT SUM(sin(v)) FROM z)""",
    "triangles": """loss AS (SELECT SUM(a.v * b.v * c.v) FROM edge a JOIN edge b ON a.dst = b.src
        JOIN edge c ON c.src = a.src AND c.dst = b.dst)""",
    "the best neighbours": """y AS (SELECT v FROM edge
        QUALIFY row_number() OVER (PARTITION BY src ORDER BY v DESC, dst) <= 2), loss AS (SELECT SUM(exp(v)) FROM y)""",
}
REFUSED = {
    "loss AS (SELECT median(v) FROM w)": "median|quantile",
    "loss AS (SELECT SUM(gamma(v + 3)) FROM w)": "gamma",
    "loss AS (SELECT SUM(v::VARCHAR::DOUBLE) FROM w)": "VARCHAR",
    "y AS (SELECT DISTINCT v FROM w), loss AS (SELECT SUM(v) FROM y)": "DISTINCT",
    "y AS (SELECT v FROM w UNION ALL SELECT v FROM x), loss AS (SELECT SUM(v) FROM y)": "UNION",
    "y AS (SELECT v FROM w GROUP BY v), loss AS (SELECT SUM(v) FROM y)": "as a key",
    "loss AS (SELECT SUM(v * random()) FROM w)": "random",
    "loss AS (SELECT SUM(list_sum(list_transform([v], lambda a: a * a))) FROM w)": "lambda",
    "loss AS (SELECT SUM(v) FROM einsum('nk,kj->nj', x, w))": "einsum",
    "RECURSIVE y AS (SELECT 0 AS t, k, j, v FROM w UNION ALL SELECT t + 1, k, j, v * v FROM y WHERE t < 2), "
    "loss AS (SELECT SUM(v) FROM y WHERE t = 2)": "recursive|loop",
    "inner_loss AS (SELECT SUM(v * v) FROM w), loss AS (SELECT SUM(grad(inner_loss, v)) FROM w)": "gradient of a loss",
    "loss AS (SELECT SUM(v) FROM w GROUP BY k)": "one row",
    "loss AS (SELECT SUM(v), count(*) FROM w)": "one column",
    f"{SQUARES}, w AS (SELECT 2 * v AS v FROM w)": "does not read",
}


@pytest.fixture
def tables(twins):
    for name, (a, m), (b, n) in [("x", ("n", 12), ("k", 8)), ("w", ("k", 8), ("j", 5))]:
        cells = f"sin(hash('{name}', {a}, {b}) % 99991) AS v FROM range({m}) r({a}), range({n}) s({b})"
        twins.run(f"CREATE OR REPLACE TABLE {name} AS SELECT {a}, {b}, {cells} ORDER BY ALL")
    return twins


@pytest.mark.parametrize("name", LOSSES)
def test_it_agrees_with_finite_differences(tables, name):
    check_gradient(tables.db, tables.oracle, LOSSES[name], "w")


@pytest.mark.parametrize("name", SPARSE)
def test_sparse_tables(tables, monkeypatch, name):
    monkeypatch.setattr(join_entries, "FEW_PAIRS", 0)  # so that products are planned as large ones are
    src, dst = (f"floor(1500 * pow(hash({seed}, t) % 9973 / 9973, 3))::INTEGER" for seed in (1, 2))
    pairs = f"SELECT DISTINCT {src} AS src, {dst} AS dst FROM range(3000) r(t)"
    tables.run(f"CREATE OR REPLACE TABLE edge AS SELECT *, sin(src + dst / 1e4) AS v FROM ({pairs}) ORDER BY ALL")
    tables.grid("node", id=1500, k=8)
    for table in ("edge", "node") if "node" in SPARSE[name] else ["edge"]:
        stats = check_gradient(tables.db, tables.oracle, SPARSE[name], table)
        assert max(np.prod(step.get("shape", 0)) for step in stats["steps"]) < 1500**2 / 4


def test_each_function_has_its_slope_in_both_forms(tables):
    for expression in FUNCTIONS.replace("P", "(2+v*v/3)").split():
        ctes = f"loss AS (SELECT SUM({expression}) FROM w)"
        check_gradient(tables.db, tables.oracle, ctes, "w")
        both = tables.db.sql(f"WITH {ctes} SELECT grad(loss, v) AS a, grad({expression}, v) AS b FROM w").to_arrow()
        np.testing.assert_allclose(both["a"], both["b"], rtol=1e-10, atol=1e-12, err_msg=expression)


def test_random_losses(device_db):
    oracle = duckdb.connect(config={"threads": 1})
    refusals = [refusal for seed in range(24) if (refusal := check_case(device_db, oracle, seed))]
    assert len(refusals) < 4, refusals


@pytest.mark.parametrize("ctes", REFUSED, ids=list(REFUSED.values()))
def test_what_has_no_derivative_is_named(tables, ctes):
    with pytest.raises(einquery.Error, match=REFUSED[ctes]) as raised:
        tables.db.sql(f"WITH {ctes} SELECT grad(loss, v) FROM w")
    assert raised.value.code == "invalid_gradient"


@pytest.mark.parametrize("loss", ["loss.l", "l", "2 * l", "(SELECT l FROM loss)", "(FROM loss)"])
def test_a_loss_that_is_named_by_its_column_is_not_taken_for_a_constant(tables, loss):
    with pytest.raises(einquery.Error, match=r"as in grad\(loss, v\)"):
        tables.db.sql(f"WITH loss AS (SELECT SUM(v * v) AS l FROM w) SELECT grad({loss}, v) FROM w, loss")


def test_ties_share_and_nulls_get_nothing(twins):
    twins.run("CREATE OR REPLACE TABLE t AS FROM (VALUES (1, 2e0), (2, 2), (3, NULL), (4, 2), (5, 0)) t(i, v)")
    for loss, slopes in [("MAX(v)", [1 / 3, 1 / 3, 0, 1 / 3, 0]), ("SUM(greatest(v, 0))", [1, 1, 0, 1, 0.5])]:
        result = twins.db.sql(f"WITH loss AS (SELECT {loss} FROM t) SELECT grad(loss, v) FROM t ORDER BY i")
        assert result.to_arrow().to_pydict() == {"grad": slopes}


@pytest.mark.parametrize("loss", ["covar_pop(v, k)", "regr_slope(v, k)", "SUM(round(v) + round(v, 1) + pow(v, 2))"])
def test_a_start_from_zeros(tables, loss):
    tables.run("UPDATE w SET v = 0")
    check_gradient(tables.db, tables.oracle, f"loss AS (SELECT {loss} FROM w)", "w")


@pytest.mark.parametrize("kind", ["FLOAT", "DECIMAL(9, 3)", "INTEGER"])
def test_any_type_of_number(twins, kind):
    twins.grid("t", kind, i=6, k=5)
    sql = "WITH loss AS (SELECT SUM(v * v) FROM t) SELECT i, k, grad(loss, v) AS g FROM t"
    twins.check(sql, same_as="SELECT i, k, 2 * v::DOUBLE AS g FROM t")


def test_a_copy_of_a_table_is_another_table(tables):
    tables.db.sql("CREATE OR REPLACE TABLE frozen AS SELECT k, j, SUM(v) AS v FROM w GROUP BY ALL", route="always")
    loss = "loss AS (SELECT SUM(w.v * frozen.v) FROM w JOIN frozen USING (k, j))"
    tables.check(f"WITH {loss} SELECT k, j, grad(loss, v) AS v FROM w", same_as="FROM w")


@pytest.mark.parametrize("route", ["auto", "always", "never"])
@pytest.mark.parametrize(
    "select",
    [
        "SELECT *, printf('%.3f', {g}) AS text FROM w WHERE {g} > 0 ORDER BY k, j",
        "SELECT k, SUM(v * v) AS a, sqrt(SUM({g} * {g})) AS b FROM w GROUP BY k ORDER BY k",
        "SELECT k, j, {g} / MAX({g}) OVER (PARTITION BY k) AS g, l FROM w, loss ORDER BY k, j",
        "SELECT t, j, {g} AS g FROM range(10) r(t) LEFT JOIN w ON k = t ORDER BY t, j",
        "SELECT t, j, {g} AS g FROM w JOIN range(3) r(t) ON k > t AND j = t ORDER BY ALL",
        "SELECT k, j, {g} / (FROM loss) AS g, k::VARCHAR || (FROM loss)::INTEGER AS text FROM w ORDER BY k, j",
        "SELECT k FROM w ORDER BY {g} LIMIT 3",
    ],
)
def test_a_gradient_is_an_ordinary_column(tables, select, route):
    ours, theirs = (f"WITH {SQUARES} {select.format(g=g)}" for g in ("grad(loss, v)", "(2 * v)"))
    tables.check(ours, same_as=theirs, ordered=True, route=route)


def test_the_column_may_be_of_a_cte_or_a_view(tables):
    plain = f"WITH {PRODUCT} SELECT n, j, cos(v) AS g FROM z"
    select = "loss AS (SELECT SUM(sin(v)) FROM z) SELECT n, j, grad(loss, v) AS g FROM z"
    tables.check(f"WITH {PRODUCT}, {select}", same_as=plain)
    tables.run(f"CREATE OR REPLACE VIEW {PRODUCT}")
    tables.check(f"WITH {select}", same_as=plain)
    listed = "WITH p(i, v) AS (VALUES (0, 1.5), (1, -2.0)), loss AS (SELECT SUM(v * v) FROM p) SELECT {} AS g FROM p"
    tables.check(listed.format("grad(loss, v)"), same_as=listed.format("2 * v::DOUBLE"))


def test_gradients_of_one_loss_share_a_backward_pass(tables):
    ctes = f"""WITH {PRODUCT}, y AS (SELECT n, k, SUM(tanh(z.v) * u.v) AS v FROM z JOIN u USING (j) GROUP BY ALL),
        loss AS (SELECT SUM(v * v) FROM y)"""
    tables.grid("u", j=5, k=8)
    result = tables.db.sql(f"{ctes} SELECT grad(loss, v) FROM w UNION ALL SELECT grad(loss, v) FROM x")
    assert [step["op"] for step in result.stats["steps"]].count("contract") == 2 + 1 + 2


@pytest.mark.parametrize("route", ["auto", "always", "never"])
def test_an_update_is_planned_once(tables, route):
    ctes = f"WITH {PRODUCT}, loss AS (SELECT SUM(v * v) FROM z WHERE n < $count)"
    update = f"CREATE OR REPLACE TABLE w AS {ctes} SELECT k, j, v - $rate * {{}} AS v FROM w ORDER BY k, j"
    by_hand = "(SELECT SUM(2 * z.v * x.v) FROM z JOIN x USING (n) WHERE n < $count AND x.k = w.k AND z.j = w.j)"
    for step in range(4):
        params = {"count": 5 + step, "rate": 0.01 * (step + 1)}
        assert tables.db.sql(update.format("grad(loss, v)"), params, route=route).stats["planned"] == (step == 0)
        tables.oracle.execute(update.format(by_hand), params)
    tables.check("FROM w")


def test_a_batch_that_parameters_choose_is_all_that_is_computed(tables):
    tables.grid("long", n=20_000, k=8)
    ctes = """z AS (SELECT n, j, SUM(x.v * w.v) AS v FROM long x JOIN w USING (k) WHERE n BETWEEN $1 AND $1 + 31
        GROUP BY ALL), loss AS (SELECT AVG(tanh(v)) FROM z)"""
    check_gradient(tables.db, tables.oracle, ctes, "long", [300])
    assert check_gradient(tables.db, tables.oracle, ctes, "w", [64])["planned"]
    assert not check_gradient(tables.db, tables.oracle, ctes, "w", [19_990])["planned"]
    one_row = f"WITH {SQUARES.replace(' w', ' long')} SELECT k, {{}} AS g FROM long WHERE n = $1"
    tables.check(one_row.format("grad(loss, v)"), same_as=one_row.format("2 * v"), params=[77])


def test_two_steps_in_one_statement(tables):
    steps = f"""WITH {SQUARES}, next AS (SELECT k, j, v - 0.1 * grad(loss, v) AS v FROM w),
        again AS (SELECT SUM(v * v) FROM next) SELECT k, j, v - 0.1 * grad(again, v) AS v FROM next"""
    tables.check(steps, same_as="SELECT k, j, 0.64 * v AS v FROM w")


def test_an_update_says_where_it_works(tables):
    with pytest.raises(einquery.Error, match="CREATE TABLE AS"):
        tables.db.sql(f"WITH {SQUARES} UPDATE w SET v = v - grad(loss, v)")


def test_in_a_transaction_and_explained(tables):
    sql = f"WITH {SQUARES} SELECT SUM(grad(loss, v)) AS g FROM w"
    assert tables.db.sql(f"BEGIN; UPDATE w SET v = 1; {sql}; ROLLBACK").to_arrow().to_pydict() == {"g": [80]}
    assert tables.db.explain(sql)["columns"] == [{"name": "g", "type": "DOUBLE"}]
