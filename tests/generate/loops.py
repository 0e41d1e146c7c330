"""Random recursive CTEs, and random queries over a session's temporary tables, beside plain DuckDB.

PYTHONPATH=tests python -m generate.loops --cases 5000 --jobs 2 --device cpu

Few enough rounds are run that sums of DOUBLEs stay exact, so a loop that ends by its values ends in the same round.
"""

import argparse
import concurrent.futures
import multiprocessing
import sys
from collections import Counter

import einquery
from generate import tables
from generate.run import CASES_PER_WORLD, World
from generate.slots import Slots
from generate.tables import Index, Relation, Value
from support.servers import start

KINDS = ["int"] * 4 + ["bigint", "spaced", "text", "float", "odd_float", "time", "date", "enum", "decimal", "uuid"]
VALUE_TYPES = ["DOUBLE"] * 6 + ["INTEGER", "BIGINT", "TINYINT", "DECIMAL(9, 2)"]


class Loop:
    """One statement over the matrix m(i, k, v), and the vectors x(k, v) and y(k, v)."""

    def __init__(self, rng, index):
        self.rng, self.index, self.slots = rng, index, Slots(rng)
        self.start, self.stride = rng.choice([0, 0, 0, 1, -2]), rng.choice([1, 1, 1, 1, 2, -1])

    def text(self):
        return self.rng.choice([self.counted] * 4 + [self.keyed] * 2 + [self.uncounted, self.reachable, self.plane])()

    def step(self, rounds):
        """The counter's value in one of these rounds."""
        return self.slots.among([str(self.start + self.stride * n) for n in rounds])

    def factor(self):
        return self.slots.among(["2", "-1", "0.5", "1", "0"])

    def label(self):
        return self.slots.add(lambda: self.index.label(self.rng.randrange(self.index.extent + 1)))

    def going_on(self, step="t.s"):
        before = "<" if self.stride > 0 else ">"
        return f"{step} {self.rng.choice([before, before, before + '='])} {self.step(range(4))}"

    def first(self):
        rng = self.rng
        value = rng.choice(["v", "v", "v::DOUBLE", f"v * {self.factor()}", "1::DOUBLE", "1", "v::FLOAT"])
        return rng.choice(
            [f"k, {value} FROM x"] * 3
            + [
                f"k, max({value}) FROM x GROUP BY k",
                f"k, {value} FROM x WHERE v > {self.factor()}",
                f"k, {value} FROM x WHERE k = {self.label()}",
                "i, sum(v) FROM m GROUP BY i",
                f"({self.label()})::{self.key_type()}, 1::DOUBLE",
            ]
        )

    def key_type(self):
        names = {"int": "INTEGER", "bigint": "BIGINT", "spaced": "SMALLINT", "text": "VARCHAR", "date": "DATE"}
        # A rounded key may loop for ever.
        names |= {"decimal": "DECIMAL(6, 2)", "float": "FLOAT", "odd_float": "DOUBLE"}
        return names.get(self.index.kind, "INTEGER")

    def round(self, counter, going_on):
        """A recursive term that gives (counter, key, value)."""
        rng, factor = self.rng, self.factor()
        where = f"WHERE {going_on}" + rng.choice(["", "", "", f" AND t.v > {self.factor()}", " AND t.v < 40"])
        total = rng.choice(["sum(m.v * t.v)"] * 3 + ["min(m.v + t.v)", "max(t.v)", "count(*)", "sum(t.v) + count(m.v)"])
        having = rng.choice(["", "", "", f"HAVING {total} > 0"])
        pointwise = [f"t.v * {factor} + 1", "-t.v", "t.v", "t.v + t.s", "nullif(t.v, 1) - 1", "t.v * t.v", "t.v / 2"]
        joins, is_in = ["JOIN", "JOIN", "LEFT JOIN"], rng.choice(["IN", "NOT IN"])
        return rng.choice(
            [f"SELECT {counter}, i, {total} FROM t JOIN m USING (k) {where} GROUP BY t.s, i {having}"] * 4
            + [f"SELECT {counter}, k, {rng.choice(pointwise)} FROM t {where}"] * 2
            + [
                f"SELECT {counter}, m.k, {total} FROM t JOIN m ON m.i = t.k {where} GROUP BY t.s, m.k",
                f"SELECT {counter}, k, t.v - coalesce(y.v, 1) FROM t {rng.choice(joins)} y USING (k) {where}",
                f"SELECT {counter}, i, m.v * t.v FROM t JOIN m USING (k) {where}",
                f"SELECT {counter}, k, v - (SELECT {rng.choice(['max', 'sum'])}(v) FROM t) FROM t {where}",
                f"SELECT {counter}, k, v - min(v) OVER () FROM t {where}",
                f"SELECT DISTINCT {counter}, i, t.s FROM t JOIN m USING (k) {where}",
                f"SELECT {counter}, t.k, {total} FROM t LEFT JOIN m USING (k) {where} GROUP BY t.s, t.k",
                f"""SELECT {counter}, k, t.v + y.v FROM t
                JOIN (SELECT rank() OVER (ORDER BY k) - 1 n, v FROM y) y ON n = t.s {where}""",
                f"SELECT {counter}, k, v + (SELECT count(*) FROM y WHERE y.v > t.s) FROM t {where}",
                f"""SELECT {counter}, k, {rng.choice(["sum(v)", "min(v)", "count(v)"])} FROM (FROM t
                UNION ALL SELECT s, i, m.v * t.v FROM t JOIN m USING (k)) t {where} GROUP BY s, k""",
                f"SELECT {counter}, k, v - 1 FROM t {where} AND (SELECT max(v) FROM t) > 0",
                f"SELECT {counter}, k, v + 1 FROM t {where} AND k {is_in} (SELECT k FROM t WHERE v > 1)",
                f"SELECT {counter}, k, (t.v * {rng.choice([3, 100])})::TINYINT FROM t {where}",
                f"""(WITH p AS (SELECT i, {total} AS v FROM t JOIN m USING (k) GROUP BY i)
                SELECT {counter}, t.k, t.v - coalesce(p.v, 0) FROM t {rng.choice(joins)} p ON p.i = t.k {where})""",
            ]
        )

    def reading(self, columns="k, v"):
        rng, step = self.rng, self.step(range(5))
        last = f"(SELECT {'max' if self.stride > 0 else 'min'}(s) FROM t)"
        return rng.choice(
            [f"SELECT {columns} FROM t WHERE s = {step}"] * 3
            + [f"SELECT * FROM t WHERE s = {last}", "FROM t"] * 2
            + [
                "SELECT s, max(v), count(*) FROM t GROUP BY s",
                "SELECT k, max(s), sum(v) FROM t GROUP BY k",
                "SELECT count(*) FROM t",
                f"SELECT {last}",
                "SELECT * FROM t WHERE s = (SELECT max(s) FROM t WHERE v > 0)",
                f"SELECT * FROM t WHERE s % 2 = 0 AND s <= {step}",
                f"SELECT * FROM t WHERE s IN ({step}, {self.step(range(5))}) OR v = 1",
                f"SELECT sum(t.v * y.v) FROM t JOIN y USING (k) WHERE s = {step}",
                f"SELECT y.k, t.v FROM y LEFT JOIN t ON t.k = y.k AND s = {step}",
                f"SELECT k, a.v - b.v FROM t a JOIN t b USING (k) WHERE a.s = {step} AND b.s = {self.step([0, 1])}",
                f"SELECT s, v::VARCHAR LIKE '1%' FROM t WHERE s >= {step}",
            ]
        )

    def counted(self):
        union = self.rng.choice(["UNION ALL"] * 6 + ["UNION"])
        body = self.round(f"t.s + {self.stride}", self.going_on())
        return f"WITH RECURSIVE t(s, k, v) AS (SELECT {self.step([0])}, {self.first()} {union} {body}) {self.reading()}"

    def plane(self):
        """Two keys, or rows that have none."""
        counter, going_on = f"t.s + {self.stride}", self.going_on()
        body = self.rng.choice(
            [
                f"SELECT {counter}, t.i, m.k, sum(t.v * m.v) FROM t JOIN m ON m.i = t.k WHERE {going_on} GROUP BY ALL",
                f"SELECT {counter}, k, i, v + 1 FROM t WHERE {going_on}",
                f"SELECT {counter}, i, k, v * 2 FROM t WHERE {going_on} AND abs(v) < 5",
                f"SELECT {counter}, i, k, v - max(v) OVER (PARTITION BY i) FROM t WHERE {going_on}",
                f"SELECT {counter}, t.i, t.k, t.v + u.v FROM t JOIN t u ON (u.i, u.k) = (t.k, t.i) WHERE {going_on}",
            ]
        )
        first = f"SELECT {self.start}, i, k, v FROM m"
        return f"WITH RECURSIVE t(s, i, k, v) AS ({first} UNION ALL {body}) {self.reading('i, k, v')}"

    def uncounted(self):
        """It ends by its values, or by running out of rows."""
        going_on = self.rng.choice(["v < 20", "(SELECT min(v) FROM t) < 9 AND v < 99"])
        first = f"SELECT {self.start}, k, abs(v) + 1 FROM x WHERE isfinite(v::DOUBLE)"
        body = f"SELECT s + {self.stride}, k, {self.rng.choice(['v + 1', 'v * 2'])} FROM t WHERE {going_on}"
        return f"WITH RECURSIVE t(s, k, v) AS ({first} UNION ALL {body}) {self.reading()}"

    def keyed(self):
        rng = self.rng
        first = f"SELECT k, min(v) AS v FROM (SELECT {self.first()}) f(k, v) WHERE v IS NOT NULL GROUP BY k"
        cost = "t.v + abs(m.v)"
        if rng.random() < 0.4:
            first, body = (
                f"SELECT {self.start}, k, v FROM ({first})",
                self.round(f"t.s + {self.stride}", self.going_on()),
            )
            if "m.v * t.v FROM" not in body and " y USING" not in body:  # the last of equal keys could be any
                return f"WITH RECURSIVE t(s, k, v) USING KEY (k) AS ({first} UNION ALL {body}) {self.reading()}"
            return self.keyed()
        body = rng.choice(
            [
                f"""UNION ALL SELECT i, min({cost}) FROM t JOIN m USING (k) LEFT JOIN recurring.t old ON old.k = m.i
                WHERE m.v IS NOT NULL AND (old.v IS NULL OR {cost} < old.v) AND i IS NOT NULL GROUP BY i""",
                """UNION ALL SELECT i, min(t.v) + 1 FROM t JOIN m USING (k) ANTI JOIN recurring.t old ON old.k = m.i
                WHERE i IS NOT NULL GROUP BY i""",
                """UNION ALL SELECT i, max(t.v) FROM t JOIN m USING (k)
                WHERE i NOT IN (SELECT k FROM recurring.t) GROUP BY i""",
                """UNION SELECT i, least(min(t.v), min(old.v)) FROM t JOIN m USING (k)
                LEFT JOIN recurring.t old ON old.k = m.i WHERE i IS NOT NULL GROUP BY i""",
                "UNION SELECT k, least(greatest(v, 0) + 1, 3) FROM t",
                "UNION ALL SELECT k, v + 2 FROM recurring.t WHERE v BETWEEN -9 AND 5",
            ]
        )
        reading = rng.choice(["FROM t", "FROM t", "SELECT count(*), max(v) FROM t", "SELECT k FROM t WHERE v < 2"])
        return f"WITH RECURSIVE t(k, v) USING KEY (k) AS ({first} {body}) {reading}"

    def reachable(self):
        first = f"SELECT k FROM (SELECT {self.first()}) f(k, v) GROUP BY k"
        body = f"SELECT i FROM t JOIN m USING (k) WHERE v > {self.factor()} {self.rng.choice(['GROUP BY i', ''])}"
        return f"WITH RECURSIVE t(k) AS ({first} UNION {body}) SELECT count(*) FROM t"


class SessionWorld(World):
    """Its writes also hide tables behind temporary ones, which kernels make. Half of its queries are loops."""

    def __init__(self, session, seed):
        super().__init__(session, seed)
        rng = self.rng
        kind, extent = rng.choice(KINDS), rng.choice([1, 2, 3, 4, 5, 6, 8])
        self.index = Index("k", kind, extent)
        self.looped = [
            Relation(name, {key: Index(key, kind, extent) for key in keys}, [Value("v")], value_types=[value])
            for name, keys, value in zip("mxy", ("ik", "k", "k"), rng.choices(VALUE_TYPES, k=3), strict=True)
        ]
        self.loops = []
        for table in self.looped:
            self.both(f"CREATE OR REPLACE TABLE {table.sql} AS {tables.rows(rng, table)}")

    def run(self, cases):
        for _ in range(cases // 2):
            if self.rng.random() < 0.2:
                table = self.rng.choice(self.looped)
                self.both(self.rng.choice([self.change, self.hide])(table))
            if not self.loops or self.rng.random() < 0.6:
                loop = Loop(self.rng, self.index)
                self.loops.append((loop.text(), False, loop.slots))
                self.ask(*self.loops[-1])
            else:
                self.ask(*self.rng.choice(self.loops[-2:]))
        return super().run(cases - cases // 2)

    def ask(self, text, ordered, slots):
        self.db.sql("DROP TABLE IF EXISTS answer; DROP TABLE IF EXISTS kept")
        super().ask(text, ordered, slots)

    def hide(self, table):
        keys, name = ", ".join(table.keys), table.sql
        values = ", ".join(f"{self.rng.choice(['max(-{})', 'min({})']).format(v.sql)} AS {v.sql}" for v in table.values)
        return f"CREATE OR REPLACE TEMP TABLE {name} AS SELECT {keys}, {values} FROM {name} GROUP BY ALL"

    def write(self):
        for _ in range(self.rng.randint(1, 3)):
            table = self.rng.choice(self.tables)
            hide, change = self.hide(table), self.change(table)
            for sql in self.rng.choice(
                [[hide]] * 4
                + [[change], [f"DROP TABLE IF EXISTS temp.{table.sql}"], [hide, change]]
                + [["BEGIN", hide, change, "ROLLBACK"], ["BEGIN", f"FROM {table.sql}", hide, "ROLLBACK"]]
            ):
                self.log.append(sql)
                self.answers(sql, None, "always")
        self.counts["session tables"] += sum(table["temporary"] for table in self.db.tables())


def run_worlds(seeds, device):
    counts = Counter()
    with start(device=device, log_level="error") as server, einquery.connect(server.flight_url, progress=False) as db:
        for seed in seeds:
            with db.session() as session:
                world = SessionWorld(session, seed)
                try:
                    world.run(CASES_PER_WORLD)
                except AssertionError as error:
                    counts["differences"] += 1
                    print(f"seed {seed}: {str(error)[:400]}\n    {world.log[-1]}\n", flush=True)
            counts += world.counts
    return counts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=5000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + -(-args.cases // CASES_PER_WORLD))
    with concurrent.futures.ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        shares = [seeds[job :: args.jobs] for job in range(args.jobs)]
        counts = sum(pool.map(run_worlds, shares, [args.device] * args.jobs), Counter())
    for name, count in counts.most_common(32):
        print(f"{name}: {count:,} ({count / counts['cases']:.1%})")
    print(f"{counts['differences']} differences")
    return bool(counts["differences"])


if __name__ == "__main__":
    sys.exit(main())
