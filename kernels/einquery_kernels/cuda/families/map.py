"""Formulas over cells and rows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.device import Device
from einquery_kernels.cuda.families import interpret
from einquery_kernels.cuda.families.reduce import reduce
from einquery_kernels.cuda.programs import NO_PROGRAM, plan_map
from einquery_kernels.cuda.words import PlanCache
from einquery_kernels.formula import Formula
from einquery_kernels.layout import View, row_major
from einquery_kernels.rows import reduce_rows_first

_plans = PlanCache(lambda signs, *arguments: plan_map(*arguments))


def map_cells(device: Device, formula: Formula, inputs: Sequence[View], dtype: np.dtype, row_modes: int) -> Computed:
    shape, dtype = inputs[0].shape, np.dtype(dtype)
    if 0 in shape:
        return Computed(View(device.empty(0, dtype), row_major(shape)), "empty")
    card, sources = interpret.card_of(device), interpret.sources_of(inputs)
    program = _plans(interpret.signs_of(formula), card, formula, sources, dtype, row_modes)
    if program is NO_PROGRAM:
        formula, inputs = reduce_rows_first(partial(reduce, device), formula, inputs, row_modes)
        view, kernel = map_cells(device, formula, inputs, dtype, 0)
        return Computed(view, f"{kernel}+passes")
    out = device.empty(math.prod(shape), dtype)
    return Computed(View(out, row_major(shape)), interpret.run(device, program, inputs, out))
