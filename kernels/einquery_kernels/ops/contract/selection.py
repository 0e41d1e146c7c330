"""Choose a plan for each contraction, and remember the choice by layout."""

from __future__ import annotations

import hashlib
import math
import threading
from collections.abc import Hashable, Sequence

import numpy as np
from cachetools import LRUCache

from einquery_kernels.backend import Computed, OutOfMemory
from einquery_kernels.cuda import store
from einquery_kernels.cuda.device import CudaDevice, address, weight
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.cuda.tuning import Job, Records, Tuner, candidates
from einquery_kernels.layout import View, row_major
from einquery_kernels.ops.contract import dgemm, direct, tiled
from einquery_kernels.ops.contract.contraction import Contraction
from einquery_kernels.ops.contract.fold import fold
from einquery_kernels.ops.contract.ozaki import offers as ozaki
from einquery_kernels.ops.contract.plans import Call, ContractionPlan, Problem, Runner
from einquery_kernels.ops.contract.wgmma import offers as wgmma

_FAMILIES = (dgemm, direct, ozaki, tiled, wgmma)
_MAX_CHOICES = 512
_MAX_TABLED_CELLS = 1 << 23  # each choice keeps its offset tables alive, on the host and on the device
_USES_BEFORE_TUNING = 2


class Choice:
    """A problem's plans, best first, with the runners of those that have been prepared."""

    def __init__(self, problem: Problem, shape: tuple[int, ...], plans: list[ContractionPlan]) -> None:
        self.problem = problem
        self.modes = row_major(shape)
        self.size = math.prod(shape)
        self.plans = plans
        self.uses = 0
        axes = (axis for group in problem.fold for axis in group)
        self.tabled_cells = sum(axis.extent for axis in axes for step in axis if not isinstance(step, int))
        self._runners: dict[str, Runner] = {}

    def run(self, call: Call) -> str:
        """A plan short of scratch memory gives way to one with the same bits."""
        short: ContractionPlan | None = None
        for plan in self.plans:
            if short is not None and not self.same_bits(plan, short):
                continue
            try:
                runner = self._runners.get(plan.name)
                if runner is None:
                    runner = self._runners.setdefault(plan.name, plan.prepare())
                if runner(call):
                    return plan.name
            except OutOfMemory as error:
                short, reason = plan, str(error)
        if short is not None:
            raise OutOfMemory(reason)
        problem = self.problem
        raise TypeError(f"no kernel contracts {problem.a_dtype} and {problem.b_dtype} into {problem.dtype}")

    def same_bits(self, one: ContractionPlan, other: ContractionPlan) -> bool:
        alike = one.rounding is not None and one.rounding == other.rounding
        return alike or one is other or self.problem.dtype.kind == "i"

    def prefer(self, names: Sequence[str], keep_bits: bool = False) -> None:
        """Put first the earliest named plan that there is."""
        allowed = {plan.name: plan for plan in self.plans if not keep_bits or self.same_bits(plan, self.plans[0])}
        if best := next((allowed[name] for name in names if name in allowed), None):
            self.plans = [best, *(plan for plan in self.plans if plan is not best)]


class Selector:
    """One device's choices."""

    def __init__(self, device: CudaDevice) -> None:
        self._device = device
        self._tuner = device.part(Tuner)
        self._records = None
        if device.tuning == "on":
            self._records = Records(store.cache_root() / "tuning", device.model, device.kernels.version())
        self._choices: LRUCache[Hashable, Choice] = LRUCache(
            _MAX_TABLED_CELLS, lambda choice: weight(choice.tabled_cells, _MAX_TABLED_CELLS, _MAX_CHOICES)
        )
        self._lock = threading.Lock()

    def contract(self, contraction: Contraction, c: View | None) -> Computed:
        """Every extent must be at least 1, and `c` laid out as the result will be."""
        choice = self.choice(contraction)
        out = self._device.empty(choice.size, choice.problem.dtype)
        scaling = contraction.alpha, contraction.beta, address(c) if c else 0
        call = Call(contraction.a, contraction.b, out, *scaling, contraction.keep, contraction.workspace)
        result = Computed(View(out, choice.modes), choice.run(call))
        self._device.hold(choice)  # its runners own tables on the device
        choice.uses += contraction.tune
        if choice.uses == _USES_BEFORE_TUNING and contraction.tune and self._records is not None:
            self._tune(choice, self._records, (call.a, call.b, result.view))
        return result

    def choice(self, contraction: Contraction) -> Choice:
        a, b, magnitudes = contraction.a, contraction.b, contraction.magnitudes
        traits = (
            a.dtype,
            b.dtype,
            np.dtype(contraction.dtype),
            contraction.precision,
            magnitudes and (_rounded_up(magnitudes[0]), _rounded_up(magnitudes[1])),
            math.gcd(address(a), 16),
            math.gcd(address(b), 16),
            contraction.alpha != 1 or (contraction.beta != 0 and contraction.c is not None),
        )
        key = (a.modes, b.modes, contraction.a_indices, contraction.b_indices, contraction.out_indices, traits)
        with self._lock:
            choice = self._choices.get(key)
        if choice is None:
            choice = self._choose(Problem(fold(contraction), *traits), contraction.shape)
            with self._lock:
                choice = self._choices.setdefault(key, choice)
        return choice

    def forget(self) -> None:
        with self._lock:
            self._choices.clear()

    def _choose(self, problem: Problem, shape: tuple[int, ...]) -> Choice:
        tuning = self._device.tuning
        plans = [plan for family in _FAMILIES for plan in family.plans(self._device, problem)]
        choice = Choice(problem, shape, sorted(plans, key=lambda plan: (plan.seconds, plan.name)))
        if self._records is None:
            of_variant = (plan.name for plan in choice.plans if plan.name.partition("+")[0] == tuning)
            choice.prefer([tuning] if "+" in tuning else list(of_variant))
        elif self._records.at_start:
            choice.prefer(self._records.at_start.get(problem_key(problem), ()))
        return choice

    def _tune(self, choice: Choice, records: Records, views: tuple[View, View, View]) -> None:
        plans = candidates(choice.plans)
        if not plans or (key := problem_key(choice.problem)) in records.at_start:
            return

        device = self._device
        shadows = [(view.buffer.size, view.dtype, view.modes, view.offset) for view in views]  # of no request's memory

        def on_scratch(buffers: Sequence[DeviceBuffer]) -> Call:
            a, b = (View(buffer, *shadow[2:]) for buffer, shadow in zip(buffers[:2], shadows[:2], strict=True))
            return Call(a, b, buffers[2], 1, 0, 0)

        def done(names: list[str]) -> None:
            # While the process lives, a call keeps its bits. A winner that rounds otherwise waits for the next start.
            before = choice.plans[0]
            choice.prefer(names, keep_bits=True)
            device.revision += choice.plans[0] is not before
            records.add(key, names)

        self._tuner.submit(Job(plans, [shadow[:2] for shadow in shadows], on_scratch, done))


def problem_key(problem: Problem) -> str:
    digest = hashlib.sha256(repr(problem[1:]).encode())
    for group in problem.fold:
        for step in (step for axis in group for step in axis):
            digest.update(f"{step},".encode() if isinstance(step, int) else step.offsets().tobytes())
        digest.update(b";")
    return digest.hexdigest()[:24]


def _rounded_up(magnitude: int) -> int:
    """Keeps 127 and 128 apart, since integer types end there, yet lets similar data share a plan."""
    magnitude = int(magnitude)
    return magnitude if magnitude & (magnitude - 1) == 0 else (1 << magnitude.bit_length()) - 1
