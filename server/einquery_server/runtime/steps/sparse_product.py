"""The steps that multiply two sparse matrices: some whole rows of the product, or chosen cells of it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from einquery_kernels.backend import Backend, Computed
from einquery_kernels.formula import Formula, Reduction
from einquery_kernels.layout import View
from einquery_kernels.ops.masked_product import masked_product
from einquery_kernels.ops.masked_product.cells import Cells
from einquery_kernels.ops.sparse_product import sparse_product
from einquery_kernels.ops.sparse_product.pairs import Pairs
from einquery_server.runtime.cost import Work
from einquery_server.runtime.explain import formula_text
from einquery_server.runtime.steps.base import Extents, Indexing, KernelStep


@dataclass(frozen=True, eq=False, repr=False)
class SparseProduct(KernelStep):
    """Its operands are the right entries' columns, so many `left_inputs`, and then the right inputs."""

    op = "sparse_product"

    pairs: Pairs
    left_inputs: int
    totals: tuple[tuple[Reduction, Formula], ...]

    def indexing(self) -> Indexing:
        return Indexing.uncut(self)

    def work(self, extents: Extents) -> Work:
        """Sorting takes a few passes over the pairs."""
        count = self.pairs.count
        return Work(operations=count * (30 + 10 * len(self.totals)), bytes_moved=100 * count + extents.nbytes)

    def scratch_bytes(self, operand_bytes: Sequence[int]) -> int:
        return 30 * self.pairs.count

    def host_scratch_bytes(self, extents: Extents) -> int:
        """Each side's factors, and at worst every pair at once."""
        entries = self.pairs.left.entries + self.pairs.right.entries
        return 24 * entries * (1 + len(self.totals)) + 64 * self.pairs.count

    @property
    def structure_bytes(self) -> int:
        return self.pairs.nbytes

    def details(self) -> dict[str, Any]:
        formulas = ", ".join(f"{reduction} {formula_text(formula)}" for reduction, formula in self.totals)
        return {"formula": formulas or "cells", "pairs": self.pairs.count}

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        columns, *inputs = views
        left, right = inputs[: self.left_inputs], inputs[self.left_inputs :]
        return sparse_product(backend, self.pairs, columns, left, right, self.totals)


@dataclass(frozen=True, eq=False, repr=False)
class MaskedProduct(KernelStep):
    """Its operands are each side's keys, so many `left_inputs`, and then the right inputs."""

    op = "masked_product"

    cells: Cells
    left_inputs: int
    reduction: Reduction
    formula: Formula

    def indexing(self) -> Indexing:
        operands, out, whole, _ = Indexing.uncut(self)
        return Indexing(operands, out, [key for key in whole if key not in out])

    def work(self, extents: Extents) -> Work:
        steps = self.cells.steps.entries * extents.out[0] / self.shape[0]
        return Work(operations=40 * steps, bytes_moved=32 * steps + 5 * extents.out_bytes)

    def host_scratch_bytes(self, extents: Extents) -> int:
        return 8 * extents.out[0] + 128 * self.cells.steps.longest

    @property
    def structure_bytes(self) -> int:
        return self.cells.nbytes

    def details(self) -> dict[str, Any]:
        return {"formula": f"{self.reduction} {formula_text(self.formula)}"}

    def block(self, shape: tuple[int, ...], slices: Sequence[slice], first: bool, alone: bool) -> Self:
        return replace(self, shape=shape, operands=(), cells=self.cells.part(slices[0]))

    def launch(self, views: Sequence[View], backend: Backend) -> Computed:
        left, right = views[2 : 2 + self.left_inputs], views[2 + self.left_inputs :]
        return masked_product(backend, self.cells, (views[0], views[1]), left, right, self.reduction, self.formula)
