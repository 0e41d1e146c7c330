"""The step that reduces the frames of a window."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from einquery_kernels.backend import Backend, Computed
from einquery_kernels.host import CORES
from einquery_kernels.layout import View
from einquery_kernels.ops.ranges import reduce_ranges
from einquery_kernels.ops.ranges.kinds import EMPTY_RANGES, RangeKind
from einquery_server.runtime.cost import Work
from einquery_server.runtime.steps.base import Extents, Indexing, KernelStep


@dataclass(frozen=True, eq=False, repr=False)
class Ranges(KernelStep):
    """Over the operands (*inputs, first, last): a reduction from one position to the other of the mode `along`."""

    op = "window"

    kind: RangeKind
    along: int

    def indexing(self) -> Indexing:
        modes = range(len(self.shape))
        line = ["line" if mode == self.along else mode for mode in modes]
        return Indexing([*[line] * (len(self.operands) - 2), modes, modes], modes, ("line", self.along))

    def work(self, extents: Extents) -> Work:
        entries = len(EMPTY_RANGES[self.kind])
        operations = 8 * entries**2 * (math.prod(extents.operands[0]) + math.prod(extents.out))
        return Work(operations=operations, bytes_moved=2 * entries * extents.nbytes)

    def scratch_bytes(self, operand_bytes: Sequence[int]) -> int:
        """A float64 tree, and a copy of each input."""
        inputs = zip(operand_bytes[:-2], self.operands, strict=False)
        cells = max(size // operand.step.dtype.itemsize for size, operand in inputs)
        return 16 * len(EMPTY_RANGES[self.kind]) * cells

    def host_scratch_bytes(self, extents: Extents) -> int:
        """A compact copy of each operand, and some summaries of a few lines for each thread."""
        cells, length = math.prod(extents.operands[0]), extents.operands[0][self.along]
        copies = 8 * sum(map(math.prod, extents.operands[:-2])) + 2 * sum(extents.operand_bytes[-2:])
        return copies + 64 * len(EMPTY_RANGES[self.kind]) * min(cells, 16 * CORES * length)

    def details(self) -> dict[str, Any]:
        return {"formula": self.kind, "over": list(self.operands[0].names[self.along :][:1])}

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return reduce_ranges(backend, self.kind, views[:-2], views[-2], views[-1], self.along)
