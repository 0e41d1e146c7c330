"""A large result is sent while its device is still copying it out. No reader may see a cell before it is there."""

import threading

import numpy as np
import pyarrow as pa
import pytest

import einquery
from einquery_kernels.backend import Arrival
from einquery_kernels.cpu import CpuBackend
from support.servers import ARROW, http_client

OUTER = "SELECT i, j, SUM(a.v * b.v) AS v FROM a JOIN b USING (k) GROUP BY i, j"
A, B = np.random.default_rng(0).standard_normal((2, 1031, 3))
EXPECTED = A @ B.T


@pytest.fixture(scope="module", autouse=True)
def tables(device_db):
    device_db.upload("a", A, dims=("i", "k"))
    device_db.upload("b", B, dims=("j", "k"))


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """On the CPU, a byte arrives only once somebody has waited for it."""
    asked, lock = [], threading.Lock()

    def start_download(self, view):
        source = self.download(view)
        array = np.full_like(source, np.nan)

        def wait(nbytes):
            with lock:
                done = max(own, default=0)
                array.reshape(-1).view("u1")[done:nbytes] = source.reshape(-1).view("u1")[done:nbytes]
                own.append(nbytes)

        asked.append(own := [])
        return Arrival(array, wait)

    monkeypatch.setattr(CpuBackend, "start_download", start_download)
    return asked


@pytest.mark.parametrize("streams", [1, 3, 16])
def test_flight_sends_each_piece_as_it_arrives(device, device_server, waits, streams):
    with einquery.connect(device_server.flight_url, streams=streams) as db:
        for _ in range(2):
            np.testing.assert_allclose(db.sql(OUTER, route="always").to_numpy(), EXPECTED, atol=1e-12)
            np.testing.assert_allclose(db.einsum("ik,jk->ij", "a", "b").to_numpy(), EXPECTED, atol=1e-12)
    if device == "cpu":
        assert [len(own) for own in waits] == [5] * 4


def test_every_other_reader_waits_for_all(device_server, device_db):
    body = {"sql": OUTER, "options": {"route": "always"}}
    for _ in range(2):
        with http_client(device_server) as http:
            reply = http.post("/v1/query", json=body, headers={"Accept": ARROW})
        found = pa.ipc.open_stream(reply.content).read_all()["v"].to_numpy()
        np.testing.assert_allclose(found, EXPECTED.ravel(), atol=1e-12)
    device_db.sql(f"CREATE TABLE stored AS {OUTER}", route="always")
    device_db.einsum("ik,jk->ij", "a", "b", into="filled")
    for name in ("stored", "filled"):
        for route in ("never", "always"):
            sums = device_db.sql(f"SELECT i, SUM(v) FROM {name} GROUP BY i", route=route).to_numpy()
            np.testing.assert_allclose(sums, EXPECTED.sum(1), atol=1e-9)


def test_masks_and_constants_beside_a_lagging_column(device_db):
    sql = f"SELECT i, j, CASE WHEN v > 0 THEN v END AS p, v < 1 AS small, 2.5e0 AS c FROM ({OUTER})"
    found = device_db.sql(sql, route="always").to_arrow().sort_by([("i", "ascending"), ("j", "ascending")])
    np.testing.assert_allclose(found["p"].to_numpy(), np.where(EXPECTED > 0, EXPECTED, np.nan).ravel(), atol=1e-12)
    np.testing.assert_array_equal(found["small"].to_numpy(), EXPECTED.ravel() < 1)
