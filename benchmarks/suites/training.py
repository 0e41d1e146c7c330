"""A step of examples/train_network.py, beside the hand-derived step on plain DuckDB, and PyTorch's in process."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator
from types import ModuleType

import numpy as np
import pyarrow as pa

import einquery
from benchmarks.harness import Bench, Row
from benchmarks.suites import _training_by_hand as by_hand
from benchmarks.suites._server import plain_duckdb
from einquery_server.cli.launch import local_server
from examples.train_network import RATE, SAMPLES, WIDTHS, initial_tables, train

_WORK = "784-196-32-10 on 700 samples"
_STEPS = 40
History = list[tuple[float, float]]


def run(bench: Bench) -> Iterator[Row]:
    with local_server("--device", bench.device) as server, einquery.connect(server.flight_url) as db:
        ours = train(db, _STEPS)
    tables = initial_tables()
    with plain_duckdb() as plain:
        for name, table in tables.items():
            plain.from_arrow(table).create(name)
        plain.execute(by_hand.SPLIT)
        theirs = _checked(lambda: plain.execute(by_hand.STEP).fetchall()[0][0], ours[: 2 if bench.quick else 3])
    floor, aim = (100, 500) if bench.on_gpu else (5, 25)
    yield Row(f"{_WORK}, first step", ours[0][1] * 1e3, "ms", "DuckDB", theirs[0][1] * 1e3)
    yield Row(f"{_WORK}, a step", _warm_ms(ours), "ms", "DuckDB", min(s for _, s in theirs) * 1e3, floor, aim)
    if torch := bench.torch():
        peer = _checked(_torch_step(torch, tables, bench.device), ours)
        yield Row(f"{_WORK}, a step, beside autograd", _warm_ms(ours), "ms", "PyTorch", _warm_ms(peer))


def _warm_ms(history: History) -> float:
    return statistics.median(seconds for _, seconds in history[2:]) * 1e3


def _checked(step: Callable[[], float], ours: History) -> History:
    """As many steps of a peer, whose losses must be the same."""
    history = []
    for _ in ours:
        start = time.perf_counter()
        history.append((step(), time.perf_counter() - start))
    np.testing.assert_allclose([loss for loss, _ in ours], [loss for loss, _ in history], rtol=1e-9)
    return history


def _torch_step(torch: ModuleType, tables: dict[str, pa.Table], device: str) -> Callable[[], float]:
    images = torch.tensor(tables["image"]["v"].to_numpy().reshape(SAMPLES, -1), device=device)
    digits = torch.tensor(tables["label"]["digit"].to_numpy(), device=device)
    numbers, values = (tables["weight"][name].to_numpy() for name in ("layer", "v"))
    layers = [values[numbers == n].reshape(-1, width) for n, width in enumerate(WIDTHS[1:], 1)]
    weights = [torch.tensor(layer[1:], device=device, requires_grad=True) for layer in layers]
    biases = [torch.tensor(layer[0], device=device, requires_grad=True) for layer in layers]
    descent = torch.optim.SGD([*weights, *biases], lr=RATE)

    def step() -> float:
        scores = images @ weights[0] + biases[0]
        for weight, bias in zip(weights[1:], biases[1:], strict=True):
            scores = scores.tanh() @ weight + bias
        loss = torch.nn.functional.cross_entropy(scores, digits)
        descent.zero_grad()
        loss.backward()
        descent.step()
        return float(loss.item())

    return step
