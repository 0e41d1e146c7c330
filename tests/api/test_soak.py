"""Many clients mix queries, einsum, uploads, writes and sessions. `make soak` runs it at full length.

Every matrix is a fixed pattern of small integers plus one number, its generation, so each answer is exact and tells
which writes it saw. It must be of generations that were current at some moment while the request ran.
"""

import contextlib
import itertools
import math
import random
import statistics
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

import einquery
from einquery_server.cli.launch import local_server
from support.servers import ARROW, http_client
from support.uploads import npy

CLIENTS = 32
MATRICES = 8
SESSIONS = ["--session-timeout-s", "8", "--lock-timeout-s", "4"]
PRODUCT = "SELECT a.i, b.j, SUM(a.v * b.v) AS v FROM m{} a JOIN m{} b ON a.j = b.i GROUP BY ALL"
BALANCE = "SELECT (SELECT min(v) FROM p) AS moved, SUM(p.v * q.v) AS total FROM p JOIN q USING (i)"


class Matrix:
    """A table's history, as its writers saw it."""

    def __init__(self, number, size):
        self.name, self.formula = f"m{number}", f"(i * {number + 2} + j * j) % 7"
        i, j = np.indices((size, size))
        self.pattern = ((i * (number + 2) + j * j) % 7).astype(float)
        self._writes, self._generations, self._lock = {}, itertools.count(), threading.Lock()

    @contextlib.contextmanager
    def writing(self):
        with self._lock:
            generation = next(self._generations)
            self._writes[generation] = span = [time.monotonic(), math.inf]
        yield generation
        span[1] = time.monotonic()

    def possible(self, asked):
        """The generations that a request made at `asked` may see: those that no write had surely replaced by then."""
        with self._lock:
            latest = max(start for start, end in self._writes.values() if end < asked)
            return [generation for generation, (_, end) in self._writes.items() if end >= latest]


class User:
    def __init__(self, number, matrices, db, http):
        self.number, self.matrices, self.db, self.http = number, matrices, db, http
        self.random = random.Random(number)
        self.logged = 0
        self.devices = Counter()

    def run(self, deadline, failed):
        reads = [self.sql_product, self.http_product, self.einsum_product, self.einsum_inline, self.balance]
        writes = [self.upload, self.upload_rows, self.put, self.update, self.transfer, self.append, self.own_table]
        writes += [self.session_table, self.session_transfer, self.abandoned_transaction]
        done = Counter()
        try:
            for action in itertools.cycle(self.random.sample(3 * reads + writes, 3 * len(reads) + len(writes))):
                action()
                done[action.__name__] += 1
                if time.monotonic() > deadline or failed.is_set():
                    return done
        except BaseException:
            failed.set()
            raise

    def check_product(self, compute):
        x, y = (self.random.randrange(MATRICES) for _ in range(2))
        a, b, asked = self.matrices[x], self.matrices[y], time.monotonic()
        got = compute(x, y)
        pairs = [(g, h) for g in a.possible(asked) for h in b.possible(asked) if x != y or g == h]
        likely = [(g, h) for g, h in pairs if got[0, 0] == (a.pattern[0] + g) @ (b.pattern[:, 0] + h)]
        assert any(np.array_equal(got, (a.pattern + g) @ (b.pattern + h)) for g, h in likely), (x, y, pairs)

    def counted(self, result):
        self.devices.update({step["device"] for step in result.stats["steps"] if step["op"] == "contract"})
        return result.to_numpy()

    def sql_product(self):
        route = self.random.choice(["auto", "always"])
        self.check_product(lambda x, y: self.counted(self.db.sql(PRODUCT.format(x, y), route=route)))

    def einsum_product(self):
        self.check_product(lambda x, y: self.counted(self.db.einsum("ik,kj", *map(self.operand, (x, y)))))

    def operand(self, number):
        return {"table": f"m{number}", "dims": ["i", "j"]}

    def http_product(self):
        def compute(x, y):
            body = {"sql": PRODUCT.format(x, y), "options": {"route": "always"}}
            response = self.http.post("/v1/query", json=body, headers={"Accept": ARROW})
            assert response.status_code == 200, response.text
            i, j, v = (column.to_numpy() for column in pa.ipc.open_stream(response.content).read_all().columns)
            got = np.full_like(self.matrices[0].pattern, np.nan)
            got[i, j] = v
            assert len(v) == got.size
            return got

        self.check_product(compute)

    def einsum_inline(self):
        rows, depth = self.random.randint(1, 60), self.random.randint(1, 60)  # new shapes must not pile up as plans
        x = np.arange(float(rows * depth)).reshape(rows, depth)
        assert np.array_equal(self.counted(self.db.einsum("ik,jk", x, x)), x @ x.T)

    def upload(self):
        matrix = self.random.choice(self.matrices)
        with matrix.writing() as generation:
            self.db.upload(matrix.name, matrix.pattern + generation, mode="replace")

    def upload_rows(self):
        """In another order, so that the table is scanned and its layout inferred."""
        matrix = self.random.choice(self.matrices)
        j, i = np.indices(matrix.pattern.shape).reshape(2, -1)
        with matrix.writing() as generation:
            rows = pa.table({"i": i, "j": j, "v": matrix.pattern[i, j] + generation})
            self.db.upload(matrix.name, rows, mode="replace")

    def put(self):
        matrix = self.random.choice(self.matrices)
        with matrix.writing() as generation:
            response = self.http.put(f"/v1/tables/{matrix.name}?mode=replace", content=npy(matrix.pattern + generation))
            assert response.status_code == 200, response.text

    def update(self):
        matrix = self.random.choice(self.matrices)
        with matrix.writing() as generation:
            self.db.sql(f"UPDATE {matrix.name} SET v = {matrix.formula} + ?", [generation])

    def transfer(self):
        self.db.sql("BEGIN; UPDATE p SET v = v + 1; UPDATE q SET v = v - 1; COMMIT")

    def balance(self):
        """Its kernel part and its DuckDB part must see both halves of the same transfers."""
        (row,) = self.db.sql(BALANCE, route="always").to_arrow().to_pylist()
        assert row["total"] == sum((i + row["moved"]) * (i - row["moved"]) for i in range(100))

    def append(self):
        self.logged += self.db.upload("log", pa.table({"who": [self.number] * 10}), mode="append")
        assert self.db.sql("SELECT count(*) FROM log WHERE who = ?", [self.number]).to_numpy() == self.logged

    def own_table(self):
        name = f"own{self.number}"
        self.check_product(lambda x, y: self.stored(name, PRODUCT.format(x, y)))
        self.db.drop(name)

    def session_table(self):
        with self.db.session() as session:
            x = np.arange(float(self.random.randint(1, 60)))
            session.upload("w", x, temporary=True)  # every session's has this name

            def product(x, y):
                session.sql(f"CREATE OR REPLACE TEMP TABLE r AS {PRODUCT.format(x, y)}", route="always")
                return session.sql("FROM r").to_numpy()

            self.check_product(product)
            assert session.einsum("i,i", "w", "w").to_numpy() == x @ x

    def session_transfer(self):
        """A transaction that others have waited too long for is refused whole, and can be run again."""
        with self.db.session() as session:
            while True:
                try:
                    for sql in ("BEGIN", "UPDATE p SET v = v + 1", "UPDATE q SET v = v - 1", "COMMIT"):
                        session.sql(sql)
                    return
                except einquery.Error as error:
                    if error.code not in ("busy", "transaction_aborted"):
                        raise
                with contextlib.suppress(einquery.Error):  # a COMMIT that fails has ended the transaction
                    session.sql("ROLLBACK")

    def abandoned_transaction(self):
        """The session is never ended, and its rows must never be seen."""
        headers = {"Einquery-Session": self.http.post("/v1/sessions").json()["id"]}
        sql = f"CREATE TEMP TABLE big AS FROM range(50000); BEGIN; INSERT INTO lost{self.number} FROM big"
        response = self.http.post("/v1/query", json={"sql": sql}, headers=headers)
        assert response.status_code == 200, response.text

    def stored(self, name, select):
        self.db.sql(f"CREATE TABLE {name} AS {select}", route="always")
        return self.db.sql(f"FROM {name}").to_numpy()


def test_every_answer_matches_a_committed_state(device, request, tmp_path):
    psutil = pytest.importorskip("psutil")
    full, on_gpu = request.config.getoption("--full"), device != "cpu"
    seconds = (120 if on_gpu else 300) if full else 1.5
    seconds = request.config.getoption("--soak-seconds") or seconds
    size = 384 if on_gpu else 64
    # Room for most of the matrices, but not for them all beside the results in flight.
    budget = ["--device-memory", "16MiB"] if on_gpu else []
    matrices = [Matrix(number, size) for number in range(MATRICES)]
    with contextlib.ExitStack() as stack:
        server = stack.enter_context(
            local_server("--device", device, *budget, *SESSIONS, database=str(tmp_path / "soak.duckdb"))
        )
        connect = lambda: stack.enter_context(einquery.connect(server.flight_url, progress=False))  # noqa: E731
        users = [User(n, matrices, connect(), stack.enter_context(http_client(server))) for n in range(CLIENTS)]
        db = users[0].db
        db.sql("CREATE TABLE p AS SELECT range AS i, i::DOUBLE AS v FROM range(100); CREATE TABLE q AS FROM p")
        db.sql("CREATE TABLE log (who BIGINT)")
        db.sql(";".join(f"CREATE TABLE lost{n} (n BIGINT)" for n in range(CLIENTS)))
        for matrix in matrices:
            with matrix.writing() as generation:
                db.upload(matrix.name, matrix.pattern + generation)

        process, megabytes, failed = psutil.Process(server.process.pid), [], threading.Event()
        deadline = time.monotonic() + seconds
        with ThreadPoolExecutor(CLIENTS) as pool:
            running = [pool.submit(user.run, deadline, failed) for user in users]
            while time.monotonic() < deadline and not failed.wait(seconds / 200):
                megabytes.append(process.memory_info().rss / 1e6)
            done = sum((each.result() for each in running), Counter())
        assert db.sql("SELECT min(v) FROM p").to_numpy() == done["transfer"] + done["session_transfer"]
        assert not any(db.sql(f"FROM lost{n}").num_rows for n in range(CLIENTS))
        assert db.sql("SELECT count(*) FROM log").to_numpy() == 10 * done["append"]
        assert users[0].http.get("/readyz").json()["ready"]
        (described,) = [each for each in db.devices() if each["name"] == device]

    devices = sum((user.devices for user in users), Counter())
    fifths = [round(statistics.median(part)) for part in np.array_split(megabytes, 5) if len(part)]
    print(f"\n{done.total()} actions in {seconds} s: {dict(done)}\ncontractions: {dict(devices)}")
    print(f"server memory by fifths, MB: {fifths}; { ({k: v for k, v in described.items() if 'memory' in k}) }")
    assert devices[device]
    if full:
        assert fifths[4] <= 1.1 * fifths[2], "memory is still growing"
