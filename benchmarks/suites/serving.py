"""A shared server: a small warm query's time and rate, how soon a worker is freed, and /healthz under load.

The load comes from other processes, each with one request in flight at a time.
"""

from __future__ import annotations

import contextlib
import functools
import http.client
import json
import multiprocessing
import os
import re
import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import numpy as np
from pyarrow import flight

import einquery
from benchmarks.harness import Bench, Row, median_ms, once_ms
from benchmarks.suites._flight import bare_exchange
from einquery_server.cli.launch import HOST, LocalServer, local_server

SIZE = 16
PRODUCT = "SELECT i, j, SUM(a.v * b.v) AS v FROM a JOIN b USING (k) GROUP BY i, j"
ENDLESS = "SELECT sum(hash(range)) FROM range(1_000_000_000_000_000)"
PROCESSES, THREADS = 4, 4
A, B = np.arange(2.0 * SIZE * SIZE).reshape(2, SIZE, SIZE)

# What a client sends over HTTP, and the last number of the right answer's last row, once the rows are sorted.
SMALL = {
    f"{SIZE}^3 SQL product over HTTP": ("query", {"sql": PRODUCT}, (A @ B)[-1, -1]),
    f"{SIZE}^3 einsum over HTTP": ("einsum", {"equation": "ik,kj", "operands": ["a", "b"]}, (A @ B)[-1, -1]),
    "a row looked up by DuckDB, over HTTP": ("query", {"sql": "SELECT v FROM a WHERE i = 3 AND k = 5"}, A[3, 5]),
}
HEAVY = [
    ("query", {"sql": "SELECT range, range / 2 FROM range(20_000)"}, 9999.5),
    ("query", {"sql": "SELECT max(range) FROM range(20_000_000)"}, 19_999_999),
    *SMALL.values(),
]


def run(bench: Bench) -> Iterator[Row]:
    seconds = 0.7 if bench.quick else 1.5
    floor, aim = (500, 2000) if (os.cpu_count() or 1) >= 16 else (None, None)
    pool = ProcessPoolExecutor(PROCESSES, multiprocessing.get_context("spawn"))
    warming = [pool.submit(time.sleep, 0.3) for _ in range(PROCESSES)]
    with pool, local_server("--device", bench.device) as server, einquery.connect(server.flight_url) as db:
        db.upload("a", A, dims=("i", "k"))
        db.upload("b", B, dims=("k", "j"))
        for future in warming:
            future.result()

        yield from _latencies(bench, db)

        def load(client: Callable[..., object], threads: int, duration: float) -> Callable[[], float]:
            running = [pool.submit(_repeat, client, threads, duration) for _ in range(PROCESSES)]
            return lambda: sum(each.result() for each in running)

        clients = {work: functools.partial(_http_client, server.port, [case]) for work, case in SMALL.items()}
        clients[f"{SIZE}^3 SQL product over Flight"] = functools.partial(_flight_client, server.flight_url)
        for work, client in clients.items():
            if bench.wants(work):
                load(client, 1, 0.1)()
                note = f"{PROCESSES * THREADS} clients, {os.cpu_count()} cores"
                yield Row(work, load(client, THREADS, seconds)(), "queries/s", floor=floor, aim=aim, note=note)

        if bench.wants("/healthz"):
            finish = load(functools.partial(_http_client, server.port, HEAVY), 8, 2 * seconds)
            times = _probe(server, 2 * seconds)
            note = (
                f"32 busy clients, {finish():.0f} queries/s; median {statistics.median(times):.1f} ms of {len(times)}"
            )
            yield Row("/healthz under load, slowest", max(times), "ms", floor=100, note=note)
        if bench.wants("worker freed"):
            for how, abandon in (("HTTP client left", _leave), ("Flight deadline", _expire), ("timeout_s", _time_out)):
                slowest = max(_until_free(server, abandon) for _ in range(3))
                yield Row(f"worker freed, slowest of 3: {how}", slowest, "ms", floor=1000)


def _latencies(bench: Bench, db: einquery.Client) -> Iterator[Row]:
    if bench.wants(work := "a small warm kernel query, beside a bare Flight exchange"):
        if not np.array_equal(db.sql(PRODUCT, route="always").to_numpy(), A @ B):
            raise AssertionError("the product differs from NumPy's")
        with bare_exchange() as exchange:
            calls = (lambda: db.sql(PRODUCT, route="always"), exchange)
            rounds = [[median_ms(call, warmups=3) for call in calls] for _ in range(3 if bench.quick else 20)]
        ours, bare = map(statistics.median, zip(*rounds, strict=True))
        yield Row(work, ours, "ms", peer="bare exchange", peer_figure=bare, floor=1 / 8, aim=1 / 2.5)
    for shape in ((384,), (1000, 384)):
        if bench.wants(work := f"a float32 parameter of {' x '.join(map(str, shape))}, outside the engine"):
            vectors = np.random.default_rng(0).random(shape, np.float32)
            yield Row(work, statistics.median(_outside_engine_ms(db, vectors) for _ in range(3)), "ms")


def _outside_engine_ms(db: einquery.Client, vectors: np.ndarray) -> float:
    start = time.perf_counter()
    result = db.sql("SELECT len(?)", [vectors], route="never")
    elapsed_ms = (time.perf_counter() - start) * 1e3
    if result.to_numpy() != len(vectors):
        raise AssertionError("the parameter did not arrive whole")
    return elapsed_ms - result.stats["elapsed_ms"]


def _repeat(client: Callable[[], Callable[[], None]], threads: int, seconds: float) -> float:
    def loop(ask: Callable[[], None]) -> int:
        count = 0
        while time.perf_counter() < start + seconds:
            ask()
            count += 1
        return count

    asks = [client() for _ in range(threads)]
    start = time.perf_counter()
    with ThreadPoolExecutor(threads) as pool:
        return sum(pool.map(loop, asks)) / (time.perf_counter() - start)


def _http_client(port: int, cases: list[tuple[str, dict[str, object], float]]) -> Callable[[], None]:
    link, turn = http.client.HTTPConnection(HOST, port), 0

    def ask() -> None:
        nonlocal turn
        route, body, expected = cases[(turn := turn + 1) % len(cases)]
        link.request("POST", f"/v1/{route}", json.dumps(body).encode())
        answer = json.load(link.getresponse())
        if "rows" not in answer or max(answer["rows"])[-1] != expected:
            raise AssertionError(f"a wrong answer to {body}: {str(answer)[:200]}")

    return ask


def _flight_client(url: str) -> Callable[[], None]:
    db, expected = einquery.connect(url, progress=False), A @ B

    def ask() -> None:
        if not np.array_equal(db.sql(PRODUCT).to_numpy(), expected):
            raise AssertionError("the product differs from NumPy's")

    return ask


def _get(link: http.client.HTTPConnection, path: str) -> str:
    link.request("GET", path)
    return link.getresponse().read().decode()


def _probe(server: LocalServer, seconds: float) -> list[float]:
    link, times, deadline = http.client.HTTPConnection(HOST, server.port), [], time.perf_counter() + seconds
    while time.perf_counter() < deadline:
        times.append(once_ms(lambda: _get(link, "/healthz")))
        time.sleep(0.01)
    return times


PATIENCE_S = 0.1


def _until_free(server: LocalServer, abandon: Callable[[LocalServer], None]) -> float:
    """Milliseconds from the moment that an endless query is given up until the server has no request running."""
    link, start = http.client.HTTPConnection(HOST, server.port), time.perf_counter()
    abandon(server)
    while not re.search(r"^einquery_requests_running 0", _get(link, "/metrics"), re.MULTILINE):
        if time.perf_counter() > start + 10:
            raise AssertionError("the query was never cancelled")
    return (time.perf_counter() - start - PATIENCE_S) * 1e3


def _leave(server: LocalServer) -> None:
    with contextlib.closing(http.client.HTTPConnection(HOST, server.port)) as link:
        link.request("POST", "/v1/query", json.dumps({"sql": ENDLESS}).encode())
        time.sleep(PATIENCE_S)


def _expire(server: LocalServer) -> None:
    with flight.connect(server.flight_url) as client, contextlib.suppress(flight.FlightTimedOutError):
        client.do_get(flight.Ticket(ENDLESS), flight.FlightCallOptions(timeout=PATIENCE_S))


def _time_out(server: LocalServer) -> None:
    with contextlib.closing(http.client.HTTPConnection(HOST, server.port)) as link:
        link.request("POST", "/v1/query", json.dumps({"sql": ENDLESS, "options": {"timeout_s": PATIENCE_S}}).encode())
        if link.getresponse().status != 408:
            raise AssertionError("the query did not time out")
