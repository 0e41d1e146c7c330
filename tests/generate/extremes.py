"""Formulas and aggregates over the values at which a type, or float64, runs out."""

import math
import random

import duckdb

import einquery
from einquery_server.engine.route.select import PLANNER_FAULT

INTEGERS = {"TINYINT": 8, "SMALLINT": 16, "INTEGER": 32, "BIGINT": 64, "HUGEINT": 128}
UNSIGNED = {f"U{name}": bits for name, bits in INTEGERS.items() if bits < 128}
DECIMALS = ["DECIMAL(4,1)", "DECIMAL(9,2)", "DECIMAL(18,0)", "DECIMAL(18,17)", "DECIMAL(20,0)", "DECIMAL(38,10)"]
FLOATS = ["FLOAT", "DOUBLE", "DOUBLE"]
TYPES = ["BOOLEAN", *INTEGERS, *UNSIGNED, *DECIMALS, *FLOATS]
WHOLE = [2**bits + step for bits in (7, 8, 15, 24, 31, 32, 53, 62, 63, 64) for step in (-1, 0, 1)]
FRACTIONS = ["0.5", "1.5", "2.5", "127.5", "0.49999999999999994", "0.1", "255.4", "2147483647.5", "999.9"]
ONLY_FLOATS = ["inf", "nan", "0.0", "1e-45", "5e-324", "3.4028235e38", "1e39", "1e-200", "1e200", "710", "746"]
UNARY = [
    *("-{}", "abs({})", "sign({})", "sqrt({})", "exp({})", "ln({})", "tanh({})", "floor({})", "ceil({})", "round({})"),
    *("trunc({})", "isnan({})", "isinf({})", "isfinite({})", "radians({})", "degrees({})", "power({}, 2)", "sin({})"),
    *("{} * 2", "{} + 1", "{} - 1", "{} / 3", "{} // 3", "{} % 3", "{} * 0", "{} * 0.5", "{} > 0", "NOT {}"),
    *("{} = 9007199254740993", "{} IN (1, 16777217)", "nullif({}, 1)", "power({}, 0.5)", "1 / {}"),
    *("asin({})", "acos({})", "atan({})", "tan({})", "cot({})", "log2({})", "log10({})", "log({})", "cbrt({})"),
    *("sinh({})", "cosh({})", "asinh({})", "acosh({})", "atanh({})", "even({})", "divide({}, 2)"),
    *("round({}, 1)", "round({}, 3)", "round({}, -2)", "trunc({}, 1)", "trunc({}, -1)", "gamma({})", "lgamma({})"),
]
BINARY = [f"{{}} {sign} {{}}" for sign in ("+", "-", "*", "*", "/", "//", "%", "=", "<", ">=", "IS DISTINCT FROM")]
BINARY += ["greatest({}, {})", "least({}, {})", "coalesce({}, {})", "power({}, {})", "if(k = 1, {}, {})"]
BINARY += ["atan2({}, {})", "log({}, {})", "fmod({}, {})"]
STATISTICS = ["median({})", "quantile_cont({}, 0.3)", "quantile_disc({}, 0.7)", "product({})", "arg_max({}, k)"]
STATISTICS += ["kurtosis_pop({})"]


def _pool(rng, kind):
    numbers = ["0", "1", "2", "3"] * 2
    if rng.random() < 0.7:
        numbers += rng.sample([str(n) for n in WHOLE[: rng.randrange(3, len(WHOLE) + 1)]], 3) * 2
        if kind in INTEGERS | UNSIGNED:
            numbers += [str(2 ** ((INTEGERS | UNSIGNED)[kind] - (kind in INTEGERS)) - 1)] * rng.randrange(3)
    if kind in FLOATS or kind in DECIMALS:
        numbers += rng.sample(FRACTIONS, 3) * 2
    if kind in FLOATS:
        numbers += rng.sample(ONLY_FLOATS, rng.randrange(4)) * 2
    return [rng.choice(["", "", "-"]) + number for number in numbers]


def table(rng):
    """A value that its type cannot hold is NULL."""
    kinds = rng.choices(TYPES, k=2)
    pools = [_pool(rng, kind) for kind in kinds]
    rows = ", ".join(f"({n // 2}, {n % 2}, '{rng.choice(pools[0])}', '{rng.choice(pools[1])}')" for n in range(6))
    columns = f"i, k, TRY_CAST(x AS {kinds[0]}) AS x, TRY_CAST(y AS {kinds[1]}) AS y"
    return f"CREATE OR REPLACE TABLE t AS SELECT {columns} FROM (VALUES {rows}) v(i, k, x, y)"


def formula(rng, names):
    first, second = (
        f"{rng.choice(['CAST'] * 4 + ['TRY_CAST'])}({name} AS {rng.choice(TYPES)})" if rng.random() < 0.3 else name
        for name in (rng.choice(names), rng.choice(names))
    )
    text = rng.choice([first, rng.choice(UNARY).format(first), rng.choice(BINARY).format(first, second)])
    return f"({text})::{rng.choice(TYPES)}" if rng.random() < 0.2 else f"({text})"


def query(rng):
    """No sum has more than two terms, so their order cannot matter."""
    value, name = formula(rng, ["x", "y"]), rng.choice(["sum", "sum", "min", "max", "avg", "count"])
    return rng.choice(
        [
            f"SELECT i, k, {value} FROM t ORDER BY i, k",
            f"SELECT i, {name}({value}) FROM t GROUP BY i ORDER BY i",
            f"SELECT i, k, {name}({value}) OVER (PARTITION BY i) FROM t ORDER BY i, k",
            f"SELECT i, k, {rng.choice([name, 'lag'])}({value}) OVER (PARTITION BY i ORDER BY k) FROM t ORDER BY i, k",
            f"SELECT i, k, {name}({value}) FROM t GROUP BY i, ROLLUP (k) ORDER BY i, k",
            f"SELECT i, count(*) FILTER ({value}::BOOLEAN) FROM t GROUP BY i ORDER BY i",
            f"SELECT i, {formula(rng, [f'{name}(x)', 'max(y)'])} FROM t GROUP BY i ORDER BY i",
            f"SELECT a.i, b.i, {name}(a.x * b.y) FROM t a JOIN t b USING (k) GROUP BY ALL ORDER BY 1, 2",
            f"SELECT i, {rng.choice(STATISTICS).format(value)} FROM t GROUP BY i ORDER BY i",
            f"SELECT i, k, {rng.choice(['rank', 'cume_dist'])}() OVER (ORDER BY {value}) FROM t ORDER BY i, k",
            f"SELECT count(*), sum(i) FROM t GROUP BY {formula(rng, ['x', 'y'])} ORDER BY ALL",
            f"SELECT i, k, {value} AS v FROM t ORDER BY v {rng.choice(['', 'DESC'])}, i, k LIMIT 3",
        ]
    )


def _agree(got, want):
    if not (isinstance(got, float) and isinstance(want, float)):
        return got == want
    return (got != got and want != want) or math.isclose(got, want, rel_tol=1e-6, abs_tol=1e-300)


def check(db, seed, queries=20):
    """How many were routed, and each whose answer is not DuckDB's."""
    rng, routed, wrong = random.Random(seed), 0, []
    with duckdb.connect(config={"threads": 1}) as oracle:
        oracle.execute(setup := table(rng))
        db.sql(setup)
        for sql in (query(rng) for _ in range(queries)):
            try:
                want = oracle.sql(sql).to_arrow_table()
            except (duckdb.Error, OSError):
                want = None
            try:
                result = db.sql(sql, route="always")
                got = result.to_arrow()
                routed += any(step["device"] != "duckdb" for step in result.stats["steps"])
                assert not any(PLANNER_FAULT in reason for reason in result.stats["declined"]), (setup, sql)
            except einquery.Error:
                got = None
            ours, theirs = (t and [x for column in t.columns for x in column.to_pylist()] for t in (got, want))
            alike = got and want and got.schema.types == want.schema.types and len(ours) == len(theirs)
            if not (all(map(_agree, ours, theirs)) if alike else got is want is None):
                wrong.append((setup, sql, ours, theirs))
    return routed, wrong
