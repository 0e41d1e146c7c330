"""Measure a device's rates in the background, while no request is using it."""

from __future__ import annotations

import logging
import statistics
import threading
import time
from collections.abc import Callable

import numpy as np

from einquery_kernels.backend import DeviceFailed, OutOfMemory
from einquery_kernels.formula import Op, formula_of
from einquery_kernels.layout import Strided, View, row_major
from einquery_kernels.ops.contract import contract
from einquery_kernels.ops.contract.contraction import Contraction
from einquery_kernels.ops.copy import copy
from einquery_kernels.ops.map import map_cells
from einquery_server.runtime.cost import Rates, nominal_rates, operation_count
from einquery_server.runtime.device import Device
from einquery_server.runtime.steps import FLOAT32, FLOAT64

logger = logging.getLogger(__name__)

_PAUSES_S = (0, 1, 2, 4, 8, 16, 32, 64)  # before each attempt
_REPEATS = 3
_MOST_SPREAD = 1.5  # between a probe's median and best time; more means that something else is running
_MOST_SLOWDOWN = 3
_FORMULA = formula_of((Op.MUL, (Op.ADD, (Op.EXP, (Op.SUB, "0", 1)), "0"), (Op.ADD, (Op.MUL, "0", "0"), 2)))
_GPU_CELLS, _CPU_CELLS = 1 << 24, 1 << 19  # of float64: more than the caches hold
_TRANSFER_CELLS = 1 << 20


class Disturbed(Exception):
    """Other work ran meanwhile, so the times mean nothing."""


class Measurer:
    """Sets each device's `rates`. One that is never left alone, or is short of memory, keeps the nominal ones."""

    def __init__(self, devices: list[Device]) -> None:
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._work, args=(devices,), name="einquery-rates", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closed.set()
        self._thread.join()

    def _work(self, devices: list[Device]) -> None:
        for pause in _PAUSES_S:
            if not devices or self._closed.wait(pause):
                return
            devices = [device for device in devices if not self._attempt(device, pause == _PAUSES_S[-1])]

    def _attempt(self, device: Device, is_last: bool) -> bool:
        """Whether the device needs no further attempt."""
        try:
            rates = measure(device, self._closed.is_set)
            # Other processes can slow a CPU steadily, so a very slow one is believed only after it has stayed so.
            is_slow = any(rate > _MOST_SLOWDOWN * nominal for rate, nominal in zip(rates, device.rates, strict=True))
            if is_slow and not (device.is_gpu or is_last):
                return False
            device.rates = rates
        except Disturbed:
            return False
        except (OutOfMemory, DeviceFailed) as reason:
            logger.debug("%s is not measured: %s", device.name, reason)
        except Exception:
            logger.exception("could not measure %s", device.name)
        return True


def measure(device: Device, stopped: Callable[[], bool] = lambda: False) -> Rates:
    """Raises Disturbed, or OutOfMemory if the probes would take much of the memory that is free."""
    backend, nominal, cells = device.backend, nominal_rates(device.is_gpu), _GPU_CELLS if device.is_gpu else _CPU_CELLS
    if 64 * cells > device.budget - backend.info().memory_used:
        raise OutOfMemory("it has too little free memory")

    def seconds(work: Callable[[], object], on_host: bool = False) -> float:
        """The least time of some work, on the device, or until the host has seen it end."""
        times = []
        for _ in range(1 + _REPEATS):  # the first loads the kernel
            if device.users or stopped():
                raise Disturbed
            started = time.perf_counter()
            with backend.submit(optimistic=True) as submission:
                work()
                submission.lap()
                if not on_host and device.is_gpu:  # this launch is queued before the card is ready for it
                    work()
                    submission.lap()
                lap = submission.finish([]).seconds[-1]
            times.append(time.perf_counter() - started if on_host else lap)
        if statistics.median(times[1:]) > _MOST_SPREAD * min(times[1:]):
            raise Disturbed
        return min(times[1:])

    cell = backend.upload(np.full(1, 1 / 3))  # a card can multiply whole numbers more quickly than others

    def filled(size: int, dtype: np.dtype) -> View:
        return copy(backend, View(cell, (Strided((size,), (0,)),)), dtype).view

    def multiply_add(dtype: np.dtype) -> float:
        for side in (1024, 2048) if device.is_gpu else (320,):
            square = View(filled(side * side, dtype).buffer, row_major((side, side)))
            product = Contraction(square, (0, 2), square, (2, 1), (0, 1), dtype, tune=False, keep=False)
            if (taken := seconds(lambda product=product: contract(backend, product))) > 3e-4:  # type: ignore[misc]
                break
        return taken / side**3

    large, tiny = filled(cells, FLOAT64), filled(8, FLOAT64)
    byte_moved = seconds(lambda: copy(backend, large, FLOAT64)) / (16 * cells)
    on_cell = seconds(lambda: map_cells(backend, _FORMULA, [large], FLOAT64)) / cells
    in_float32 = multiply_add(FLOAT32)
    rates = nominal._replace(
        step=seconds(lambda: map_cells(backend, _FORMULA, [tiny], FLOAT64), on_host=True),
        multiply_add=multiply_add(FLOAT64),
        float32_multiply_add=in_float32,
        half_multiply_add=in_float32 * nominal.half_multiply_add / nominal.float32_multiply_add,
        operation=max(on_cell - 16 * byte_moved, on_cell / 2) / operation_count(_FORMULA),
        byte_moved=byte_moved,
    )
    if not device.is_gpu:
        return rates
    array, part = np.ones(_TRANSFER_CELLS), View(large.buffer, row_major([_TRANSFER_CELLS]))
    return rates._replace(
        upload=seconds(lambda: backend.upload(array), on_host=True) / array.nbytes,
        download=seconds(lambda: backend.download(part), on_host=True) / array.nbytes,
    )
