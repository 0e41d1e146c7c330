"""The step that takes several sums, minima or maxima of the same operands, while each block of them is at hand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from einquery_kernels.backend import Backend, Computed
from einquery_kernels.formula import Formula, Reduction
from einquery_kernels.layout import View
from einquery_kernels.ops.reduce import reduce
from einquery_server.runtime.cost import Work, operation_count
from einquery_server.runtime.explain import formula_text
from einquery_server.runtime.steps.base import Extents, Indexing, KernelStep
from einquery_server.runtime.steps.merge import stacked


class Part(NamedTuple):
    reduction: Reduction
    formula: Formula
    operands: tuple[int, ...]  # the formula's inputs


@dataclass(frozen=True, eq=False, repr=False)
class Reductions(KernelStep):
    """Each part is as a `Reduce`. Their results lie along the first mode."""

    op = "reduce"

    parts: tuple[Part, ...]

    def indexing(self) -> Indexing:
        modes = range(len(self.operands[0].modes))
        return Indexing([modes] * len(self.operands), ["part", *modes[: len(self.shape) - 1]], ["part"])

    def work(self, extents: Extents) -> Work:
        operations = math.prod(extents.operands[0]) * sum(operation_count(part.formula) for part in self.parts)
        return Work(operations=operations, bytes_moved=len(self.parts) * extents.nbytes)

    def details(self) -> dict[str, Any]:
        formulas = "; ".join(f"{part.reduction} {formula_text(part.formula)}" for part in self.parts)
        return {"formula": formulas, "over": list(self.operands[0].names[len(self.shape) - 1 :])}

    @property
    def merged_by(self) -> tuple[Reduction, ...]:
        return tuple(part.reduction for part in self.parts)

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        kept = len(self.shape) - 1
        found = [reduce(backend, op, formula, [views[n] for n in own], kept) for op, formula, own in self.parts]
        return stacked(found, backend)
