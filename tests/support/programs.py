"""Small programs built by hand, and devices to run them on."""

import contextlib

import numpy as np
import pytest

from einquery_kernels.cpu import CpuBackend
from einquery_kernels.formula import Op, formula_of
from einquery_kernels.layout import Strided, row_major
from einquery_server.runtime.device import Device
from einquery_server.runtime.devices import Devices
from einquery_server.runtime.steps import FLOAT64, Argument, Contract, Load, Map, Operand, Reduce
from einquery_server.stats import Stats
from support.blocks import MockCard
from support.gpu import open_cuda

CARDS = ["mock", pytest.param("cuda", marks=pytest.mark.gpu)]


@contextlib.contextmanager
def opened(kind, budget=None, tuning="off"):
    """The devices of a server with the CPU alone, with a mock card, or with a real one."""
    chosen = cpu = Device(CpuBackend())
    if kind != "cpu":
        chosen = Device(MockCard(0, None, budget, tuning) if kind == "mock" else open_cuda(tuning, budget))
    with contextlib.closing(Devices([chosen], cpu)) as devices:
        yield devices


def load(name, *shape, dtype=FLOAT64):
    return Load(shape, dtype, (), layout=row_major(shape), size=int(np.prod(shape)), name=name, source=name)


def argument(name, *shape, dtype=FLOAT64):
    return Argument(shape, dtype, (), source=name)


def spread(step, shape):
    """A step of this shape, or a scalar one broadcast to it."""
    return Operand.whole(step) if step.shape else Operand(step, tuple(Strided((n,), (0,)) for n in shape))


def mapped(tree, first, *others):
    return Map(first.shape, FLOAT64, tuple(spread(step, first.shape) for step in (first, *others)), formula_of(tree))


def reduced(reduction, tree, step):
    return Reduce((), FLOAT64, (Operand.whole(step),), reduction, formula_of(tree))


def has_no_number(step):
    return reduced("max", (Op.NOT, (Op.IS_FINITE, "0")), step)


def product(a, b):
    """A matrix times a matrix or a vector."""
    rank, operands = len(b.shape), (Operand.whole(a), Operand.whole(b))
    return Contract((a.shape[0], *b.shape[1:]), a.dtype, operands, (0, 2), (2, 1)[:rank], (0, 1)[:rank])


def run(program, devices, check=lambda: None, **values):
    """The results and the stats, with each slot bound by its name."""
    stats = Stats()
    results = program.run(lambda slot: values[slot.source], devices, stats, check)
    assert not stats.declined
    return results, stats.steps


def ops(steps):
    return [step["op"] for step in steps if step["op"] not in ("load", "emit")]
