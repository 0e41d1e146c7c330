"""Random queries over sparse and skewed tables, with writes between them, beside plain DuckDB.

The tables are small, so the sizes at which the planner compresses a table or cuts a product in pieces are lowered.
Values are small multiples of 1/4, so sums are exact in any order, and ties are common.

PYTHONPATH=tests python -m generate.sparse takes the options of `generate.run`.
"""

import contextlib
import random
import sys
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import duckdb

from einquery_server.frontend.sql.rules import join_entries, list_product
from einquery_server.graph import product_cells
from einquery_server.tensor import compressed
from generate.run import World, main
from generate.slots import Slots

KEYS = ["({})::INTEGER", "({})::BIGINT * 3 - 20", "'n' || ({})::INTEGER", "DATE '2024-01-01' + ({})::INTEGER"]


@contextlib.contextmanager
def compressing(rng):
    """Tables with gaps are compressed, however small they are."""
    with (
        mock.patch.multiple(compressed, _SMALL_GRID=0, _CELL_COST=1, _PADDING=1),
        mock.patch.object(join_entries, "FEW_PAIRS", rng.choice([0, 0, join_entries.FEW_PAIRS])),
        mock.patch.object(product_cells, "PIECE_PAIRS", rng.choice([700, product_cells.PIECE_PAIRS])),
        mock.patch.object(list_product, "_LEAST_ROOM", rng.choice([2, list_product._LEAST_ROOM])),
    ):
        yield


class CompressedWorld(World):
    """The usual tables and queries."""

    def run(self, cases):
        with compressing(self.rng):
            return super().run(cases)


@dataclass
class Edges:
    sql: str
    rows: int
    value_types = ("DOUBLE",)


class GraphWorld(CompressedWorld):
    """Edges `a` and `b`, a vector `x` and a matrix `m` over the nodes, and edges `c` with a dense key."""

    def __init__(self, db, seed, _=None):
        self.db, self.rng, self.oracle = db, random.Random(seed), duckdb.connect(config={"threads": 1})
        self.maker, self.log, self.counts, self.asked = None, [], Counter(), []
        rng = self.rng
        self.nodes, self.key, self.columns = rng.choice([6, 40, 200]), rng.choice(KEYS), rng.choice([2, 5, 33])
        self.oddities = rng.sample(["NULL", "NULL", "'inf'::DOUBLE", "'nan'::DOUBLE"], rng.choice([0, 0, 1, 2]))
        self.tables = [Edges("a", rng.choice([12, 150, 400])), Edges("b", rng.choice([3, 60, 300]))]
        self.views, self.queries = [], [lambda *_: GraphQuery(self.rng, self.node)]
        for table in self.tables:
            self.both(f"CREATE OR REPLACE TABLE {table.sql} AS {self.new_rows(table.rows)}")
        nodes = f"(SELECT i, {self.key.format('i')} AS node FROM range({self.nodes}) t(i) WHERE hash(i) % 9 >= {{}})"
        x, m = (nodes.format(rng.choice([0, 0, 1])) for _ in range(2))
        columns = f"range({self.columns}) t(f)"
        self.both(f"CREATE OR REPLACE TABLE x AS SELECT node, {self.value('i')} AS v FROM {x}")
        self.both(f"CREATE OR REPLACE TABLE m AS SELECT node, f, {self.value('i, f')} AS v FROM {m}, {columns}")
        self.both(
            f"CREATE OR REPLACE TABLE c AS SELECT src, dst, f, max(w) + f AS w FROM b, {columns} GROUP BY 1, 2, 3"
        )

    def node(self):
        return self.key.format(self.rng.randrange(self.nodes // 2))

    def value(self, row):
        seed = self.rng.randrange(99)
        plain = f"((hash({seed}, {row}) % 17)::INTEGER - 6) / 4"
        arms = "".join(f"WHEN hash({row}, {seed}) % 41 = {n} THEN {value} " for n, value in enumerate(self.oddities))
        return f"(CASE {arms} ELSE {plain} END)" if arms and self.rng.random() < 0.7 else plain

    def new_rows(self, count):
        rng = self.rng

        def end():
            spread = f"pow(hash({rng.randrange(999)}, e) % 997 / 997, {rng.choice([1, 1, 2, 4])})"
            node = f"floor({self.nodes} * {spread})"
            return self.key.format(f"nullif({node}, 2)" if "NULL" in self.oddities and rng.random() < 0.5 else node)

        rows = f"SELECT {end()} AS src, {end()} AS dst, {self.value('e')} AS w FROM range({count}) t(e)"
        unique = f"SELECT src, dst, min(w) AS w FROM ({rows}) GROUP BY ALL ORDER BY "
        return rng.choice([rows, unique + "src, dst", unique + "w, dst, src"])

    def change(self, table):
        rng, name = self.rng, table.sql
        where = f"WHERE {rng.choice(['src', 'dst'])} {rng.choice('=<')} {self.node()}"
        return rng.choice(
            [
                *[f"INSERT INTO {name} {self.new_rows(rng.choice([1, 3, 40]))}"] * 2,
                f"DELETE FROM {name} {where}",
                f"UPDATE {name} SET w = 1 - w {where}",
                f"UPDATE {name} SET dst = {self.node()} {where}",
                f"CREATE OR REPLACE TABLE {name} AS {self.new_rows(table.rows)}",
                f"UPDATE {rng.choice('xm')} SET v = -v",
                f"DELETE FROM {rng.choice('xm')} WHERE node = {self.node()}",
                "UPDATE c SET w = w + 1 WHERE f = 1",
            ]
        )

    def write(self):
        change = self.change(self.rng.choice(self.tables))
        self.both(change if self.rng.random() < 0.9 else f"BEGIN; {change}; ROLLBACK")


class GraphQuery:
    def __init__(self, rng, node):
        self.rng, self.slots, self.ordered = rng, Slots(rng), False
        self.node = lambda: self.slots.add(node)
        self.number = lambda: self.slots.among(["0.5e0", "2e0", "-1e0", "0e0"])

    def finished(self):
        rng = self.rng
        inner, keys = rng.choice([self.gathered] * 3 + [self.multiplied] * 4 + [self.sampled, self.cycle])()
        if not keys or rng.random() < 0.3:
            return inner
        key, *others = rng.sample(keys, len(keys))
        inner, direction = f"({inner}) r", rng.choice(["", " DESC", " DESC NULLS FIRST"])
        ties = "".join(f", {other}{rng.choice(['', ' DESC'])}" for other in others)
        count, call = self.slots.among(["1", "2", "5"]), self.call(["r.s"])
        forms = [
            f"FROM {inner} WHERE s {rng.choice(['>', '<=', '='])} {self.number()}",
            f"FROM {inner} WHERE {key} {rng.choice('=<>')} {self.node()}",
            f"FROM {inner} ORDER BY s{direction}, {key}{ties} LIMIT {count}",
            f"FROM {inner} QUALIFY row_number() OVER (PARTITION BY {key} ORDER BY s{direction}{ties}) <= {count}",
            f"SELECT {key}, {call} FROM {inner} GROUP BY {key}",
            f"SELECT {call} FROM {inner}",
            f"SELECT *, {call} OVER (PARTITION BY {key}) FROM {inner}",
        ]
        if key != "f":
            forms += [f"SELECT r.*, s * v FROM {inner} {rng.choice(['', 'LEFT'])} JOIN x ON node = {key}"]
        if {"i", "j"} <= set(keys):
            forms += [f"SELECT i, sum(s * w) FROM {inner} JOIN a ON src = i AND dst = j GROUP BY i"]
        return rng.choice(forms)

    def ends(self, alias):
        return self.rng.sample([f"{alias}.src", f"{alias}.dst"], 2)

    def call(self, values):
        rng = self.rng
        values = [rng.choice([value] * 5 + [f"abs({value})", f"({value} + {self.number()})"]) for value in values]
        product, total = " * ".join(rng.sample(values, len(values))), " + ".join(values)
        calls = [f"sum({product})"] * 5 + [f"sum({total})", f"min({total})", f"max(least({', '.join(values)}))"]
        call = rng.choice([*calls, f"max({product})", "count(*)", f"count({product})"])
        return call + f" FILTER ({rng.choice(values)} > 0)" * (rng.random() < 0.1)

    def grouped(self, source, values, keys, nodes):
        """`keys` are all that it may group by, and `nodes` the columns that it may filter by."""
        rng = self.rng
        keys = {name: key for name, key in keys.items() if rng.random() < 0.85}
        tests = [
            f"{rng.choice(values)} > {self.number()}",
            f"{rng.choice(nodes)} {rng.choice(['=', '<>', '>='])} {self.node()}",
            f" {rng.choice(['<', '<>'])} ".join(rng.sample(nodes, 2)),
            " < ".join(rng.choices(values, k=2)),
        ]
        where = " AND ".join(["true", *rng.sample(tests, rng.choice([0, 0, 0, 1, 1, 2]))])
        more = rng.choice([""] * 4 + [f", {name}({rng.choice(values)}) AS t" for name in ("avg", "count", "var_pop")])
        more = "" if "var_pop" in more and rng.random() < 0.5 else more
        shown = "".join(f"{key} AS {name}, " for name, key in keys.items())
        return f"SELECT {shown}{self.call(values)} AS s{more} FROM {source} WHERE {where} GROUP BY ALL", list(keys)

    def gathered(self):
        rng, (near, far) = self.rng, self.ends("p")
        edges, dense = rng.choice(["ax", "am", "bm", "cm", "cx"])
        keys = {"i": far} | ({"f": "d.f"} if dense == "m" else {"f": "p.f"} if edges == "c" else {})
        same = " AND p.f = d.f" * (edges + dense == "cm")
        source = f"{edges} p {rng.choice(['', '', '', 'LEFT'])} JOIN {dense} d ON d.node = {near}{same}"
        if rng.random() < 0.2:
            source = source.replace(f"{edges} p", f"x n LEFT JOIN {edges} p ON n.node = {far}", 1)
            keys["i"] = rng.choice(["n.node", "n.node", far])
        return self.grouped(source, ["p.w", "d.v"], keys, [near, far])

    def sampled(self):
        source = f"{self.rng.choice('ab')} p JOIN m d ON d.node = src JOIN m e ON e.node = dst AND e.f = d.f"
        values = ["d.v", "e.v", "p.w"][: self.rng.choice([2, 3])]
        return self.grouped(source, values, {"i": "src", "j": "dst"}, ["src", "dst"])

    def path(self):
        (first, near), (far, last) = self.ends("p"), self.ends("q")
        return f"{self.rng.choice('ab')} p JOIN {self.rng.choice('ab')} q ON {near} = {far}", first, near, last

    def multiplied(self):
        (source, first, middle, last), values = self.path(), ["p.w", "q.w"]
        if self.rng.random() < 0.3:
            source, values = f"{source} JOIN x ON node = {self.rng.choice([first, middle, last])}", [*values, "v"]
        return self.grouped(source, values, {"i": first, "j": last}, [first, middle, last])

    def cycle(self):
        (source, first, middle, last), (near, far) = self.path(), self.ends("r")
        source += f" JOIN b r ON {near} = {last}" + f" AND {far} = {first}" * (self.rng.random() < 0.6)
        keys = self.rng.choice([{"i": first}, {"i": middle}, {"i": first, "j": last}, {"j": far}])
        return self.grouped(source, ["p.w", "q.w", "r.w"], keys, [first, middle, last])


if __name__ == "__main__":
    sys.exit(main(GraphWorld) | main(CompressedWorld))
