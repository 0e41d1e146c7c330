"""The tensor program: an immutable graph of steps that SQL and einsum both produce.

A step knows shapes and layouts, and nothing of labels or tables. Steps are compared by identity.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from einquery_kernels.backend import Precision, Reduction
from einquery_kernels.formula import Formula
from einquery_kernels.layout import Mode, row_major
from einquery_server.tensor.host import HostTensor

BOOL, INT64, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("bool", "int64", "float32", "float64"))


@dataclass(frozen=True, eq=False)
class Operand:
    """A view of a step's result. `names` says what its modes stand for, for the explanation."""

    step: Step
    modes: tuple[Mode, ...]
    offset: int = 0
    names: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(mode.extent for mode in self.modes)

    @classmethod
    def whole(cls, step: Step) -> Operand:
        return cls(step, step.modes)


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    shape: tuple[int, ...]
    dtype: np.dtype
    operands: tuple[Operand, ...]

    @cached_property
    def modes(self) -> tuple[Mode, ...]:
        return row_major(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True, eq=False, repr=False)
class Load(Step):
    tensor: HostTensor

    @classmethod
    def of(cls, tensor: HostTensor) -> Load:
        return cls(tensor.shape, tensor.data.dtype, (), tensor)

    @cached_property
    def modes(self) -> tuple[Mode, ...]:
        return self.tensor.modes


@dataclass(frozen=True, eq=False, repr=False)
class Copy(Step):
    """Its operand's cells in row-major order, read as `shape`."""


@dataclass(frozen=True, eq=False, repr=False)
class Map(Step):
    formula: Formula
    row_modes: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(Step):
    reduction: Reduction
    formula: Formula


@dataclass(frozen=True, eq=False, repr=False)
class Contract(Step):
    """`alpha * sum(a * b) + beta * c` over its two or three operands."""

    a_indices: tuple[int, ...]
    b_indices: tuple[int, ...]
    out_indices: tuple[int, ...]
    precision: Precision = "full"
    magnitudes: tuple[int, int] | None = None
    alpha: float = 1
    beta: float = 0


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Step):
    """Over (batch, i, d), (batch, j, d) and (batch, j, e). Row `i` sees the `j` under `limits[i]`."""

    scale: float
    limits: np.ndarray | None
    precision: Precision


@dataclass(frozen=True, eq=False, repr=False)
class TopK(Step):
    """The positions of the best cells along its operand's last mode: as many as its own last extent."""

    largest: bool


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Step):
    """The cells of its first operand at the positions, along the last mode, that its second operand holds."""


@dataclass(frozen=True, eq=False, repr=False)
class Either(Step):
    """Its first operand, a whole step, unless the second, a scalar, is true: then the step that `plan_careful` gives.

    The careful step is seldom needed, so it is planned on first use.
    """

    plan_careful: Callable[[], Step] = field(kw_only=True)

    @cached_property
    def careful(self) -> Step:
        return self.plan_careful()


def in_order(results: Iterable[Step], done: Callable[[Step], bool] = lambda step: False) -> list[Step]:
    """The steps that the results need, each after its operands. Programs can be deep, so this does not recurse."""
    ordered: list[Step] = []
    seen: set[Step] = set()
    stack = [(step, False) for step in reversed(list(results))]
    while stack:
        step, expanded = stack.pop()
        if expanded:
            ordered.append(step)
        elif step not in seen and not done(step):
            seen.add(step)
            stack.append((step, True))
            stack.extend((operand.step, False) for operand in reversed(step.operands))
    return ordered
