"""On a GPU: the float16 copy of some vectors that the screen reads, kept for as long as their buffer lives."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.layout import View
from einquery_kernels.ops.search import jobs
from einquery_kernels.ops.search.kept import Kept
from einquery_kernels.ops.search.problem import Metric
from einquery_kernels.ops.search.variants import CENTRE, PACK, launch_warps


class Sketch(NamedTuple):
    """A row's part of `halves` and `terms` depends on the centre and that row alone."""

    centre: DeviceBuffer
    halves: DeviceBuffer
    terms: DeviceBuffer


class Sketches:
    """Those of one device."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._kept = Kept[Sketch]()

    def forget(self) -> None:
        self._kept.clear()

    def of(self, rows: View, base: Metric) -> Sketch:
        """One that is made for a recording is not kept: its buffer will hold other values on each replay."""
        device = self._device
        if found := self._kept.get(rows, base):
            device.hold(found)
            return found
        centre, length = device.empty(rows.shape[1], np.float64), rows.shape[1]
        job = jobs.Pack(base, centre.pointer, *[0] * 6)
        launch_warps(device, CENTRE[rows.dtype], -(-length // 32), 0, vectors_in(rows), job)
        made = sketch_rows(device, rows, centre, base)
        if device.thread.tape is None:
            self._kept.put(rows, base, made)
        return made


def sketch_rows(device: CudaDevice, rows: View, centre: DeviceBuffer, base: Metric) -> Sketch:
    count, width = rows.shape[0], padded(rows.shape[1])
    made = Sketch(centre, device.empty(count * width, np.float16), device.empty(2 * count, np.float32))
    job = jobs.Pack(base, centre.pointer, made.halves.pointer, width, 1, made.terms.pointer, 0, 0)
    launch_warps(device, PACK[rows.dtype], count, 0, vectors_in(rows), job)
    return made


def vectors_in(view: View) -> jobs.Vectors:
    """For a view of shape (vectors, length), whose vectors are compact and lie evenly."""
    pitch = int(view.modes[0].offsets_at(np.array(1))) * view.dtype.itemsize
    return jobs.Vectors(address(view), pitch, *view.shape)


def padded(length: int) -> int:
    return -(-length // jobs.WIDTH_STEP) * jobs.WIDTH_STEP
