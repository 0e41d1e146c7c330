"""Formulas over cells and rows."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.words import cached_plan
from einquery_kernels.formula import Formula, simplified
from einquery_kernels.layout import View, row_major
from einquery_kernels.ops.interpreter import launch as interpreter
from einquery_kernels.ops.interpreter.linker import Bytecode, Card, Source
from einquery_kernels.ops.interpreter.programs import NO_BYTECODE, plan_map
from einquery_kernels.ops.map import normalise
from einquery_kernels.ops.map.rows import reduce_rows_first
from einquery_kernels.ops.reduce.launch import reduce

VARIANTS = normalise.VARIANTS


def map_cells(
    device: CudaDevice, formula: Formula, inputs: Sequence[View], dtype: np.dtype, row_modes: int
) -> Computed:
    shape, dtype = inputs[0].shape, np.dtype(dtype)
    if 0 in shape:
        return Computed(View(device.empty(0, dtype), row_major(shape)), "empty")
    card, sources = interpreter.card_of(device), interpreter.sources_of(inputs)
    skews = tuple([address(view) % 16 for view in inputs]) if row_modes else ()
    plan = _plan(interpreter.signs_of(formula), card, formula, sources, dtype, row_modes, skews)
    if plan is NO_BYTECODE:
        formula, inputs = reduce_rows_first(partial(reduce, device), formula, inputs, row_modes)
        view, kernel = map_cells(device, formula, inputs, dtype, 0)
        return Computed(view, f"{kernel}+passes")
    out = device.empty(math.prod(shape), dtype)
    kernel = interpreter.run(device, plan, inputs, out) if isinstance(plan, Bytecode) else plan.run(device, inputs, out)
    return Computed(View(out, row_major(shape)), kernel)


@cached_plan
def _plan(
    signs: Hashable,
    card: Card,
    formula: Formula,
    sources: tuple[Source, ...],
    dtype: np.dtype,
    row_modes: int,
    skews: tuple[int, ...],
) -> Bytecode | normalise.NormPlan:
    own = normalise.plan(card, simplified(formula), sources, dtype, row_modes, skews)
    return own or plan_map(card, formula, sources, dtype, row_modes)
