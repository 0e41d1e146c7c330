"""Choose a plan for each contraction, and remember the choice by layout."""

from __future__ import annotations

import math
import threading
from collections import OrderedDict
from collections.abc import Hashable

from einquery_kernels.backend import Computed, Contraction
from einquery_kernels.cuda import catalogue
from einquery_kernels.cuda.device import Device, address
from einquery_kernels.cuda.fold import fold
from einquery_kernels.cuda.plans import Call, Plan, Problem, Runner
from einquery_kernels.layout import View, row_major

_MAX_CHOICES = 512


class Choice:
    """A problem's plans, best first, with the runners of those that have been prepared."""

    def __init__(self, problem: Problem, shape: tuple[int, ...], plans: list[Plan]) -> None:
        self.problem = problem
        self.modes = row_major(shape)
        self.size = math.prod(shape)
        self.plans = plans
        self._runners: dict[str, Runner] = {}

    def run(self, call: Call) -> str:
        for plan in self.plans:
            runner = self._runners.get(plan.name)
            if runner is None:
                runner = self._runners[plan.name] = plan.prepare()
            if runner(call):
                return plan.name
        problem = self.problem
        raise TypeError(f"no kernel contracts {problem.a_dtype} and {problem.b_dtype} into {problem.dtype}")


class Selector:
    def __init__(self, device: Device, tuning: str) -> None:
        self._device = device
        self.tuning = tuning
        self._choices: OrderedDict[Hashable, Choice] = OrderedDict()
        self._lock = threading.Lock()

    def contract(self, contraction: Contraction, c: View | None) -> Computed:
        """Every extent must be at least 1, and `c` laid out as the result will be."""
        choice = self.choice(contraction)
        out = self._device.empty(choice.size, choice.problem.dtype)
        call = Call(contraction.a, contraction.b, out, contraction.alpha, contraction.beta, address(c) if c else 0)
        return Computed(View(out, choice.modes), choice.run(call))

    def choice(self, contraction: Contraction) -> Choice:
        a, b, magnitudes = contraction.a, contraction.b, contraction.magnitudes
        traits = (
            a.dtype,
            b.dtype,
            contraction.dtype,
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
        problem = Problem(fold(contraction), *traits)
        choice = Choice(problem, out_shape(contraction), self._ranked(problem))
        with self._lock:
            self._choices[key] = choice
            if len(self._choices) > _MAX_CHOICES:
                self._choices.popitem(last=False)
        return choice

    def forget(self) -> None:
        with self._lock:
            self._choices.clear()

    def _ranked(self, problem: Problem) -> list[Plan]:
        offers = (module.plans for module in catalogue.family_modules() if hasattr(module, "plans"))
        plans = [plan for offer in offers for plan in offer(self._device, problem)]
        return sorted(plans, key=lambda plan: (not self._is_pinned(plan), plan.seconds, plan.name))

    def _is_pinned(self, plan: Plan) -> bool:
        return self.tuning in (plan.name, plan.name.partition("+")[0])


def out_shape(contraction: Contraction) -> tuple[int, ...]:
    indices = contraction.a_indices + contraction.b_indices
    modes = dict(zip(indices, contraction.a.modes + contraction.b.modes, strict=True))
    return tuple(modes[index].extent for index in contraction.out_indices)


def _rounded_up(magnitude: int) -> int:
    """Keeps 127 and 128 apart, since integer types end there, yet lets similar data share a plan."""
    magnitude = int(magnitude)
    return magnitude if magnitude & (magnitude - 1) == 0 else (1 << magnitude.bit_length()) - 1
