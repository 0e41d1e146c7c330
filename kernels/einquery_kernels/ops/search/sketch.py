"""On a GPU: the float16 copy of some vectors that the screen reads, kept for as long as their buffer lives."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.layout import View
from einquery_kernels.ops.search import jobs
from einquery_kernels.ops.search.kept import Kept, most_rows
from einquery_kernels.ops.search.problem import Metric
from einquery_kernels.ops.search.variants import CENTRE, PACK, launch_warps


class Sketch(NamedTuple):
    """A row's part of `halves` and `terms` depends on the centre and that row alone."""

    centre: DeviceBuffer
    halves: DeviceBuffer
    terms: DeviceBuffer
    rows: int = 0  # how many it has so far


class Sketches:
    """Those of one device."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._kept = Kept[Sketch]()

    def forget(self) -> None:
        self._kept.clear()

    def of(self, rows: View, base: Metric) -> Sketch:
        """One that is made for a recording is not kept: its buffer will hold other values on each replay."""
        device, (count, length) = self._device, rows.shape
        sketch = self._kept.get(rows, base) or _started(device, rows, base)
        device.hold(sketch)
        if (done := sketch.rows) < count:
            vectors, width = vectors_in(rows), padded(length)
            vectors = jobs.Vectors(vectors.cells + done * vectors.pitch, vectors.pitch, count - done, length)
            halves, terms = sketch.halves.pointer + 2 * width * done, sketch.terms.pointer + 8 * done
            job = jobs.Pack(base, sketch.centre.pointer, halves, width, 1, terms, 0, 0)
            launch_warps(device, PACK[rows.dtype], count - done, 0, vectors, job)
            if device.thread.tape is None:
                self._kept.put(rows, base, sketch._replace(rows=count))
        return sketch


def _started(device: CudaDevice, rows: View, base: Metric) -> Sketch:
    """With its centre, and no rows yet."""
    room, length = most_rows(rows), rows.shape[1]
    centre = device.empty(length, np.float64)
    job = jobs.Pack(base, centre.pointer, *[0] * 6)
    launch_warps(device, CENTRE[rows.dtype], -(-length // 32), 0, vectors_in(rows), job)
    return Sketch(centre, device.empty(room * padded(length), np.float16), device.empty(2 * room, np.float32))


def vectors_in(view: View) -> jobs.Vectors:
    """For a view of shape (vectors, length), whose vectors are compact and lie evenly."""
    pitch = int(view.modes[0].offsets_at(np.array(1))) * view.dtype.itemsize
    return jobs.Vectors(address(view), pitch, *view.shape)


def padded(length: int) -> int:
    return -(-length // jobs.WIDTH_STEP) * jobs.WIDTH_STEP
