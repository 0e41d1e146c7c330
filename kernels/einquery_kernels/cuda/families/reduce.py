"""Reductions of a formula over any modes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.device import Device
from einquery_kernels.cuda.families import interpret
from einquery_kernels.cuda.programs import plan_reduce
from einquery_kernels.cuda.words import PlanCache
from einquery_kernels.formula import EMPTY_REDUCTIONS, IDENTITY, Formula, Reduction
from einquery_kernels.layout import Strided, View, row_major

_plans = PlanCache(lambda signs, *arguments: plan_reduce(*arguments))


def reduce(device: Device, reduction: Reduction, formula: Formula, inputs: Sequence[View], kept: int) -> Computed:
    shape = inputs[0].shape
    size, modes = math.prod(shape[:kept]), row_major(shape[:kept])
    if 0 in shape:
        return Computed(View(device.upload(np.full(size, EMPTY_REDUCTIONS[reduction])), modes), "empty")
    card, sources = interpret.card_of(device), interpret.sources_of(inputs)
    program = _plans(interpret.signs_of(formula), card, reduction, formula, sources, kept)
    out = device.empty(size * program.splits, np.float64)
    interpret.run(device, program, inputs, out)
    if program.splits > 1:
        partials = View(out, (Strided((size,), (1,)), Strided((program.splits,), (size,))))
        return Computed(View(reduce(device, reduction, IDENTITY, [partials], 1).view.buffer, modes), "interpret")
    return Computed(View(out, modes), "interpret")
