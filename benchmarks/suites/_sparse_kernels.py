"""The sparse kernels beside cuSPARSE, through PyTorch, on the same matrices in device memory."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.harness import Bench, Row
from benchmarks.suites._gpu import Card
from einquery_kernels.formula import Op, formula_of
from einquery_kernels.layout import Strided, View
from einquery_kernels.ops.gather import gather
from einquery_kernels.ops.map import map_cells
from einquery_kernels.ops.nonzero import nonzero
from einquery_kernels.ops.segment_reduce import segment_reduce
from einquery_kernels.ops.sparse_product import sparse_product
from einquery_kernels.ops.sparse_product.pairs import Pairs
from einquery_kernels.segments import Indexed, Segments

PRODUCT = formula_of((Op.MUL, "0", "1"))


def kernel_rows(bench: Bench, degrees: str, power: int) -> Iterator[Row]:
    """A node is drawn as `nodes * uniform ** power`, and then renumbered at random."""
    works = [f"kernel, {degrees}: {what}" for what in ("times a vector", "times 32 columns", "4M entries squared")]
    if not (bench.on_gpu and any(map(bench.wants, works))):
        return
    card = Card(bench)
    warnings.filterwarnings("ignore", "Sparse (CSR tensor support|invariant checks)")
    matrix = random_matrix(card, 1_000_000, 16_000_000, power)
    for work, columns, floor, aim in ((works[0], (), 0.8, 1.2), (works[1], (32,), 1, 2)):
        if bench.wants(work):
            ours, peer, kernel = times_dense(card, matrix, columns)
            yield Row(work, 1e3 * ours, "ms", "cuSPARSE", 1e3 * peer, floor, aim, kernel)
    if bench.wants(works[2]):
        ours, peer, cells = squared(card, random_matrix(card, 200_000, 4_000_000, power))
        yield Row(works[2], 1e3 * ours, "ms", "cuSPARSE", 1e3 * peer, 0.4, 1, f"{cells / 1e6:.0f}M cells")
    card.torch.cuda.empty_cache()


def random_matrix(card: Card, nodes: int, entries: int, power: int) -> Any:
    """In the CSR format, with 32-bit indices, which cuSPARSE is quickest with."""
    torch = card.torch
    drawn = (nodes * torch.rand(2, entries, dtype=torch.float64, device="cuda") ** power).long()
    keys = torch.stack([torch.randperm(nodes, device="cuda")[own] for own in drawn])
    matrix = (
        torch.sparse_coo_tensor(keys, card.random((entries,), "float64"), (nodes, nodes)).coalesce().to_sparse_csr()
    )
    return torch.sparse_csr_tensor(
        matrix.crow_indices().int(), matrix.col_indices().int(), matrix.values(), matrix.shape
    )


def times_dense(card: Card, matrix: Any, columns: tuple[int, ...]) -> tuple[float, float, str]:
    dense, segments = card.random((matrix.shape[1], *columns), "float64"), Segments(matrix.crow_indices().cpu().numpy())
    weights = matrix.values().reshape(-1, *[1] * len(columns)).expand(-1, *columns)
    inputs = [Indexed(card.view(weights)), Indexed(card.view(dense), card.view(matrix.col_indices()))]

    def ours() -> Any:
        return segment_reduce(card.backend, "sum", PRODUCT, inputs, 0, segments)

    view, kernel = ours()
    _require_close(card, card.tensor(view), matrix @ dense)
    return *card.race(ours, lambda: matrix @ dense, repeats=7), kernel


def squared(card: Card, matrix: Any) -> tuple[float, float, int]:
    """Both find the product's cells on every call, and end with their columns and values packed together."""
    rows, backend = Segments(matrix.crow_indices().cpu().numpy()), card.backend
    pairs = Pairs(rows, matrix.col_indices().cpu().numpy(), rows, matrix.shape[1])
    columns, values, slots = card.view(matrix.col_indices()), card.view(matrix.values()), pairs.slots.entries

    def ours() -> list[View]:
        planes = sparse_product(backend, pairs, columns, [values], [values], [("sum", PRODUCT)]).view
        found = View(planes.buffer, planes.modes[1:], slots)
        filled = map_cells(backend, formula_of((Op.LE, 0, "0")), [found], np.dtype(bool)).view
        places, modes = nonzero(backend, filled, slots).view, (Strided((slots,), (0,)), *found.modes)
        return [gather(backend, View(planes.buffer, modes, plane * slots), places).view for plane in (1, 2)]

    expected = matrix @ matrix
    cells = expected.values().numel()
    found, totals = (card.tensor(view)[:cells] for view in ours())
    if not card.torch.equal(found.long(), expected.col_indices().long()):
        raise AssertionError("the product has other cells than cuSPARSE's")
    _require_close(card, totals, expected.values())
    del expected, found, totals
    return *card.race(ours, lambda: matrix @ matrix, rounds=2), cells


def _require_close(card: Card, result: Any, reference: Any) -> None:
    if not (error := card.error(result, reference)) < 1e-13:
        raise AssertionError(f"a sparse kernel is off by {error:.1e}")
