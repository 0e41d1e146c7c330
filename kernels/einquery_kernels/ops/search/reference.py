"""Search on NumPy and BLAS. The screen is a float32 product, a tile at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.cpu.blocks import BLOCK_CELLS
from einquery_kernels.cpu.memory import cells_of
from einquery_kernels.layout import Strided, View
from einquery_kernels.ops.copy.reference import as_array
from einquery_kernels.ops.search.host_sketch import Probes, sketch_of
from einquery_kernels.ops.search.problem import Metric, Outcome, Ranking, Search, Threshold

TILE_CELLS = 1 << 20
_FLOAT64 = np.dtype(np.float64)
_PANEL = 1024  # probes, unless there are too few rows to fill a tile
_GROWTH = 3  # a block has at most this many times the rows before it, whose best set its floors
_CROWDED = 8  # times k survivors a probe: a block that has more is searched in two rounds
_GATHERED_SHARE = 1 / 4  # if fewer rows than this are present, they are gathered


class _Pairs(NamedTuple):
    probes: np.ndarray  # counted in their panel
    scores: np.ndarray
    numbers: np.ndarray


def nearest(host: CpuBackend, search: Search, k: int) -> Computed:
    flat, result = host.empty((*search.probes.shape[:-1], k, 2), _FLOAT64)
    out = flat.reshape(-1, k, 2)
    out[:] = 0, -1
    with np.errstate(all="ignore"):
        for panel in _panels(host, search):
            _fill_nearest(out[panel.span], panel, search.ranking)
    return Computed(result, "numpy_nearest")


def within(host: CpuBackend, search: Search, threshold: Threshold, room: int) -> Computed:
    flat, result = host.empty((1 + room, 3), _FLOAT64)
    out, count, ranking = flat.reshape(-1, 3), 0, search.ranking
    out.fill(0)
    all_limits, all_numbers = as_array(host, threshold.limits).astype(_FLOAT64), as_array(host, threshold.numbers)
    with np.errstate(all="ignore"):
        for panel in _panels(host, search):
            limits, numbers = all_limits[panel.span], all_numbers[panel.span]
            floors = np.where(numbers >= 0, panel.probes.floors(limits), np.float32(np.inf))
            for block in panel.blocks(panel.width):
                pairs = panel.scored(block, panel.survivors(block, panel.upper_bounds(block), floors))
                own = limits[pairs.probes]
                passes = (pairs.scores >= own if ranking.largest else pairs.scores <= own) | np.isnan(own)
                passes |= np.isnan(pairs.scores) & ranking.nan_first
                found = np.column_stack([pairs.scores, pairs.numbers, numbers[pairs.probes]])[passes]
                out[1 + count : 1 + count + len(found)] = found[: max(room - count, 0)]
                count += len(found)
    out[0, 0] = count
    return Computed(result, "numpy_within")


def merge_nearest(host: CpuBackend, parts: Sequence[View], ranking: Ranking) -> Computed:
    flat, result = host.empty(parts[0].shape, _FLOAT64)
    best, other = flat.reshape(-1, *result.shape[-2:]), as_array(host, parts[1])
    best[:] = as_array(host, parts[0]).reshape(best.shape)
    _keep_best(best, _pairs_in(other.reshape(best.shape)), ranking)
    return Computed(result, "numpy_nearest")


def merge_within(host: CpuBackend, parts: Sequence[View]) -> Computed:
    flat, result = host.empty(parts[0].shape, _FLOAT64)
    out, (first, second) = flat.reshape(result.shape), (as_array(host, part) for part in parts)
    end = min(1 + int(first[0, 0]), len(out))
    out[:end], out[end:] = first[:end], second[1 : 1 + len(out) - end]
    out[0, 0] += second[0, 0]
    return Computed(result, "numpy_within")


def _fill_nearest(best: np.ndarray, panel: _Panel, ranking: Ranking) -> None:
    count, k, _ = best.shape

    def floors() -> np.ndarray:
        return panel.probes.floors(np.where(best[:, -1, 1] >= 0, best[:, -1, 0], np.nan))

    for block in panel.blocks(max(64 * k, BLOCK_CELLS // count)):
        upper = panel.upper_bounds(block)
        kept = panel.survivors(block, upper, floors())
        if np.count_nonzero(kept) > _CROWDED * k * count:  # the likeliest go first, and raise the floors for the rest
            likely, doubt = np.zeros_like(kept), np.where(kept, -upper, np.inf)
            chosen = doubt.argmin(1, keepdims=True) if k == 1 else doubt.argpartition(k - 1, 1)[:, :k]
            np.put_along_axis(likely, chosen, True, 1)
            _keep_best(best, panel.scored(block, kept & likely), ranking)
            kept &= ~likely & (upper >= floors()[:, None])
        _keep_best(best, panel.scored(block, kept), ranking)


def _pairs_in(best: np.ndarray) -> _Pairs:
    filled = best[..., 1] >= 0
    return _Pairs(filled.nonzero()[0], best[..., 0][filled], best[..., 1][filled])


def _keep_best(best: np.ndarray, new: _Pairs, ranking: Ranking) -> None:
    """Merge pairs into each probe's list."""
    last = best[new.probes, -1]
    beaten = (last[:, 1] >= 0) & (new.scores < last[:, 0] if ranking.largest else new.scores > last[:, 0])
    if beaten.all():
        return
    probes, scores, numbers = (
        np.concatenate([old, own[~beaten]]) for old, own in zip(_pairs_in(best), new, strict=True)
    )
    order = np.lexsort(
        (numbers, -scores if ranking.largest else scores, 2 * probes + (np.isnan(scores) != ranking.nan_first))
    )
    counts = np.bincount(probes, minlength=len(best))
    ranks = np.arange(len(order)) - np.repeat(np.cumsum(counts) - counts, counts)
    order, ranks = order[ranks < best.shape[1]], ranks[ranks < best.shape[1]]
    best[probes[order], ranks] = np.column_stack([scores[order], numbers[order]])


class _Table:
    """The rows of a search, as arrays."""

    def __init__(self, host: CpuBackend, search: Search) -> None:
        self.rows, self.numbers = _strided(host, search.rows), as_array(host, search.numbers)
        self.sketch = sketch_of(host, search.rows, self.rows, search.ranking.metric.base)
        present = _strided(host, search.present)
        self.count = int(np.count_nonzero(present))
        self.gathered = present.nonzero()[0] if self.count < _GATHERED_SHARE * len(present) else None
        self.present = present if self.gathered is None and self.count < len(present) else None
        self.count = len(present) if self.gathered is None else self.count
        self.keys = [_strided(host, comparison.row_keys) for comparison in search.comparisons]


class _Panel:
    """Some of the probes, against blocks of rows. A block is a slice of the rows, or their positions."""

    def __init__(self, table: _Table, search: Search, span: slice, vectors: np.ndarray, keys: list[np.ndarray]) -> None:
        self.span, self._table, self._ranking = span, table, search.ranking
        self._vectors = vectors[span].astype(_FLOAT64)
        self._squared = np.einsum("ij,ij->i", self._vectors, self._vectors)
        self._tests = [
            (own[span, None], rows, comparison.passes)
            for own, rows, comparison in zip(keys, table.keys, search.comparisons, strict=True)
        ]
        self.probes = Probes(self._vectors, table.sketch.centre, search.ranking)
        self.width = TILE_CELLS // max(len(self._vectors), 1 if table.gathered is None else vectors.shape[1])

    def blocks(self, first_width: int) -> Iterator[slice | np.ndarray]:
        """Without those whose keys show that no pair in them passes."""
        table, start = self._table, 0
        while start < table.count:
            stop = min(table.count, start + min(self.width, max(first_width, _GROWTH * start)))
            block, start = slice(start, stop) if table.gathered is None else table.gathered[start:stop], stop
            if all(_may_pass(probes, rows[block], passes) for probes, rows, passes in self._tests):
                yield block

    def upper_bounds(self, block: slice | np.ndarray) -> np.ndarray:
        return np.asarray(self.probes.cells @ self._table.sketch.cells[block].T)

    def survivors(self, block: slice | np.ndarray, upper: np.ndarray, floors: np.ndarray) -> np.ndarray:
        kept: np.ndarray = upper >= floors[:, None]
        if self._table.present is not None:
            kept &= self._table.present[block]
        for probes, rows, passes in self._tests:
            kept &= _TESTS[passes](rows[block], probes)
        return kept

    def scored(self, block: slice | np.ndarray, kept: np.ndarray) -> _Pairs:
        probes, columns = np.divmod(np.flatnonzero(kept), kept.shape[1])
        rows = columns + block.start if isinstance(block, slice) else block[columns]
        scores, step = np.empty(len(rows)), max(1, BLOCK_CELLS // self._vectors.shape[1])
        for part in (slice(start, start + step) for start in range(0, len(rows), step)):
            scores[part] = self._scores(self._table.rows[rows[part]].astype(_FLOAT64, copy=False), probes[part])
        return _Pairs(probes, scores, self._table.numbers[rows])

    def _scores(self, x: np.ndarray, probes: np.ndarray) -> np.ndarray:
        metric, y = self._ranking.metric, self._vectors[probes]

        def rounded(values: np.ndarray) -> np.ndarray:
            return values.astype(np.float32).astype(_FLOAT64) if self._ranking.rounded else values

        if metric.base == Metric.SQUARED:
            x = y = np.subtract(x, y, out=y)
        scores = np.einsum("ij,ij->i", x, y)
        if metric.base == Metric.COSINE:
            scores = np.clip(scores / np.sqrt(np.einsum("ij,ij->i", x, x) * self._squared[probes]), -1, 1)
        scores = rounded(scores)
        return (
            scores if metric == metric.base else rounded(np.sqrt(scores) if metric == Metric.DISTANCE else 1 - scores)
        )


_TESTS = {
    Outcome.LESS: np.less,
    Outcome.EQUAL: np.equal,
    Outcome.GREATER: np.greater,
    ~Outcome.LESS: np.greater_equal,
    ~Outcome.EQUAL: np.not_equal,
    ~Outcome.GREATER: np.less_equal,
}


def _may_pass(probes: np.ndarray, rows: np.ndarray, passes: Outcome) -> bool:
    if rows.min() > probes.max():
        return Outcome.GREATER in passes
    return Outcome.LESS in passes or rows.max() >= probes.min()


def _panels(host: CpuBackend, search: Search) -> Iterator[_Panel]:
    count = math.prod(search.probes.shape[:-1])
    if not (count and search.rows.shape[0]):
        return
    table, vectors = _Table(host, search), as_array(host, search.probes).reshape(count, -1)
    keys = [as_array(host, comparison.probe_keys).reshape(-1) for comparison in search.comparisons]
    size = max(_PANEL, TILE_CELLS // max(table.count, vectors.shape[1]))
    for start in range(0, count, size):
        yield _Panel(table, search, slice(start, start + size), vectors, keys)


def _strided(host: CpuBackend, view: View) -> np.ndarray:
    """A view's cells, copied only if some mode has no single stride."""
    strides = [mode.stride[0] for mode in view.modes if isinstance(mode, Strided) and len(mode.stride) == 1]
    if len(strides) < len(view.modes):
        return as_array(host, view)
    flat, size = cells_of(view.buffer), view.dtype.itemsize
    return np.ndarray(view.shape, flat.dtype, flat, view.offset * size, [stride * size for stride in strides])
