"""On the CPU: vectors in float32, with three more columns, so that one BLAS product gives each pair's upper bound."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.cpu.blocks import BLOCK_CELLS
from einquery_kernels.cpu.memory import cells_of
from einquery_kernels.layout import Buffer, View, is_compact, row_major
from einquery_kernels.ops.search import bounds
from einquery_kernels.ops.search.kept import Kept, most_rows
from einquery_kernels.ops.search.problem import Metric, Ranking

EXTRA_COLUMNS = 3
_CENTRE_SAMPLE = 63  # rows
_ALWAYS_KEPT = 3e38  # as the size of an irregular row's bias, it lifts the upper bound over any floor
_HIGHEST_FLOOR = 1e30


class HostSketch(NamedTuple):
    """A line of `cells` depends on the centre and its own row alone."""

    centre: np.ndarray
    cells: np.ndarray  # for each row: u, its bias, |u|, and the size of its bias
    owner: Buffer  # counts the cells against the backend's budget
    rows: int = 0  # how many lines have been filled


_kept = Kept[HostSketch]()


def sketch_of(host: CpuBackend, view: View, rows: np.ndarray, base: Metric) -> HostSketch:
    """`rows` are the view's cells. A run of its buffer's rows, as a block is, shares the sketch of all of them."""
    (count, length), flat = rows.shape, cells_of(view.buffer)
    first, skew = divmod(view.offset, length)
    if is_compact(view) and not (skew or flat.size % length) and rows.size < flat.size:
        whole = flat.reshape(-1, length)
        sketch = sketch_of(host, View(view.buffer, row_major(whole.shape)), whole, base)
        return sketch._replace(cells=sketch.cells[first : first + count])
    if (found := _kept.get(view, base)) is None:
        sample, regular = _scaled(rows[:: -(-count // _CENTRE_SAMPLE)], base)
        sample = sample[regular & sample.any(1)]  # a NULL is stored as zeros
        flat, room = host.empty((most_rows(view), length + EXTRA_COLUMNS), np.dtype(np.float32))
        centre = np.median(sample, 0) if len(sample) else np.zeros(length)
        found = HostSketch(centre, flat.reshape(room.shape), room.buffer)
    if found.rows < count:
        _sketch_rows(host, rows[found.rows :], found.centre, base, found.cells[found.rows : count])
        _kept.put(view, base, found._replace(rows=count))
    return found._replace(cells=found.cells[:count])


def _sketch_rows(host: CpuBackend, rows: np.ndarray, centre: np.ndarray, base: Metric, cells: np.ndarray) -> None:
    count, length = rows.shape
    step = max(1, BLOCK_CELLS // length)

    def work(tasks: range) -> None:
        for part in (slice(task * step, (task + 1) * step) for task in tasks):
            u, size, bias, regular = _centred(rows[part], centre, base)
            cells[part, :length] = u
            cells[part, length:] = np.stack([bias, size, np.where(regular, np.abs(bias), _ALWAYS_KEPT)], 1)

    host.workers.run(work, -(-count // step), rows.size)


class Probes:
    """`cells @ sketch.cells.T` is at least the signed similarity of each pair, less the probe's signed offset."""

    def __init__(self, vectors: np.ndarray, centre: np.ndarray, ranking: Ranking) -> None:
        self._ranking, base, sign = ranking, ranking.metric.base, ranking.sign
        v, size, bias, self._regular = _centred(vectors, centre, base)
        reach = np.sqrt(centre @ centre) if base == Metric.INNER else 0
        size, error = np.maximum(size, bounds.CENTRE_SHARE * reach), bounds.float32_error(vectors.shape[1])
        self._offset = sign * (bias + reach**2 + (base == Metric.COSINE))
        self._margin = bounds.FLOAT64_MARGIN * (size + reach) ** 2 + bounds.LEAST_MARGIN
        ones = np.ones(len(v))
        self.cells = np.column_stack([sign * v, sign * ones, error * size, error * ones]).astype(np.float32)

    def floors(self, scores: np.ndarray) -> np.ndarray:
        """For each probe, an upper bound that any pair has if its score is as good as this one."""
        metric = self._ranking.metric
        if metric.base == Metric.SQUARED:
            scores = -(scores * scores if metric == Metric.DISTANCE else scores) / 2
        similarity = self._ranking.sign * (1 - scores if metric == Metric.COSINE_DISTANCE else scores)
        rounding = bounds.ROUNDING_MARGIN * (1 if metric.base == Metric.COSINE else np.abs(similarity))
        floors = np.minimum(similarity - rounding - self._margin - self._offset, _HIGHEST_FLOOR).astype(np.float32)
        return np.nextafter(np.where(self._regular & ~np.isnan(floors), floors, -np.inf), -np.inf)


def _scaled(vectors: np.ndarray, base: Metric) -> tuple[np.ndarray, np.ndarray]:
    """The vectors in float64, of length 1 for a cosine, and which of them are regular."""
    x = vectors.astype(np.float64)
    squared = np.einsum("ij,ij->i", x, x)
    if base != Metric.COSINE:
        return x, squared <= bounds.LONGEST_SQUARED
    x /= np.sqrt(squared)[:, None]
    return x, (squared >= bounds.SHORTEST_SQUARED_FOR_COSINE) & (squared <= bounds.LONGEST_SQUARED_FOR_COSINE)


def _centred(vectors: np.ndarray, centre: np.ndarray, base: Metric) -> tuple[np.ndarray, ...]:
    """Each vector's `u`, `|u|` and bias, and whether it is regular. One that is not is taken to lie at the centre."""
    u, regular = _scaled(vectors, base)
    u -= centre
    u[~regular] = 0
    squared = np.einsum("ij,ij->i", u, u)
    bias = np.einsum("ij,j->i", u, centre) if base == Metric.INNER else -squared / 2
    return u, np.maximum(np.sqrt(squared), bounds.LEAST_LENGTH), bias, regular
