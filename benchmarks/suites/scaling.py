"""Products in blocks: streamed through a small budget, dealt to several devices, and run on Dask workers.

The streamed product is timed in the executor, from tensors in host memory to a result there, with nothing resident.
Its peer is one launch of the same product with everything on the device. At full size it needs 30 GB on the host and
26 GB on the card.
"""

from __future__ import annotations

import os
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import einquery
from benchmarks.harness import Bench, Row, median_ms, once_ms
from einquery_kernels.cuda.driver import check
from einquery_kernels.layout import View
from einquery_server.cli.launch import local_server
from einquery_server.runtime.devices import Devices
from einquery_server.runtime.run import Program
from einquery_server.runtime.steps import FLOAT64, Contract, Load, Operand
from einquery_server.stats import Stats
from einquery_server.tensor.handle import Tensor


def run(bench: Bench) -> Iterator[Row]:
    if bench.on_gpu and bench.wants("streamed"):
        yield from streamed(bench, *((16384, 2 * 10**9) if bench.quick else (32768, 8 * 10**9)))
    if bench.wants("dealt"):
        yield from dealt(bench, 1024 if bench.quick else 4096)
    if bench.wants("Dask"):
        yield from on_workers(bench, 1024 if bench.quick else 4096)


def streamed(bench: Bench, size: int, budget: int) -> Iterator[Row]:
    a, b = _random_matrix(size, 1), _random_matrix(size, 2)
    loads = [Load.like(tensor, tensor) for tensor in (Tensor.of(a, "a"), Tensor.of(b, "b"))]
    operands = tuple(
        Operand(load, load.modes, 0, tuple(names)) for load, names in zip(loads, ("ik", "kj"), strict=True)
    )
    step = Contract((size, size), FLOAT64, operands, (0, 2), (2, 1), (0, 1))
    program, flops = Program([step]), 2 * size**3 / 1e9

    devices = _open(bench, budget)
    (device,) = devices.all
    times = []
    for _ in range(4):  # the first also loads kernels and pins memory
        result, stats = None, Stats()
        while device.evict():
            pass
        started = time.perf_counter()
        (result,) = program.run(lambda load: load.source, devices, stats, lambda: None)
        times.append((time.perf_counter() - started) * 1e3)
        if stats.declined:
            raise AssertionError(f"the product did not stream: {stats.declined}")
    peak, reserved = device.backend.device.pool.peak, _reserved_peak(device.backend.device)
    devices.close()
    probe = np.random.default_rng(0).standard_normal(size)
    wanted = a @ (b @ probe)
    if not np.abs(result.array() @ probe - wanted).max() < 1e-11 * np.abs(wanted).max():
        raise AssertionError("the streamed product differs from NumPy's")
    del result

    devices = _open(bench, None)
    (device,) = devices.all
    views = [View(device.buffer(load.source.storage), load.modes) for load in loads]
    resident_ms = median_ms(lambda: (step.launch(views, device.backend), device.backend.synchronize()), repeats=1)
    devices.close()

    work = f"{size}^3 float64 streamed under {budget / 1e9:g} GB"
    shipped = sum(each["bytes"] for each in stats.steps if each["op"] == "load")
    sizes = next(each["block_size"] for each in stats.steps if each["op"] == "contract")
    note = f"blocks {sizes}; {shipped / 1e9:.1f} GB uploaded; runs of {', '.join(f'{ms:.0f}' for ms in times)} ms"
    rate = flops / statistics.median(times[1:])
    yield Row(
        work, rate, "TFLOP/s", "resident", flops / resident_ms, *((None, None) if bench.quick else (0.6, 0.9)), note
    )
    yield Row(f"{work}: peak of live buffers", peak / 1e6, "MB", "the budget", budget / 1e6, 1)
    yield Row(f"{work}: peak held from the driver", reserved / 1e6, "MB", "the budget", budget / 1e6, 1)


def dealt(bench: Bench, size: int) -> Iterator[Row]:
    """cuTENSORMg's own example: two blocks and two devices along every mode."""
    a, b, c = np.random.default_rng(0).standard_normal((3, size, size), np.float32)
    exact = 1.5 * (a.astype(np.float64) @ b.astype(np.float64)) - 0.5 * c
    errors = {}
    with (
        local_server("--device", f"{bench.device},{bench.device}") as server,
        einquery.connect(server.flight_url, progress=False) as db,
    ):
        db.upload("a", a, dims=("i", "k"))
        db.upload("b", b, dims=("k", "j"))
        for name, size_and_devices in (("whole", (size, 1)), ("dealt", (size // 2, 2))):
            db.upload("c", c, dims=("i", "j"), mode="replace")
            blocks = dict(zip(("block_size", "block_devices"), size_and_devices, strict=True))
            stats = db.einsum("ik,kj->ij", "a", "b", into="c", alpha=1.5, beta=-0.5, **blocks).stats
            launches = sum(step.get("blocks", 1) for step in stats["steps"] if step["op"] == "contract")
            if stats["declined"] or launches != (8 if name == "dealt" else 1):
                raise AssertionError(f"the {name} product ran otherwise than it was asked to: {stats}")
            errors[name] = float(np.linalg.norm(db.einsum("ij->ij", "c").to_numpy() - exact) / np.linalg.norm(exact))
    work = f"{size}^3 float32 dealt in {size // 2}-blocks, 2 devices a mode, alpha and beta"
    yield Row(work, errors["dealt"], "error", "unblocked", errors["whole"], 0.5, note="against float64")


def on_workers(bench: Bench, size: int) -> Iterator[Row]:
    a, b = np.random.default_rng(0).standard_normal((2, size, size))
    with (
        local_server("--device", f"{bench.device},{bench.device}", "--cluster", "local") as server,
        einquery.connect(server.flight_url, progress=False) as db,
    ):
        db.upload("a", a, dims=("i", "k"))
        db.upload("b", b, dims=("k", "j"))
        results = [db.einsum("ik,kj->ij", "a", "b", block_size={"i": size // 2, "j": size // 2}) for _ in range(4)]
        tiny_ms = median_ms(lambda: db.einsum("i,i->", np.ones(2), np.ones(2), block_size=2), budget_s=0.5)
        many_ms = once_ms(lambda: db.einsum("i,i->i", np.ones(256), np.ones(256), block_size=1))
    if any(result.stats["declined"] for result in results) or not np.abs(results[-1].to_numpy() - a @ b).max() < 1e-9:
        raise AssertionError(f"the product did not run on the workers, or is wrong: {results[-1].stats}")
    cold, *warm = (result.stats for result in results)
    warm_ms = statistics.median(stats["elapsed_ms"] for stats in warm)
    shipped = [sum(step.get("bytes", 0) for step in stats["steps"] if step["op"] == "load") for stats in (cold, *warm)]
    work = f"{size}^3 float64 on 2 Dask workers"
    yield Row(f"{work}, first", cold["elapsed_ms"], "ms", note=f"{shipped[0] / 1e6:.0f} MB shipped")
    yield Row(f"{work}, repeated", warm_ms, "ms", note=f"{a.nbytes / 1e6:.0f} MB fetched, over TLS")
    yield Row(f"{work}, repeated: inputs shipped", sum(shipped[1:]) / 1e6, "MB", floor=0)
    yield Row("one tiny task on Dask", tiny_ms, "ms")
    yield Row("each of 256 tiny tasks on Dask", many_ms / 256, "ms", note="shipping two blocks for each")


def _open(bench: Bench, budget: int | None) -> Devices:
    folder = os.environ.get("EINQUERY_KERNEL_DIR")
    return Devices.open(bench.device, Path(folder) if folder else None, budget, None, "off", measure=False)


def _reserved_peak(card: Any) -> int:
    """The most memory that the device's pool has held, with what it keeps for reuse."""
    attribute = card.cuda.CUmemPool_attribute.CU_MEMPOOL_ATTR_RESERVED_MEM_HIGH
    return int(check(card.cuda.cuMemPoolGetAttribute(card.pool._pool, attribute)))


def _random_matrix(size: int, seed: int) -> np.ndarray:
    matrix = np.empty((size, size))

    def fill(first: int) -> None:
        rows = matrix[first : first + 256]
        np.random.default_rng([seed, first]).random(out=rows)
        rows -= 0.5

    with ThreadPoolExecutor(os.cpu_count()) as threads:
        list(threads.map(fill, range(0, size, 256)))
    return matrix
