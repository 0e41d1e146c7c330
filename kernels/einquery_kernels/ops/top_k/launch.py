"""The positions of the best cells along a view's last mode."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from einquery_kernels.axes import common_axes
from einquery_kernels.backend import Computed
from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.cuda.words import Words, cached_plan, on_device
from einquery_kernels.layout import Mode, Strided, View, row_major
from einquery_kernels.ops.copy.launch import copy
from einquery_kernels.ops.top_k.sizes import RADIX_COUNTERS_BYTES, TOP_K_THREADS

SELECT = Variant(
    "top_k_select", "top_k.cute.top_k", "i32 i32 i64 i32" + " i64" * 7 + " i32 i32 i64 i64 i64", {"stage": "select"}
)
MERGE = Variant("top_k_merge", "top_k.cute.top_k", "i32 i32" + " i64" * 10, {"stage": "merge"})
PICK = Variant("top_k_pick", "top_k.cute.top_k", "i32 i32 i64 i32" + " i64" * 9 + " i32 i64 i64 i64", {"stage": "pick"})
_RADIX_SIGNATURE = "i32 i32 i64 i32" + " i64" * 7 + " i32 i32 i64 i32 i64 i64 i64"
RADIX, THIN = (
    Variant(f"top_k_{stage}", "top_k.cute.radix_select", _RADIX_SIGNATURE, {"stage": stage})
    for stage in ("radix", "thin")
)
VARIANTS = (SELECT, MERGE, PICK, RADIX, THIN)

_LONGEST_LIST = 64  # that insertion keeps in order
_MOST_IN_SHARED = 4096  # entries in a block's shared memory. For a larger k, merging is a full sort until lists reach k
_SORTED_SPAN = 2048
_RADIX_BLOCKS_PER_SM = 3
_FEWEST_THINNING_BLOCKS = 16  # fewer take longer than the whole card takes to sort their cells
_FEWEST_TEETH = 6  # with fewer cells to a comb, the two sorts of `pruned` cost more than one of the whole row
_FEWEST_RADIX_TEETH = 16  # the same, where a block can select from the row by radix
_WARPS_PER_SM = 64
_LONGEST_SPAN = 1 << 30
_PROBES_PER_LAUNCH = 1 << 25
_MOST_PROBES = 128  # by one thread, which waits for each
_ORDER_OF_KEYS = (3, 0, 0, 0)  # as of int64 cells, least first
_WARPS = TOP_K_THREADS // 32


@dataclass(frozen=True, eq=False)
class _Rows:
    words: np.ndarray
    terms: int


def top_k(device: CudaDevice, view: View, k: int, largest: bool) -> Computed:
    *outer, length = view.shape
    rows, k = math.prod(outer), min(k, length)
    modes = row_major((*outer, k))
    if rows * k == 0:
        return Computed(View(device.empty(0, np.int64), modes), "empty")
    if view.modes[-1] != Strided((length,), (1,)):
        view = copy(device, view, view.dtype).view
    plan = _plan(view.modes[:-1], view.dtype.itemsize)
    words = on_device(device, plan)
    order = (view.dtype.itemsize.bit_length() - 1, *_key_patterns(view.dtype), -1 if largest else 0)
    search = _Search(device, (words.pointer, plan.terms, address(view)), order, rows, length, k)
    teeth = math.isqrt(length // k)
    if k <= _LONGEST_LIST:
        positions = search.inserted()
    elif teeth >= (_FEWEST_RADIX_TEETH if k <= _MOST_IN_SHARED else _FEWEST_TEETH):
        positions = search.pruned(teeth)
    else:
        positions = search.by_radix(length)
    return Computed(View(positions, modes), "top_k")


@dataclass(frozen=True)
class _Search:
    device: CudaDevice
    cells: tuple[int, ...]  # the kernels' arguments that say where the rows are
    order: tuple[int, ...]  # and those that say how to rank a cell
    rows: int
    length: int
    k: int

    def inserted(self) -> DeviceBuffer:
        rows, length, kept = self.rows, self.length, self.k
        wanted = max(1, self.device.sm_count * _WARPS_PER_SM // rows)
        span = min(_LONGEST_SPAN, max(4096, -(-length // (wanted * 512)) * 512))
        lists = -(-length // span)
        entries = self._entries(rows * lists * kept)
        self.device.launch(
            SELECT,
            *(-(-rows * lists // _WARPS), _WARPS * kept * 16, *self.cells, *(part.pointer for part in entries)),
            *(rows * lists, lists, span, length, kept, *self.order),
        )
        return self._merged(entries, span, length)

    def by_radix(self, length: int, picked: list[DeviceBuffer] | None = None) -> DeviceBuffer:
        """Of the rows themselves, or of rows of picked entries."""
        if thinning := self._thinning(length):
            span, room = thinning
            picked, length = self._gathered(THIN, length, picked, span, room), -(-length // span) * room
        span = room = _SORTED_SPAN
        if self.k <= _MOST_IN_SHARED:
            room = 1 << (self.k - 1).bit_length()
            span = self._span(length, 16 * room)
        return self._merged(self._gathered(RADIX, length, picked, span, room), span, length)

    def _thinning(self, length: int) -> tuple[int, int] | None:
        """The cells that a block reads and the entries that it leaves, if that is worth doing before the sort."""
        room = -(-(self.k + self.k // 16) // _SORTED_SPAN) * _SORTED_SPAN
        lists = -(-length // self._span(length, 8 * room))
        if self.k <= _MOST_IN_SHARED or self.rows * lists < _FEWEST_THINNING_BLOCKS or 3 * lists * room > 2 * length:
            return None
        return -(-length // lists), room

    def _span(self, length: int, shortest: int) -> int:
        wanted = max(1, self.device.sm_count * _RADIX_BLOCKS_PER_SM // self.rows)
        return min(_LONGEST_SPAN, max(shortest, -(-length // wanted)))

    def _gathered(
        self, stage: Variant, length: int, picked: list[DeviceBuffer] | None, span: int, room: int
    ) -> list[DeviceBuffer]:
        """The entries that blocks keep of each `span`. `picked` is let go once it is read."""
        lists, kept = -(-length // span), min(self.k, span)
        pitch, shared = (kept, RADIX_COUNTERS_BYTES + room * 16) if stage is RADIX else (room, RADIX_COUNTERS_BYTES)
        entries, (words, terms, x), given, order = self._entries(self.rows * lists * pitch), self.cells, 0, self.order
        if picked:
            (x, given), order = (part.pointer for part in picked), _ORDER_OF_KEYS
        self.device.launch(
            stage,
            *(self.rows * lists, shared, words, terms, x, *(part.pointer for part in entries)),
            *(given, lists, span, length, kept, room, 63 - (2 * self.length).bit_length(), *order),
        )
        if picked:
            picked.clear()
        return entries

    def pruned(self, teeth: int) -> DeviceBuffer:
        """Cut each row into combs. The k best cells lie in the k combs whose own best cells are best."""
        combs = -(-self.length // teeth)

        def best_of(per_row: int, chosen: int) -> DeviceBuffer:
            items = self.rows * per_row
            entries = self._entries(items)
            self.device.launch(
                PICK,
                *(-(-items // TOP_K_THREADS), 0, *self.cells, *(part.pointer for part in entries)),
                *(items, per_row, combs, self.length, chosen, teeth, *self.order),
            )
            return self.by_radix(per_row, entries)

        leaders = best_of(combs, 0)
        return best_of(self.k * teeth, leaders.pointer)

    def _merged(self, entries: list[DeviceBuffer], span: int, length: int) -> DeviceBuffer:
        """The positions in each row's one list. `entries` is updated in place, so that each pass frees the last."""
        lists = -(-length // span)
        while lists > 1:
            size = entries[0].size
            log_ways = min(_log_ways(size, min(self.k, span)), (lists - 1).bit_length())
            groups, longer = -(-lists >> log_ways), span << log_ways
            merged = self._entries(self.rows * groups * min(self.k, longer))
            pointers = [part.pointer for part in (*entries, *merged)]
            blocks = -(-size // TOP_K_THREADS)
            self.device.launch(MERGE, blocks, 0, *pointers, size, lists, span, length, self.k, log_ways)
            entries[:], lists, span = merged, groups, longer
        return entries[1]

    def _entries(self, count: int) -> list[DeviceBuffer]:
        """Keys and positions."""
        return [self.device.empty(count, np.int64) for _ in range(2)]


def _log_ways(entries: int, pitch: int) -> int:
    """Merge as many lists at once as takes no longer than another launch would."""
    probes = min(_MOST_PROBES, _PROBES_PER_LAUNCH // entries)
    return max(1, (1 + probes // pitch.bit_length()).bit_length() - 1)


def _key_patterns(dtype: np.dtype) -> tuple[int, int]:
    """The bits of infinity, and those to flip to make an integer signed, with the element at the top of a word."""
    if dtype.kind in "iub":
        return 0, 0 if dtype.kind == "i" else -(1 << 63)
    return int(np.array(np.inf, dtype).view(f"u{dtype.itemsize}")) << 64 - 8 * dtype.itemsize, 0


@cached_plan
def _plan(modes: tuple[Mode, ...], itemsize: int) -> _Rows:
    words = Words()
    terms = words.add_terms(((extent, step) for extent, (step,) in reversed(common_axes([modes]))), itemsize)
    return _Rows(words.array(), terms)
