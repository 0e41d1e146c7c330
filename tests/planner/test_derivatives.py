"""`grad(expression, column)`, against the derivative written out in plain DuckDB."""

import pytest

import einquery

QUERIES = [
    "SELECT i, k, {} AS g FROM t",
    "SELECT i, SUM({}) AS g FROM t GROUP BY i",
    "SELECT i, k FROM t WHERE {} > 1",
    "SELECT i, k, {} AS g FROM t WHERE false",
    "SELECT string_agg(round({}, 3)::VARCHAR, ' ' ORDER BY i, k) AS g FROM t",
    "SELECT n, (SELECT MAX({}) FROM t WHERE i < n) AS g FROM range(4) r(n)",
    "SELECT list_transform([1.5, NULL], lambda v: {}) AS g",
    "WITH RECURSIVE newton(t, v) AS (SELECT 0, 3e0 UNION ALL SELECT t + 1, v - (v * v * v - 2) / {} FROM newton "
    "WHERE t < 9) FROM newton",
]
REFUSED = {
    "grad(gamma(v), v)": "gamma",
    "grad(SUM(v), v)": "sum",
    "grad(SUM(v) OVER (), v)": "window sum",
    "grad((SELECT v * v), v)": "subquery",
    "grad(v::DECIMAL(9, 2), v)": "DECIMAL",
    "grad(v * random(), v)": "random",
    "grad(v.tanh(), v)": "tanh",
    "v * v AS square, grad(2 * square, v)": "square",
    "grad(t.v * v, v)": "t.v",
    "grad(v * v, missing)": "missing",
    "grad(v * v, 2 * v)": "write grad",
    "grad(v)": "write grad",
}


@pytest.fixture(scope="module", autouse=True)
def _table(twins):
    twins.grid("t", i=6, k=5)
    twins.run("UPDATE t SET v = NULL WHERE i = k")


@pytest.mark.parametrize("route", ["auto", "always", "never"])
@pytest.mark.parametrize("query", QUERIES)
def test_it_stands_wherever_an_expression_can(twins, query, route):
    twins.check(query.format("grad(v * v * v - 2, v)"), same_as=query.format("(3e0 * v * v)"), route=route)


@pytest.mark.parametrize(
    ("call", "slope"),
    [
        ("grad(grad(sin(v) * i, v), v)", "-sin(v) * i"),
        ("grad(i * i * v, i)", "2 * i * v"),
        ("grad(i + v, k)", "0 * v"),
        ("grad(t.v * (SELECT MAX(i) FROM t), t.v)", "5 + 0 * v"),
        ("grad(CASE WHEN v > 0 THEN ln(v) ELSE i END, v)", "CASE WHEN v > 0 THEN 1 / v ELSE 0 END"),
    ],
)
def test_other_columns_are_held_fixed(twins, call, slope):
    twins.check(f"SELECT i, k, {call} FROM t", same_as=f"SELECT i, k, {slope} AS grad FROM t")


def test_new_parameters_plan_nothing(twins):
    for number, scale in enumerate([0.5, -2.0, 3.0]):
        plain = "SELECT i, k, $1 * cos($1 * v) AS g FROM t"
        stats = twins.check("SELECT i, k, grad(sin(? * v), v) AS g FROM t", [scale], same_as=plain, route="auto")
        assert stats["planned"] == (number == 0)


@pytest.mark.parametrize("call", REFUSED)
def test_what_has_no_derivative_is_named(twins, call):
    with pytest.raises(einquery.Error, match=REFUSED[call]) as raised:
        twins.db.sql(f"SELECT {call} FROM t")
    assert raised.value.code == "invalid_gradient"


def test_macros_are_followed_and_one_named_grad_wins(twins):
    def value(sql):
        return session.sql(f"SELECT {sql} FROM (SELECT 3e0 AS v)").to_arrow()[0][0].as_py()

    with twins.db.session() as session:
        session.sql("CREATE TEMP MACRO cube(a) AS a * a * a; CREATE TEMP MACRO sin(a) AS 2 * a")
        assert (value("grad(cube(v) + sin(v), v)"), value("grad(v * v, v)")) == (29, 6)
        session.sql("CREATE TEMP MACRO grad(a, b) AS a + b")
        assert value("grad(v * v, v)") == 12


@pytest.mark.parametrize("route", ["auto", "always", "never"])
def test_anything_else_may_be_named_grad(twins, route):
    twins.check("WITH grad(grad) AS (SELECT v FROM t) SELECT mode(grad * 0) FROM grad", route=route)
    with pytest.raises(einquery.Error) as raised:
        twins.db.sql("WITH grad(a) AS (SELECT 1) SELECT missing FROM grad", route=route)
    assert raised.value.code != "invalid_gradient"
