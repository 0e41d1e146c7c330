"""Repeated brief requests run on the event loop. They must stay fresh, and never write twice or hold the loop."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import einquery
from einquery_server.api.http import brief
from einquery_server.api.service import Service
from support.servers import ENDLESS, eventually, http_client, is_idle, query, refusal, rows, start

PRODUCT = "SELECT i, SUM(a.v * b.v) AS v FROM a JOIN b USING (k) GROUP BY i ORDER BY i"
TOTAL = "SELECT SUM(v) FROM ones"


@pytest.fixture(scope="module")
def server():
    with start(workers=2) as running:
        yield running


@pytest.fixture
def total(db, http, on_loop):
    db.upload("ones", np.ones((30, 20)), dims=("i", "k"), mode="replace")
    return lambda **options: query(http, TOTAL, route="always", **options)


@pytest.fixture(autouse=True)
def on_loop(monkeypatch, server):
    """For each run of a request, whether the loop's thread made it. However slow the machine, all count as brief."""
    monkeypatch.setattr(brief, "BRIEF_S", 60)
    monkeypatch.setattr(brief, "GIVE_UP_S", 60)
    seen, compute = [], Service.compute

    def spy(self, request, job):
        seen.append(threading.current_thread().name == "einquery-loop")
        return compute(self, request, job)

    monkeypatch.setattr(Service, "compute", spy)
    yield seen
    eventually(lambda: is_idle(server))


def test_every_repeat_runs_its_kernels_and_sees_each_write(db, http, on_loop):
    rng = np.random.default_rng(0)
    b = rng.standard_normal(20)
    db.upload("b", b, dims="k")
    for _ in range(3):
        db.upload("a", a := rng.standard_normal((30, 20)), dims=("i", "k"), mode="replace")
        for path, body in (
            ("query", {"sql": PRODUCT, "options": {"route": "always"}}),
            ("einsum", {"equation": "ik,k", "operands": ["a", "b"]}),
        ):
            on_loop.clear()
            for _ in range(5):
                answer = http.post(f"/v1/{path}", json=body).json()
                np.testing.assert_allclose([v for _, v in answer["rows"]], a @ b)
                assert any("kernel" in step for step in answer["stats"]["steps"])
            assert on_loop == [False, False, False, True, True]
    db.drop("a")
    assert "no table" in refusal(http.post("/v1/einsum", json=body), 404)


def test_what_duckdb_answers_stays_with_the_workers(http, on_loop):
    assert len({rows(http, "SELECT random()")[0][0] for _ in range(6)}) == 6
    assert not any(on_loop)


def test_writes_happen_once_each(http):
    rows(http, "CREATE TABLE log (n INT); CREATE SEQUENCE counter")
    for _ in range(6):
        rows(http, "INSERT INTO log VALUES (1)")
    for _ in range(6):
        assert rows(http, "BEGIN; INSERT INTO log VALUES (1); SELECT count(*) FROM log; ROLLBACK") == [[7]]
    assert [rows(http, "SELECT nextval('counter')")[0][0] for _ in range(6)] == [1, 2, 3, 4, 5, 6]
    assert rows(http, "SELECT count(*) FROM log") == [[6]]


def test_a_request_that_turns_slow_moves_to_a_worker(total, on_loop, monkeypatch):
    for _ in range(4):
        total(timeout_s=1)
    spy = Service.compute
    monkeypatch.setattr(brief, "GIVE_UP_S", 0.01)
    monkeypatch.setattr(
        Service, "compute", lambda self, request, job: spy(self, request.model_copy(update={"sql": ENDLESS}), job)
    )
    on_loop.clear()
    for _ in range(2):
        assert "timeout_s" in refusal(total(timeout_s=1), 408)
    assert on_loop == [True, False, False]


def test_the_loop_runs_nothing_beside_a_long_request(server, total, on_loop):
    for _ in range(4):
        total()
    del on_loop[0]
    with ThreadPoolExecutor(1) as pool, einquery.connect(server.flight_url) as other:
        long = pool.submit(other.sql, ENDLESS, timeout_s=60, route="never")
        eventually(lambda: len(on_loop) == 4)
        assert total().json()["rows"] == [[600]]
        for job in server.service.gate._snapshot():
            job.cancel()
        assert isinstance(long.exception(), einquery.Error)
    eventually(lambda: is_idle(server))
    assert on_loop[2:] == [True, False, False]
    assert [total().json()["rows"] for _ in range(3)] == [[[600]]] * 3
    assert on_loop[-1]


def test_a_read_token_gains_nothing_from_what_the_full_one_repeats():
    with start(token="full", read_token="read") as own, http_client(own, "full") as full:
        rows(full, "CREATE TABLE t (n INT)")
        for _ in range(4):
            rows(full, "BEGIN; DELETE FROM t; ROLLBACK")
        with http_client(own, "read") as read:
            refusal(query(read, "BEGIN; DELETE FROM t; ROLLBACK"), 403)
