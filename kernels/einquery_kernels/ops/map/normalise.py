"""Softmax and the norms over dense, aligned rows of floats. The interpreter takes every other form and layout."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.axes import cell_count, common_axes, is_tabled, varies
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.cuda.words import Words, on_device
from einquery_kernels.formula import Formula
from einquery_kernels.layout import View
from einquery_kernels.ops.interpreter.linker import Card, Source
from einquery_kernels.ops.interpreter.opcodes import CLUSTER_BLOCKS, CLUSTER_BYTES, EXCHANGE_BYTES, MAX_THREADS
from einquery_kernels.ops.map.normal_forms import Flag, recognise

_SIGNATURE = "i32 i32 i32 i32 i32" + " i64" * 6 + " i32 i32 i32 f64 f64 f64"
_SHAPES = {(12, False): 1024, (16, False): 1024, (32, True): 512}  # by cells and clustering: a multiprocessor's threads
_LEAST_THREADS = 128  # of a block
_VARIANTS = {
    (kind, element, cells, clustered): Variant(
        f"{kind}_{element}_{cells}{'_cluster' * clustered}",
        "map.cute.normalise",
        _SIGNATURE,
        {"kind": kind, "element": element, "cells": cells, "clustered": clustered, "threads": threads},
        ("sm_90a",) if clustered else None,
    )
    for kind in ("softmax", "norm")
    for element in ("float32", "float64")
    for (cells, clustered), threads in _SHAPES.items()
}
VARIANTS = tuple(_VARIANTS.values())

_FLOATS = np.dtype(np.float32), np.dtype(np.float64)


@dataclass(frozen=True, eq=False)
class NormPlan:
    variant: Variant
    words: np.ndarray
    shape: tuple[int, ...]  # of the launch
    inputs: tuple[int | None, ...]  # the numbers of x, the gain and the bias
    arguments: tuple[float, ...]

    def run(self, device: CudaDevice, inputs: Sequence[View], out: DeviceBuffer) -> str:
        words = on_device(device, self)
        pointers = [0 if number is None else address(inputs[number]) for number in self.inputs]
        device.launch(self.variant, *self.shape, words.pointer, *pointers, out.pointer, *self.arguments)
        return self.variant.name


def plan(
    card: Card, formula: Formula, sources: Sequence[Source], dtype: np.dtype, row_modes: int, skews: Sequence[int]
) -> NormPlan | None:
    """`formula` is simplified, and `skews` are the inputs' addresses modulo 16."""
    if not row_modes or dtype not in _FLOATS or (form := recognise(formula, dtype)) is None:
        return None
    numbers = form.x, form.gain, form.bias
    used = [number for number in numbers if number is not None]
    if any(sources[n].dtype not in _FLOATS or skews[n] % (2 * sources[n].dtype.itemsize) for n in used):
        return None
    element = sources[form.x].dtype
    if form.kind == "softmax" and Flag.ROUNDS_INNER in form.flags and element != np.float32:
        return None
    outer, row = (
        common_axes([sources[n].modes[part] for n in used]) for part in (slice(-row_modes), slice(-row_modes, None))
    )
    if len(row) != 1 or is_tabled(row[0]) or set(row[0].steps) != {1} or row[0].extent % 2:
        return None
    if any(np.any(steps[0] % 2) or any(map(varies, steps[1:])) for _, steps in outer):
        return None
    rows, columns = cell_count(outer), row[0].extent
    if (team := _team(card, columns)) is None:
        return None
    cells, blocks, lanes = team
    block_rows = max(1, _LEAST_THREADS // lanes)
    running = card.sm_count * (_SHAPES[cells, blocks > 1] // (lanes * block_rows)) * block_rows // blocks
    ahead = running // 2  # rows that are fetched much sooner leave L2 before they are read
    flags = form.flags | Flag.NARROW_RESULT * (dtype == np.float32)
    for number, narrow in ((form.gain, Flag.NARROW_GAIN), (form.bias, Flag.NARROW_BIAS)):
        flags |= narrow * (number is not None and sources[number].dtype == np.float32)
    words = Words()
    words.add_terms(((extent, own[0]) for extent, own in reversed(outer)), element.itemsize)
    shared = EXCHANGE_BYTES + CLUSTER_BYTES * (blocks > 1)
    shape = blocks, lanes, block_rows, blocks * -(-rows // block_rows), shared
    variant = _VARIANTS[form.kind, element.name, cells, blocks > 1]
    return NormPlan(variant, words.array(), shape, numbers, (rows, columns, ahead, int(flags), *form.constants))


def _team(card: Card, columns: int) -> tuple[int, int, int] | None:
    """The cells of a thread, the blocks of a row and their threads, with the fewest cells left idle."""
    teams: list[tuple[int, int, int]] = []
    for cells, clustered in ((16, False), (12, False), (32, True)):
        threads = -(-columns // cells)
        blocks = min(CLUSTER_BLOCKS, -(-threads // _LEAST_THREADS)) if clustered else 1
        lanes = -(-threads // (32 * blocks)) * 32 if threads > 32 else 1 << (threads - 1).bit_length()
        if lanes <= MAX_THREADS and (not clustered or (card.has_wide and not teams)):
            teams.append((cells, blocks, lanes))
    return min(teams, key=lambda team: team[0] * team[1] * team[2], default=None)
