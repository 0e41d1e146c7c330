"""Arrays that follow from a sparse table's keys: sorted orders, row pointers and positions.

Each is made once, in time proportional to the entries, and is then shared by every plan that asks for it for as long
as one of them lives. A device knows an array by its identity, so it holds one copy too.
"""

from __future__ import annotations

import hashlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import numpy as np

from einquery_kernels.segments import Segments, prefix_sums
from einquery_server import memory
from einquery_server.tensor.host import blocks

T = TypeVar("T")
_WHAT = "planning over a sparse table"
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
        for block in blocks(len(positions)):
            result[block] = values.take(positions[block])
    return result


def counting(count: int) -> np.ndarray:
    return np.arange(count, dtype=np.int32)


def segments_of(codes: np.ndarray, count: int) -> Segments:
    """The rows that entries make once they are sorted by their codes, which are under `count`."""
    return shared(_segments, codes, count)


def _segments(codes: np.ndarray, count: int) -> Segments:
    step = max(count, 1 << 20)
    with memory.reserve(8 * min(step, len(codes)) + 32 * count, _WHAT):
        lengths = np.zeros(count, np.int64)
        for block in blocks(len(codes), step):
            lengths += np.bincount(codes[block], minlength=count)
        return Segments(prefix_sums(lengths))


def order_of(codes: np.ndarray, count: int) -> np.ndarray | None:
    """The entries by their codes, and equal ones in the order that they had. None if they are in that order."""
    is_sorted = all((np.diff(codes[block.start : block.stop + 1]) >= 0).all() for block in blocks(len(codes)))
    return None if is_sorted else shared(_counting_sort, codes, count)


def _counting_sort(codes: np.ndarray, count: int) -> np.ndarray:
    """Transposing a matrix of one row is a counting sort of its columns."""
    from scipy.sparse import csr_array  # which takes too long to import for every server to wait for it

    with memory.reserve(20 * len(codes) + 4 * count, _WHAT):
        ends, codes = np.array([0, len(codes)], np.int32), codes.astype(np.int32, copy=False)
        row = csr_array((np.arange(len(codes), dtype=np.int32), codes, ends), (1, count))
        return np.asarray(row.tocsc().data)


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
