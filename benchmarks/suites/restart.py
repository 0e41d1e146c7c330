"""Starting a GPU server whose kernels are already compiled."""

from __future__ import annotations

import time
from collections.abc import Iterator

import numpy as np

import einquery
from benchmarks.harness import Bench, Row
from einquery_kernels.cuda import store
from einquery_server.cli.launch import local_server


def run(bench: Bench) -> Iterator[Row]:
    bench.require_gpu()
    _start(bench)
    before = _cached_objects()
    ready, first = _start(bench)
    if compiled := _cached_objects() - before:
        raise AssertionError(f"the restart compiled {sorted(name for name, _ in compiled)}")
    yield Row("process start to ready", ready, "s", floor=3, note="compiled nothing")
    yield Row("then the first 256^3 einsum", first * 1e3, "ms")


def _start(bench: Bench) -> tuple[float, float]:
    a, b = np.random.default_rng(0).standard_normal((2, 256, 256))
    started = time.perf_counter()
    with local_server("--device", bench.device) as server:
        ready = time.perf_counter()
        with einquery.connect(server.http_url) as db:
            result = db.einsum("ik,kj->ij", a, b, route="always")
        answered = time.perf_counter()
    np.testing.assert_allclose(result.to_numpy(), a @ b, atol=1e-11)
    if not any(step["device"] == bench.device for step in result.stats["steps"]):
        raise AssertionError(f"the product did not run on {bench.device}")
    return ready - started, answered - ready


def _cached_objects() -> set[tuple[str, float]]:
    return {(path.name, path.stat().st_mtime) for path in store.cache_root().glob("kernels/*/*/*.o")}
