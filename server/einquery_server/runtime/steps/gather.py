"""The step that reads cells at positions that are known only when it runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from einquery_kernels.backend import Backend, Computed
from einquery_kernels.layout import View
from einquery_kernels.ops.gather import gather
from einquery_server.runtime.cost import Work
from einquery_server.runtime.steps.base import Extents, Indexing, KernelStep


@dataclass(frozen=True, eq=False, repr=False)
class Gather(KernelStep):
    """`out[c] = source[c, positions[c]]` over the operands (source, positions), in the source's type.

    The int64 positions have a mode for each of the result's. The source has those and one more, last. Any mode may
    be broadcast or tabled. A position past either end of the source reads that end.
    """

    op = "view"

    def indexing(self) -> Indexing:
        modes = range(len(self.operands[1].modes))
        return Indexing([(*modes, "position"), modes], modes, ["position"])

    def work(self, extents: Extents) -> Work:
        return Work(bytes_moved=extents.operand_bytes[1] + 2 * extents.out_bytes)

    def host_scratch_bytes(self, extents: Extents) -> int:
        """Offsets along one mode."""
        return 40 * max(extents.out, default=0)

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return gather(backend, views[0], views[1])
