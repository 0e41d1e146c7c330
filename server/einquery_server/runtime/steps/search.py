"""The steps that search among vectors, and the one that merges the results of their blocks."""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from einquery_kernels.backend import Backend, Computed
from einquery_kernels.layout import View
from einquery_kernels.ops import search
from einquery_kernels.ops.search.host_sketch import EXTRA_COLUMNS
from einquery_kernels.ops.search.problem import Comparison, Outcome, Ranking, Search, Threshold
from einquery_kernels.ops.search.reference import TILE_CELLS
from einquery_server.runtime.cost import Work
from einquery_server.runtime.steps.base import Extents, Indexing, KernelStep, Operand

_LAUNCHES = 4
_TILE_CELL_BYTES = 64  # on the CPU, if every pair of a tile survives


@dataclass(frozen=True, eq=False, repr=False)
class _Search(KernelStep):
    """Over the probes, the rows, `present`, the rows' numbers, and a probe's and a row's key for each comparison."""

    ranking: Ranking
    passes: tuple[Outcome, ...]

    @abstractmethod
    def merge(self, parts: Sequence[View], backend: Backend) -> Computed:
        """Combine two partial results."""

    def work(self, extents: Extents) -> Work:
        (*probes, length), (rows, _) = extents.operands[:2]
        pairs, halves = math.prod(probes) * rows, 2 * rows * length
        return Work(
            _LAUNCHES, half_multiply_adds=pairs * length, operations=pairs, bytes_moved=halves + extents.out_bytes
        )

    def scratch_bytes(self, operand_bytes: Sequence[int]) -> int:
        """The rows' sketch, and the packed probes."""
        return operand_bytes[1] + 3 * operand_bytes[0]

    def host_scratch_bytes(self, extents: Extents) -> int:
        (*probes, length), (rows, _) = extents.operands[:2]
        return 4 * rows * (length + EXTRA_COLUMNS) + _TILE_CELL_BYTES * min(TILE_CELLS, math.prod(probes) * rows)

    def details(self) -> dict[str, Any]:
        return {"formula": self.ranking.metric.name.lower().replace("_", " ")}

    def launch_onto(self, total: View, views: Sequence[View], backend: Backend) -> Computed:
        part = self.launch(views, backend)
        return part._replace(view=self.merge([total, part.view], backend).view)

    def merger(self, partials: tuple[Operand, ...]) -> KernelStep:
        return MergeSearches(self.shape, self.dtype, partials, replace(self, operands=()))

    def _indices(self, probes: Sequence[Hashable]) -> list[Sequence[Hashable]]:
        return [(*probes, "element"), ("row", "element"), ["row"], ["row"], *[probes, ["row"]] * len(self.passes)]

    def _search(self, views: Sequence[View]) -> Search:
        keys = zip(views[4::2], views[5::2], self.passes, strict=False)
        return Search(views[0], views[1], views[2], views[3], tuple(Comparison(*each) for each in keys), self.ranking)


@dataclass(frozen=True, eq=False, repr=False)
class Nearest(_Search):
    """The (score, number) of each probe's best rows."""

    op = "nearest"

    def indexing(self) -> Indexing:
        probes = range(len(self.shape) - 2)
        return Indexing(self._indices(probes), (*probes, "rank", "field"), ("element", "rank", "field"))

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return search.nearest(backend, self._search(views), self.shape[-2])

    def merge(self, parts: Sequence[View], backend: Backend) -> Computed:
        return search.merge_nearest(backend, parts, self.ranking)


@dataclass(frozen=True, eq=False, repr=False)
class Within(_Search):
    """A count, and the pairs that pass. Its last two operands are each probe's limit and number."""

    op = "within"

    reach: np.ndarray | None

    def indexing(self) -> Indexing:
        return Indexing(
            [*self._indices(["probe"]), ["probe"], ["probe"]], ("line", "field"), ("element", "line", "field")
        )

    def block(self, shape: tuple[int, ...], slices: Sequence[slice], first: bool, alone: bool) -> Self:
        return replace(self, operands=(), reach=self.reach if alone else None)

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        threshold = Threshold(views[-2], views[-1], self.reach)
        return search.within(backend, self._search(views), threshold, self.shape[0] - 1)

    def merge(self, parts: Sequence[View], backend: Backend) -> Computed:
        return search.merge_within(backend, parts)


@dataclass(frozen=True, eq=False, repr=False)
class MergeSearches(KernelStep):
    """The results of one search among different pairs, combined from the first to the last."""

    op = "merge"

    search: _Search

    def indexing(self) -> Indexing:
        modes = range(len(self.shape))
        return Indexing([modes] * len(self.operands), modes, modes[-2:])

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        total = self.search.merge(views[:2], backend)
        for view in views[2:]:
            total = self.search.merge([total.view, view], backend)
        return total
