"""Arrays that follow from a sparse table's keys: sorted orders, row pointers and positions.

Each is made once, in a few passes over the entries, or one sort, and is then shared by every plan that asks for it
for as long as one of them lives. A device knows an array by its identity, so it holds one copy too.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import numpy as np

from einquery_kernels.host import CORES
from einquery_kernels.segments import Segments
from einquery_server import memory
from einquery_server.tensor.host import blocks

T = TypeVar("T")
_WHAT = "planning over a sparse table"
_CACHED = 1 << 16  # counters that stay in the processor's cache. For more, sorting is quicker than counting
_MOST_THREADS = 8
_made: dict[Hashable, tuple[weakref.ref[Any], Sequence[Any]]] = {}  # each with its sources, whose ids must stay theirs


def shared(make: Callable[..., T], *sources: Any, key: Hashable = None) -> T:
    """`make(*sources)`, or the living result of an earlier such call. Arrays are told apart by identity."""
    key = make, key or tuple(id(each) if isinstance(each, np.ndarray) else each for each in sources)
    if (found := _made.get(key)) and (result := found[0]()) is not None:
        return result  # type: ignore[no-any-return]
    result = make(*sources)
    if not any(result is each for each in sources):
        _made[key] = weakref.ref(result, lambda _, made=_made: made.pop(key, None)), sources  # type: ignore[misc]
    return result


def composed(table: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`table[positions]` for two tables of positions."""
    if len(table) >= len(positions):
        return shared(_positions_at, table, positions)
    if table[-1] == len(table) - 1 and np.array_equal(table, np.arange(len(table))):
        return positions
    digest = hashlib.sha256(np.ascontiguousarray(table, np.int64).data).digest()  # each plan makes a lookup afresh
    return shared(_positions_at, table, positions, key=(digest, id(positions)))


def _positions_at(table: np.ndarray, positions: np.ndarray) -> np.ndarray:
    return taken(table.astype(np.int32, copy=False) if table.max(initial=0) < 2**31 else table, positions)


def taken(values: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """`values[positions]`, with no 64-bit copy of all the positions."""
    with memory.reserve(len(positions) * values.itemsize, _WHAT):
        result = np.empty(len(positions), values.dtype)
        parts = list(blocks(len(positions)))

        def take(block: slice) -> None:
            result[block] = values.take(positions[block])

        with ThreadPoolExecutor(min(CORES, _MOST_THREADS)) as threads:  # each mostly waits for memory
            list((threads.map if len(parts) > 1 else map)(take, parts))
    return result


def counting(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int32)


def segments_of(codes: np.ndarray, count: int) -> Segments:
    """The rows that entries make once they are sorted by their codes, which are under `count`."""
    return shared(_segments, codes, count)


def _segments(codes: np.ndarray, count: int) -> Segments:
    if count <= _CACHED:
        counts = (np.bincount(codes[block], minlength=count) for block in blocks(len(codes)))
        return Segments.of_lengths(sum(counts, np.zeros(count, np.int64)))
    with memory.reserve(4 * len(codes) + 16 * count, _WHAT):
        (ordered := codes.astype(np.int32)).sort()
        return Segments(ordered.searchsorted(counting(count + 1)))


def order_of(codes: np.ndarray) -> np.ndarray | None:
    """The entries by their codes, and equal ones in the order that they had. None if they are in that order."""
    is_sorted = all((np.diff(codes[block.start : block.stop + 1]) >= 0).all() for block in blocks(len(codes)))
    return None if is_sorted else shared(_sorted_order, codes)


def _sorted_order(codes: np.ndarray) -> np.ndarray:
    """Each code is sorted with its position in its low bits, which is several times as quick as `argsort`."""
    with memory.reserve(12 * len(codes), _WHAT):
        pairs = np.left_shift(codes, 32, dtype=np.int64)
        for block in blocks(len(codes)):
            pairs[block] |= np.arange(block.start, block.stop)
        pairs.sort()
        return pairs.astype(np.int32)


def without_gaps(codes: np.ndarray, count: int) -> tuple[np.ndarray, int]:
    """Codes in the same order that leave no number out, and how many differ."""
    if count > 4 * len(codes) + 1024:
        with memory.reserve(48 * len(codes), _WHAT):
            distinct, ranks = np.unique(codes, return_inverse=True)
            return ranks.astype(np.int32), len(distinct)
    with memory.reserve(16 * count, _WHAT):
        used = np.zeros(count, bool)
        for block in blocks(len(codes)):
            used[codes[block]] = True
        if used.all() and codes.dtype == np.int32:
            return codes, count
        lookup = np.cumsum(used) - 1
    return composed(lookup, codes).astype(np.int32, copy=False), int(lookup[-1]) + 1


def combined(keys: Sequence[tuple[np.ndarray, int]]) -> tuple[np.ndarray, int]:
    """One code for each combination that occurs of several, which are given with their counts. The first is slowest."""
    codes, count = without_gaps(*keys[0])
    for own, size in keys[1:]:
        codes = shared(_paired, codes, count, own, size)
        count = int(codes.max()) + 1
    return codes, count


def _paired(first: np.ndarray, count: int, second: np.ndarray, size: int) -> np.ndarray:
    memory.expect(8 * len(first), _WHAT)
    both = np.multiply(first, size, dtype=np.int64)
    both += second
    return np.array(without_gaps(both, count * size)[0])  # a copy, which does not keep `both` alive


def determined(table: np.ndarray, codes: np.ndarray, count: int) -> np.ndarray | None:
    """The lookup that gives each entry's value from its code, if there is one. An unused code gets any value."""
    if table is codes:
        return np.minimum(np.arange(count), table.max())
    lookup = np.full(count, table[0])
    for block in blocks(len(codes)):  # most tables fail within the first
        lookup[codes[block]] = table[block]
        if (lookup[codes[block]] != table[block]).any():
            return None
    return lookup if all((lookup[codes[block]] == table[block]).all() for block in blocks(len(codes))) else None
