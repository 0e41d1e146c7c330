"""One step, or one block of a step, as a call to a backend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from einquery_kernels.backend import Backend, Computed, Contraction
from einquery_kernels.formula import Op, Reduction, formula_of
from einquery_kernels.layout import Tabled, View
from einquery_server.runtime.steps import INT64, Attention, Contract, Copy, Gather, Map, Reduce, Step, TopK

_COMBINE = {name: formula_of((op, "0", "1")) for name, op in (("sum", Op.ADD), ("min", Op.MIN), ("max", Op.MAX))}


@dataclass(frozen=True, eq=False, repr=False)
class Merge(Step):
    """Partial results of one shape, combined cell by cell from the first to the last."""

    reduction: Reduction


def launch(step: Step, views: Sequence[View], backend: Backend) -> Computed:
    """`views` stand for the step's operands, which are not looked at."""
    match step:
        case Contract():
            a, b, *addend = views
            return backend.contract(
                Contraction(
                    *(a, step.a_indices, b, step.b_indices, step.out_indices, step.dtype),
                    *(step.precision, step.magnitudes, step.alpha, step.beta, addend[0] if addend else None),
                )
            )
        case Copy():
            return backend.copy(views[0], step.dtype)
        case Map():
            return backend.map(step.formula, views, step.dtype, step.row_modes)
        case Reduce():
            return backend.reduce(step.reduction, step.formula, views, len(step.shape))
        case Attention():
            return backend.attention(views[0], views[1], views[2], step.scale, step.limits, step.precision)
        case TopK():
            return backend.top_k(views[0], step.shape[-1], step.largest)
        case Gather():
            source, positions = views
            offsets = source.modes[-1].offsets_at(backend.download(positions))
            for number, mode in enumerate(source.modes[:-1]):
                offsets += mode.offsets().reshape(-1, *[1] * (len(source.modes) - number - 1))
            return backend.copy(View(source.buffer, (Tabled(offsets.ravel()),), source.offset), step.dtype)
        case Merge():
            total = _combine(step.reduction, views[0], views[1], backend)
            for view in views[2:]:
                total = _combine(step.reduction, total.view, view, backend)
            return total
    raise TypeError(f"no kernel runs a {type(step).__name__}")


def accumulate(step: Step, views: Sequence[View], total: View | None, dtype: np.dtype | None, on: Backend) -> Computed:
    """Launch one block of a sum, and add it to the total of the blocks before it. The last one names a `dtype`."""
    if total is None:
        computed = launch(step, views, on)
    elif isinstance(step, Contract):
        computed = launch(replace(step, beta=1), [*views[:2], total], on)
    else:
        assert isinstance(step, Reduce)
        part = launch(step, views, on)
        computed = part._replace(view=_combine(step.reduction, total, part.view, on).view)
    if dtype is None or computed.view.dtype == dtype:
        return computed
    return computed._replace(view=on.copy(computed.view, dtype).view)


def _combine(reduction: Reduction, total: View, part: View, backend: Backend) -> Computed:
    if total.dtype != INT64:
        return backend.map(_COMBINE[reduction], [total, part], total.dtype)
    # Formulas compute in float64. A contraction with 1 adds integers exactly.
    one, indices = View(backend.upload(np.ones(1, np.int8)), ()), tuple(range(len(part.modes)))
    return backend.contract(Contraction(part, indices, one, (), indices, INT64, "full", (2**63 - 1, 1), 1, 1, total))
