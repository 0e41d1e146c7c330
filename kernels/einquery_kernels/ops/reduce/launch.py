"""Reductions of a formula over any modes."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.words import cached_plan
from einquery_kernels.formula import EMPTY_REDUCTIONS, IDENTITY, Formula, Reduction, simplified
from einquery_kernels.layout import Strided, View, row_major
from einquery_kernels.ops.interpreter import launch as interpreter
from einquery_kernels.ops.interpreter.linker import Bytecode, Card, Source
from einquery_kernels.ops.interpreter.programs import plan_reduce
from einquery_kernels.ops.reduce import pairs, plain_reduce

VARIANTS = (*pairs.VARIANTS, *plain_reduce.VARIANTS)

_FLOAT64 = np.dtype(np.float64)


def reduce(device: CudaDevice, reduction: Reduction, formula: Formula, inputs: Sequence[View], kept: int) -> Computed:
    shape = inputs[0].shape
    size, modes = math.prod(shape[:kept]), row_major(shape[:kept])
    if 0 in shape:
        return Computed(View(device.upload(np.full(size, EMPTY_REDUCTIONS[reduction])), modes), "empty")
    card, sources = interpreter.card_of(device), interpreter.sources_of(inputs)
    skews = tuple([address(view) % 16 for view in inputs])
    plan = _plan(interpreter.signs_of(formula), card, reduction, formula, sources, kept, skews)
    strides = (1, size) if isinstance(plan, Bytecode) else plan.strides
    out = device.empty((size - 1) * strides[0] + (plan.splits - 1) * strides[1] + 1, _FLOAT64)
    if isinstance(plan, Bytecode):
        kernel = interpreter.run(device, plan, inputs, out)
    else:
        plan.run(device, inputs, out)
        kernel = plan.variant.name
    if plan.splits > 1:
        partials = View(out, (Strided((size,), strides[:1]), Strided((plan.splits,), strides[1:])))
        return Computed(View(reduce(device, reduction, IDENTITY, [partials], 1).view.buffer, modes), kernel)
    return Computed(View(out, modes), kernel)


@cached_plan
def _plan(
    signs: Hashable,
    card: Card,
    reduction: Reduction,
    formula: Formula,
    sources: tuple[Source, ...],
    kept: int,
    skews: tuple[int, ...],
) -> Bytecode | plain_reduce.PlainReducePlan | pairs.PairsPlan:
    formula = simplified(formula)
    return (
        plain_reduce.plan(card, reduction, formula, sources, kept, skews)
        or pairs.plan(card, reduction, formula, sources, kept)
        or plan_reduce(card, reduction, formula, sources, kept)
    )
