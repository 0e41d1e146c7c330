"""The constant words that tell a streaming kernel where its cells are, and a cache of the plans that own them."""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable
from typing import Any, Generic, Protocol, TypeVar

import numpy as np

from einquery_kernels.axes import Axis, Step, coalesce, varies
from einquery_kernels.cuda.device import Device
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.cuda.opcodes import TERM_DIVIDES, TERM_HAS_NEXT, TERM_IS_TABLE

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


def on_device(device: Device, plan: Planned) -> DeviceBuffer:
    return device.table(plan, lambda: plan.words)


class PlanCache(Generic[P]):
    """Calls `make` once for each tuple of arguments. Plans may hold long tables, so their bytes are bounded."""

    def __init__(self, make: Callable[..., P]) -> None:
        self._make = make
        self._plans: OrderedDict[Hashable, P] = OrderedDict()
        self._bytes = 0
        self._lock = threading.Lock()

    def __call__(self, *arguments: Hashable) -> P:
        plan = self._plans.get(arguments)
        if plan is None:
            plan = self._make(*arguments)
            with self._lock:
                if self._plans.setdefault(arguments, plan) is plan:
                    self._bytes += plan.words.nbytes
                while len(self._plans) > _MAX_PLANS or (self._bytes > _MAX_PLAN_BYTES and len(self._plans) > 1):
                    self._bytes -= self._plans.popitem(last=False)[1].words.nbytes
        return plan
