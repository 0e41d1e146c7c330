"""The order in which a product of many tensors is taken, two at a time. This is no pass: `order.py` follows it.

A path lists pairs of tensors by number. The operands come first, and each pair's product takes the next number.
"""

from __future__ import annotations

import heapq
import itertools
import math
import random
import threading
from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import opt_einsum
from cachetools import LRUCache

from einquery_server.graph.axes import Axis
from einquery_server.graph.declined import NoRoom

T = TypeVar("T", bound=Hashable)
Path = tuple[tuple[int, int], ...]

FEW_OPERANDS = 12  # up to this many, orders are searched by branch and bound

# The search's time is counted in the pairs that it weighs. A clock would let the order, and so the bits, vary.
_MOST_WEIGHED = 200_000  # a few seconds
_COST_OF_WEIGHING = 20_000  # in multiply-adds: a network that is quick to run gets a short search
_COST_OF_A_CELL = 16  # of a product, which is written and read again
_MOST_CELLS = 1 << 80  # of an intermediate. No slicing brings a larger one within reach
_MOST_SHARING_PAIRS = 400_000  # of operands with an index in common, all of which a greedy search weighs
_CHECK_EVERY = 1024
_KEPT_OPERANDS = 1 << 17


class _Shapes(NamedTuple):
    inputs: tuple[frozenset[int], ...]
    out: frozenset[int]
    extents: tuple[int, ...]


class _TooLarge(Exception):
    """A search has come to an intermediate that is out of reach."""


_found: LRUCache[tuple[_Shapes, bool], Path] = LRUCache(_KEPT_OPERANDS, len)
_lock = threading.Lock()


def find_path(
    inputs: Sequence[Sequence[Axis]], out: Sequence[Axis], check: Callable[[], None] = lambda: None, quick: bool = False
) -> Path:
    """A cheap order, which is the same for the same shapes. `check` raises if the request has been cancelled."""
    if len(inputs) == 2:
        return ((0, 1),)
    numbers: dict[Axis, int] = {}
    *own, kept = (
        frozenset([numbers.setdefault(axis, len(numbers)) for axis in axes if axis.extent > 1])
        for axes in (*inputs, out)
    )
    shapes = _Shapes(tuple(own), kept, tuple(axis.extent for axis in numbers))
    with _lock:
        path = _found.get((shapes, quick))
    if path is None:
        path = _branch(shapes) if len(inputs) <= FEW_OPERANDS else _Search(shapes, check).best(quick)
        if len(path) <= _KEPT_OPERANDS:
            with _lock:
                _found[shapes, quick] = path
    return path


def numbered(steps: Iterable[Sequence[int]], count: int) -> list[tuple[int, ...]]:
    """From NumPy's form, in which a step removes tensors from a list by position, and appends their product.

    Raises ValueError unless the steps multiply all of `count` operands.

    >>> numbered([(1, 2), (0,), (0, 1)], 3)
    [(1, 2), (3, 0)]
    """
    left, path = list(range(count)), list[tuple[int, ...]]()
    for step in steps:
        if not step or len(set(step)) < len(step) or not all(0 <= at < len(left) for at in step):
            raise ValueError(f"its step {tuple(step[:8])} must pick different ones of {len(left)} tensors")
        taken = tuple([left.pop(at) for at in sorted(step, reverse=True)][::-1])
        left.append(taken[0] if len(taken) == 1 else count + len(path))
        path += [taken] * (len(taken) > 1)
    if len(left) > 1:
        raise ValueError(f"it leaves {len(left)} tensors")
    return path


def products(inputs: Sequence[Collection[T]], out: Collection[T], path: Path) -> Iterator[tuple[list[T], list[T]]]:
    """For each pair of a path: all of its indices, and those that its product keeps."""
    tensors, uses = list(inputs), Counter(index for indices in (*inputs, out) for index in indices)
    for left, right in path:
        both = [*tensors[left], *tensors[right]]
        uses.subtract(both)
        every = list(dict.fromkeys(both))
        tensors.append(kept := [index for index in every if uses[index]])
        uses.update(kept)
        yield every, kept


def _branch(shapes: _Shapes) -> Path:
    count, paths = len(shapes.inputs), opt_einsum.paths
    find: Any = paths.optimal if count <= 5 else paths.branch_2 if count <= 8 else paths.branch_1
    steps = find(shapes.inputs, shapes.out, dict(enumerate(shapes.extents)))
    return tuple((left, right) for left, right in numbered(steps, count))


class _Search:
    """opt_einsum's greedy search, repeated with random scores for as long as that may pay."""

    def __init__(self, shapes: _Shapes, check: Callable[[], None]) -> None:
        self._shapes, self._check = shapes, check
        self._random, self._weighed = random.Random(0), 0
        self._extents = dict(enumerate(shapes.extents))
        uses = Counter(index for indices in shapes.inputs for index in indices)
        # An index of one operand is summed at once, and so has no bearing on the order.
        self._inputs = [frozenset(i for i in own if uses[i] > 1 or i in shapes.out) for own in shapes.inputs]
        self._kept = shapes.out | _crowded(uses)

    def best(self, quick: bool) -> Path:
        best: Path = ()
        least, bias, heat = math.inf, 1.0, 0.0
        for trial in itertools.count():
            self._check()
            self._weighed += len(self._inputs)
            try:
                if (cost := self._cost(path := self._greedy(bias, heat, trial % 2 == 1))) < least:
                    best, least = path, cost
            except _TooLarge:
                pass
            if (quick and best) or self._weighed >= min(_MOST_WEIGHED, least / _COST_OF_WEIGHING):
                break
            bias, heat = self._random.uniform(0.1, 4), 10 ** self._random.uniform(-3, 0)
        if not best:
            raise NoRoom("every order that was tried makes an intermediate far larger than any memory")
        return best

    def _greedy(self, bias: float, heat: float, queues_all: bool) -> Path:
        """`bias` favours removing large tensors over making small ones, and `heat` is the noise in a score.

        Unless it `queues_all` of a tensor's pairs, opt_einsum keeps only the best. Neither way always wins.
        """

        def score(made: int, left: int, right: int, *_: object) -> float:
            self._weighed += 1
            if not self._weighed % _CHECK_EVERY:
                self._check()
            if max(left, right) > _MOST_CELLS:
                raise _TooLarge
            growth = made / bias - (left + right) * bias
            return math.asinh(growth) + (heat and heat * self._random.gauss())

        def choose(queue: list[Any], remaining: Collection[Any]) -> Any:
            candidate = heapq.heappop(queue)
            return candidate if candidate[1] in remaining and candidate[2] in remaining else None

        search: Any = opt_einsum.paths.ssa_greedy_optimize
        return tuple(search(self._inputs, self._kept, self._extents, choose if queues_all else None, score))

    def _cost(self, path: Path) -> float:
        extent, total = self._extents.__getitem__, 0.0
        for every, kept in products(self._inputs, self._shapes.out, path):
            if (made := math.prod(map(extent, kept))) > _MOST_CELLS:
                raise _TooLarge
            total += math.prod(map(extent, every)) + _COST_OF_A_CELL * made
        return total


def _crowded(uses: Counter[int]) -> frozenset[int]:
    """The indices that so many operands share that weighing all their pairs would take too long.

    The search takes them for indices of the result, which it does not follow.
    """
    room, crowded = _MOST_SHARING_PAIRS, []
    for index, count in reversed(uses.most_common()):
        room -= count * (count - 1) // 2
        crowded += [index] * (room < 0 and count > 4)
    return frozenset(crowded)
