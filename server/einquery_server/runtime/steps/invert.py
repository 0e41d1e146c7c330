"""The step that inverts permutations."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from einquery_kernels.backend import Backend, Computed
from einquery_kernels.layout import View
from einquery_kernels.ops.invert import invert
from einquery_server.runtime.steps.base import Extents, Indexing, KernelStep


@dataclass(frozen=True, eq=False, repr=False)
class Invert(KernelStep):
    """The inverse of each of its operand's lines along a mode."""

    op = "view"

    along: int

    def indexing(self) -> Indexing:
        modes = range(len(self.shape))
        return Indexing([modes], modes, [self.along])

    def scratch_bytes(self, operand_bytes: Sequence[int]) -> int:
        return operand_bytes[0]

    def host_scratch_bytes(self, extents: Extents) -> int:
        return 2 * extents.out_bytes

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return invert(backend, views[0], self.along)
