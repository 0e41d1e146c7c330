"""The step that takes a sum, a minimum or a maximum."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from einquery_kernels.backend import Backend, Computed
from einquery_kernels.formula import Formula, Reduction
from einquery_kernels.layout import View
from einquery_kernels.ops.reduce import reduce
from einquery_server.runtime.cost import Work, operation_count
from einquery_server.runtime.explain import formula_text
from einquery_server.runtime.steps.base import Extents, Indexing, KernelStep


@dataclass(frozen=True, eq=False, repr=False)
class Reduce(KernelStep):
    """A formula over operands of one shape, reduced over the modes that follow those of the result."""

    op = "reduce"

    reduction: Reduction
    formula: Formula

    def indexing(self) -> Indexing:
        modes = range(len(self.operands[0].modes))
        return Indexing([modes] * len(self.operands), modes[: len(self.shape)])

    def work(self, extents: Extents) -> Work:
        cells = math.prod(extents.operands[0])
        return Work(operations=cells * operation_count(self.formula), bytes_moved=extents.nbytes)

    def details(self) -> dict[str, Any]:
        over = list(self.operands[0].names[len(self.shape) :])
        return {"formula": f"{self.reduction} {formula_text(self.formula)}", "over": over}

    @property
    def merged_by(self) -> Reduction:
        return self.reduction

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return reduce(backend, self.reduction, self.formula, views, len(self.shape))
