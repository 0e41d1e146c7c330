"""Search on a GPU, a panel of probes at a time.

A probe's floor is its limit, or the k-th best lower bound in a sample of the rows. The screen then sets a bit for each
pair that may reach the floor, and those pairs are scored. No list can overflow, so no data needs a second attempt.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from einquery_kernels.backend import Computed
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.layout import Strided, View, is_broadcast, is_compact, row_major
from einquery_kernels.ops.contract.wgmma.geometry import BOX_ROWS, TILE_M, Geometry
from einquery_kernels.ops.contract.wgmma.variants import ARCH
from einquery_kernels.ops.copy.launch import copy
from einquery_kernels.ops.search import jobs, variants
from einquery_kernels.ops.search.problem import Ranking, Search, Threshold
from einquery_kernels.ops.search.sketch import Sketches, padded, vectors_in
from einquery_kernels.ops.search.variants import launch_warps

VARIANTS = variants.VARIANTS

_FLOAT64 = np.dtype(np.float64)
_PANEL_BYTES = 128 << 20  # for a panel's bitmap, and as much again for its probes
_PANEL_SHARE = 1 / 32  # of the device's budget, where that is less
_EXACT_COST = 450  # scoring a pair takes as long as screening so many
_MOST_BUCKETS = 4096
_MOST_LISTS = 1024  # of one probe, which two merges make one
_MOST_WARPS = 1 << 18
_MOST_COUNTS = 1 << 13  # a warp that writes matches adds up those of the warps before it
_BAND = 16


def nearest(device: CudaDevice, search: Search, k: int) -> Computed:
    shape, ranking = (*search.probes.shape[:-1], k, 2), search.ranking
    out, table = device.empty(math.prod(shape), _FLOAT64), _Table(device, search)
    for panel in table.panels(table.room // (32 * k)):
        panel.sample(k)
        most = min(_MOST_LISTS, _MOST_WARPS // panel.count, table.room // (32 * k * panel.count))
        bitmap, job, segments = panel.screen(table.count, most)
        lists = device.empty(panel.count * segments * k * 2, _FLOAT64)
        records = vectors_in(table.rows), job, panel.tests, jobs.Lists(lists.pointer, k)
        launch_warps(device, variants.KEEP[table.rows.dtype], panel.count * segments, 16 * k, *records)
        del bitmap
        while True:
            groups = -(-segments // 32)
            merged = device.empty(panel.count * groups * k * 2, _FLOAT64) if groups > 1 else None
            target = merged.pointer if merged else out.pointer + 16 * k * panel.start
            where = lists.pointer, 16 * k * segments, 16 * k, segments, panel.count
            merge = jobs.Merge(*where, k, ranking.largest, ranking.nan_first, target)
            launch_warps(device, variants.MERGE, panel.count * groups, 0, merge)
            if merged is None:
                break
            lists, segments = merged, groups
    return Computed(View(out, row_major(shape)), table.kernel)


def within(device: CudaDevice, search: Search, threshold: Threshold, room: int) -> Computed:
    out, table = device.zeros(3 * (1 + room), _FLOAT64), _Table(device, search)
    limits, numbers = _compact(device, threshold.limits, _FLOAT64), _compact(device, threshold.numbers)
    totals = device.zeros(1 + table.panel_count(_MOST_COUNTS), np.int64)
    for number, panel in enumerate(table.panels(_MOST_COUNTS)):
        own_limits, own_numbers = address(limits) + 8 * panel.start, address(numbers) + 8 * panel.start
        panel.set_floors(own_limits)
        reach = table.count if threshold.reach is None else threshold.reach[panel.start :][: panel.count].max()
        bitmap, job, segments = panel.screen(max(1, int(reach)), _MOST_COUNTS // panel.count)
        counts = device.empty(panel.count * segments, np.int32)
        matches = jobs.Matches(own_limits, own_numbers, counts.pointer, totals.pointer + 8 * number, out.pointer, room)
        for stage in (variants.COUNT, variants.WRITE):
            records = vectors_in(table.rows), job, panel.tests, matches
            launch_warps(device, stage[table.rows.dtype], counts.size, 0, *records)
        del bitmap
    return Computed(View(out, row_major((1 + room, 3))), table.kernel)


def merge_nearest(device: CudaDevice, parts: Sequence[View], ranking: Ranking) -> Computed:
    (first, second), (*probes, k, _) = (_compact(device, part) for part in parts), parts[0].shape
    count = math.prod(probes)
    out, where = device.empty(count * k * 2, _FLOAT64), (address(first), 16 * k, address(second) - address(first), 2)
    launch_warps(device, variants.MERGE, count, 0, jobs.Merge(*where, count, k, *ranking[2:], out.pointer))
    return Computed(View(out, row_major(first.shape)), variants.MERGE.name)


def merge_within(device: CudaDevice, parts: Sequence[View]) -> Computed:
    (first, second), lines = (_compact(device, part) for part in parts), parts[0].shape[0]
    out = device.empty(3 * lines, _FLOAT64)
    job = jobs.Append(address(first), address(second), lines - 1, out.pointer)
    launch_warps(device, variants.APPEND, -(-lines // 32), 0, job)
    return Computed(View(out, row_major(first.shape)), variants.APPEND.name)


class _Table:
    """A search's operands as the kernels read them. It holds their buffers until the last launch."""

    def __init__(self, device: CudaDevice, search: Search) -> None:
        self.device, self.ranking, (self.count, length) = device, search.ranking, search.rows.shape
        self.rows, self.width = _as_vectors(device, search.rows), padded(length)
        self.probes = _as_vectors(device, search.probes)
        self.sketch = device.part(Sketches).of(self.rows, search.ranking.metric.base)
        self.present_step = int(not is_broadcast(search.present.modes[0]))
        self.present = _compact(device, search.present) if self.present_step else search.present
        self.numbers = _compact(device, search.numbers)
        self.keys = [[_compact(device, keys, _FLOAT64) for keys in each[:2]] for each in search.comparisons]
        self.passes = [each.passes for each in search.comparisons]
        self.room = int(min(_PANEL_BYTES, device.pool.budget * _PANEL_SHARE))
        self.on_wgmma = device.arch == ARCH and device.tuning != variants.HMMA_SCREENS[False].name
        self.kernel = (variants.WGMMA_SCREENS if self.on_wgmma else variants.HMMA_SCREENS)[False].name

    def panel_count(self, most: int) -> int:
        return -(-self.probes.shape[0] // self._panel_size(most))

    def panels(self, most: int) -> Iterator[_Panel]:
        total, size = self.probes.shape[0], self._panel_size(most)
        return (_Panel(self, start, min(size, total - start)) for start in range(0, total, size))

    def _panel_size(self, most: int) -> int:
        size = max(1, min(most, _MOST_WARPS, self.room // max(4 * _words(self.count), 10 * self.width)))
        return size if size < 2 * TILE_M else size - size % (2 * TILE_M)


class _Panel:
    """Some of the probes, packed."""

    def __init__(self, table: _Table, start: int, count: int) -> None:
        self._table, self.start, self.count = table, start, count
        device, ranking, probes = table.device, table.ranking, vectors_in(table.probes)
        self._halves = device.empty(-(-count // BOX_ROWS) * BOX_ROWS * table.width, np.float16)
        self._terms, self._details = device.empty(2 * count, np.float32), device.empty(4 * count, _FLOAT64)
        self._exact = device.empty(count * probes.length, _FLOAT64)
        job = jobs.Pack(
            *(ranking.metric.base, table.sketch.centre.pointer, self._halves.pointer, table.width, ranking.sign),
            *(self._terms.pointer, self._exact.pointer, self._details.pointer),
        )
        own = probes._replace(cells=probes.cells + start * probes.pitch, total=count)
        launch_warps(device, variants.PACK[table.probes.dtype], count, 0, own, job)
        tests = (
            (address(a) + 8 * start, address(b), passes)
            for (a, b), passes in zip(table.keys, table.passes, strict=True)
        )
        self.tests = jobs.Tests(*itertools.chain.from_iterable(tests))

    def sample(self, k: int) -> None:
        """Set each probe's floor from a sample whose cost matches that of scoring the rows that beat its k-th best."""
        stride = _odd_prime_near(math.isqrt(self._table.count // (_EXACT_COST * k)))
        count = -(-self._table.count // stride)
        sample, words = self._product(count, stride, samples=True), _words(count)
        buckets = min(_MOST_BUCKETS, -(-8 * k // jobs.BUCKET_STEP) * jobs.BUCKET_STEP)
        self.set_floors(0, (sample.pointer, words, buckets, k))

    def set_floors(self, limits: int, sample: tuple[int, int, int, int] = (0, 0, 0, 0)) -> None:
        ranking = self._table.ranking
        own = self.count, self._terms.pointer, self._details.pointer, ranking.metric.base, ranking.sign
        job = jobs.Floor(*own, limits, *sample)
        launch_warps(self._table.device, variants.FLOOR, self.count, 4 * job.buckets, job)

    def screen(self, rows: int, most_segments: int) -> tuple[DeviceBuffer, jobs.Refine, int]:
        """The bitmap for the first so many rows, the job of scoring its survivors, and that job's segments."""
        bitmap, words = self._product(rows, 1, samples=False), _words(rows)
        segment_words = 32 * -(-words // (32 * max(1, most_segments)))
        probes = self._exact.pointer, self._details.pointer, self.count
        job = jobs.Refine(
            bitmap.pointer, words, segment_words, *probes, address(self._table.numbers), *self._table.ranking
        )
        return bitmap, job, -(-words // segment_words)

    def _product(self, rows: int, stride: int, samples: bool) -> DeviceBuffer:
        table, device, sketch = self._table, self._table.device, self._table.sketch
        out, tiles = device.empty(self.count * _words(rows), np.int32), -(-rows // jobs.TILE_ROWS)
        job = jobs.Screen(
            *(self._halves.pointer, self._terms.pointer, self.count, sketch.halves.pointer, sketch.terms.pointer),
            *(rows, stride, table.width, address(table.present), table.present_step, table.ranking.sign, out.pointer),
        )
        if table.on_wgmma:
            g = _geometry(self.count, rows, table.width)
            blocks = min(g.units, device.sm_count // g.cluster) * g.cluster
            device.launch(variants.WGMMA_SCREENS[samples], blocks, *job, *self.tests, *g)
        else:
            warps = tiles * -(-self.count // jobs.WARP_PROBES)
            launch_warps(device, variants.HMMA_SCREENS[samples], warps, jobs.STAGED_BYTES, job, self.tests)
        return out


def _geometry(probes: int, rows: int, width: int) -> Geometry:
    cluster, steps = 1 + (probes > TILE_M), width // jobs.WIDTH_STEP
    m_tiles, n_tiles = -(-probes // (cluster * TILE_M)), -(-rows // jobs.TILE_ROWS)
    return Geometry(
        **{"m_boxes": -(-probes // BOX_ROWS), "n_boxes": -(-rows // BOX_ROWS), "k_boxes": steps},
        **{"m_outer": 1, "n_outer": 1, "steps": steps, "steps_per_part": steps, "steps_per_flush": steps},
        **{"cluster": cluster, "m_tiles": m_tiles, "n_tiles": n_tiles, "band": min(m_tiles, _BAND), "batches": 1},
        **{"units": m_tiles * n_tiles, "rows": probes, "columns": rows, "store": 0},
    )


def _words(rows: int) -> int:
    return -(-rows // jobs.TILE_ROWS) * jobs.WORDS


def _odd_prime_near(number: int) -> int:
    """1 for a small number. A prime stride seldom keeps in step with a pattern in the rows."""
    primes = (n for n in itertools.count(max(number, 3)) if n != 5 and all(n % d for d in range(2, math.isqrt(n) + 1)))
    return next(primes) if number > 1 else 1


def _compact(device: CudaDevice, view: View, dtype: np.dtype | None = None) -> View:
    dtype = dtype or view.dtype
    return view if is_compact(view) and view.dtype == dtype else copy(device, view, dtype).view


def _as_vectors(device: CudaDevice, view: View) -> View:
    """The view as `vectors_in` takes it, in float32 or float64."""
    *outer, length = view.shape
    first = view.modes[0]
    is_even = len(outer) == 1 and isinstance(first, Strided) and len(first.shape) == 1
    if is_even and view.dtype in variants.PACK and is_compact(View(view.buffer, view.modes[1:])):
        return view
    view = _compact(device, view, view.dtype if view.dtype in variants.PACK else _FLOAT64)
    return View(view.buffer, row_major((math.prod(outer), length)), view.offset)
