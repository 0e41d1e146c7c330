"""What every step has, and what each kind of step that launches a kernel must define.

A step knows shapes and layouts, and nothing of labels, tables or data. Steps are immutable, and compared by identity.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from einquery_kernels.backend import Backend, Computed, Precision, Workspace
from einquery_kernels.formula import Reduction
from einquery_kernels.layout import Mode, View, row_major
from einquery_kernels.segments import Segments
from einquery_server.runtime.cost import Work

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
        """Of its cells."""
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def buffer_bytes(self) -> int:
        """Of the buffer that holds its cells."""
        return self.nbytes

    @property
    def held_bytes(self) -> int:
        """Of the cells that must all lie somewhere at once."""
        return self.nbytes


class Indexing(NamedTuple):
    """A key for each mode of a step's operands and result. Modes with equal keys are one index.

    An index that the result lacks is reduced over, unless it is `whole`.
    """

    operands: Sequence[Sequence[Hashable]]
    out: Sequence[Hashable]
    whole: Sequence[Hashable] = ()  # the indices that no block may cut
    ragged: tuple[Hashable, Segments] | None = None  # an index of rows, along which operands hold those rows' entries

    @classmethod
    def uncut(cls, step: Step) -> Indexing:
        """For a step that runs only as a whole."""
        operands = [[(n, mode) for mode in range(len(each.modes))] for n, each in enumerate(step.operands)]
        out = range(len(step.shape))
        return cls(operands, out, [*out, *(key for keys in operands for key in keys)])


class Extents(NamedTuple):
    """The size of a step, or of one of its blocks."""

    operands: Sequence[tuple[int, ...]]
    out: tuple[int, ...]
    operand_bytes: Sequence[int]  # counting a broadcast cell once
    out_bytes: int

    @property
    def nbytes(self) -> int:
        return sum(self.operand_bytes) + self.out_bytes


@dataclass(frozen=True, eq=False, repr=False)
class KernelStep(Step, ABC):
    """A step that launches an operation of `einquery_kernels.ops`. Its result is compact and row-major."""

    op: ClassVar[str]  # its name in stats
    is_product: ClassVar[bool] = False  # whether each block of its first operand meets many of its second

    @abstractmethod
    def indexing(self) -> Indexing: ...

    @abstractmethod
    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        """`views` stand for the operands. It must not look at `self.operands`, which a block's step lacks."""

    def work(self, extents: Extents) -> Work:
        return Work(bytes_moved=extents.nbytes)

    def scratch_bytes(self, operand_bytes: Sequence[int]) -> int:
        """The device memory that a launch may need beside its operands and its result."""
        return 0

    def workspace_bytes(self, extents: Extents) -> int:
        """The scratch memory with which a launch is quickest, if more than it needs is of use."""
        return 0

    def with_workspace(self, workspace: Workspace) -> Self:
        """The step that works in this, however much memory is free."""
        return self

    def host_scratch_bytes(self, extents: Extents) -> int:
        """The same on the CPU, less the small blocks that every NumPy reference works in."""
        return 0

    def repacking_bytes(self, precision: Precision, operand_bytes: Sequence[int]) -> int:
        """The scratch of a kernel on tensor cores. All but those of plain float64 repack their operands."""
        plain = precision == "full" and all(operand.step.dtype == FLOAT64 for operand in self.operands)
        return 0 if plain else 2 * sum(operand_bytes)

    @property
    def structure_bytes(self) -> int:
        """Of the arrays that it holds itself, such as a sparse operand's row pointers."""
        return 0

    def details(self) -> dict[str, Any]:
        """What stats say of it beside its inputs, shape, type and layouts."""
        return {}

    def block(self, shape: tuple[int, ...], slices: Sequence[slice], first: bool, alone: bool) -> Self:
        """The step that computes these slices of the result.

        Where a reduced index is cut, it gives a partial result, which is the `first` of all or not, and is not `alone`.
        """
        return replace(self, shape=shape, operands=())

    def operands_read(self, first: bool) -> int:
        """How many of the operands a partial result reads."""
        return len(self.operands)

    @property
    def partial_dtype(self) -> np.dtype:
        return self.dtype

    @property
    def merged_by(self) -> Reduction | tuple[Reduction, ...]:
        """How partial results combine: all alike, or each in its own way along the first mode."""
        return "sum"

    def merger(self, partials: tuple[Operand, ...]) -> KernelStep | None:
        """The step that combines partial results, if they are not `merged_by` a reduction of each cell."""
        return None

    def launch_onto(self, total: View, views: Sequence[View], backend: Backend) -> Computed | None:
        """Launch a partial result and combine it with `total` in the same kernel, if this kind of step can."""
        return None


def operand_steps(step: Step) -> list[Step]:
    return [operand.step for operand in step.operands]


def in_order(
    results: Iterable[Step],
    done: Callable[[Step], bool] = lambda step: False,
    inputs: Callable[[Step], Sequence[Step]] = operand_steps,
) -> list[Step]:
    """The steps that the results need, each after its inputs. Programs can be deep, so this does not recurse."""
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
            stack.extend((each, False) for each in reversed(inputs(step)))
    return ordered
