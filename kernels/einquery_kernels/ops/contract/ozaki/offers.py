"""The plan for a float64 product by the Ozaki scheme, and its time beside that of native arithmetic."""

from __future__ import annotations

import functools
from collections.abc import Iterator

import numpy as np

from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.ops.contract import operands
from einquery_kernels.ops.contract.fold import Fold, ordered, pitch
from einquery_kernels.ops.contract.ozaki import variants
from einquery_kernels.ops.contract.ozaki.jobs import STEP, TILE_M, TILE_N
from einquery_kernels.ops.contract.ozaki.launch import Launcher
from einquery_kernels.ops.contract.ozaki.moduli import USUAL_COUNT
from einquery_kernels.ops.contract.ozaki.panels import LEAST_EXTENT
from einquery_kernels.ops.contract.ozaki.rates import Probe, Rates, int8_operations, nominal
from einquery_kernels.ops.contract.plans import ContractionPlan, Problem
from einquery_kernels.ops.contract.wgmma.packing import MAX_TABLE
from einquery_kernels.ops.contract.wgmma.variants import ARCH

_F64 = np.dtype(np.float64)
_LEAST_BUDGET = 1 << 30  # in less, the workspace would crowd out the operands
_FIXED_SECONDS = 1.5e-4  # the host's time for its launches, and for reading the verdict
_BANDWIDTH_SHARE = 0.7
_SCATTERED = 4  # times the traffic, where each cell is alone in its sector
_WORTH_MEASURING = 1.5  # times the native time, at nominal rates
_QUICKEST_FLOAT64 = 70e12  # no native plan's estimate assumes more


def plans(device: CudaDevice, problem: Problem) -> Iterator[ContractionPlan]:
    m, n, k, batches = problem.fold.extents
    if problem.dtype != _F64 or min(m, n, k) < LEAST_EXTENT or device.pool.budget < _LEAST_BUDGET:
        return
    if batches * (m + n) + k > MAX_TABLE:
        return
    fold, a, b = problem.fold, operands.as_given(problem, "a"), operands.as_given(problem, "b")
    if swap := any(axis.out == 1 for axis in fold.m):  # the result is written along N
        fold, a, b = fold.swapped(), b, a
    fold, a = operands.converted(fold, "a", a, _F64)
    fold, b = operands.converted(fold, "b", b, _F64)
    a_runs_along_k = any(pitch(axis, "a") == 1 for axis in fold.k)
    fold = fold._replace(m=ordered(fold.m, "a"), k=ordered(fold.k, "a" if a_runs_along_k else "b"))
    variant = variants.WGMMA if device.arch == ARCH and device.tuning != variants.MMA.name else variants.MMA

    def times(rates: Rates) -> tuple[float, float]:
        own = _seconds(device, fold, rates) + a.seconds + b.seconds
        return own, 2 * batches * m * n * k / (rates.float64 * device.sm_count)

    own, native = times(nominal(device, variant))
    if device.tuning == "on" and own < native * _WORTH_MEASURING:
        own, native = times(device.part(Probe).rates(variant))
    # Other plans are estimated as if on an H100. Where this one is the quicker, its time is put on their scale.
    seconds = min(own, own / native * 2 * batches * m * n * k / _QUICKEST_FLOAT64) if own < native else own
    prepare = functools.partial(Launcher, device, variant, fold, (a, b), swap)
    yield ContractionPlan(variant.name, seconds, prepare, "ozaki")


def _seconds(device: CudaDevice, fold: Fold, rates: Rates) -> float:
    m, n, k, batches = fold.extents
    tiles = USUAL_COUNT * batches * -(-m // TILE_M) * -(-n // TILE_N)
    moved = m * n * (USUAL_COUNT + 8 * (1 if fold.n[0].out == 1 else _SCATTERED))
    for rows, group, side in (m, fold.m, "a"), (n, fold.n, "b"):
        is_read_well = 1 in (getattr(group[0], side), getattr(fold.k[0], side))
        moved += rows * k * (USUAL_COUNT + 16 * (1 if is_read_well else _SCATTERED))
    memory = batches * moved / (device.bandwidth * _BANDWIDTH_SHARE)
    return int8_operations(device, tiles, -(-k // STEP)) / rates.int8 + memory + _FIXED_SECONDS
