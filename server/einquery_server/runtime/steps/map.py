"""The step that runs a formula on every cell."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from einquery_kernels.backend import Backend, Computed
from einquery_kernels.formula import Formula
from einquery_kernels.layout import View
from einquery_kernels.ops.map import map_cells
from einquery_server.runtime.cost import Work, operation_count
from einquery_server.runtime.explain import formula_text
from einquery_server.runtime.steps.base import Extents, Indexing, KernelStep


@dataclass(frozen=True, eq=False, repr=False)
class Map(KernelStep):
    """A formula over operands of one shape. The last `row_modes` modes make the row of its ROW operations."""

    op = "map"

    formula: Formula
    row_modes: int = 0

    def indexing(self) -> Indexing:
        modes = range(len(self.operands[0].modes))
        return Indexing([modes] * len(self.operands), modes, modes[len(modes) - self.row_modes :])

    def work(self, extents: Extents) -> Work:
        return Work(operations=math.prod(extents.out) * operation_count(self.formula), bytes_moved=extents.nbytes)

    def details(self) -> dict[str, Any]:
        return {"formula": formula_text(self.formula)}

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return map_cells(backend, self.formula, views, self.dtype, self.row_modes)
