"""A server is killed at random moments during writes. `make kills` does it 100 times."""

import collections
import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa

import einquery
from einquery_server.cli.launch import local_server

SETUP = """CREATE TABLE entries (n BIGINT PRIMARY KEY); CREATE TABLE total AS SELECT 0::BIGINT AS n;
CREATE TABLE appended (n BIGINT, i BIGINT); CREATE TABLE rewritten AS SELECT 0 AS n, range AS i FROM range(150000)"""
APPENDED_ROWS = 1000


def side(n):
    """Small uploads go through the log. Large ones are written straight to the file, and set off checkpoints."""
    return (3, 100, 700)[n % 3]


class Transactions:
    """Each kind of writer makes its nth write, and finds how many of them a database holds, whole."""

    def write(self, db, n):
        db.sql("BEGIN; INSERT INTO entries VALUES ($1); UPDATE total SET n = $1; COMMIT", [n])

    def find(self, db):
        count, last, total = one(db, "SELECT count(*), coalesce(max(n), 0), (FROM total) FROM entries")
        assert count == last == total
        return total


class Rewrites:
    def write(self, db, n):
        replace = "CREATE OR REPLACE TABLE rewritten AS SELECT n + 1 AS n, i FROM rewritten"
        db.sql(replace if n % 2 else "UPDATE rewritten SET n = n + 1")

    def find(self, db):
        least, most, rows = one(db, "SELECT min(n), max(n), count(DISTINCT i) FROM rewritten")
        assert (least, rows) == (most, 150_000)
        return most


class Arrays:
    def write(self, db, n):
        db.upload("grid", np.full((side(n), side(n)), n), dims=(f"i{n}", "j"), mode="replace")

    def find(self, db):
        if "grid" not in names(db):
            return 0
        least, n, rows = one(db, "SELECT min(v), max(v), count(*) FROM grid")
        assert (least, rows, db.describe("grid")["dims"]) == (n, side(n) ** 2, [f"i{n}", "j"])
        return n


class Appends:
    def write(self, db, n):
        db.upload("appended", streamed(n, APPENDED_ROWS), mode="append")

    def find(self, db):
        rows, count, n = one(db, "SELECT count(*), count(DISTINCT n), coalesce(max(n), 0) FROM appended")
        assert (rows, count) == (n * APPENDED_ROWS, n)
        return n


class NewTables:
    def write(self, db, n):
        db.sql(f'DROP TABLE IF EXISTS "new_{n - 3}"')
        db.upload(f"new_{n}", streamed(n, side(n) ** 2))

    def find(self, db):
        found = [int(name[4:]) for name in names(db) if name.startswith("new_")]
        for n in found:
            described = db.describe(f"new_{n}")
            assert (described["rows"], described["attrs"]) == (side(n) ** 2, n)
        return max(found, default=0)


def streamed(n, rows):
    table = pa.table({"n": np.full(rows, n), "i": np.arange(rows)}, metadata={"einquery:attrs": json.dumps(n)})
    return table.to_reader(max(1, rows // 8))


def one(db, sql):
    return [column[0].as_py() for column in db.sql(sql).to_arrow().columns]


def names(db):
    return [table["name"] for table in db.tables()]


def test_kills_lose_nothing_acknowledged_and_leave_nothing_partial(request, tmp_path):
    kills = 100 if request.config.getoption("--full") else 2
    rng = random.Random(0)
    writers = [Transactions(), Rewrites(), Arrays(), Appends(), NewTables()]
    acknowledged = collections.Counter()

    def write_until_killed(writer, url, running, killed):
        with einquery.connect(url, progress=False) as db:
            try:
                while True:
                    writer.write(db, acknowledged[writer] + 1)
                    acknowledged[writer] += 1
                    running.set()
            except einquery.Error:
                if not killed.is_set():
                    raise

    for life in range(kills + 1):
        with local_server("--device", "cpu", database=str(tmp_path / "db.duckdb")) as server:
            with einquery.connect(server.flight_url, progress=False) as db:
                if not life:
                    db.sql(SETUP)
                for writer in writers:
                    found = writer.find(db)
                    assert found - acknowledged[writer] in (0, 1), writer  # the write in flight may have landed
                    acknowledged[writer] = found
            assert not list(tmp_path.glob("*.damaged-*"))  # a kill is no cause for alarm
            if life == kills:
                break
            running, killed = threading.Event(), threading.Event()
            with ThreadPoolExecutor(len(writers)) as pool:
                jobs = [pool.submit(write_until_killed, each, server.flight_url, running, killed) for each in writers]
                running.wait(60)
                time.sleep(rng.uniform(0, 1))
                killed.set()
                server.process.kill()
            for job in jobs:
                job.result()
    assert acknowledged.total() >= kills
    print(f"\n{kills} kills; writes that survived:", {type(w).__name__: acknowledged[w] for w in writers})
