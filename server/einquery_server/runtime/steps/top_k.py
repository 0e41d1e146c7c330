"""The step that ranks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from einquery_kernels.backend import Backend, Computed
from einquery_kernels.host import CORES
from einquery_kernels.layout import View
from einquery_kernels.ops.top_k import top_k
from einquery_server.runtime.cost import Work
from einquery_server.runtime.steps.base import Extents, Indexing, KernelStep


@dataclass(frozen=True, eq=False, repr=False)
class TopK(KernelStep):
    """The positions of the best cells along its operand's last mode: as many as its own last extent."""

    op = "top_k"

    largest: bool

    def indexing(self) -> Indexing:
        *rows, ranked = modes = range(len(self.operands[0].modes))
        return Indexing([modes], (*rows, "best"), (ranked, "best"))

    def work(self, extents: Extents) -> Work:
        return Work(operations=8 * math.prod(extents.operands[0]), bytes_moved=extents.nbytes)

    def host_scratch_bytes(self, extents: Extents) -> int:
        """A compact copy of the operand, and the keys of four times as many cells as each thread keeps."""
        cells = math.prod(extents.operands[0])
        return 8 * cells + 48 * min(cells, 4 * CORES * extents.out[-1])

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return top_k(backend, views[0], self.shape[-1], self.largest)
