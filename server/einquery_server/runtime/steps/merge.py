"""The step that combines the partial results of a reduction that was cut into blocks."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.backend import Backend, Computed
from einquery_kernels.formula import Op, Reduction, formula_of
from einquery_kernels.layout import View, row_major
from einquery_kernels.ops.contract import contract
from einquery_kernels.ops.contract.contraction import Contraction
from einquery_kernels.ops.copy import copy, stack
from einquery_kernels.ops.map import map_cells
from einquery_server.runtime.steps.base import INT64, Indexing, KernelStep

_COMBINE = {name: formula_of((op, "0", "1")) for name, op in (("sum", Op.ADD), ("min", Op.MIN), ("max", Op.MAX))}


@dataclass(frozen=True, eq=False, repr=False)
class Merge(KernelStep):
    """Operands of one shape, combined cell by cell from the first to the last."""

    op = "merge"

    reduction: Reduction | tuple[Reduction, ...]

    def indexing(self) -> Indexing:
        modes = range(len(self.operands[0].modes))
        return Indexing([modes] * len(self.operands), modes, [0] if isinstance(self.reduction, tuple) else [])

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        total = _combine(self.reduction, views[0], views[1], backend)
        for view in views[2:]:
            total = _combine(self.reduction, total.view, view, backend)
        return total


def accumulate(
    step: KernelStep, views: Sequence[View], total: View | None, dtype: np.dtype | None, backend: Backend
) -> Computed:
    """Launch one block of a step, and combine it with the total of the blocks before it. The last names a `dtype`."""
    computed = step.launch(views, backend) if total is None else step.launch_onto(total, views, backend)
    if computed is None:
        assert total is not None
        part = step.launch(views, backend)
        computed = part._replace(view=_combine(step.merged_by, total, part.view, backend).view)
    if dtype is None or computed.view.dtype == dtype:
        return computed
    return computed._replace(view=copy(backend, computed.view, dtype).view)


def stacked(parts: Sequence[Computed], backend: Backend) -> Computed:
    """Results of one shape, along a new first mode."""
    shape = parts[0].view.shape
    buffer = stack(backend, [part.view.buffer for part in parts], math.prod(shape)).view.buffer
    return Computed(View(buffer, row_major((len(parts), *shape))), parts[0].kernel)


def _row(view: View, number: int) -> View:
    return View(view.buffer, view.modes[1:], view.offset + int(view.modes[0].offsets()[number]))


def _combine(reduction: Reduction | tuple[Reduction, ...], total: View, part: View, backend: Backend) -> Computed:
    if isinstance(reduction, tuple):
        return stacked(
            [_combine(op, _row(total, n), _row(part, n), backend) for n, op in enumerate(reduction)], backend
        )
    if total.dtype != INT64:
        return map_cells(backend, _COMBINE[reduction], [total, part], total.dtype)
    # Formulas compute in float64. A contraction with 1 adds integers exactly.
    one, indices = View(backend.upload(np.ones(1, np.int8)), ()), tuple(range(len(part.modes)))
    return contract(backend, Contraction(part, indices, one, (), indices, INT64, "full", (2**63 - 1, 1), 1, 1, total))
