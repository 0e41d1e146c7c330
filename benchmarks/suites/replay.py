"""Small programs in the runtime alone, with new arguments on each run, and windows that are chosen at run time."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np

from benchmarks.harness import Bench, Row, median_ms
from einquery_kernels.formula import IDENTITY, Op, formula_of
from einquery_kernels.layout import Strided
from einquery_server.runtime.devices import Devices
from einquery_server.runtime.run import Program
from einquery_server.runtime.steps import (
    FLOAT64,
    INT64,
    Argument,
    Contract,
    Gather,
    Load,
    Map,
    Operand,
    Reduce,
    Step,
    TopK,
)
from einquery_server.stats import Stats
from einquery_server.tensor.handle import Tensor

RANDOM = np.random.default_rng(0)


def run(bench: Bench) -> Iterator[Row]:
    folder = os.environ.get("EINQUERY_KERNEL_DIR")
    devices = Devices.open(bench.device, Path(folder) if folder else None, None, None, "off", measure=False)
    with contextlib.closing(devices):
        if bench.wants(work := "five steps: a product, a factor, the best 5, their values and a sum"):
            yield Row(work, _search(devices) * 1e3, "us", aim=150 if bench.on_gpu else None)
        if bench.wants(work := "100 chained products of 2048^2 and a vector"):
            yield Row(work, _chain(devices), "ms")
        for axis in range(3):
            if bench.wants(work := f"sum of a window of 31 along axis {axis} of 365 x 360 x 180"):
                yield Row(work, _window(devices, axis), "ms")


def _search(devices: Devices) -> float:
    matrix, probes = RANDOM.standard_normal((500, 32)), RANDOM.standard_normal((64, 32))
    dots = _product(_load(matrix), Argument((32,), FLOAT64, (), source="probe"))
    factor = Operand(Argument((), FLOAT64, (), source="factor"), (Strided((500,), (0,)),))
    scores = Map((500,), FLOAT64, (Operand.whole(dots), factor), formula_of((Op.MUL, "0", "1")))
    best = TopK((5,), INT64, (Operand.whole(scores),), True)
    values = Gather((5,), FLOAT64, (Operand(scores, (Strided((5,), (0,)), *scores.modes)), Operand.whole(best)))
    program = Program([values, Reduce((), FLOAT64, (Operand.whole(scores),), "sum", IDENTITY)])
    return _time(
        program,
        devices,
        [{"probe": probe, "factor": np.array(n + 1.0)} for n, probe in enumerate(probes)],
        lambda probe, factor: np.sort(factor * (matrix @ probe))[:-6:-1],
    )


def _chain(devices: Devices) -> float:
    matrix = RANDOM.random((2048, 2048)) / 1024
    load, step = _load(matrix), Argument((2048,), FLOAT64, (), source="start")
    for _ in range(100):
        step = _product(load, step)

    def expected(start: np.ndarray) -> np.ndarray:
        for _ in range(100):
            start = matrix @ start
        return start

    return _time(Program([step]), devices, [{"start": start} for start in RANDOM.random((8, 2048))], expected)


def _window(devices: Devices, axis: int) -> float:
    cube = RANDOM.random((365, 360, 180))
    load, at = _load(cube), Argument((31,), INT64, (), source="at")
    shape = (*cube.shape[:axis], 31, *cube.shape[axis + 1 :])
    source = (*load.modes[:axis], Strided((31,), (0,)), *load.modes[axis + 1 :], load.modes[axis])
    positions = tuple(Strided((extent,), (int(number == axis),)) for number, extent in enumerate(shape))
    window = Gather(shape, FLOAT64, (Operand(load, source), Operand(at, positions)))
    program = Program([Reduce((), FLOAT64, (Operand.whole(window),), "sum", IDENTITY)])
    runs = [{"at": np.arange(first, first + 31)} for first in range(100)]
    return _time(program, devices, runs, lambda at: cube.take(at, axis).sum())


def _load(array: np.ndarray) -> Load:
    tensor = Tensor.of(array, "table")
    return Load.like(tensor, tensor)


def _product(matrix: Step, vector: Step) -> Contract:
    return Contract(matrix.shape[:1], FLOAT64, (Operand.whole(matrix), Operand.whole(vector)), (0, 1), (1,), (0,))


def _time(program: Program, devices: Devices, runs: list[dict[str, np.ndarray]], expected: Callable) -> float:
    """The median milliseconds of a run, taking the arguments in turn. The last answer is checked."""
    count, result = 0, None

    def once() -> None:
        nonlocal count, result
        count += 1
        given = runs[count % len(runs)]
        result = program.run(lambda slot: given.get(slot.source, slot.source), devices, Stats(), lambda: None)[0]

    taken = median_ms(once, repeats=500, budget_s=1, warmups=4)
    np.testing.assert_allclose(result.array(), expected(**runs[count % len(runs)]), rtol=1e-10)
    return taken
