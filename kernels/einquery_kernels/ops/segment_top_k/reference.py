"""The best entries of each row, in NumPy. Rows of about one length are padded to a matrix, and ranked together."""

from __future__ import annotations

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.cpu.blocks import BLOCK_CELLS
from einquery_kernels.layout import View
from einquery_kernels.segments import Segments, prefix_sums, runs_within

_LEFT_OUT = np.iinfo(np.int64).max
_INFINITY = int(np.float64(np.inf).view(np.int64))


def segment_top_k(host: CpuBackend, scores: View, tiers: View, segments: Segments, k: int, largest: bool) -> Computed:
    out, result = host.empty((segments.rows, k), np.dtype(np.int64))
    out.fill(-1)
    values, classes, runs = host.download(scores), host.download(tiers), runs_within(segments.starts, 4 * BLOCK_CELLS)

    def work(tasks: range) -> None:
        for rows in map(runs.__getitem__, tasks):
            starts = segments.starts[rows.start : rows.stop + 1]
            ranked = classes[starts[0] : starts[-1]] != 0
            entries = np.flatnonzero(ranked) + starts[0]
            keys = np.append(_keys(values[entries], classes[entries], largest), _LEFT_OUT)
            _rank(out.reshape(-1, k)[rows], keys, prefix_sums(ranked)[starts - starts[0]], np.append(entries, -1))

    host.workers.run(work, len(runs), 8 * segments.entries)
    return Computed(result, "numpy_segment_top_k")


def _keys(scores: np.ndarray, tiers: np.ndarray, largest: bool) -> np.ndarray:
    """Integers that are least for the best entries."""
    sizes = np.minimum(np.abs(scores).view(np.int64), _INFINITY + 1)
    keys = np.where((scores < 0) != largest, -sizes, sizes)
    return np.where(tiers == 2, keys, (tiers - np.int64(2)) * (_INFINITY + 2))


def _rank(out: np.ndarray, keys: np.ndarray, starts: np.ndarray, entries: np.ndarray) -> None:
    """The last of the keys and of the entries is for padding."""
    lengths, k = np.diff(starts), out.shape[1]
    sizes = np.frexp(lengths)[1]
    for size in np.unique(sizes[lengths > 0]):
        rows = np.flatnonzero(sizes == size)
        steps = np.arange(lengths[rows].max())
        places = np.where(steps < lengths[rows, np.newaxis], starts[rows, np.newaxis] + steps, -1)
        lines = keys[places]
        if len(steps) > 4 * k:  # most cells then hold one key, which is quick to sort
            lines[lines > np.partition(lines, k - 1)[:, k - 1 : k]] = _LEFT_OUT
        best = np.argsort(lines, kind="stable")[:, :k]
        out[rows, : best.shape[1]] = entries[np.take_along_axis(places, best, 1)]
