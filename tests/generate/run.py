"""Run generated queries and writes against a server and against plain DuckDB, and compare every answer.

PYTHONPATH=tests python -m generate.run --cases 20000 --jobs 2 --device cpu [--large]
"""

import argparse
import concurrent.futures
import multiprocessing
import random
import re
import sys
import tempfile
import threading
from collections import Counter
from dataclasses import replace
from functools import partial
from unittest import mock

import duckdb

import einquery
from einquery_server.engine.route.select import PLANNER_FAULT
from einquery_server.frontend import narrow
from generate import large, tables
from generate.compare import assert_same
from generate.queries import Query
from generate.statistics import StatisticalQuery
from support.servers import start

QUERIES = (Query, Query, StatisticalQuery)
CASES_PER_WORLD = 25
MOST_ROWS, MOST_SECONDS = 100_000, 0.3  # of DuckDB's answer over large tables; other queries are passed over


class World:
    """The same tables, views and macros in a server and in plain DuckDB."""

    on_disk = False

    def __init__(self, db, seed, maker=tables, queries=QUERIES):
        self.maker, self.queries = maker, queries
        self.db, self.rng, self.oracle = db, random.Random(seed), duckdb.connect(config={"threads": 1})
        self.oracle.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        self.log, self.counts, self.asked = [], Counter(), []
        pool = maker.indices(self.rng)
        self.tables = [tables.table(self.rng, name, pool) for name in "abcd"]
        self.views = [replace(self.tables[0], sql="seen"), replace(self.tables[1], sql='"é"')]
        self.both("CREATE OR REPLACE MACRO clock() AS now() + INTERVAL 0 DAY")
        self.both("CREATE OR REPLACE VIEW lately AS SELECT current_timestamp + INTERVAL 0 DAY AS t")
        self.both("CREATE OR REPLACE MACRO scaled(x) AS x * 2")
        for table in self.tables:
            self.both(f"CREATE OR REPLACE TABLE {table.sql} AS {self.maker.rows(self.rng, table)}")
        self.both("CREATE OR REPLACE VIEW seen AS SELECT * FROM a")
        self.both('CREATE OR REPLACE VIEW "é" AS SELECT * FROM b')

    def run(self, cases):
        """Half of the queries have been asked before, with other values and perhaps of other data."""
        with mock.patch.object(narrow, "_CHEAP", self.rng.choice([1, narrow._CHEAP])):  # so small axes get windows too
            for _ in range(cases):
                if self.rng.random() < 0.25:
                    self.write()
                if not self.asked or self.rng.random() < 0.5:
                    query = self.rng.choice(self.queries)(self.rng, [*self.tables, *self.views])
                    self.asked.append((query.finished(), query.ordered, query.slots))
                    self.ask(*self.asked[-1])
                else:
                    self.ask(*self.rng.choice(self.asked[-3:]))
        return self.counts

    def both(self, sql):
        self.log.append(sql)
        self.answers(sql, None, "always")

    def answers(self, sql, params, route):
        """Both sides' answers, or two Nones if both refuse."""
        try:
            want = self.oracle.execute(sql, params).to_arrow_table()
        except duckdb.Error as error:
            want = error
            if "BEGIN" in sql:
                self.oracle.execute("ROLLBACK")
        try:
            got = self.db.sql(sql, params, route=route)
            got.to_arrow()
        except einquery.Error as error:
            assert isinstance(want, Exception), f"it fails, and DuckDB does not: {error}"
            return None, None
        assert not isinstance(want, Exception), f"it answers, and DuckDB fails: {want}"
        assert not any(PLANNER_FAULT in reason for reason in got.stats["declined"]), got.stats["declined"]
        return got, want

    def ask(self, text, ordered, slots):
        rng, in_transaction = self.rng, self.rng.random() < 0.05
        sql, params = slots.fill(text, self.oracle, with_parameters=not in_transaction)
        if self.maker is large and not self.is_affordable(sql, params):
            self.counts["passed over"] += 1
            return
        if in_transaction:  # it must see its own uncommitted write, and leave no trace of it
            sql = f"BEGIN; {self.change(rng.choice(self.tables))}; CREATE TEMP TABLE answer AS {sql}; "
            sql += "CREATE TEMP TABLE kept AS FROM answer; COMMIT; FROM kept"
            self.oracle.execute("DROP TABLE IF EXISTS answer; DROP TABLE IF EXISTS kept")
        self.log.append(f"{sql} -- {params}")
        route = rng.choice(["always"] * 9 + ["auto"])
        got, want = self.answers(sql, params, route)
        self.counts["cases"] += 1
        if got is None:
            self.counts["refused by both"] += 1
            return
        rounds_to_float = "3::FLOAT" in sql or any("FLOAT" in table.value_types for table in self.tables)
        assert_same(got.to_arrow(), want, ordered, tolerance=2e-6 if rounds_to_float else 1e-9)
        steps = got.stats["steps"]
        self.counts["on a kept plan"] += not got.stats["planned"] and any(step["device"] != "duckdb" for step in steps)
        self.counts["routed"] += any(step["device"] != "duckdb" for step in steps)
        self.counts.update({f"with {step['op']}" for step in steps if step["op"] not in ("load", "emit", "view")})
        self.counts.update({f"declined: {_gist(reason)}" for reason in got.stats["declined"]})
        if not sql.startswith("BEGIN"):
            self.log.pop()

    def is_affordable(self, sql, params):
        """A query that DuckDB refuses is passed over too. Only the small tables compare errors."""
        timer = threading.Timer(MOST_SECONDS, self.oracle.interrupt)
        timer.start()
        try:
            return len(self.oracle.execute(sql, params).to_arrow_table()) <= MOST_ROWS
        except (duckdb.Error, OSError):
            return False
        finally:
            timer.cancel()
            timer.join()

    def change(self, table):
        rng = self.rng
        key, index = rng.choice(list(table.keys.items()))
        where = f"WHERE {key} = {index.label(rng.randrange(index.extent))}"
        return rng.choice(
            [
                f"UPDATE {table.sql} SET v = {rng.choice(['-v', '1', 'NULL'])} {where}",
                f"UPDATE {table.sql} SET {key} = {index.label(0)} {where}",
                f"DELETE FROM {table.sql} {where}",
                f"INSERT INTO {table.sql} SELECT * FROM {table.sql} {where} ORDER BY ALL LIMIT 3",
                f"CREATE OR REPLACE TABLE {table.sql} AS {self.maker.rows(rng, table)}",
            ]
        )

    def write(self):
        rng, table = self.rng, self.rng.choice(self.tables)
        keys, name = ", ".join(table.keys), table.sql
        values = ", ".join(f"MAX(-{value.sql}) AS {value.sql}" for value in table.values)
        self.both(
            rng.choice(
                [self.change(table)] * 5
                + [f"UPDATE {name} SET v = {rng.choice(['-v', 'v // 2', '1 - abs(sign(v))'])}"] * 3
                + [
                    f"BEGIN; {self.change(table)}; SELECT SUM(v) FROM {name}; ROLLBACK",
                    f"CREATE OR REPLACE TABLE {name} AS SELECT {keys}, {values} FROM {name} GROUP BY ALL",
                    f"INSERT INTO {name} BY NAME SELECT {keys}, {values} FROM {name} GROUP BY ALL ORDER BY ALL LIMIT 2",
                    f"ALTER TABLE {name} RENAME TO old; CREATE TABLE {name} AS FROM old WHERE v <> 1; DROP TABLE old",
                    f"CREATE OR REPLACE VIEW seen AS SELECT * FROM a WHERE v <> {rng.randint(0, 2)}",
                    f"CREATE OR REPLACE MACRO scaled(x) AS x * {rng.randint(1, 3)}",
                ]
            )
        )


def _gist(reason):
    return re.sub(r"^(\w+|a subquery|an arm of a union): |\(.*\)|[\d,]+", "", reason)[:70]


def run_worlds(seeds, kind, device, is_large):
    counts = Counter()
    with (
        tempfile.TemporaryDirectory() as folder,
        start(device=device, database=f"{folder}/db" if kind.on_disk else ":memory:", log_level="error") as server,
        einquery.connect(server.flight_url, progress=False) as db,
    ):
        for seed in seeds:
            world = kind(db, seed, large if is_large else tables)
            try:
                world.run(CASES_PER_WORLD)
            except AssertionError as error:
                counts["differences"] += 1
                print(f"seed {seed}: {str(error)[:400]}\n    {world.log[-1]}\n", flush=True)
            counts += world.counts
    return counts


def main(kind=World):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=int, default=20_000)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=1)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--large", action="store_true", help="use tables of thousands of rows")
    args = parser.parse_args()
    seeds = range(args.first_seed, args.first_seed + -(-args.cases // CASES_PER_WORLD))
    with concurrent.futures.ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        shares = [seeds[job :: args.jobs] for job in range(args.jobs)]
        work = partial(run_worlds, kind=kind, device=args.device, is_large=args.large)
        counts = sum(pool.map(work, shares), Counter())
    for name, count in counts.most_common(32):
        print(f"{name}: {count:,} ({count / counts['cases']:.1%})")
    print(f"{counts['differences']} differences")
    return bool(counts["differences"])


if __name__ == "__main__":
    sys.exit(main())
