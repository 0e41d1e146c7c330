"""Run one product by the Ozaki scheme, a panel at a time."""

from __future__ import annotations

import math
from typing import cast

import numpy as np

from einquery_kernels.backend import Workspace
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.layout import View
from einquery_kernels.ops.contract.fold import Fold, offsets
from einquery_kernels.ops.contract.operands import KernelInput
from einquery_kernels.ops.contract.ozaki import jobs, panels, variants
from einquery_kernels.ops.contract.ozaki.jobs import STEP, TILE_M, TILE_N, Output, Product, Residues, Sizes
from einquery_kernels.ops.contract.ozaki.moduli import MODULI, constants_table
from einquery_kernels.ops.contract.ozaki.operand import Histories, History, Kept, OperandLayout, Part
from einquery_kernels.ops.contract.ozaki.panels import Shape
from einquery_kernels.ops.contract.plans import Call
from einquery_kernels.ops.contract.wgmma.geometry import BOX_ROWS, Geometry

_KEEPING_SHARE = 0.5  # of the budget: residues are kept only while no more than this is in use


def multiply(device: CudaDevice, variant: Variant, a: Residues, b: Residues, product: Product, steps: int) -> None:
    matrices, row_tiles, column_tiles = len(MODULI) * product.batches, product.row_tiles, product.column_tiles
    if variant is variants.MMA:
        device.launch(variant, matrices * row_tiles * column_tiles, jobs.MMA_SHARED_BYTES, *a, *b, *product, steps)
        return
    cluster = 2 - row_tiles % 2
    clusters = device.sm_count // cluster
    geometry = Geometry(*[1] * len(Geometry._fields))._replace(
        m_boxes=row_tiles * TILE_M // BOX_ROWS,
        n_boxes=column_tiles * TILE_N // BOX_ROWS,
        steps=steps,
        steps_per_part=steps,
        cluster=cluster,
        m_tiles=row_tiles // cluster,
        n_tiles=column_tiles,
        band=round(math.sqrt(clusters * TILE_N / (TILE_M * cluster))),  # the tiles in flight make a square
        batches=matrices,
    )
    device.launch(variant, clusters * cluster, *a, *b, *product, *geometry)


def constants_on(device: CudaDevice) -> DeviceBuffer:
    return device.table(MODULI, constants_table)


class _Operand:
    """One side of one call."""

    def __init__(
        self, device: CudaDevice, layout: OperandLayout, given: KernelInput, view: View, history: History | None
    ) -> None:
        self._device, self._layout, self.history = device, layout, history
        self.kept = self._all = history.kept if history else None
        self._source, self._copy = (0, None) if self.kept else given.resolve(device, view)
        self.measured = self.kept.measured if self.kept else layout.measure(self._source)
        self._last: tuple[Part, Residues] | None = None

    def start(self, verdict: DeviceBuffer, side: int, constants: int) -> None:
        """Take all the residues now, if they are worth keeping."""
        layout, pool, history = self._layout, self._device.pool, self.history
        self._scaling, self._constants = verdict.pointer + jobs.SCALING_AT[side], constants
        nbytes = panels.residue_bytes(*map(len, layout.whole))
        is_due = history is not None and not self.kept and history.uses >= history.patience
        if is_due and pool.used() + nbytes <= pool.budget * _KEEPING_SHARE:
            buffer = self._device.empty(nbytes, np.uint8)
            residues = layout.split(self._source, self.sizes(layout.whole), layout.whole, buffer.pointer, constants)
            self._all = Kept(self.measured, residues, self._scaling, (buffer, verdict))

    @property
    def copied_bytes(self) -> int:
        """Of its float64 copy, if it has another type."""
        return 0 if self._copy is None else cast(View, self._copy).buffer.nbytes

    @property
    def is_split(self) -> bool:
        return self._all is not None

    def sizes(self, part: Part) -> Sizes:
        return self._layout.sizes(self.measured, self._scaling, part)

    def residues(self, part: Part, room: int) -> Residues:
        """They are taken into `room`, unless they are at hand."""
        if self._all:
            whole = self._all.residues
            return whole._replace(address=whole.address + part.terms[0] // STEP * whole.step + part.rows[0] * STEP)
        if self._last is None or self._last[0] != part:
            taken = self._layout.split(self._source, self.sizes(part), part, room, self._constants)
            self._last = part, taken
        return self._last[1]

    def finish(self, accepted: bool) -> None:
        if self.history and accepted:
            self.history.uses, self.history.kept = self.history.uses + 1, self._all
        elif self.history:
            self.history.give_up()


class Launcher:
    """A plan's runner. It declines data that needs native arithmetic. `fold` is after any `swap`."""

    def __init__(
        self, device: CudaDevice, variant: Variant, fold: Fold, inputs: tuple[KernelInput, KernelInput], swap: bool
    ) -> None:
        self._device, self._variant, self._inputs, self._swap = device, variant, inputs, swap
        m, n, k, batches = fold.extents
        self._shape = Shape(batches, m, n, k)
        self._layouts = OperandLayout(device, fold, "a"), OperandLayout(device, fold, "b")
        self._out_tables = device.upload(np.concatenate([8 * offsets(x, "out") for x in (fold.batch, fold.m, fold.n)]))

    def __call__(self, call: Call) -> bool:
        # A recording's inputs change in place, and its buffers are its own.
        accepted, reused = self._attempt(call, call.keep and self._shape.batches == 1 and not self._device.thread.tape)
        return accepted or (reused and self._attempt(call, False)[0])

    def _attempt(self, call: Call, keeps: bool) -> tuple[bool, bool]:
        """Whether the data was accepted, and whether kept residues took part, which may be why it was not."""
        device, whole, histories = self._device, self._shape, self._device.part(Histories)
        views, constants = (call.b, call.a) if self._swap else (call.a, call.b), constants_on(device)
        a, b = sides = [
            _Operand(device, layout, given, view, histories.of(view, layout.key) if keeps else None)
            for layout, given, view in zip(self._layouts, self._inputs, views, strict=True)
        ]
        verdict = device.empty(jobs.VERDICT_WORDS, np.int32)
        summaries, kept = (x.measured.summary.pointer for x in sides), (x.kept.scaling if x.kept else 0 for x in sides)
        device.launch(variants.DECIDE, 1, 0, verdict.pointer, whole.terms, *summaries, *kept)
        if accepted := device.is_clear(verdict):  # any wait comes now, and the host then runs ahead of the long kernels
            for number, side in enumerate(sides):
                side.start(verdict, number, constants.pointer)
            self._run_panels(call, a, b, verdict.pointer, constants.pointer)
        for side in sides:
            side.finish(accepted)
        return accepted, bool(a.kept or b.kept)

    def _run_panels(self, call: Call, a: _Operand, b: _Operand, verdict: int, constants: int) -> None:
        device, whole = self._device, self._shape
        reserved = panels.reserved_bytes(8 * whole.batches * (whole.rows + whole.columns) * whole.terms)
        workspace = call.workspace or Workspace(max(reserved, (device.pool.budget - device.pool.used()) // 2))
        most = panels.largest_panel(whole, workspace.nbytes - a.copied_bytes - b.copied_bytes)
        a_bytes, b_bytes = (
            0 if side.is_split else panels.residue_bytes(most.batches, rows, most.terms)
            for side, rows in ((a, most.rows), (b, most.columns))
        )
        nbytes = a_bytes + b_bytes + panels.product_bytes(most)
        if workspace.buffer is None or workspace.buffer.size < nbytes:
            workspace.buffer = None  # so that the two are never held at once
            workspace.buffer = device.empty(nbytes, np.uint8)
        a_room = cast(DeviceBuffer, workspace.buffer).pointer
        b_room, sums = a_room + a_bytes, a_room + a_bytes + b_bytes
        for batches, rows, columns, terms in panels.panels(whole, most):
            left, right = Part(batches, rows, terms), Part(batches, columns, terms)
            tiles = -(-len(rows) // TILE_M), -(-len(columns) // TILE_N)
            product = Product(sums, verdict, constants, len(batches), *tiles, terms[0] > 0)
            residues = a.residues(left, a_room), b.residues(right, b_room)
            multiply(device, self._variant, *residues, product, -(-len(terms) // STEP))
            if terms.stop == whole.terms:
                self._combine(call, product, left, right, (a.sizes(left), b.sizes(right)))

    def _combine(self, call: Call, product: Product, left: Part, right: Part, sizes: tuple[Sizes, Sizes]) -> None:
        whole, rows, columns = self._shape, len(left.rows), len(right.rows)
        starts = left.batches[0], whole.batches + left.rows[0], whole.batches + whole.rows + right.rows[0]
        tables = (self._out_tables.pointer + 8 * start for start in starts)
        out = Output._make((call.out.pointer, call.c, *tables, rows, columns))
        blocks = product.batches * -(-rows // jobs.COMBINED_ROWS) * -(-columns // jobs.COMBINED_COLUMNS)
        self._device.launch(variants.COMBINE, blocks, 0, *product, *out, *sizes[0], *sizes[1], call.alpha, call.beta)
