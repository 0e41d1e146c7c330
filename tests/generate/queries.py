"""Random queries, built by nesting the operations that array SQL is made of, in its many spellings."""

import math
from dataclasses import replace

from generate.slots import NUMBERS, Slots, moment
from generate.tables import INTEGER_LABELS, Index, Relation, Value

INEXACT = math.inf
PAIRED = ["corr", "covar_pop", "covar_samp"]
PAIRED += [f"regr_{name}" for name in ("slope", "intercept", "r2", "count", "avgx", "avgy", "sxx", "syy", "sxy")]


class Query:
    def __init__(self, rng, tables, depth=None):
        self.rng, self.tables = rng, tables
        self.ctes, self.count, self.slots = [], 0, Slots(rng)
        self.ordered = False
        self.top = self.block(rng.choice([0, 0, 0, 1, 1, 2]) if depth is None else depth)

    def text(self, tail=""):
        return (f"WITH {', '.join(self.ctes)} " if self.ctes else "") + self.top.sql + tail

    def finished(self):
        """The text, perhaps with an ending. Where it is ordered, the order is total."""
        rng, top = self.rng, self.top
        if rng.random() < 0.6 or " UNION " in top.sql:
            return self.text()
        exact = [value.sql for value in top.values if value.exact]
        if not top.unique and len(exact) < len(top.values):
            return self.text()
        columns = rng.sample(list(top.keys), len(top.keys))
        if not top.unique or any(index.kind in ("odd_float", "interval") for index in top.keys.values()):
            columns += exact
        if exact and rng.random() < 0.4:
            columns.insert(0, exact[0])
        if not columns:
            return self.text()
        self.ordered = True
        count, offset = (self.slots.among(["1", "2", "3", "5", "0", "40"]) for _ in range(2))
        limit = rng.choice(["", "", "", f" LIMIT {count}", " LIMIT 2", f" LIMIT 3 OFFSET {offset}"])
        return self.text(f" ORDER BY {', '.join(column + self.direction() for column in columns)}{limit}")

    def direction(self):
        return self.rng.choice(["", "", " DESC", " DESC", " DESC NULLS FIRST"])

    def name(self, prefix):
        self.count += 1
        if prefix == "c" and self.rng.random() < 0.1 and not any('"É"' in cte for cte in self.ctes):
            return '"É"'  # which is not the view "é"
        return f"{prefix}{self.rng.choice(['', '', '', 'ñ', '表'])}{self.count}"

    def source(self, depth):
        """Something to put in a FROM clause."""
        rng = self.rng
        if depth <= 0 or rng.random() < 0.3:
            return rng.choice(self.tables)
        inner = self.block(depth - 1)
        if rng.random() < 0.4:
            return replace(inner, sql=f"({inner.sql})")
        name = self.name("c")
        self.ctes.append(f"{name} AS {rng.choice(['', '', '', 'MATERIALIZED'])} ({inner.sql})")
        self.tables = [*self.tables, replace(inner, sql=name)]
        return self.tables[-1]

    def block(self, depth):
        kinds = [self.aggregate] * 9 + [self.pointwise] * 3 + [self.window, self.sliding] * 2
        kinds += [self.softmax, self.ranking, self.union, self.stacked, self.attention, self.convolution, self.twice]
        return self.rng.choice(kinds)(depth)

    def join(self, depth, count):
        """A FROM and WHERE, with the keys and the values that they bring into scope."""
        rng = self.rng
        text, where, keys, values = "", [], {}, []
        style = rng.choice(["comma", "on", "on", "using"])
        for number in range(count):
            source, alias = self.source(depth), self.name("t")
            shared = [name for name, index in source.keys.items() if name in keys and keys[name][1].kind == index.kind]
            tests = [self.equality(keys[name][0], f"{alias}.{name}", source.keys[name]) for name in shared]
            if shared and rng.random() < 0.05:
                rows = (", ".join(keys[name][0] for name in shared), ", ".join(f"{alias}.{name}" for name in shared))
                tests = ["({}) = ({})".format(*rows)]
            if not number:
                text = f"{source.sql} {alias}"
            elif style == "comma" or not shared:
                text, where = f"{text} {',' if style == 'comma' else 'CROSS JOIN'} {source.sql} {alias}", where + tests
            elif style == "using" and number == 1:
                text += f" JOIN {source.sql} {alias} USING ({', '.join(shared)})"
            else:
                kind = rng.choice([""] * 20 + ["LEFT"] * 5 + ["RIGHT", "FULL", "SEMI", "ANTI"])
                text += f" {kind} JOIN {source.sql} {alias} ON {' AND '.join(tests)}"
                if kind in ("SEMI", "ANTI"):
                    continue
            for name, index in source.keys.items():
                if name not in shared:
                    keys[self.name("x") if name in keys else name] = f"{alias}.{name}", index
            values.append([replace(value, sql=f"{alias}.{value.sql}") for value in source.values])
        if rng.random() < 0.06 and (match := self.correlated(keys)):
            value, source, _ = match
            picked = rng.choice([value.sql, f"MAX({value.sql})"])
            values.append([replace(value, sql=f"(SELECT {picked} FROM {source})")])
        where += [self.predicate(keys, values) for _ in range(rng.choice([0, 0, 0, 1, 1, 2]))]
        return f"FROM {text}" + (f" WHERE {' AND '.join(where)}" if where else ""), keys, values

    def equality(self, left, right, index):
        rng = self.rng
        if index.kind in INTEGER_LABELS and rng.random() < 0.12:
            left = rng.choice(
                [f"{left} + {self.slots.among(['1', '1', '2'])}", f"{left} // 2", f"({left} + 2) % 3", f"-{left}"]
            )
        left, right = rng.sample([left, right], 2)
        return f"{left} {'IS NOT DISTINCT FROM' if rng.random() < 0.05 else '='} {right}"

    def correlated(self, keys):
        """A table's value, that table with the rows that some of these keys pick, and a test of the keys against it."""
        rng, table, alias = self.rng, self.rng.choice(self.tables), self.name("s")
        shared = [name for name, index in table.keys.items() if name in keys and keys[name][1].kind == index.kind]
        shared = [name for name in shared if rng.random() < 0.9]
        value = replace(table.values[0], sql=f"{alias}.{table.values[0].sql}")
        if not shared or not value.exact:
            return None
        outer, inner = [keys[name][0] for name in shared], [f"{alias}.{name}" for name in shared]
        tests = [f"{a} {rng.choice('=======<')} {b}" for a, b in zip(inner, outer, strict=True)]
        only = rng.choice(["true", "true", f"{value.sql} > 0"])
        rows = f"{table.sql} {alias} WHERE {only}"
        source = " AND ".join([rows, *tests])
        forms = [
            f"EXISTS (FROM {source})",
            f"({', '.join(outer)}) IN (SELECT {', '.join(inner)} FROM {rows})",
            f"{outer[0]} IN (SELECT {inner[0]} FROM {' AND '.join([rows, *tests[1:]])})",
        ]
        return value, source, f"{rng.choice(['', '', 'NOT'])} {rng.choice(forms)}"

    def predicate(self, keys, values):
        rng = self.rng
        if rng.random() < 0.15 and (match := self.correlated(keys)):
            return match[2]
        exact = [value for group in values for value in group if value.exact]
        comparison = rng.choice(["<", "<=", ">", ">=", "<>", "<>", "="])
        if exact and (not keys or rng.random() < 0.3):
            value = rng.choice(exact).sql
            other = rng.choice([rng.choice(exact).sql, "0", "1.25", self.constant()])
            return rng.choice([f"{value} {comparison} {other}", f"{value} IS NOT NULL", f"{value} NOT IN (1, 2)"])
        if not keys:
            return "true"
        key, index = rng.choice(list(keys.values()))
        twins = [other for other, its in keys.values() if other != key and _comparable(index, its)]
        if twins and rng.random() < 0.4:
            return f"{key} {comparison} {rng.choice(twins)}"
        lists = [(t, n) for t in self.tables for n, i in t.keys.items() if i.kind == index.kind and t.values[0].exact]
        if lists and rng.random() < 0.25:
            table, name = rng.choice(lists)
            only = rng.choice(["", f" WHERE {table.values[0].sql} > 0", f" WHERE {name} <> {index.label(1)}"])
            return f"{key} {rng.choice(['IN', 'IN', 'NOT IN'])} (SELECT {name} FROM {table.sql}{only})"
        labels = [index.label(position) for position in rng.sample(range(index.extent), min(index.extent, 9))]
        low, high = (self.slots.among(labels) if rng.random() < 0.7 else rng.choice(labels) for _ in range(2))
        listed = self.slots.add(lambda: f"[{', '.join(rng.choices(labels, k=rng.randint(1, 3)))}]")
        forms = [f"{key} {comparison} {low}", f"{key} IN ({low}, {high})", f"({key} >= {low} OR {key} IS NULL)"]
        forms += [f"{key} {comparison} {low}", f"{key} BETWEEN {low} AND {high}", f"{low} = {key}"]
        forms += [rng.choice([f"list_contains({listed}, {key})", f"{key} = ANY({listed})"])]
        if index.kind in INTEGER_LABELS:
            forms += [f"abs({key}) % {self.slots.among(['2', '3'])} = 1", f"{key} < {self.slots.among(NUMBERS)}"]
        if index.kind in ("time", "zoned", "date"):
            forms += [f"{key} < {rng.choice(['now() - INTERVAL 3 SECOND', 'current_date - 7', 'ago(INTERVAL 1 DAY)'])}"]
        return rng.choice(forms)

    def constant(self):
        if self.rng.random() < 0.1:  # 1 if the clock has been read since the query was written
            clock = self.rng.choice(["now() + INTERVAL 1 MILLISECOND", "date_trunc('microsecond', now())", "clock()"])
            clock = self.rng.choice([clock, clock, "ago(INTERVAL 0 SECOND)", "(FROM lately)"])
            return f"({clock} >= {self.slots.add(moment)})::INTEGER"
        varying = [self.slots.among(NUMBERS), self.slots.among(NUMBERS[5:10])]
        return self.rng.choice(["2", "0.5", "-1.5e0", "3::FLOAT", "0", "scaled(1)", *varying * 2])

    def computed_key(self, key, keys):
        """A key, or now and then a function of it."""
        rng, (text, index) = self.rng, keys[key]
        options = []
        if index.kind in INTEGER_LABELS:
            options = [f"{text} // 2", f"{text} % 3"]
            for other, its in keys.values():
                if other != text and its.kind in INTEGER_LABELS:
                    options += [f"{text} - {other}", f"{text} * 30 + {other}"]
        elif index.kind in ("time", "zoned", "date"):
            options = [f"day({text})", f"date_part('hour', {text})"]
        if options and rng.random() < 0.25:
            return f"({rng.choice(options)})::BIGINT", Index(key, "bigint", index.extent)
        return text, index

    def expression(self, values, depth=2):
        rng = self.rng
        if depth == 0 or rng.random() < 0.35:
            return rng.choice(values)
        a, b = self.expression(values, depth - 1), self.expression(values, depth - 1)
        both, wider = a.is_float or b.is_float, max(a.bits, b.bits) + 3
        options = [
            Value(f"({a.sql} + {b.sql})", wider, both),
            Value(f"({a.sql} - {b.sql})", wider, both),
            Value(f"({a.sql} * {b.sql})", a.bits + b.bits, both),
            Value(f"({a.sql} * {self.constant()})", a.bits + 7, a.is_float),
            Value(f"(-{a.sql})", a.bits, a.is_float),
            Value(f"abs({a.sql})", a.bits, a.is_float),
            Value(f"COALESCE({a.sql}, {b.sql})", wider, both),
            Value(f"{rng.choice(['greatest', 'least'])}({a.sql}, {b.sql})", wider, both),
            Value(f"{a.sql}::DOUBLE", a.bits),
            Value(f"tanh({a.sql} / 8)", INEXACT),
        ]
        if a.exact and b.exact:
            function = rng.choice(["sqrt", "ln", "sin", "cos", "atan", "radians"])
            options += [
                Value(f"CASE WHEN {a.sql} > {b.sql} THEN {a.sql} ELSE 0 END", wider, a.is_float),
                Value(f"CASE WHEN {a.sql} < 1 OR {b.sql} = 2 THEN {b.sql} WHEN NOT {b.sql} > 0 THEN 1 END", wider),
                Value(f"({a.sql}::DOUBLE / (abs({b.sql}) + 1))", INEXACT),
                Value(f"{function}({a.sql})", INEXACT),
                Value(f"power({a.sql}, 2)", 2 * a.bits),
                Value(f"{rng.choice(['floor', 'ceil', 'round', 'sign', 'trunc'])}({a.sql})", a.bits, a.is_float),
                Value(f"({a.sql} % 3)", a.bits, a.is_float),
                Value(f"{a.sql}::{rng.choice(['INTEGER', 'TINYINT'])}", a.bits, False),
                Value(f"({a.sql} {rng.choice(['>=', 'IS DISTINCT FROM'])} {b.sql})::INTEGER", 1, False),
            ]
        return rng.choice(options)

    def product(self, values):
        factors = [
            self.expression(group, self.rng.choice([0, 0, 0, 1])) for group in values if self.rng.random() < 0.93
        ]
        factors = factors or [values[0][0]]
        bits = sum(factor.bits for factor in factors)
        return Value(" * ".join(factor.sql for factor in factors), bits, any(factor.is_float for factor in factors))

    def aggregate_call(self, keys, values, over=""):
        rng = self.rng
        term = self.product(values)
        if rng.random() < 0.2:
            other = self.product(values)
            term = Value(f"{term.sql} {rng.choice('+-')} {other.sql}", max(term.bits, other.bits) + 5, term.is_float)
        elif rng.random() < 0.15:
            term = self.expression([value for group in values for value in group])
        tail = (f" FILTER (WHERE {self.predicate(keys, values)})" if rng.random() < 0.1 else "") + over
        name = rng.choice(["SUM"] * 12 + ["AVG", "AVG", "MIN", "MAX", "COUNT", "COUNT(*)", "other", "rare", "rare"])
        if name == "rare":
            call = self.rare_call(keys, values)
            return replace(call, sql=call.sql.replace(" TAIL", tail))
        if name == "other":
            name = rng.choice(["var_pop", "stddev_samp", "median"]) if term.exact else "MAX"
        if name.startswith("COUNT"):
            return Value((name if "*" in name else f"COUNT({term.sql})") + tail, 12, False)
        if name in ("SUM", "MIN", "MAX"):
            return Value(f"{name}({term.sql}){tail}", term.bits + 12 * (name == "SUM"), term.is_float)
        return Value(f"{name}(({term.sql})::DOUBLE){tail}", INEXACT)

    def rare_call(self, keys, values):
        """An aggregate of two values, of a truth or of a key, as a number. Its FILTER and OVER replace TAIL."""
        rng = self.rng
        calls = [Value(f"{rng.choice(['bool_and', 'bool_or'])}({self.predicate(keys, values)}) TAIL::INT", 1, False)]
        y, x = (self.expression(rng.choice(values), rng.choice([0, 0, 1])) for _ in range(2))
        if y.bits <= 12 and x.bits <= 12:
            calls += [Value(f"{name}({y.sql}, {x.sql}) TAIL::DOUBLE", INEXACT) for name in rng.sample(PAIRED, 2)]
        if keys:
            key, index = rng.choice(list(keys.values()))
            extreme = f"{rng.choice(['MIN', 'MAX'])}({key}) TAIL"
            calls += [Value(f"COUNT(DISTINCT {key}) TAIL", 12, False)]
            calls += [Value(f"({extreme} {rng.choice('<=>')} {index.label(1)})::INTEGER", 1, False)]
        return rng.choice(calls)

    def selected(self, keys, values, rest, unique):
        columns = [f"{text} AS {name}" for name, (text, _) in keys.items()]
        columns += [f"{value.sql} AS {name}" for value, name in zip(values, "vw", strict=False)]
        named = [replace(value, sql=name) for value, name in zip(values, "vw", strict=False)]
        return Relation(f"SELECT {', '.join(columns)} {rest}", {n: i for n, (_, i) in keys.items()}, named, unique)

    def aggregate(self, depth):
        rng = self.rng
        rest, keys, values = self.join(depth, rng.choice([1, 2, 2, 2, 2, 3]))
        chosen = rng.sample(list(keys), min(len(keys), rng.choice([0, 1, 1, 2, 2, 2, 3])))
        groups = {name: self.computed_key(name, keys) for name in chosen}
        calls = [self.aggregate_call(keys, values) for _ in range(rng.choice([1, 1, 2]))]
        texts, unique = [text for text, _ in groups.values()], True
        spelling = rng.choice(["ALL", ", ".join(texts), ", ".join(str(n + 1) for n in range(len(texts)))])
        if (bias := values[-1][0]).exact and groups and spelling != "ALL" and rng.random() < 0.1:
            calls[0] = Value(f"{calls[0].sql} + {bias.sql}", max(calls[0].bits, bias.bits) + 3)
            spelling, unique = f"{spelling}, {bias.sql}", False
        elif rng.random() < 0.2:
            calls[0] = self.expression(calls, 1)
        if unique and spelling != "ALL" and rng.random() < 0.1:
            sets = f"GROUPING SETS (({spelling}), ({spelling.rpartition(', ')[2]}), (), ())"
            spelling, unique = rng.choice([f"ROLLUP ({spelling})", f"CUBE ({spelling})", sets]), False
            calls += [Value(f"GROUPING({rng.choice(texts)})", 1, False)] if texts else []
        rest += f" GROUP BY {spelling}" if groups else ""
        if calls[0].exact and spelling != "ALL" and rng.random() < 0.1:
            rest += f" HAVING {calls[0].sql} > 0"
        return self.selected(groups, calls, rest, unique)

    def pointwise(self, depth):
        rest, keys, values = self.join(depth, self.rng.choice([1, 1, 2]))
        scope = [value for group in values for value in group]
        if self.rng.random() < 0.1:
            table = self.rng.choice(self.tables)
            scope.append(replace(table.values[0], sql=f"(SELECT MAX({table.values[0].sql}) FROM {table.sql})"))
        shown = {name: self.computed_key(name, keys) for name in keys if self.rng.random() < 0.95}
        return self.selected(shown, [self.expression(scope, 3)], rest, False)

    def partition(self, keys):
        chosen = [self.computed_key(name, keys)[0] for name in keys if self.rng.random() < 0.5]
        return f"PARTITION BY {', '.join(chosen)}" if chosen else ""

    def window(self, depth):
        rest, keys, values = self.join(depth, self.rng.choice([1, 1, 2]))
        running = f" ORDER BY {self.rng.choice(list(keys.values()))[0]}" if keys and self.rng.random() < 0.15 else ""
        call = self.aggregate_call(keys, values, f" OVER ({self.partition(keys)}{running})")
        return self.selected(keys, [self.expression([call, values[0][0]], 1), call], rest, False)

    def sliding(self, depth):
        """Along one key. Rows are counted only where no two can tie."""
        rng = self.rng
        inner = self.aggregate(depth) if rng.random() < 0.7 else rng.choice(self.tables)
        if not inner.keys:
            return inner
        keys = {name: (name, index) for name, index in inner.keys.items()}
        line, *others = rng.sample(list(keys), len(keys))
        order = f"{'PARTITION BY ' * bool(others)}{', '.join(others)} ORDER BY {line}{self.direction()}"
        edges = ["UNBOUNDED PRECEDING", "3 PRECEDING", "1 PRECEDING", "CURRENT ROW", "2 FOLLOWING", "40 FOLLOWING"]
        start, end = (edges[n] for n in sorted([rng.randrange(5), rng.randrange(1, 6)]))
        units = ["GROUPS", *["ROWS"] * 3 * inner.unique, *["RANGE"] * 2 * (keys[line][1].kind in INTEGER_LABELS)]
        frame = rng.choice(["", *(f"{unit} BETWEEN {start} AND {end}" for unit in units)])
        call = self.aggregate_call(keys, [inner.values], f" OVER ({order} {frame})")
        if inner.unique and rng.random() < 0.35:
            value, name = inner.values[0], rng.choice(["lag", "lead"])
            rest = rng.choice(["", "", ", 2", ", -1", ", 0", ", 9", ", 1, 1", f", 2, {value.sql}"])
            call = replace(value, sql=f"{name}({value.sql}{rest}) OVER ({order})")
            if rng.random() < 0.2:
                call = Value(f"({name}({line}) OVER ({order}) < {keys[line][1].label(2)})::INTEGER", 1, False)
        source = inner.sql if inner in self.tables else f"({inner.sql})"
        return self.selected(keys, [call], f"FROM {source}", inner.unique)

    def softmax(self, depth):
        rest, keys, values = self.join(depth, 1)
        over, score = f"OVER ({self.partition(keys)})", f"{values[0][0].sql}::DOUBLE"
        lifted = self.selected(keys, [Value(f"exp(({score} - MAX({score}) {over}) / 4)")], rest, False)
        outer = {name: (name, index) for name, index in lifted.keys.items()}
        share = Value(f"v / SUM(v) OVER ({self.partition(outer)})", INEXACT)
        return self.selected(outer, [share], f"FROM ({lifted.sql})", False)

    def ranking(self, depth):
        rng, inner = self.rng, self.aggregate(depth)
        if not (inner.unique and inner.keys and inner.values[0].exact):
            return inner
        names = rng.sample(list(inner.keys), len(inner.keys))
        cut = rng.randrange(len(names))
        partition = f"PARTITION BY {', '.join(names[:cut])}" if cut else ""
        order = ", ".join(name + self.direction() for name in ["v", *names[cut:]])
        rank = f"{rng.choice(['row_number'] * 4 + ['rank'])}() OVER ({partition} ORDER BY {order})"
        test = rng.choice(["= 1", "<= 2", "< 3", "= 2", "> 1", f"<= {self.slots.among(['1', '2', '30'])}"])
        if rng.random() < 0.5:
            return replace(inner, sql=f"SELECT * FROM ({inner.sql}) QUALIFY {rank} {test}")
        return replace(inner, sql=f"SELECT * EXCLUDE r FROM (SELECT *, {rank} AS r FROM ({inner.sql})) WHERE r {test}")

    def union(self, depth):
        inner = self.aggregate(depth)
        name = self.name("c")
        self.ctes.append(f"{name} AS ({inner.sql})")
        sql = f"SELECT * FROM {name} UNION ALL SELECT * REPLACE (v * 2 AS v) FROM {name}"
        return replace(inner, sql=sql, unique=False, values=[replace(v, bits=v.bits + 1) for v in inner.values])

    def twice(self, depth):
        """A sum that rounds, written twice, equals itself and has a row that equals its own maximum."""
        rng = self.rng
        rest, keys, values = self.join(0, rng.choice([1, 2]))
        groups = {name: keys[name] for name in keys if rng.random() < 0.5}
        term = " * ".join(f"({group[0].sql} / 7e0)" for group in values)
        inner = self.selected(groups, [Value(f"SUM({term})", INEXACT)], f"{rest} GROUP BY ALL", True)
        if rng.random() < 0.5:
            best = f"v = (SELECT MAX(v) FROM ({inner.sql}))"
            return self.selected({}, [Value(f"bool_or({best})::INTEGER", 1, False)], f"FROM ({inner.sql})", True)
        same = " AND ".join(["true", *(f"x.{name} IS NOT DISTINCT FROM y.{name}" for name in groups)])
        shown = {name: (f"x.{name}", index) for name, (_, index) in groups.items()}
        source = f"FROM ({inner.sql}) x JOIN ({inner.sql}) y ON {same}"
        return self.selected(shown, [Value("(x.v = y.v)::INTEGER", 1, False)], source, True)

    def stacked(self, depth):
        """An aggregate over a UNION ALL of a join's rows."""
        rest, keys, values = self.join(depth, 2)
        arms = [self.selected(keys, [self.product(values)], rest, False) for _ in range(self.rng.choice([2, 2, 3]))]
        term = Value("v", max(arm.values[0].bits for arm in arms) + 3)
        keys = {name: (name, index) for name, (_, index) in keys.items()}
        groups = {name: self.computed_key(name, keys) for name in keys if self.rng.random() < 0.6}
        source = f"({' UNION ALL '.join(arm.sql for arm in arms)}) WHERE {self.predicate(keys, [[term]])}"
        return self.selected(groups, [self.aggregate_call(keys, [[term]])], f"FROM {source} GROUP BY ALL", True)

    def attention(self, depth):
        rng = self.rng
        grids = [t for t in self.tables if len(t.keys) >= 2 and t.values[0].bits <= 6]
        if not grids:
            return self.aggregate(depth)
        grid = rng.choice(grids)
        token, feature, *heads = rng.sample(list(grid.keys), len(grid.keys))
        by = "".join(f"{head}, " for head in heads)
        same = "".join(f" AND q.{head} = k.{head}" for head in heads)
        causal = rng.choice(["", f" AND k.{token} <= q.{token}", f" AND q.{token} > k.{token}"])
        score, value = self.name("c"), f"(SELECT {by}{token} AS b, {feature} AS e, v::DOUBLE AS v FROM {grid.sql}) val"
        self.ctes.append(
            f"{score} AS (SELECT {''.join(f'q.{head}, ' for head in heads)}q.{token} AS a, k.{token} AS b, "
            f"SUM(q.v::DOUBLE * k.v) {rng.choice(['/ sqrt(8)', '* 0.25', ''])} AS s FROM {grid.sql} q "
            f"JOIN {grid.sql} k "
            f"ON q.{feature} = k.{feature}{same}{causal} GROUP BY ALL)"
        )
        if rng.random() < 0.5:
            peak = f"(SELECT {by}a, MAX(s) AS top FROM {score} GROUP BY ALL) peak"
            total, source = "SUM(exp(s - top) * v) / SUM(exp(s - top))", f"{score} JOIN {peak} USING ({by}a)"
        else:
            lifted = f"(SELECT *, exp(s - MAX(s) OVER (PARTITION BY {by}a)) AS w FROM {score})"
            total, source = "SUM(v * p)", f"(SELECT *, w / SUM(w) OVER (PARTITION BY {by}a) AS p FROM {lifted})"
        keys = {head: (head, grid.keys[head]) for head in heads}
        keys |= {token: ("a", grid.keys[token]), feature: ("e", grid.keys[feature])}
        return self.selected(
            keys, [Value(total, INEXACT)], f"FROM {source} JOIN {value} USING ({by}b) GROUP BY ALL", True
        )

    def convolution(self, depth):
        rng = self.rng
        lines = [(t, name) for t in self.tables for name, index in t.keys.items() if index.kind in INTEGER_LABELS]
        if not lines:
            return self.aggregate(depth)
        (image, x), (taps, p) = rng.choices(lines, k=2)
        channels = [n for n in image.keys if n not in (x, p) and n in taps.keys and image.keys[n] == taps.keys[n]]
        tests = [f"img.{x} = {rng.choice([1, 2])} * o + {rng.choice([1, 2])} * f.{p} - {rng.choice([0, 1])}"]
        tests += [f"img.{name} = f.{name}" for name in channels]
        keys = {name: (f"img.{name}", index) for name, index in image.keys.items() if name not in channels}
        keys[x] = "o", Index(x, "bigint", 4)
        source = f"range(4) r(o), {taps.sql} f, {image.sql} img"
        if (form := rng.random()) < 0.3:
            keys[x] = f"(img.{x} - f.{p} + 1)::BIGINT", keys[x][1]
            source, tests[0] = f"{taps.sql} f, {image.sql} img", f"{keys[x][0]} BETWEEN 0 AND {rng.randint(2, 6)}"
        elif form < 0.6:
            lookup = (
                "SELECT o, tap, o + tap - 1 AS place FROM range(5) a(o), range(3) b(tap) WHERE place BETWEEN 0 AND 4"
            )
            source = source.replace("range(4) r(o)", f"({lookup} {rng.choice(['', 'ORDER BY ALL LIMIT 99'])}) r")
            tests[0] = f"img.{x} = place AND f.{p} = tap"
        total = Value("SUM(img.v * f.v)", image.values[0].bits + taps.values[0].bits + 12)
        rest = f"FROM {source} WHERE {' AND '.join(tests)} GROUP BY ALL"
        return self.selected(keys, [total], rest, True)


def _comparable(a, b):
    return a.kind == b.kind or {a.kind, b.kind} <= set(INTEGER_LABELS)
