"""The step that sums a product of two tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from einquery_kernels.backend import Backend, Computed, Precision, Workspace
from einquery_kernels.layout import View
from einquery_kernels.ops.contract import contract
from einquery_kernels.ops.contract.contraction import Contraction
from einquery_kernels.ops.contract.ozaki import panels
from einquery_server.runtime.cost import Work
from einquery_server.runtime.steps.base import FLOAT32, FLOAT64, INT64, Extents, Indexing, KernelStep

_PACKED_CELLS = 1 << 22


@dataclass(frozen=True, eq=False, repr=False)
class Contract(KernelStep):
    """`alpha * sum(a * b) + beta * c` over its two or three operands."""

    op = "contract"
    is_product = True

    a_indices: tuple[int, ...]
    b_indices: tuple[int, ...]
    out_indices: tuple[int, ...]
    precision: Precision = "full"
    magnitudes: tuple[int, int] | None = None
    alpha: float = 1
    beta: float = 0
    workspace: Workspace | None = None

    def indexing(self) -> Indexing:
        return Indexing([self.a_indices, self.b_indices, self.out_indices][: len(self.operands)], self.out_indices)

    def work(self, extents: Extents) -> Work:
        a, b = extents.operands[:2]
        count = math.prod(dict(zip((*self.a_indices, *self.b_indices), (*a, *b), strict=True)).values())
        if self.dtype == INT64 and math.prod(self.magnitudes or (2**63, 2**63)) >= 2**45:
            count *= 12  # too wide for float64 to multiply exactly
        if self.dtype.itemsize == 8:
            return Work(multiply_adds=count, bytes_moved=extents.nbytes)
        if self.dtype == FLOAT32:
            return Work(float32_multiply_adds=count, bytes_moved=extents.nbytes)
        return Work(half_multiply_adds=count, bytes_moved=extents.nbytes)

    def scratch_bytes(self, operand_bytes: Sequence[int]) -> int:
        may_take_residues = self._ozaki_shape(self.operands[0].shape, self.operands[1].shape) is not None
        reserved = panels.reserved_bytes(sum(operand_bytes[:2])) if may_take_residues else 0
        return reserved + self.repacking_bytes(self.precision, operand_bytes)

    def workspace_bytes(self, extents: Extents) -> int:
        shape = self._ozaki_shape(extents.operands[0], extents.operands[1])
        return (
            panels.workspace_bytes(shape) + self.repacking_bytes(self.precision, extents.operand_bytes) if shape else 0
        )

    def with_workspace(self, workspace: Workspace) -> Self:
        return replace(self, workspace=workspace)

    def _ozaki_shape(self, a_shape: Sequence[int], b_shape: Sequence[int]) -> panels.Shape | None:
        """The product as matrices, if a GPU may run it by the Ozaki scheme."""
        a, b, out = set(self.a_indices), set(self.b_indices), set(self.out_indices)
        extents = dict(zip((*self.a_indices, *self.b_indices), (*a_shape, *b_shape), strict=True))
        sizes = [math.prod(extents[index] for index in group) for group in (a & b & out, a - b, b - a, (a & b) - out)]
        return panels.Shape(*sizes) if self.dtype == FLOAT64 and min(sizes[1:]) >= panels.LEAST_EXTENT else None

    def host_scratch_bytes(self, extents: Extents) -> int:
        """A packed block of each operand and two of the result, with the digits of integers, or a wider result."""
        shapes = *extents.operands[:2], extents.out, extents.out
        packed = 8 * sum(min(math.prod(shape), _PACKED_CELLS) for shape in shapes)
        return packed * (3 if self.dtype == INT64 else 1) + extents.out_bytes * (self.dtype.itemsize == 2)

    def details(self) -> dict[str, Any]:
        a, b, out = set(self.a_indices), set(self.b_indices), set(self.out_indices)
        axes = {
            index: f"{name}={extent}"
            for operand, indices in zip(self.operands, (self.a_indices, self.b_indices), strict=False)
            for index, name, extent in zip(indices, operand.names, operand.shape, strict=False)
        }
        groups = {"M": a - b, "N": b - a, "K": (a & b) - out, "batch": a & b & out}
        return {"fold": {name: ", ".join(axes[i] for i in sorted(own & axes.keys())) for name, own in groups.items()}}

    def block(self, shape: tuple[int, ...], slices: Sequence[slice], first: bool, alone: bool) -> Self:
        dtype = self.dtype if alone else self.partial_dtype
        return replace(self, shape=shape, operands=(), dtype=dtype, beta=self.beta if first else 0)

    def operands_read(self, first: bool) -> int:
        return len(self.operands) if first else 2  # `beta * c` is added once

    @property
    def partial_dtype(self) -> np.dtype:
        return FLOAT32 if self.dtype.itemsize == 2 else self.dtype

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return self._launch(views[0], views[1], self.beta, views[2] if len(views) > 2 else None, backend)

    def launch_onto(self, total: View, views: Sequence[View], backend: Backend) -> Computed:
        return self._launch(views[0], views[1], 1, total, backend)

    def _launch(self, a: View, b: View, beta: float, c: View | None, backend: Backend) -> Computed:
        contraction = Contraction(
            *(a, self.a_indices, b, self.b_indices, self.out_indices, self.dtype),
            *(self.precision, self.magnitudes, self.alpha, beta, c),
            keep=self.workspace is None,
            workspace=self.workspace,
        )
        return contract(backend, contraction)
