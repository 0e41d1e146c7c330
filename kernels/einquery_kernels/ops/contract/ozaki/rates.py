"""How quick a card's float64 and int8 tensor cores are, which decides between them."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from einquery_kernels.backend import CannotRecord
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.cuda.submission import Stopwatch
from einquery_kernels.layout import View
from einquery_kernels.ops.contract import dgemm, tiled
from einquery_kernels.ops.contract.fold import Axis, Fold
from einquery_kernels.ops.contract.ozaki import jobs, variants
from einquery_kernels.ops.contract.ozaki.jobs import STEP, TILE_M, TILE_N, Product, Residues
from einquery_kernels.ops.contract.ozaki.launch import constants_on, multiply
from einquery_kernels.ops.contract.plans import Call, Problem
from einquery_kernels.ops.contract.wgmma.variants import ARCH

_F64 = np.dtype(np.float64)
_SIDE = 2048  # of both probes' results
_MATRICES, _STEPS = 4, 32  # of the int8 probe
_FILL = 0x3C  # repeated, a small normal float64
_REPEATS = 4
_STEPS_PER_TILE = 2  # that starting and storing one costs
_SUSTAINED = 0.77  # of a probe's int8 rate. In a long product of real data the card meets its power limit


class Rates(NamedTuple):
    """Operations a second, of one multiprocessor."""

    float64: float
    int8: float


def nominal(device: CudaDevice, variant: Variant) -> Rates:
    """Those of an H100, an L4 or an A100, whichever the card is most like."""
    int8 = 10.5e12 if variant is variants.WGMMA else 3e12 if device.slow_float64 else 4.3e12
    return Rates(8e9 if device.slow_float64 else 4.4e11 if device.arch == ARCH else 1.7e11, int8)


def int8_operations(device: CudaDevice, tiles: int, steps: int) -> int:
    """Those of the busiest multiprocessor."""
    return -(-tiles // device.sm_count) * (steps + _STEPS_PER_TILE) * 2 * TILE_M * TILE_N * STEP


class Probe:
    """Measures once, so that a product keeps its bits while the process lives."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._rates: Rates | None = None
        self._lock = threading.Lock()

    def rates(self, variant: Variant) -> Rates:
        with self._lock:
            if self._rates is None:
                if self._device.thread.tape:
                    raise CannotRecord("the card's rates are not known yet")
                self._rates = Rates(self._float64() / self._device.float64_handicap, self._int8(variant) * _SUSTAINED)
            return self._rates

    def forget(self) -> None:
        """It holds no device memory."""

    def _float64(self) -> float:
        device = self._device
        terms = _SIDE // 16 if device.slow_float64 else _SIDE
        fold = Fold((Axis(_SIDE, terms, 0, _SIDE),), (Axis(_SIDE, 0, 1, 1),), (Axis(terms, 1, _SIDE, 0),), ())
        problem = Problem(fold, _F64, _F64, _F64, "full", None, 16, 16, False)
        runner = min((x for family in (dgemm, tiled) for x in family.plans(device, problem)), key=lambda x: x.seconds)
        cells, out, run = device.empty(_SIDE * terms, _F64), device.empty(_SIDE * _SIDE, _F64), runner.prepare()
        device.fill_bytes(cells, _FILL)
        call = Call(View(cells, ()), View(cells, ()), out, 1, 0, 0)
        return 2 * _SIDE * _SIDE * terms / device.sm_count / self._seconds(lambda: run(call))

    def _int8(self, variant: Variant) -> float:
        device, matrix_bytes = self._device, _STEPS * _SIDE * STEP
        cells, sums = (device.empty(_MATRICES * size, np.uint8) for size in (matrix_bytes, _SIDE * _SIDE))
        device.fill_bytes(cells, _FILL)
        verdict, constants = device.upload(np.full(jobs.VERDICT_WORDS, _MATRICES, np.int32)), constants_on(device)
        residues = Residues(cells.pointer, _SIDE * STEP, matrix_bytes)
        product = Product(sums.pointer, verdict.pointer, constants.pointer, 1, _SIDE // TILE_M, _SIDE // TILE_N, 0)
        operations = int8_operations(device, _MATRICES * product.row_tiles * product.column_tiles, _STEPS)
        return operations / self._seconds(lambda: multiply(device, variant, residues, residues, product, _STEPS))

    def _seconds(self, work: Callable[[], object]) -> float:
        """The least of several times, since other requests share the card."""
        device, watch = self._device, Stopwatch()
        work()
        try:
            for _ in range(_REPEATS):
                watch.lap(device)
                work()
            return min(watch.wait(device))
        finally:
            watch.release(device)
