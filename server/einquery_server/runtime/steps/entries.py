"""The steps that run a formula along the entries of a sparse tensor: at each entry, or reduced over each row."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from einquery_kernels.backend import Backend, Computed
from einquery_kernels.formula import Formula, Reduction
from einquery_kernels.layout import View
from einquery_kernels.ops.sample import sample
from einquery_kernels.ops.segment_reduce import segment_reduce
from einquery_kernels.segments import Indexed, Segments
from einquery_server.runtime.cost import Work, operation_count
from einquery_server.runtime.explain import formula_text
from einquery_server.runtime.steps.base import Extents, Indexing, KernelStep

_SECTOR = 32  # bytes; the least that a read at a random place moves


@dataclass(frozen=True, eq=False, repr=False)
class _OverEntries(KernelStep):
    """The formula's inputs come first, with the entries along the mode `axis`. Operands of positions follow them."""

    formula: Formula
    axis: int
    through: tuple[int | None, ...]  # for each input, the number of the operand that holds its positions
    reduction: Reduction

    def _indices(self) -> tuple[list[Sequence[Hashable]], list[Hashable]]:
        """Those of each operand, and those that a gather reads all of."""
        modes = list(range(len(self.operands[0].modes)))
        sources = [self.axis if positions is None else ("source", n) for n, positions in enumerate(self.through)]
        inputs = [[*modes[: self.axis], source, *modes[self.axis + 1 :]] for source in sources]
        rest = [[self.axis]] * (len(self.operands) - len(inputs))
        return [*inputs, *rest], [source for source in sources if source != self.axis]

    def _inputs(self, views: Sequence[View]) -> list[Indexed]:
        return [Indexed(view, None if n is None else views[n]) for view, n in zip(views, self.through, strict=False)]

    def work(self, extents: Extents) -> Work:
        first = extents.operands[0]
        entries = first[self.axis] if self.through[0] is None else extents.operands[self.through[0]][0]
        columns = math.prod((*first[: self.axis], *first[self.axis + 1 :]))
        gathered = sum(
            entries * max(_SECTOR, nbytes // max(shape[self.axis], 1)) - nbytes
            for shape, nbytes, positions in zip(extents.operands, extents.operand_bytes, self.through, strict=False)
            if positions is not None
        )
        operations = entries * columns * (operation_count(self.formula) - len(self.through) + 1) / 2
        return Work(operations=operations, bytes_moved=extents.nbytes + gathered / 2)  # caches serve about half


@dataclass(frozen=True, eq=False, repr=False)
class Sample(_OverEntries):
    """A formula at each entry, reduced over the modes that follow those of the result."""

    op = "sample"

    def indexing(self) -> Indexing:
        operands, sources = self._indices()
        return Indexing(operands, range(len(self.shape)), sources)

    def details(self) -> dict[str, Any]:
        over = list(self.operands[0].names[len(self.shape) :])
        text = formula_text(self.formula)
        return {"formula": f"{self.reduction} {text}", "over": over} if over else {"formula": text}

    @property
    def merged_by(self) -> Reduction:
        return self.reduction

    def host_scratch_bytes(self, extents: Extents) -> int:
        """A table of each input's columns."""
        return sum(8 * math.prod(shape) // max(shape[self.axis], 1) for shape in extents.operands[: len(self.through)])

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        reduced = len(views[0].modes) - len(self.shape)
        return sample(backend, self.formula, self._inputs(views), self.axis, self.dtype, self.reduction, reduced)


@dataclass(frozen=True, eq=False, repr=False)
class SegmentReduce(_OverEntries):
    """A formula reduced over each row's entries. A block has some of the rows, with just their entries."""

    op = "segments"

    segments: Segments

    def indexing(self) -> Indexing:
        operands, sources = self._indices()
        return Indexing(operands, range(len(self.shape)), sources, (self.axis, self.segments))

    def details(self) -> dict[str, Any]:
        return {"formula": f"{self.reduction} {formula_text(self.formula)}", "entries": self.segments.entries}

    @property
    def structure_bytes(self) -> int:
        return 12 * self.segments.rows + self.segments.entries // 4

    def host_scratch_bytes(self, extents: Extents) -> int:
        """A compact float64 copy of a dense operand that is neither, and the terms of the longest row."""
        sizes = zip(extents.operands, self.through, strict=False)
        dense = max((12 * math.prod(shape) for shape, positions in sizes if positions is not None), default=0)
        return dense + 64 * self.segments.longest

    def block(self, shape: tuple[int, ...], slices: Sequence[slice], first: bool, alone: bool) -> Self:
        return replace(self, shape=shape, operands=(), segments=self.segments.part(slices[self.axis]))

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return segment_reduce(backend, self.reduction, self.formula, self._inputs(views), self.axis, self.segments)
