"""Choose a plan for each contraction, and remember the choice by layout."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable, Sequence

import numpy as np

from einquery_kernels.backend import Computed, Contraction, OutOfMemory
from einquery_kernels.cuda import catalogue, store
from einquery_kernels.cuda.device import Device, address
from einquery_kernels.cuda.fold import fold
from einquery_kernels.cuda.plans import Call, Plan, Problem, Runner
from einquery_kernels.cuda.tuning import Job, Records, Shadow, Tuner, candidates, problem_key
from einquery_kernels.layout import View, row_major

_MAX_CHOICES = 512
_MAX_TABLED_CELLS = 1 << 23  # each choice keeps its offset tables alive, on the host and on the device
_USES_BEFORE_TUNING = 2


class Choice:
    """A problem's plans, best first, with the runners of those that have been prepared."""

    def __init__(self, problem: Problem, shape: tuple[int, ...], plans: list[Plan]) -> None:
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
        short: Plan | None = None
        for plan in self.plans:
            if short is not None and not self.same_bits(plan, short):
                continue
            try:
                runner = self._runners.get(plan.name)
                if runner is None:
                    runner = self._runners[plan.name] = plan.prepare()
                if runner(call):
                    return plan.name
            except OutOfMemory as error:
                short, reason = plan, str(error)
        if short is not None:
            raise OutOfMemory(reason)
        problem = self.problem
        raise TypeError(f"no kernel contracts {problem.a_dtype} and {problem.b_dtype} into {problem.dtype}")

    def same_bits(self, one: Plan, other: Plan) -> bool:
        alike = one.rounding is not None and one.rounding == other.rounding
        return alike or one is other or self.problem.dtype.kind == "i"

    def prefer(self, names: Sequence[str], keep_bits: bool = False) -> None:
        """Put first the earliest named plan that there is."""
        allowed = {plan.name: plan for plan in self.plans if not keep_bits or self.same_bits(plan, self.plans[0])}
        if best := next((allowed[name] for name in names if name in allowed), None):
            self.plans = [best, *(plan for plan in self.plans if plan is not best)]


class Selector:
    """`tuning` is "on", "off", or the name of a variant or plan to use wherever it applies."""

    def __init__(self, device: Device, tuning: str) -> None:
        if tuning not in ("on", "off") and device.kernels.named(tuning.partition("+")[0]) is None:
            raise ValueError(f"tuning must be 'on', 'off' or the name of a kernel for {device.arch}, not {tuning!r}")
        self._device = device
        self.tuning = tuning
        self.tuner = Tuner(device)
        self._records = None
        if tuning == "on":
            self._records = Records(store.cache_root() / "tuning", device.model, device.kernels.version())
        self._choices: OrderedDict[Hashable, Choice] = OrderedDict()
        self._tabled_cells = 0
        self._lock = threading.Lock()

    def contract(self, contraction: Contraction, c: View | None) -> Computed:
        """Every extent must be at least 1, and `c` laid out as the result will be."""
        choice = self.choice(contraction)
        out = self._device.empty(choice.size, choice.problem.dtype)
        call = Call(contraction.a, contraction.b, out, contraction.alpha, contraction.beta, address(c) if c else 0)
        result = Computed(View(out, choice.modes), choice.run(call))
        choice.uses += 1
        if choice.uses == _USES_BEFORE_TUNING and self._records is not None:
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
            if choice is not None:
                self._choices.move_to_end(key)
                return choice
        choice = self._choose(Problem(fold(contraction), *traits), out_shape(contraction))
        with self._lock:
            if self._choices.setdefault(key, choice) is choice:
                self._tabled_cells += choice.tabled_cells
            while len(self._choices) > (_MAX_CHOICES if self._tabled_cells <= _MAX_TABLED_CELLS else 1):
                self._tabled_cells -= self._choices.popitem(last=False)[1].tabled_cells
        return choice

    def forget(self) -> None:
        self.tuner.wait_for_memory()
        with self._lock:
            self._choices.clear()
            self._tabled_cells = 0

    def _choose(self, problem: Problem, shape: tuple[int, ...]) -> Choice:
        offers = (module.plans for module in catalogue.family_modules() if hasattr(module, "plans"))
        plans = [plan for offer in offers for plan in offer(self._device, problem)]
        choice = Choice(problem, shape, sorted(plans, key=lambda plan: (plan.seconds, plan.name)))
        if self._records is None:
            of_variant = (plan.name for plan in choice.plans if plan.name.partition("+")[0] == self.tuning)
            choice.prefer([self.tuning] if "+" in self.tuning else list(of_variant))
        elif self._records.at_start:
            choice.prefer(self._records.at_start.get(problem_key(problem), ()))
        return choice

    def _tune(self, choice: Choice, records: Records, views: tuple[View, View, View]) -> None:
        plans = candidates(choice.plans)
        if not plans or (key := problem_key(choice.problem)) in records.at_start:
            return

        def done(names: list[str]) -> None:
            # While the process lives, a call keeps its bits. A winner that rounds otherwise waits for the next start.
            choice.prefer(names, keep_bits=True)
            records.add(key, names)

        a, b, out = map(Shadow.of, views)
        self.tuner.submit(Job(plans, (a, b, out), done))


def out_shape(contraction: Contraction) -> tuple[int, ...]:
    indices = contraction.a_indices + contraction.b_indices
    modes = dict(zip(indices, contraction.a.modes + contraction.b.modes, strict=True))
    return tuple(modes[index].extent for index in contraction.out_indices)


def _rounded_up(magnitude: int) -> int:
    """Keeps 127 and 128 apart, since integer types end there, yet lets similar data share a plan."""
    magnitude = int(magnitude)
    return magnitude if magnitude & (magnitude - 1) == 0 else (1 << magnitude.bit_length()) - 1
