"""Random queries with quantiles, moments, ranks, windows of every frame, and keys that are computed from values.

No answer depends on the order of tied rows: rows are counted or picked only where their order is total.
"""

from dataclasses import replace

from generate.queries import INEXACT, Query
from generate.tables import INTEGER_LABELS, Value

EDGES = ["UNBOUNDED PRECEDING", "3 PRECEDING", "1 PRECEDING", "CURRENT ROW", "0 FOLLOWING", "2 FOLLOWING"]
EDGES += ["UNBOUNDED FOLLOWING"]
FRACTIONS = ["0", "1", "0.5", "0.9", "0.25e0", "0.3e0", "0.333"]


class StatisticalQuery(Query):
    def block(self, depth):
        kinds = [self.framed] * 4 + [self.ranked, self.other_row, self.binned] * 2
        kinds += [self.picked, self.looked_up, self.first_of_each]
        return self.rng.choice([*kinds, *[self.aggregate] * 3, *[super().block] * 3])(depth)

    def rare_call(self, keys, values):
        rng, value = self.rng, self.expression(self.rng.choice(values), self.rng.choice([0, 0, 1]))
        if not value.exact or rng.random() < 0.2:
            return super().rare_call(keys, values)
        fraction, x = rng.choice(["", "", "-"]) + rng.choice(FRACTIONS), value.sql
        calls = [
            Value(f"median({x}) TAIL", value.bits + 1),
            Value(f"quantile_cont({x}, {fraction}) TAIL::DOUBLE", INEXACT),
            replace(value, sql=f"quantile_disc({x}, {fraction}) TAIL"),
            replace(value, sql=f"{rng.choice(['arg_min', 'max_by', 'arg_max_null'])}(-{x}, {x}) TAIL"),
            replace(
                value, sql=f"{rng.choice(['first', 'last', 'any_value'])}(-{x} ORDER BY {x}{self.direction()}) TAIL"
            ),
            Value(f"product({x}) TAIL", INEXACT),
        ]
        if value.bits <= 12:
            calls += [Value(f"{rng.choice(['skewness', 'kurtosis', 'kurtosis_pop'])}({x}) TAIL", INEXACT)]
        if keys:
            key, index = rng.choice(list(keys.values()))
            calls += [Value(f"(quantile_disc({key}, {fraction}) TAIL <= {index.label(1)})::INTEGER", 1, False)]
        return rng.choice(calls)

    def aggregate_call(self, keys, values, over=""):
        if self.rng.random() < 0.6:
            return super().aggregate_call(keys, values, over)
        call = self.rare_call(keys, values)
        only = f" FILTER (WHERE {self.predicate(keys, values)})" if self.rng.random() < 0.15 else ""
        return replace(call, sql=call.sql.replace(" TAIL", only + over))

    def lines(self, depth, total):
        """A source, its keys, and a window's PARTITION BY and ORDER BY. The order is `total`, or perhaps has ties."""
        rng = self.rng
        inner = self.source(depth) if not total and rng.random() < 0.4 else self.aggregate(depth)
        if not inner.keys or (total and not inner.unique):
            return None
        keys = {name: (name, index) for name, index in inner.keys.items()}
        names = rng.sample(list(keys), len(keys))
        cut = rng.choice([len(names) - 1, rng.randrange(len(names))])
        partition, order = names[:cut], names[cut:]
        exact = [value.sql for value in inner.values if value.exact]
        if rng.random() < 0.2:
            partition += [
                self.computed_key(order[0], keys)[0] if rng.random() < 0.5 or not exact else f"{exact[0]} > 0"
            ]
        if not total and rng.random() < 0.5:
            order = [self.computed_key(order[0], keys)[0]][: rng.randrange(1 - bool(exact), 2)]
        if exact and (not order or rng.random() < 0.35):
            order = [*exact[: rng.randint(1, 2)], *order]
        text = f"{'PARTITION BY ' * bool(partition)}{', '.join(partition)} ORDER BY "
        counted = len(order) == 1 and order[0] in keys and keys[order[0]][1].kind in INTEGER_LABELS
        source = f"({inner.sql})" if inner.sql.startswith("SELECT") else inner.sql
        source += f" WHERE {self.predicate(keys, [inner.values])}" * (rng.random() < 0.25)
        return replace(inner, sql=source), keys, text + ", ".join(name + self.direction() for name in order), counted

    def frame(self, units):
        rng = self.rng
        start, end = (EDGES[n] for n in sorted([rng.randrange(6), rng.randrange(1, 7)]))
        exclusion = rng.choice([""] * 9 + [f" EXCLUDE {what}" for what in ("CURRENT ROW", "GROUP", "TIES")])
        peers = rng.choice(["", "RANGE BETWEEN CURRENT ROW AND UNBOUNDED FOLLOWING"])
        return rng.choice([peers, *(f"{unit} BETWEEN {start} AND {end}{exclusion}" for unit in units)])

    def framed(self, depth):
        total = self.rng.random() < 0.5
        if not (found := self.lines(depth, total)):
            return self.aggregate(depth)
        inner, keys, window, counted = found
        frame = self.frame(["GROUPS", *["ROWS"] * 3 * total, *["RANGE"] * counted])
        call = self.aggregate_call(keys, [inner.values], f" OVER ({window} {frame})")
        return self.selected(keys, [call], f"FROM {inner.sql}", inner.unique)

    def ranked(self, depth):
        rng = self.rng
        name = rng.choice(
            ["rank()", "dense_rank()"] * 2 + ["row_number()", "percent_rank()", "cume_dist()", "ntile(3)"]
        )
        if not (found := self.lines(depth, name in ("row_number()", "ntile(3)"))):
            return self.aggregate(depth)
        inner, keys, window, _ = found
        rank = Value(f"{name} OVER ({window})", INEXACT if name in ("percent_rank()", "cume_dist()") else 8, False)
        bound = rng.choice(["", "", f" QUALIFY {rank.sql} {rng.choice(['= 1', '<= 2', '> 1'])}"])
        return self.selected(keys, [rank, inner.values[0]], f"FROM {inner.sql}{bound}", inner.unique)

    def first_of_each(self, depth):
        rng, inner = self.rng, self.aggregate(depth)
        if not (inner.unique and len(inner.keys) > 1 and inner.values[0].exact):
            return inner
        last, *others = rng.sample(list(inner.keys), len(inner.keys))
        order = f"{', '.join(others)}, v{self.direction()}, {last}{self.direction()}"
        rows = f"(SELECT DISTINCT ON ({', '.join(others)}) * FROM ({inner.sql}) ORDER BY {order})"
        return self.selected({n: (n, index) for n, index in inner.keys.items()}, inner.values[:1], f"FROM {rows}", True)

    def other_row(self, depth):
        rng = self.rng
        if not (found := self.lines(depth, True)):
            return self.aggregate(depth)
        inner, keys, window, counted = found
        value, (key, index) = inner.values[0], rng.choice(list(keys.values()))
        of_key, nulls = rng.random() < 0.2, rng.choice(["", " IGNORE NULLS"])
        shifts = [f"{rng.choice(['lag', 'lead'])}({{}}{rest}" for rest in ("", ", 2", ", -1", ", 0")]
        shifts += [f"lag({{}}, 2, {rng.choice(['1', value.sql])}"] * (not of_key)
        call = rng.choice(
            [rng.choice(shifts), "first_value({}", "last_value({}", f"nth_value({{}}, {rng.randint(1, 3)}"]
        )
        frame = "" if call in shifts else self.frame(["GROUPS", "ROWS", "ROWS", *["RANGE"] * counted])
        text = f"{call.format(key if of_key else value.sql)}{nulls}) OVER ({window} {frame})"
        result = Value(f"({text} < {index.label(2)})::INTEGER", 1, False) if of_key else replace(value, sql=text)
        return self.selected(keys, [result], f"FROM {inner.sql}", True)

    def bin_of(self, value):
        forms = ["floor({})", "floor({} / 2) * 2", "round({}::DOUBLE / 4, 1)", "ceil({} * 0.5e0)", "sign({})", "{} > 0"]
        forms += ["CASE WHEN {0} < 0 THEN 'low' WHEN {0} < 2 THEN 'mid' END", "floor(8 / {})", "least(floor({}), 1)"]
        return self.rng.choice([*forms, "{}", "floor({} / " + self.constant() + ")"]).format(value.sql)

    def binned(self, depth):
        rng = self.rng
        rest, keys, values = self.join(depth, rng.choice([1, 1, 2]))
        exact = [value for group in values for value in group if value.exact]
        if not exact:
            return self.aggregate(depth)
        groups = {name: self.computed_key(name, keys) for name in keys if rng.random() < 0.4}
        bins = [self.bin_of(rng.choice(exact)) for _ in range(rng.choice([1, 1, 1, 2]))]
        rest += f" GROUP BY {', '.join([*(text for text, _ in groups.values()), *bins])}"
        shown = Value(f"length({bins[0]})", 4, False) if "CASE" in bins[0] else Value(f"({bins[0]})::DOUBLE", INEXACT)
        return self.selected(groups, [self.aggregate_call(keys, values), shown], rest, False)

    def best_keys(self, depth):
        """A CTE in which one key is picked for each of the others, by a value that has no ties."""
        rng, inner = self.rng, self.aggregate(depth)
        if not (inner.unique and inner.keys and inner.values[0].exact):
            return inner, None
        picked, *others = rng.sample(list(inner.keys), len(inner.keys))
        rank = f"row_number() OVER ({'PARTITION BY ' * bool(others)}{', '.join(others)} ORDER BY v, {picked})"
        columns = [*others, f"{rng.choice(['arg_min', 'arg_max'])}({picked}, r) AS {picked}", "max(v) AS v"]
        name = self.name("c")
        self.ctes.append(
            f"{name} AS (SELECT {', '.join(columns)} FROM (SELECT *, {rank} AS r FROM ({inner.sql})) GROUP BY ALL)"
        )
        return inner, replace(inner, sql=name, values=inner.values[:1])

    def picked(self, depth):
        """Whatever reads the picked key next may group, join or filter by it."""
        inner, best = self.best_keys(depth)
        if best:
            self.tables = [*self.tables, *[best] * len(self.tables)]
        return self.rng.choice([self.aggregate, self.aggregate, self.pointwise])(0) if best else inner

    def looked_up(self, depth):
        rng = self.rng
        rest, keys, values = self.join(depth, 1)
        lines = [
            (t, name)
            for t in self.tables
            for name, i in t.keys.items()
            if i.kind in (*INTEGER_LABELS, "float", "decimal")
        ]
        if not (lines and values[0][0].exact):
            return self.aggregate(depth)
        (table, name), own = rng.choice(lines), self.selected(keys, values[0], rest, False)
        test = rng.choice(["floor(s.v)", "abs(s.v)", "round(s.v * 2) / 4", "s.v + 0"]) + f" = u.{name}"
        scope = {n: (f"s.{n}", index) for n, index in own.keys.items()}
        scope |= {self.name("x"): (f"u.{n}", index) for n, index in table.keys.items()}
        both = [[replace(r.values[0], sql=f"{alias}.v")] for alias, r in (("s", own), ("u", table))]
        source, groups = (
            f"FROM ({own.sql}) s JOIN {table.sql} u ON {test}",
            {n: k for n, k in scope.items() if rng.random() < 0.5},
        )
        if rng.random() < 0.3:
            return self.selected(scope, [self.product(both)], source, False)
        return self.selected(groups, [self.aggregate_call(scope, both)], f"{source} GROUP BY ALL", True)
