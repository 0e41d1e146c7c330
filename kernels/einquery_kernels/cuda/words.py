"""The constant words that tell a kernel where its cells are, and a cache of the plans that own them."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Protocol, TypeVar

import numpy as np
from cachetools import LRUCache, cached

from einquery_kernels.axes import Axis, Step, coalesce, varies
from einquery_kernels.cuda.device import CudaDevice, weight
from einquery_kernels.cuda.encoding import TERM_DIVIDES, TERM_HAS_NEXT, TERM_IS_TABLE
from einquery_kernels.cuda.memory import DeviceBuffer

Terms = Iterable[tuple[int, Step]]
"""Pairs of an extent and a step, fastest first. They turn a linear index into an offset."""

_MAX_PLANS = 1024
_MAX_PLAN_BYTES = 128 << 20


class Words:
    """Grows by runs of int64, each named by its byte position and aligned to 16. `reserved` bytes come first."""

    def __init__(self, reserved: int = 0) -> None:
        self._runs = [np.zeros(reserved // 8, np.int64)]
        self.nbytes = reserved

    def add(self, values: Any) -> int:
        run = np.asarray(values, np.int64).ravel()
        self._runs.append(np.append(run, 0) if len(run) % 2 else run)
        position, self.nbytes = self.nbytes, self.nbytes + self._runs[-1].nbytes
        return position

    def add_terms(self, terms: Terms, scale: int = 1, header: tuple[int, ...] = ()) -> int:
        """Each term is a stride or a table's position, flags, an extent and its reciprocal. Steps are scaled."""
        axes = coalesce(Axis(extent, (step,)) for extent, step in reversed(list(terms)))[::-1]
        words = list(header)
        last = max((number for number, axis in enumerate(axes) if varies(axis.steps[0])), default=None)
        for number, (extent, (step,)) in enumerate([Axis(1, (0,))] if last is None else axes[: last + 1]):
            # For any n below 2**63, n // extent is the high word of 2 * n * magic, shifted right.
            flags = shift = (extent - 1).bit_length()
            magic = -(-(1 << 63 + shift) // extent) - (1 << 64)
            if last is not None:
                flags |= TERM_HAS_NEXT * (number < last) | TERM_DIVIDES * (number < len(axes) - 1)
            if isinstance(step, np.ndarray):
                words += [self.add(step.astype(np.int64) * scale), flags | TERM_IS_TABLE, extent, magic]
            else:
                words += [step * scale, flags, extent, magic]
        return self.add(words)

    def array(self) -> np.ndarray:
        return np.concatenate(self._runs)


class Planned(Hashable, Protocol):
    """Hashed by identity."""

    @property
    def words(self) -> np.ndarray: ...


P = TypeVar("P", bound=Planned)


def on_device(device: CudaDevice, plan: Planned) -> DeviceBuffer:
    return device.table(plan, lambda: plan.words)


def cached_plan(make: Callable[..., P]) -> Callable[..., P]:
    """Call `make` once for each tuple of arguments. Plans may hold long tables, so their bytes are bounded."""
    cache: LRUCache[Hashable, P] = LRUCache(
        _MAX_PLAN_BYTES, lambda plan: weight(plan.words.nbytes, _MAX_PLAN_BYTES, _MAX_PLANS)
    )
    return cached(cache, key=lambda *arguments: arguments, lock=threading.Lock())(make)
