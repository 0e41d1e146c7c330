"""Blocks on Dask workers: real processes for `--cluster local`, and a scheduler of our own for `tls://`."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import einquery
from einquery_server.errors import StartupError
from support.blocks import PRODUCT, check_case, serving, shipped, steps, upload_product
from support.servers import eventually, http_client, is_idle, settings, start

distributed = pytest.importorskip("distributed")
BLOCKS = {"block_size": {"i": 32, "j": 32}}


@pytest.fixture(scope="module")
def running(device):
    with serving(device=f"{device},{device}", cluster="local") as both:
        yield both


@pytest.fixture
def db(running):
    eventually(lambda: running[0].engine.readiness()["workers"] == 2, 60)
    return running[1]


def workers(db):
    return {each["worker"]: each for each in db.devices() if "worker" in each}


def test_complex_products_run_on_the_workers(db):
    a, b = np.random.default_rng(0).standard_normal((2, 70, 140)).view(complex)
    result = db.einsum(PRODUCT, a, b, **BLOCKS)
    np.testing.assert_allclose(result.to_numpy(), a @ b, atol=1e-12)
    assert {step["worker"] for step in steps(result.stats, "contract")} == set(workers(db))


def test_steps_name_their_worker_and_a_repeat_ships_nothing(db, device):
    a, b = upload_product(db, 100, 50, 70)
    cold, warm = (db.einsum(PRODUCT, "a", "b", **BLOCKS) for _ in range(2))
    for result in (cold, warm):
        np.testing.assert_allclose(result.to_numpy(), a @ b, atol=1e-12)
    for stats in (cold.stats, warm.stats, db.explain(PRODUCT, "a", "b", **BLOCKS)):
        assert {(step["worker"], step["device"]) for step in steps(stats, "contract")} == {
            (w, device) for w in workers(db)
        }
    assert (shipped(cold.stats), shipped(warm.stats)) == (a.nbytes + b.nbytes, 0)
    db.sql("UPDATE b SET v = -v")
    written = db.einsum(PRODUCT, "a", "b", **BLOCKS)
    np.testing.assert_allclose(written.to_numpy(), -a @ b, atol=1e-12)
    assert shipped(written.stats) == b.nbytes


@pytest.mark.parametrize(
    "name",
    ["traps/inf_times_missing", "contractions/best_class_by_rank", "operators/attention_causal", "sparse/times_dense"],
)
def test_cases_give_duckdbs_answer(db, name):
    stats = check_case(db, name, block_devices=2)
    assert len({step["worker"] for step in stats["steps"] if "worker" in step}) == 2


def test_a_small_query_stays_on_the_server(db):
    stats = db.einsum(PRODUCT, np.ones((2, 2)), np.ones((2, 2))).stats
    assert ["worker" in step for step in steps(stats, "contract")] == [False]


def test_a_stalled_worker_does_not_outlast_a_timeout_and_a_killed_one_is_made_good(running, db):
    a, b = upload_product(db, 100, 50, 70)
    db.einsum(PRODUCT, "a", "b", **BLOCKS)
    lost, victim = next(iter(workers(db).items()))
    os.kill(victim["pid"], signal.SIGSTOP)  # the next queries cannot finish without it
    try:
        with pytest.raises(einquery.Error, match="timed out"):
            db.einsum(PRODUCT, "a", "b", timeout_s=0.3, **BLOCKS)
        eventually(lambda: is_idle(running[0]))
        with ThreadPoolExecutor(1) as thread:
            query = thread.submit(db.einsum, PRODUCT, "a", "b", timeout_s=60, **BLOCKS)
            with pytest.raises(TimeoutError):
                query.result(0.3)
            os.kill(victim.pop("pid"), signal.SIGKILL)
            result = query.result()
    finally:
        if "pid" in victim:
            os.kill(victim["pid"], signal.SIGCONT)
    np.testing.assert_allclose(result.to_numpy(), a @ b, atol=1e-12)
    assert result.stats["declined"] == ["ran again: a worker was lost, with its blocks"]
    assert lost not in {step["worker"] for step in steps(result.stats, "contract")}
    assert shipped(result.stats) > 0


def test_a_query_that_loses_every_worker_still_ends(db):
    a, b = upload_product(db, 100, 50, 70)
    pids = [each["pid"] for each in workers(db).values()]
    for pid in pids:
        os.kill(pid, signal.SIGSTOP)
    with ThreadPoolExecutor(1) as thread:
        try:
            query = thread.submit(db.einsum, PRODUCT, "a", "b", timeout_s=60, **BLOCKS)
            with pytest.raises(TimeoutError):
                query.result(0.3)
        finally:
            for pid in pids:
                os.kill(pid, signal.SIGKILL)
        result = query.result()
    np.testing.assert_allclose(result.to_numpy(), a @ b, atol=1e-12)
    assert result.stats["declined"][-1].startswith("ran on the server, not the cluster: it has no workers")


def test_a_scheduler_over_tls_that_loses_its_workers_and_then_restarts(tmp_path, monkeypatch):
    import trustme

    monkeypatch.setenv("EINQUERY_DEVICE", "cpu")
    authority, ca, pem = trustme.CA(), str(tmp_path / "ca.pem"), str(tmp_path / "own.pem")
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    certificates = {f"tls_{role}_cert": pem for role in ("client", "scheduler", "worker")}
    security = distributed.Security(tls_ca_file=ca, require_encryption=True, **certificates)
    where = {"host": "127.0.0.1", "protocol": "tls://", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, processes=False, security=security, **where) as cluster:
        tls = {"cluster": cluster.scheduler_address, "cluster_tls_ca": ca, "cluster_tls_cert": pem}
        trustme.CA().cert_pem.write_to_path(tmp_path / "other.pem")
        with pytest.raises(StartupError, match="cannot use the cluster"):
            start(**tls | {"cluster_tls_ca": tmp_path / "other.pem"})
        with serving(**tls) as (server, db), http_client(server) as http:
            a, b = upload_product(db, 40, 40, 40)

            def product():
                result = db.einsum(PRODUCT, "a", "b", timeout_s=60, **BLOCKS)
                np.testing.assert_allclose(result.to_numpy(), a @ b, atol=1e-12)
                return any("worker" in step for step in result.stats["steps"]), result.stats["declined"]

            assert product() == (True, [])
            cluster.scale(0)
            eventually(lambda: http.get("/readyz").json()["workers"] == 0, 30)
            assert product() == (False, ["ran on the server, not the cluster: it has no workers"])
            cluster.scale(1)
            eventually(lambda: http.get("/readyz").json()["workers"] == 1, 30)
            assert product() == (True, [])
            cluster.close()
            assert not product()[0]
            port = int(tls["cluster"].rpartition(":")[2])
            with distributed.LocalCluster(
                n_workers=1, processes=False, security=security, scheduler_port=port, **where
            ) as restarted:
                # Until its next look at the scheduler, the server may still count the old worker.
                addresses = [worker.address for worker in restarted.workers.values()]
                eventually(lambda: [each["worker"] for each in db.devices() if "worker" in each] == addresses, 60)
                assert http.get("/readyz").json()["workers"] == 1
                assert product() == (True, [])


@pytest.mark.parametrize(
    "given",
    [
        {"cluster": "somewhere"},
        {"cluster": "tcp://127.0.0.1:1", "cluster_tls_ca": "ca.pem", "cluster_tls_cert": "own.pem"},
        {"cluster": "tls://127.0.0.1:1", "cluster_tls_ca": "ca.pem"},
    ],
)
def test_bad_settings_are_refused(given):
    with pytest.raises(ValueError, match="cluster"):
        settings(**given)
