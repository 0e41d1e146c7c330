"""Seeded random losses, whose gradients must agree with finite differences that plain DuckDB takes.

python -m generate.losses --cases 500
"""

import argparse
import contextlib
import math
import random

import duckdb

import einquery
from generate.sparse import compressing
from support.servers import start

STEP = 1e-6
EXTENTS = {"i": 5, "k": 6, "j": 4, "n": 7}
TABLES = {"w": "ik", "u": "kj", "b": "j", "x": "ni"}
UNARY = [
    *("tanh({})", "sin({})", "exp(cos({}))", "abs({})", "-{}", "greatest({}, 0.1)", "least({}, 0.3)", "atan({})"),
    *("ln(1 + power({}, 2))", "sqrt(2 + sin({}))", "1 / (1 + exp(-{}))", "coalesce({}, 0.5)", "power(tanh({}), 3)"),
    "CASE WHEN {0} > 0.2 THEN ln({0}) WHEN {0} < -0.2 THEN sqrt(-{0}) END",
    "{} * $scale",
]
BINARY = ["{} * {}", "{} + {}", "power({} - {}, 2)", "{} / (2 + cos({}))", "greatest({}, {} + 0.01)", "tanh({} * {})"]
AGGREGATES = ["SUM({})", "AVG({})", "MAX({})", "MIN({})", "var_pop({})", "SUM({0}) FILTER ({0} > -0.3)"]


def slope_along(oracle, query, table, direction, params=None):
    """The central difference of a query's one number, as each row's `v` moves by its `direction`."""
    ends = []
    for sign in (1, -1):
        oracle.execute(f"BEGIN; UPDATE {table} SET v = v + {sign * STEP!r}::DOUBLE * ({direction})")
        ends.append(sum(number or 0 for (number,) in oracle.execute(query, params).fetchall()))
        oracle.rollback()
    return (ends[0] - ends[1]) / (2 * STEP)


def check_gradient(db, oracle, ctes, table, params=None, ties=False, **options):
    """Compare `grad(loss, v)` with DuckDB along two directions. With `ties`, equal values move together."""
    result = db.sql(f"WITH {ctes} SELECT *, grad(loss, v) AS slope FROM {table}", params, **options)
    gradient = result.to_arrow()
    assert gradient["slope"].null_count == 0 and gradient.schema.field("slope").type == "double"
    assert len(gradient) == oracle.execute(f"SELECT count(*) FROM {table}").fetchall()[0][0]
    oracle.register("gradient", gradient)
    for seed in (1, 2):
        direction = f"sin(hash({seed}, {'v' if ties else ', '.join(gradient.column_names[:-1])}) % 9973)"
        ours, size = oracle.execute(f"SELECT SUM(slope * {direction}), SUM(abs(slope)) FROM gradient").fetchall()[0]
        theirs = slope_along(oracle, f"WITH {ctes} FROM loss", table, direction, params)
        assert math.isclose(ours, theirs, abs_tol=1e-6 * (1 + size)), f"{ours} by {table}; DuckDB has {theirs}"
    oracle.unregister("gradient")
    return result.stats


def table_sql(rng, name, ties):
    keys = ", ".join(TABLES[name])
    seed, ranges = rng.randrange(10**6), ", ".join(f"range({EXTENTS[key]}) r_{key}({key})" for key in TABLES[name])
    value = f"sin({seed} + hash({seed}, {keys}, copy) % {5 if ties else 99991})"
    if rng.random() < 0.3:
        value = f"CASE WHEN hash({seed}, 1, {keys}) % 6 > 0 THEN {value} END"
    tests = [f"copy = 0 OR hash({seed}, 2, {keys}) % 5 < {rng.choice([0, 0, 0, 1])}"]
    tests += [f"hash({seed}, 3, {keys}) % 5 > 0 OR {TABLES[name][0]} = 1"] * (rng.random() < 0.4)
    order = rng.choice([keys, keys, ", ".join(reversed(TABLES[name])), f"hash({keys})"])
    return (
        f"CREATE OR REPLACE TABLE {name} AS SELECT {keys}, {value} AS v FROM {ranges}, range(2) r(copy) "
        f"WHERE ({') AND ('.join(tests)}) ORDER BY {order}"
    )


class Loss:
    """A chain of CTEs, each with some keys and a value `v`."""

    def __init__(self, rng):
        self.rng, self.relations, self.ctes = rng, dict(TABLES), []
        self.last = rng.choice("wu")
        steps = [self.mapped, self.joined, self.joined, self.joined, self.grouped, self.windowed, self.filtered]
        for _ in range(rng.randint(1, 4)):
            keys, sql = rng.choice([*steps, self.looked_up, self.convolved])(self.relations[self.last])
            self.last = f"t{len(self.ctes)}"
            self.relations[self.last] = keys
            self.ctes.append(f"{self.last} AS ({sql})")
        penalty = f" + 0.1 * (SELECT AVG(v * v) FROM {rng.choice('wub')})" * (rng.random() < 0.3)
        total = rng.choice(AGGREGATES).format(self.unary("v"))
        self.sql = ",\n".join([*self.ctes, f"loss AS (SELECT {total}{penalty} AS l FROM {self.last})"])

    def unary(self, value):
        return self.rng.choice(UNARY).format(f"({value})")

    def some(self, keys):
        return "".join(self.rng.sample(keys, self.rng.randint(1, min(len(keys), 2))))

    def select(self, keys, value, rest=""):
        return keys, f"SELECT {', '.join(keys)}, {value} AS v FROM {self.last} a {rest}"

    def mapped(self, keys):
        return self.select(keys, self.unary("v"))

    def joined(self, keys):
        other, its = self.rng.choice([(name, its) for name, its in self.relations.items() if set(its) & set(keys)])
        join = f"JOIN {other} c USING ({', '.join(key for key in keys if key in its)})"
        value, every = self.rng.choice(BINARY[:1] * 3 + BINARY).format("a.v", "c.v"), sorted({*keys, *its})
        if len(every) <= 2 and self.rng.random() < 0.5:
            return self.select("".join(every), value, join)
        total = self.rng.choice(AGGREGATES[:1] * 3 + AGGREGATES).format(value)
        return self.select(self.some(every), total, f"{join} GROUP BY ALL")

    def looked_up(self, keys):
        other, key = self.rng.choice([*TABLES, self.last]), self.rng.choice(keys)
        wanted = self.rng.choice([f"a.{key} + 2", f"a.{key} // 2", f"5 - a.{key}", f"a.{key} * a.{key} % 3"])
        side = f"(SELECT {self.relations[other][0]} AS place, AVG(v) AS y FROM {other} GROUP BY ALL)"
        return self.select(keys, "v * coalesce(y, 2)", f"LEFT JOIN {side} ON place = {wanted}")

    def convolved(self, keys):
        tap = f"{self.rng.choice([1, 2])} * place + c.j - {self.rng.choice([0, 1])}"
        kept = "".join(f"a.{key}, " for key in keys[1:])
        rows = f"{self.last} a, b c, range(4) r(place) WHERE a.{keys[0]} = {tap}"
        return keys, f"SELECT place AS {keys[0]}, {kept}SUM(a.v * c.v) AS v FROM {rows} GROUP BY ALL"

    def grouped(self, keys):
        total = self.rng.choice(AGGREGATES).format("v")
        outputs = ", ".join([f"{keys[0]} {self.rng.choice(['// 2', '% 3', '+ 0'])} AS {keys[0]}", *keys[1:]])
        return keys, f"SELECT {outputs}, {total} AS v FROM {self.last} GROUP BY ALL"

    def windowed(self, keys):
        over = f"OVER (PARTITION BY {self.rng.choice(keys)})"
        value = self.rng.choice(
            [
                f"exp(v) / SUM(exp(v)) {over}",
                f"v - MAX(v) {over}",
                f"v * MIN(v) {over}",
                f"(v - AVG(v) {over}) / sqrt(var_pop(v) {over} + 0.1)",
                f"v + SUM(v) OVER (ORDER BY {keys[0]} RANGE BETWEEN 1 PRECEDING AND 1 FOLLOWING)",
            ]
        )
        return self.select(keys, value)

    def filtered(self, keys):
        tests = ["{0} > 0", "{0} <> 2", "{0} < $count", "{0} IN (0, 1, 3)", "v > -0.55", "{0} <= {1} + 1"]
        return self.select(keys, "v", f"WHERE {self.rng.choice(tests).format(keys[0], keys[-1])}")


def check_case(db, oracle, seed):
    """Returns why `grad` refused the loss, if it did. With an odd seed, tables that have gaps are sparse."""
    rng = random.Random(seed)
    with compressing(rng) if seed % 2 else contextlib.nullcontext():
        return _check_case(db, oracle, seed, rng)


def _check_case(db, oracle, seed, rng):
    ties, loss = rng.random() < 0.25, Loss(rng)
    script = ";\n".join(table_sql(rng, name, ties) for name in TABLES)
    oracle.execute(script)
    db.sql(script, route="never")
    for table in (name for name in "wub" if f" {name} " in loss.sql or f" {name})" in loss.sql):
        given = {"scale": rng.uniform(-1, 1), "count": rng.randint(1, 4)}
        params = {name: value for name, value in given.items() if f"${name}" in loss.sql} or None
        try:
            check_gradient(db, oracle, loss.sql, table, params, ties, route=rng.choice(["auto", "always", "never"]))
        except einquery.Error as error:
            assert error.code == "invalid_gradient" and "failed while" not in error.message, (seed, error, loss.sql)
            return error.message
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}\n{script};\nWITH {loss.sql}\n{params}") from None
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=100)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with start(device=args.device) as server, einquery.connect(server.flight_url, progress=False) as db:
        oracle, wrong = duckdb.connect(config={"threads": 1}), 0
        for seed in range(args.first, args.first + args.cases):
            try:
                if refusal := check_case(db, oracle, seed):
                    print(f"seed {seed} was refused: {refusal}")
            except AssertionError as error:
                wrong += 1
                print(error)
    print(f"{wrong} of {args.cases} were wrong")
    raise SystemExit(bool(wrong))


if __name__ == "__main__":
    main()
