"""A search among more vectors than a device holds, and one that is spread over two devices."""

import numpy as np
import pytest

from einquery_server.runtime import devices, opening
from support.blocks import MockCard, serving, steps

PAIRS = "FROM unnest($1::FLOAT[64][]) WITH ORDINALITY q(emb, probe), docs d WHERE id % 5 > 0"
NEAREST = f"SELECT probe, id {PAIRS} QUALIFY row_number() OVER (PARTITION BY probe ORDER BY d.emb <-> q.emb) <= 4"
WITHIN = f"SELECT probe, id {PAIRS} AND d.emb <-> q.emb < 8"


@pytest.mark.parametrize("streams", [True, False])
def test_blocks_find_what_numpy_finds(device, monkeypatch, streams):
    if device == "cpu":
        monkeypatch.setattr(opening, "CudaBackend", MockCard)
        monkeypatch.setattr(devices, "Measurer", lambda chosen: None)
    settings = {"device": "cuda:0", "device_memory": 8 << 20} if streams else {"device": "cuda:0,cuda:0"}
    options = {"route": "always"} | ({} if streams else {"block_size": 15_000, "block_devices": 2})
    rng = np.random.default_rng(0)
    rows = rng.standard_normal((50_000, 64), np.float32)
    with serving(**settings) as (_, db):
        db.upload("docs", rows, ("id",), vector="emb")
        for _ in range(2):
            probes = rng.standard_normal((6, 64), np.float32)
            distances = np.array([np.linalg.norm(rows - probe.astype(float), axis=1) for probe in probes])
            distances[:, ::5] = np.inf
            fourth = np.sort(distances)[:, 3:4]
            for sql, op, wanted in (NEAREST, "nearest", distances <= fourth), (WITHIN, "within", distances < 8):
                result = db.sql(sql, [probes], **options)
                found = sorted((row["probe"] - 1, row["id"]) for row in result.to_arrow().to_pylist())
                assert found == list(map(tuple, np.argwhere(wanted)))
                places = {step["device"] for step in steps(result.stats, op) if "blocks" in step}
                assert places and "cpu" not in places, result.stats["declined"]
