"""The step that weighs values by a softmax of scores, without storing the scores."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from einquery_kernels.backend import Backend, Computed, Precision
from einquery_kernels.layout import View
from einquery_kernels.ops.attention import attention
from einquery_server.runtime.cost import Work
from einquery_server.runtime.steps.base import Extents, Indexing, KernelStep


@dataclass(frozen=True, eq=False, repr=False)
class Attention(KernelStep):
    """Over (batch, i, d), (batch, j, d) and (batch, j, e). Row `i` sees the `j` under `limits[i]`."""

    op = "attention"

    scale: float
    limits: np.ndarray | None
    precision: Precision

    def indexing(self) -> Indexing:
        return Indexing(["bid", "bjd", "bje"], "bie", "jde")

    def work(self, extents: Extents) -> Work:
        (batch, rows, features), _, (_, keys, outputs) = extents.operands
        scores = batch * rows * keys
        return Work(multiply_adds=scores * (features + outputs), operations=8 * scores, bytes_moved=extents.nbytes)

    def scratch_bytes(self, operand_bytes: Sequence[int]) -> int:
        return self.repacking_bytes(self.precision, operand_bytes)

    def host_scratch_bytes(self, extents: Extents) -> int:
        """Each operand made compact and then float64, and the scores of sixteen rows."""
        return 12 * sum(map(math.prod, extents.operands)) + 16 * 16 * extents.operands[1][1]

    def block(self, shape: tuple[int, ...], slices: Sequence[slice], first: bool, alone: bool) -> Self:
        return replace(self, shape=shape, operands=(), limits=None if self.limits is None else self.limits[slices[1]])

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return attention(backend, views[0], views[1], views[2], self.scale, self.limits, self.precision)
