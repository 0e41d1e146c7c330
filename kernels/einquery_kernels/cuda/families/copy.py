"""Repacking and converting a view."""

from __future__ import annotations

import math

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.device import Device
from einquery_kernels.cuda.families import interpret
from einquery_kernels.cuda.programs import Source, plan_copy
from einquery_kernels.cuda.words import PlanCache
from einquery_kernels.layout import View, row_major

_plans = PlanCache(plan_copy)


def copy(device: Device, view: View, dtype: np.dtype) -> Computed:
    shape = view.shape
    out = device.empty(math.prod(shape), dtype)
    if out.size:
        interpret.run(device, _plans(interpret.card_of(device), Source(view.modes, view.dtype), out.dtype), [view], out)
    return Computed(View(out, row_major(shape)), interpret.INTERPRET.name)
