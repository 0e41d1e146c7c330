"""However its connection to the scheduler ends, the server finds the workers again."""

import threading

import numpy as np
import pytest

from support.blocks import PRODUCT, serving, upload_product
from support.servers import eventually

distributed = pytest.importorskip("distributed")


@pytest.fixture
def cluster(monkeypatch):
    monkeypatch.setenv("EINQUERY_DEVICE", "cpu")
    where = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, processes=False, **where) as running:
        yield running


def streams(cluster):
    return [stream for name, stream in list(cluster.scheduler.client_comms.items()) if "einquery" in name]


def cut(cluster):
    (stream,) = streams(cluster)
    cluster.loop.add_callback(stream.comm.abort)
    eventually(lambda: stream not in streams(cluster))


def dismiss(cluster):
    """What a scheduler does to a client whose message it fails on."""
    (stream,) = streams(cluster)
    cluster.loop.add_callback(stream.send, {"op": "stream-closed"})
    cluster.loop.add_callback(stream.close)
    eventually(stream.closed)


def assert_back_on_the_cluster(cluster, db):
    a, b = upload_product(db, 40, 40, 40)

    def runs_on_a_worker():
        result = db.einsum(PRODUCT, "a", "b", timeout_s=20, block_size={"i": 32, "j": 32})
        np.testing.assert_allclose(result.to_numpy(), a @ b, atol=1e-12)
        return any("worker" in step for step in result.stats["steps"])

    eventually(runs_on_a_worker, 30)
    eventually(lambda: len(streams(cluster)) == 1)


@pytest.mark.parametrize("end", [cut, dismiss])
def test_a_connection_that_the_scheduler_ends(cluster, end):
    with serving(cluster=cluster.scheduler_address) as (_, db):
        assert_back_on_the_cluster(cluster, db)
        end(cluster)
        assert_back_on_the_cluster(cluster, db)


def test_attempts_to_connect_that_fail_in_a_way_dask_does_not_expect(cluster, monkeypatch):
    """Tornado raises ValueError if a closing scheduler accepts a TLS connection, and at once drops it."""
    connect, faults = distributed.client.connect, [ValueError("IOStream is not idle")] * 2

    async def failing(*args, **kwargs):
        if faults:
            raise faults.pop()
        return await connect(*args, **kwargs)

    with serving(cluster=cluster.scheduler_address) as (_, db):
        monkeypatch.setattr(distributed.client, "connect", failing)
        cut(cluster)
        assert_back_on_the_cluster(cluster, db)
    assert not faults


def test_a_worker_that_was_opening_its_device_when_the_connection_ended(cluster, monkeypatch):
    from einquery_server.runtime.cluster import worker

    devices, asked, opened = worker._devices, threading.Event(), threading.Event()

    def slowly():
        asked.set()
        opened.wait(30)
        return devices()

    cluster.scale(0)
    eventually(lambda: not cluster.scheduler.workers)
    monkeypatch.setattr(worker, "_devices", slowly)
    with serving(cluster=cluster.scheduler_address) as (_, db):
        cluster.scale(1)
        assert asked.wait(30)
        cut(cluster)
        opened.set()
        assert_back_on_the_cluster(cluster, db)
