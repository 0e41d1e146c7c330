"""The step that finds order statistics."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from einquery_kernels.backend import Backend, Computed
from einquery_kernels.host import CORES
from einquery_kernels.layout import View
from einquery_kernels.ops.nth_least import nth_least
from einquery_server.runtime.cost import Work
from einquery_server.runtime.steps.base import Extents, Indexing, KernelStep


@dataclass(frozen=True, eq=False, repr=False)
class NthLeast(KernelStep):
    """Over the operands (values, ranks): the two cells of the values' last mode that sort at a rank and after it."""

    op = "quantile"

    def indexing(self) -> Indexing:
        rows = range(len(self.operands[1].modes))
        return Indexing([(*rows, "row"), rows], (*rows, "next"), ("row", "next"))

    def work(self, extents: Extents) -> Work:
        return Work(operations=8 * math.prod(extents.operands[0]), bytes_moved=extents.nbytes)

    def scratch_bytes(self, operand_bytes: Sequence[int]) -> int:
        return 2 * operand_bytes[0]

    def host_scratch_bytes(self, extents: Extents) -> int:
        """A compact copy of the values, two of a row for each thread, and the ranks."""
        cells = math.prod(extents.operands[0])
        return 8 * cells + 16 * min(cells, CORES * extents.operands[0][-1]) + 3 * extents.out_bytes

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return nth_least(backend, views[0], views[1])
