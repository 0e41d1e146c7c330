"""The steps that choose among entries, and the one that puts the choices of several pieces together."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from einquery_kernels.backend import Backend, Computed
from einquery_kernels.layout import View
from einquery_kernels.ops.concatenate import concatenate
from einquery_kernels.ops.nonzero import nonzero
from einquery_kernels.ops.segment_top_k import segment_top_k
from einquery_kernels.segments import Segments
from einquery_server.runtime.cost import Work
from einquery_server.runtime.steps.base import Extents, Indexing, KernelStep


@dataclass(frozen=True, eq=False, repr=False)
class SegmentTopK(KernelStep):
    """The positions of each row's best entries, from their scores and their tiers."""

    op = "top_k"

    segments: Segments
    largest: bool

    def indexing(self) -> Indexing:
        return Indexing.uncut(self)

    def work(self, extents: Extents) -> Work:
        return Work(operations=self.segments.entries * (8 + self.shape[1]), bytes_moved=2 * extents.nbytes)

    def scratch_bytes(self, operand_bytes: Sequence[int]) -> int:
        return 12 * self.segments.entries

    def host_scratch_bytes(self, extents: Extents) -> int:
        return 96 * self.segments.longest

    @property
    def structure_bytes(self) -> int:
        return 12 * self.segments.rows

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return segment_top_k(backend, views[0], views[1], self.segments, self.shape[1], self.largest)


@dataclass(frozen=True, eq=False, repr=False)
class Nonzero(KernelStep):
    """The first positions at which a mask is true."""

    op = "view"

    def indexing(self) -> Indexing:
        return Indexing.uncut(self)

    def host_scratch_bytes(self, extents: Extents) -> int:
        return 8 * extents.operand_bytes[0]

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return nonzero(backend, views[0], self.shape[0])


@dataclass(frozen=True, eq=False, repr=False)
class Concatenate(KernelStep):
    """Its operands, one after another along their first mode."""

    op = "view"

    def indexing(self) -> Indexing:
        return Indexing.uncut(self)

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return concatenate(backend, views)
