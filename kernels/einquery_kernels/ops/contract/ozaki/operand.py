"""One operand on its way to residues, and the residues that are kept for operands that come again."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from cachetools import LRUCache

from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.layout import View
from einquery_kernels.ops.contract.fold import Fold, extent, offsets, pitch
from einquery_kernels.ops.contract.operands import Side
from einquery_kernels.ops.contract.ozaki import jobs, variants
from einquery_kernels.ops.contract.ozaki.jobs import STEP, STRIP_ROWS, THREADS, Cells, Residues, Sizes
from einquery_kernels.ops.contract.ozaki.panels import padded

_SURVEY_BLOCKS_PER_SM = 16
_MOST_RUNS = 64
_MOST_VIEWS_OF_A_BUFFER = 4


class Measured(NamedTuple):
    sizes: DeviceBuffer
    summary: DeviceBuffer


class Part(NamedTuple):
    batches: range
    rows: range
    terms: range


class OperandLayout:
    """Where an operand's cells lie, and the launches that read them."""

    def __init__(self, device: CudaDevice, fold: Fold, side: Side) -> None:
        rows = fold.m if side == "a" else fold.n
        groups = fold.batch, rows, fold.k
        self.whole = Part(*(range(extent(group)) for group in groups))
        self.key = tuple(tuple((axis.extent, getattr(axis, side)) for axis in group) for group in groups)
        self._device, self._along_k = device, int(pitch(fold.k[0], side) <= pitch(rows[0], side))
        table = np.concatenate([8 * offsets(group, side) for group in groups])
        self._tables = device.upload(np.pad(table, (0, STEP), "edge"))

    def measure(self, source: int) -> Measured:
        device, (batches, rows, terms) = self._device, map(len, self.whole)
        strips, steps = batches * -(-rows // STRIP_ROWS), -(-terms // STEP)
        run_steps = -(-steps // min(-(-device.sm_count * _SURVEY_BLOCKS_PER_SM // strips), _MOST_RUNS))
        runs, count = -(-steps // run_steps), batches * rows
        records = device.empty(runs * count * jobs.SURVEY_BYTES, np.uint8)
        found = Measured(device.empty(count, np.int32), device.zeros(jobs.SUMMARY_WORDS, np.int32))
        cells = self._cells(source, self.whole)
        device.launch(variants.SURVEY, strips * runs, jobs.SURVEY_SHARED_BYTES, *cells, records.pointer, run_steps)
        targets = found.sizes.pointer, found.summary.pointer
        device.launch(variants.SUMMARISE, -(-count // THREADS), 0, records.pointer, runs, count, terms, *targets)
        return found

    def sizes(self, measured: Measured, scaling: int, part: Part) -> Sizes:
        batch_bytes = 4 * len(self.whole.rows)
        return Sizes(measured.sizes.pointer + part.batches[0] * batch_bytes + 4 * part.rows[0], batch_bytes, scaling)

    def split(self, source: int, sizes: Sizes, part: Part, target: int, constants: int) -> Residues:
        step_bytes, steps = padded(len(part.rows), jobs.TILE_N) * STEP, -(-len(part.terms) // STEP)
        residues = Residues(target, step_bytes, steps * step_bytes)
        blocks = len(part.batches) * -(-len(part.rows) // STRIP_ROWS) * steps
        self._device.launch(variants.SPLIT, blocks, 0, *self._cells(source, part), *sizes, *residues, constants)
        return residues

    def _cells(self, source: int, part: Part) -> Cells:
        batches, rows, _ = map(len, self.whole)
        starts = part.batches[0], batches + part.rows[0], batches + rows + part.terms[0]
        return Cells._make((source, *(self._tables.pointer + 8 * n for n in starts), *map(len, part), self._along_k))


class Kept(NamedTuple):
    """All of an operand's residues, with the verdict under which they were taken."""

    measured: Measured
    residues: Residues
    scaling: int
    owners: tuple[DeviceBuffer, DeviceBuffer]


@dataclass
class History:
    """Of one view of a buffer. Its residues are kept once it has been an operand `patience` times before."""

    uses: int = 0
    patience: int = 1
    kept: Kept | None = None

    def give_up(self) -> None:
        """Another partner wanted other residues. If that goes on, they are kept ever more rarely."""
        self.uses, self.patience, self.kept = 0, 2 * self.patience, None


class Histories:
    """A buffer never changes, so its residues hold until it goes, and go with it."""

    def __init__(self, device: CudaDevice) -> None:
        self._by_buffer: weakref.WeakKeyDictionary[object, LRUCache[Hashable, History]] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    def of(self, view: View, reading: Hashable) -> History:
        with self._lock:
            own = self._by_buffer.setdefault(view.buffer, LRUCache(_MOST_VIEWS_OF_A_BUFFER))
            return own.setdefault((view.modes, view.offset, reading), History())

    def forget(self) -> None:
        with self._lock:
            self._by_buffer.clear()
