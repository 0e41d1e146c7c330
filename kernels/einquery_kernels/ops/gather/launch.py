"""Gather on a GPU. The result is seen as rows of columns, and a thread takes a few columns of one row."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from einquery_kernels.axes import Axis, cell_count, common_axes, is_tabled
from einquery_kernels.backend import Computed
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.words import Words, cached_plan, on_device
from einquery_kernels.layout import Mode, View, row_major
from einquery_kernels.ops.gather.sizes import CELLS, THREADS

GATHER = Variant("gather", "gather.cute.gather", "i32 i32" + " i64" * 10 + " i32" * 6)
VARIANTS = (GATHER,)


@dataclass(frozen=True, eq=False)
class GatherPlan:
    words: np.ndarray
    arguments: tuple[int, ...]  # those of the kernel that follow its pointers, the number of threads first


def gather(device: CudaDevice, source: View, positions: View) -> Computed:
    shape = positions.shape
    if 0 in source.shape:
        return Computed(View(device.zeros(math.prod(shape), source.dtype), row_major(shape)), "empty")
    out = device.empty(math.prod(shape), source.dtype)
    plan = plan_gather(source.modes, positions.modes, source.dtype.itemsize)
    words, blocks = on_device(device, plan), -(-plan.arguments[0] // THREADS)
    device.launch(GATHER, blocks, 0, words.pointer, address(source), address(positions), out.pointer, *plan.arguments)
    return Computed(View(out, row_major(shape)), GATHER.name)


@cached_plan
def plan_gather(source: tuple[Mode, ...], positions: tuple[Mode, ...], itemsize: int) -> GatherPlan:
    rows = common_axes([source[:-1], positions])[::-1]  # fastest first
    columns = rows.pop(0) if rows and not is_tabled(rows[0]) else Axis(1, (0, 0))
    lanes, words = -(-columns.extent // CELLS), Words()
    picked = common_axes([source[-1:]])[::-1]
    terms = (
        words.add_terms([(lanes, 1), (cell_count(rows), 0)]),
        words.add_terms([(lanes, 0), *((axis.extent, axis.steps[0]) for axis in rows)], itemsize),
        words.add_terms([(lanes, 0), *((axis.extent, axis.steps[1]) for axis in rows)], 8),
        words.add_terms([(lanes, 0), (cell_count(rows), columns.extent)], itemsize),
        words.add_terms(((axis.extent, axis.steps[0]) for axis in picked), itemsize),
    )
    steps = int(columns.steps[0]) * itemsize, int(columns.steps[1]) * 8
    sizes = lanes * cell_count(rows), lanes, columns.extent, *steps, source[-1].extent - 1
    return GatherPlan(words.array(), (*sizes, itemsize.bit_length() - 1, *terms))
