"""The step that repacks or converts a view."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from einquery_kernels.backend import Backend, Computed
from einquery_kernels.layout import View
from einquery_kernels.ops.copy import copy
from einquery_server.runtime.steps.base import Indexing, KernelStep


@dataclass(frozen=True, eq=False, repr=False)
class Copy(KernelStep):
    """Its operand's cells in row-major order, read as `shape`."""

    op = "view"

    def indexing(self) -> Indexing:
        modes = range(len(self.operands[0].modes))
        return Indexing([modes], modes)

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        return copy(backend, views[0], self.dtype)
