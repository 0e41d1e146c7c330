"""A device that is short of memory, fails, or is busy when its request is cancelled."""

import contextlib
import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse

import einquery
from einquery_server.runtime import devices, opening
from einquery_server.tensor.pages import populate
from support.blocks import PRODUCT, MockCard, serving, steps, upload_product
from support.servers import eventually, http_client, is_idle

KiB = 1 << 10


@pytest.fixture
def cards(monkeypatch):
    """The cards that servers open from now on are mocks, and are listed here."""
    opened = []
    monkeypatch.setattr(opening, "CudaBackend", lambda *given: opened.append(MockCard(*given)) or opened[-1])
    monkeypatch.setattr(devices, "Measurer", lambda chosen: None)  # its launches would be counted
    return opened


@contextlib.contextmanager
def no_collector():
    """Device memory must come back when its last reference goes, not when cycles are next collected."""
    gc.disable()
    try:
        yield
    finally:
        gc.enable()


def ran_on(result):
    return {step["device"] for step in steps(result.stats, "contract")}


def test_pressure_evicts_then_streams_then_moves_to_the_cpu(device, request):
    if device == "cpu":
        request.getfixturevalue("cards")
    with serving(device="cuda:0", device_memory=1024 * KiB) as (server, db):
        arrays = np.random.default_rng(0).standard_normal((6, 160, 160))
        for number, array in enumerate(arrays):
            db.upload(f"t{number}", array, dims=("i", "j"))
        for number in (*range(6), 0):
            result = db.einsum(PRODUCT, f"t{number}", f"t{number}")
            np.testing.assert_allclose(result.to_numpy(), arrays[number] @ arrays[number], atol=1e-11)
            assert [(step["device"], "blocks" in step) for step in steps(result.stats, "contract")] == [
                ("cuda:0", False)
            ]
        assert server.engine.counters()["device_evictions_total"] >= 3

        a, b = upload_product(db, 400, 500, 300)
        result = db.einsum(PRODUCT, "a", "b")
        np.testing.assert_allclose(result.to_numpy(), a @ b, atol=1e-11)
        assert [(step["device"], step["streamed"]) for step in steps(result.stats, "contract")] == [("cuda:0", True)]

        rows = np.random.default_rng(1).random((200_000, 2))  # a ranking needs all the sums at once
        db.upload("r", rows, dims=("i", "j"))
        result = db.sql("SELECT i, SUM(v * v) AS s FROM r GROUP BY i ORDER BY s DESC, i LIMIT 3", route="always")
        assert result.to_arrow()["i"].to_pylist() == np.argsort(-(rows**2).sum(1))[:3].tolist()
        assert result.stats["declined"][0].startswith("ran on the CPU: cuda:0 has too little memory")


def test_the_rows_of_a_sparse_table_stream_through_a_small_card(device, request):
    if device == "cpu":
        request.getfixturevalue("cards")
    random = np.random.default_rng(0)
    matrix, dense = scipy.sparse.random_array((20_000, 2000), density=0.005, rng=random), random.random((2000, 4))
    with serving(device="cuda:0", device_memory=1024 * KiB) as (_, db):
        db.upload("a", matrix, dims=("i", "k"))
        result = db.einsum(PRODUCT, "a", dense)
        np.testing.assert_allclose(result.to_numpy(), matrix @ dense, atol=1e-11)
        assert [(step["device"], step["streamed"]) for step in steps(result.stats, "segments")] == [("cuda:0", True)]


def test_what_the_host_cannot_hold_is_refused():
    with serving(host_memory=1024 * KiB) as (_, db):
        with pytest.raises(einquery.Error, match="host_memory"):
            db.einsum("i,j->ij", np.ones(400), np.ones(400))
        assert db.einsum("i,i->", np.ones(400), np.ones(400)).to_numpy() == 400


def test_an_evicted_tensor_lives_on_while_it_is_in_use(cards):
    with serving(device="cuda:0", device_memory=1024 * KiB) as (server, db), ThreadPoolExecutor(1) as thread:
        a, b = upload_product(db, 160, 160, 160)
        (card,), go_on = cards, threading.Event()
        card.before_launch = lambda: card.launches > 1 or go_on.wait(30)
        first = thread.submit(db.einsum, PRODUCT, "a", "b")
        eventually(lambda: card.launches)
        other = np.random.default_rng(1).standard_normal((200, 200))
        np.testing.assert_allclose(db.einsum(PRODUCT, other, other).to_numpy(), other @ other, atol=1e-11)
        assert server.engine.counters()["device_evictions_total"] >= 2
        assert card.info().memory_used >= a.nbytes + b.nbytes
        go_on.set()
        np.testing.assert_allclose(first.result().to_numpy(), a @ b, atol=1e-11)


def test_requests_that_compete_for_a_small_card_are_all_right(device, request):
    if device == "cpu":
        request.getfixturevalue("cards")
    with serving(device="cuda:0", device_memory=1024 * KiB) as (_, db), ThreadPoolExecutor(6) as threads:
        arrays = [np.random.default_rng(size).standard_normal((size, size)) for size in (30, 120, 170, 200, 280, 330)]
        for array, result in zip(arrays * 2, threads.map(lambda x: db.einsum(PRODUCT, x, x), arrays * 2), strict=True):
            np.testing.assert_allclose(result.to_numpy(), array @ array, atol=1e-11)


@pytest.mark.parametrize("options", [{}, {"block_size": 16}])
def test_after_a_fatal_error_the_server_continues_on_the_cpu(cards, options):
    with serving(device="cuda:0") as (server, db), http_client(server) as http:
        a, b = upload_product(db, 40, 40, 40)
        assert ran_on(db.einsum(PRODUCT, "a", "b", **options)) == {"cuda:0"}
        cards[0].before_launch = lambda: setattr(cards[0], "broken", True)
        result = db.einsum(PRODUCT, "a", "b", **options)
        np.testing.assert_allclose(result.to_numpy(), a @ b, atol=1e-12)
        assert (ran_on(result), result.stats["declined"]) == ({"cpu"}, ["ran on the CPU: cuda:0 has failed"])
        launches, ready = cards[0].launches, http.get("/readyz")
        assert (ready.status_code, ready.json()["devices"]) == (200, ["cpu"])
        assert "ILLEGAL_ADDRESS" in ready.json()["failed"]["cuda:0"]
        assert ran_on(db.einsum(PRODUCT, "a", "b", **options)) == {"cpu"}
        assert cards[0].launches == launches


def test_the_other_cards_go_on_when_one_fails(cards):
    with serving(device="cuda:0,cuda:1") as (server, db):
        a, b = upload_product(db, 40, 40, 40)
        cards[1].broken = True
        result = db.einsum(PRODUCT, "a", "b", block_size=16)
        np.testing.assert_allclose(result.to_numpy(), a @ b, atol=1e-12)
        assert ran_on(result) == {"cuda:0"}
        assert list(server.engine.readiness()["failed"]) == ["cuda:1"]


def test_a_small_query_goes_to_the_card_that_is_idle(cards):
    with serving(device="cuda:0,cuda:1") as (_, db), ThreadPoolExecutor(1) as thread:
        go_on, ones = threading.Event(), np.ones((2, 2))
        cards[0].before_launch = lambda: go_on.wait(30)
        first = thread.submit(db.einsum, PRODUCT, ones, ones)
        eventually(lambda: cards[0].launches)
        assert ran_on(db.einsum(PRODUCT, ones, ones)) == {"cuda:1"}
        go_on.set()
        assert ran_on(first.result()) == {"cuda:0"}


def test_a_timed_out_request_leaves_during_a_block_and_starts_no_other(cards):
    with serving(device="cuda:0") as (server, db), no_collector():
        upload_product(db, 64, 64, 64)
        db.explain(PRODUCT, "a", "b")
        (card,), go_on = cards, threading.Event()
        card.before_launch = lambda: go_on.wait(30)
        with pytest.raises(einquery.Error, match="timed out"):
            db.einsum(PRODUCT, "a", "b", block_size=16, timeout_s=0.5)
        eventually(lambda: is_idle(server))
        go_on.set()
        eventually(lambda: not any(thread.name.startswith("einquery-lane") for thread in threading.enumerate()))
        assert card.launches == 1
        assert card.info().memory_used <= 2 * 64 * 64 * 8


def test_backing_a_result_with_pages_changes_no_cell():
    array = np.empty(1 << 25)
    array[:: 1 << 16] = 7
    populate(array, threading.Event())
    eventually(lambda: not any(thread.name == "einquery-pages" for thread in threading.enumerate()))
    assert (array[:: 1 << 16] == 7).all()


def test_a_long_step_on_the_cpu_is_cut_so_that_it_can_be_cancelled(server, db):
    db.upload("x", np.random.default_rng(0).random(1 << 17), dims=("i",))
    sql = "SELECT SUM(exp(-(a.v - b.v) * (a.v - b.v))) FROM x a, x b"  # 2^34 cells
    assert steps(db.explain(sql, route="always"), "reduce")[0]["blocks"] > 20
    with pytest.raises(einquery.Error, match="timed out"):
        db.sql(sql, route="always", timeout_s=0.3)
    eventually(lambda: is_idle(server))
    eventually(lambda: not any(thread.name.startswith("einquery-lane") for thread in threading.enumerate()), 30)
