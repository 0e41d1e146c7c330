"""The cost model: a step counts its work, a device has a rate for each kind of work, and their product is a time."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterable
from typing import NamedTuple

from einquery_kernels.formula import RARE_FUNCTIONS, Formula, Op
from einquery_kernels.host import CORES

_SLOW_OPS = {Op.EXP, Op.LN, Op.POW, Op.TANH, Op.SIN, Op.COS, Op.FMOD, *RARE_FUNCTIONS}


class Work(NamedTuple):
    """A count for each of the `Rates`, in their order."""

    steps: float = 0
    multiply_adds: float = 0
    float32_multiply_adds: float = 0
    half_multiply_adds: float = 0
    operations: float = 0
    bytes_moved: float = 0
    bytes_uploaded: float = 0
    bytes_downloaded: float = 0

    @classmethod
    def total(cls, parts: Iterable[Work]) -> Work:
        return cls(*map(sum, zip(*parts, strict=True)))


class Rates(NamedTuple):
    """The seconds that one unit of each kind of work takes on a device."""

    step: float  # to start one
    multiply_add: float  # in float64
    float32_multiply_add: float
    half_multiply_add: float
    operation: float  # of a formula, on one cell
    byte_moved: float  # read or written in the device's memory
    upload: float  # of one byte
    download: float

    def seconds(self, work: Work) -> float:
        return sum(map(operator.mul, self, work))


# What a device is taken to do until it has been measured: an H100, and a host with these cores. Blocks are always cut
# by these, because the order of a sum, and so its bits, must not depend on a measurement.
NOMINAL_GPU = Rates(6e-5, 4e-14, 1.2e-14, 3.2e-15, 5e-13, 4e-13, 1e-10, 5e-11)
NOMINAL_CPU = Rates(
    1e-4, 8e-11 / CORES, 4e-11 / CORES, 4e-11 / CORES, 1.2e-9 / math.sqrt(CORES), 2e-10 / math.sqrt(CORES), 0, 0
)


def nominal_rates(on_gpu: bool) -> Rates:
    return NOMINAL_GPU if on_gpu else NOMINAL_CPU


def operation_count(formula: Formula) -> int:
    """What a formula costs on one cell, in simple operations."""
    return sum(4 if instruction.op in _SLOW_OPS else 1 for instruction in formula)
