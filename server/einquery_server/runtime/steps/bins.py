"""The step that reduces cells into the bins that they choose."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from einquery_kernels.backend import Backend, Computed
from einquery_kernels.formula import Reduction
from einquery_kernels.layout import View
from einquery_kernels.ops.bins import reduce_bins
from einquery_server.runtime.cost import Work
from einquery_server.runtime.steps.base import Extents, Indexing, KernelStep


@dataclass(frozen=True, eq=False, repr=False)
class Bins(KernelStep):
    """Over the operands (values, bins): a reduction of their last modes into the result's last, which has the bins."""

    op = "bins"

    reduction: Reduction

    def indexing(self) -> Indexing:
        modes = range(len(self.operands[0].modes))
        return Indexing([modes, modes], (*modes[: len(self.shape) - 1], "bin"), ["bin"])

    def work(self, extents: Extents) -> Work:
        return Work(operations=12 * math.prod(extents.operands[0]), bytes_moved=extents.nbytes)

    def scratch_bytes(self, operand_bytes: Sequence[int]) -> int:
        return max(operand_bytes)

    def host_scratch_bytes(self, extents: Extents) -> int:
        return 3 * extents.out_bytes

    def details(self) -> dict[str, Any]:
        return {"formula": self.reduction, "over": list(self.operands[0].names[len(self.shape) - 1 :])}

    @property
    def merged_by(self) -> Reduction:
        return self.reduction

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return reduce_bins(backend, self.reduction, views[0], views[1], len(self.shape) - 1, self.shape[-1])
