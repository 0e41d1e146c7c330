"""Random searches among vectors, with writes between them, beside plain DuckDB.

PYTHONPATH=tests python -m generate.vectors --cases 2000

Elements are small multiples of 1/4, so products and squared distances are exact, and ties are common. Where DuckDB may
break a tie either way, a query gives only its scores.
"""

import random
import sys
from collections import Counter
from dataclasses import dataclass

import duckdb

from generate.run import World, main
from generate.slots import Slots

COSINES = ["cosine_similarity", "cosine_distance"]
KINDS = ["'a'", "'b'", "'c'", "NULL"]


@dataclass
class VectorTable:
    sql: str
    rows: int
    value_types = ("FLOAT",)


class VectorWorld(World):
    def __init__(self, db, seed, maker=None):
        self.db, self.rng, self.oracle = db, random.Random(seed), duckdb.connect(config={"threads": 1})
        self.maker, self.log, self.counts, self.asked = None, [], Counter(), []
        rng = self.rng
        self.length, self.centre = rng.choice([3, 16, 17, 40]), rng.choice([0, 0, 0, 8])
        self.is_array = rng.random() < 0.7
        self.type = rng.choice(["FLOAT", "FLOAT", "DOUBLE"]) + (f"[{self.length}]" if self.is_array else "[]")
        self.oddities = rng.sample(["NULL", f"list_resize([0], {self.length}, 0)"], rng.choice([0, 0, 1, 2]))
        self.tables = [VectorTable("a", rng.choice([20, 300, 900])), VectorTable("b", rng.choice([1, 5, 24, 70]))]
        self.next_id, self.views, self.queries = 0, [], [lambda *_: VectorQuery(self)]
        for table in self.tables:
            self.both(f"CREATE OR REPLACE TABLE {table.sql} AS {self.new_rows(table.rows)}")
        self.both("CREATE OR REPLACE TABLE c AS FROM (VALUES ('a', 1), ('b', 2), ('z', 2)) t(kind, rating)")

    def vector(self, seed):
        """As SQL, which may read the column `i`."""
        elements = f"{self.centre} + ((hash({seed}, k) % 9)::INTEGER - 4) / 4"
        return f"list_transform(range({self.length}), lambda k: {elements})"

    def new_rows(self, count):
        rng, seed, first = self.rng, self.rng.randrange(99), self.next_id
        self.next_id += count
        arms = "".join(f"WHEN hash(i, {seed}) % 37 = {n} THEN {value} " for n, value in enumerate(self.oddities))
        vector = self.vector(f"{seed}, i % {rng.choice([11, 100, 10_000])}")
        return (
            f"SELECT i AS id, 't' || i AS title, [{', '.join(KINDS)}][1 + (hash(i) % 4)::INTEGER] AS kind, "
            f"(hash(i, 1) % 8) / 2 AS price, ({f'CASE {arms} ELSE {vector} END' if arms else vector})::{self.type} emb "
            f"FROM range({first}, {self.next_id}) r(i) ORDER BY {rng.choice(['i', 'i', '-i', 'hash(i)'])}"
        )

    def change(self, table):
        rng, name = self.rng, table.sql
        where = f"WHERE id % {rng.choice([3, 50])} = {rng.randrange(3)}"
        return rng.choice(
            [
                *[f"INSERT INTO {name} {self.new_rows(rng.choice([1, 3, 40]))}"] * 3,
                f"DELETE FROM {name} {where}",
                f"UPDATE {name} SET emb = {self.vector(f'id, {rng.randrange(99)}')} {where}",
                f"UPDATE {name} SET emb = {rng.choice(self.oddities or [self.vector(0)])} {where}",
                f"UPDATE {name} SET kind = {rng.choice(KINDS)}, price = 3 - price, title = title || '!' {where}",
                f"CREATE OR REPLACE TABLE {name} AS {self.new_rows(table.rows)}",
            ]
        )

    def write(self):
        change = self.change(self.rng.choice(self.tables))
        self.both(change if self.rng.random() < 0.9 else f"BEGIN; {change}; ROLLBACK")


class VectorQuery:
    """`d` is the table that is searched, and `q` that of the probes."""

    def __init__(self, world):
        self.world, self.rng, self.slots, self.ordered = world, world.rng, Slots(world.rng), False
        rng = self.rng
        self.name = rng.choice(["distance"] * 3 + ["inner_product", "negative_dot_product", *COSINES])
        as_lists = not world.is_array or rng.random() < 0.3
        self.family = "list" if as_lists else "array"
        self.breaks_ties = self.name not in COSINES and rng.random() < 0.7
        self.direction = "DESC" if (self.name in ("inner_product", "cosine_similarity")) == (rng.random() < 0.9) else ""
        self.count = self.slots.among(["1", "2", "5", "17"]) if rng.random() < 0.3 else rng.choice(["1", "3", "10"])
        self.shown = rng.choice(["d.id", "d.id, d.title", "d.id, d.price, d.emb"]) + ", " if self.breaks_ties else ""

    def finished(self):
        forms = [self.one_probe] * 3 + [self.lateral, self.qualify, self.grouped, self.threshold, self.elements]
        return self.rng.choice(forms)()

    def score(self, probe="q.emb"):
        a, b = self.rng.sample(["d.emb", probe], 2)
        operator = {"distance": "<->", "cosine_distance": "<=>"}.get(self.name)
        if operator and self.family == "list" and self.rng.random() < 0.5:
            return f"({a} {operator} {b})"
        return f"{self.family}_{self.name}({a}, {b})"

    def probe(self):
        world, rng = self.world, self.rng

        def choose():
            return f"[{', '.join(f'{world.centre + rng.randint(-4, 4) / 4}e0' for _ in range(world.length))}]"

        if rng.random() < 0.2:
            return f"(SELECT emb FROM a WHERE id = {self.slots.among(['0', '3', '7', '-1'])})"
        return f"{self.slots.add(choose)}::{world.type}"

    def where(self, pairs=False):
        rng, slots = self.rng, self.slots
        tests = [
            lambda: f"d.kind = {slots.among(KINDS)}",
            lambda: f"d.price {rng.choice(['<', '>='])} {slots.among(['1', '2.5', '0'])}",
            lambda: f"d.id % 7 {rng.choice(['=', '<>'])} 2",
            lambda: f"d.id {rng.choice(['<>', '>', '<'])} {slots.among(['3', '15', '250'])}",
            lambda: "d.title LIKE '%1%'",
            lambda: "d.emb IS NOT NULL",
            lambda: "d.kind IN (SELECT kind FROM c)",
        ]
        if pairs:
            tests += [lambda: f"d.id {rng.choice(['<>', '<', '>='])} q.id", lambda: "d.kind = q.kind"] * 2
            tests += [lambda: "d.price <= q.price", lambda: f"q.price > {slots.among(['0', '1'])}"]
        return "WHERE " + " AND ".join(["true", *(test() for test in rng.sample(tests, rng.choice([0, 1, 1, 2])))])

    def order(self, score):
        return f"ORDER BY {score} {self.direction}" + self.rng.choice([", d.id", ", d.id DESC"]) * self.breaks_ties

    def tables(self):
        rows = self.rng.choice(["a d"] * 4 + ["a d JOIN c ON c.kind = d.kind AND rating < 3"])
        return self.rng.choice(["b q"] * 3 + ["(FROM a WHERE id % 29 = 1) q"]), rows

    def one_probe(self):
        self.ordered, score = True, self.score(self.probe())
        page = f"LIMIT {self.count} {self.rng.choice(['', '', 'OFFSET 2'])}"
        return f"SELECT {self.shown}{score} AS s FROM {self.tables()[1]} {self.where()} {self.order('s')} {page}"

    def lateral(self):
        probes, rows = self.tables()
        best = f"SELECT {self.shown}{self.score()} AS s FROM {rows} {self.where(True)} {self.order('s')}"
        join = self.rng.choice(["JOIN", "LEFT JOIN"])
        return f"SELECT q.id AS qid, n.* FROM {probes} {join} LATERAL ({best} LIMIT {self.count}) n ON true"

    def qualify(self):
        score, pairs = self.score(), f"{' CROSS JOIN '.join(self.tables())} {self.where(True)}"
        if not self.breaks_ties and self.rng.random() < 0.3:
            kind = "SIMILARITY" if self.direction else "DISTANCE"
            return f"SELECT q.id, {score} AS s FROM b q JOIN a d NEAREST 3 BY {kind} {score}"
        rank = f"row_number() OVER (PARTITION BY q.id {self.order(score)})"
        return f"SELECT q.id AS qid, {self.shown}{score} AS s, {rank} AS n FROM {pairs} QUALIFY n <= {self.count}"

    def grouped(self):
        score, extreme = self.score(), "max" if self.direction else "min"
        call = self.rng.choice([f"{extreme}({score})", f"{extreme}({score}, 3)", f"count({score})"])
        return f"SELECT q.id, {call} AS s FROM {' CROSS JOIN '.join(self.tables())} {self.where(True)} GROUP BY ALL"

    def threshold(self):
        world, score = self.world, self.score()
        product = world.length * world.centre**2 + world.length**0.5
        cosine = 0.99712 if world.centre else 0.61803
        usual = {"distance": 0.7 * world.length**0.5, "inner_product": product, "negative_dot_product": -product}
        limit = (usual | {"cosine_similarity": cosine, "cosine_distance": 1 - cosine})[self.name]
        limits = [limit] if self.name in COSINES else [round(limit), round(limit) + 0.25, 0]
        test = (">" if self.direction else "<") + self.rng.choice(["", "="])
        pairs = f"{self.rng.choice(['b', '(FROM a WHERE id % 9 = 1)'])} q, a d {self.where(True)}"
        shown = self.rng.choice(["q.id AS qid, d.id", f"q.title, d.title AS other, {score} AS s", "count(*)"])
        return f"SELECT {shown} FROM {pairs} AND {score} {test} {self.slots.among([f'{x}::DOUBLE' for x in limits])}"

    def elements(self):
        cells = f"(SELECT kind, unnest(emb) AS x, generate_subscripts(emb, 1) AS k FROM a d {self.where()})"
        return self.rng.choice(
            [
                f"SELECT k, sum(x), count(*) FROM {cells} GROUP BY k",
                f"SELECT kind, list(s ORDER BY k) FROM (SELECT kind, k, sum(x) s FROM {cells} GROUP BY ALL) GROUP BY 1",
                f"SELECT kind, sum(emb[{self.rng.randint(-4, 4)}] * price) FROM a GROUP BY kind",
            ]
        )


if __name__ == "__main__":
    sys.exit(main(VectorWorld))
