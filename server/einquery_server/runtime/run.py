"""Run tensor programs: whole where that will do, else in blocks, and elsewhere if that fails."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from einquery_kernels.backend import DeviceFailed, OutOfMemory
from einquery_server.runtime.arrivals import NONE_LAG, Arrivals
from einquery_server.runtime.blocks.choose import NO_WISHES, SLICE_SECONDS, Target, Wishes
from einquery_server.runtime.blocks.local import LocalSite, spreading_seconds
from einquery_server.runtime.blocks.plan import plan_blocks
from einquery_server.runtime.blocks.run import BlockedRun
from einquery_server.runtime.blocks.site import Site
from einquery_server.runtime.blocks.space import Space
from einquery_server.runtime.blocks.stage import Stage
from einquery_server.runtime.cluster import BYTES_PER_SECOND, LATENCY_S, BlocksLost, ClusterUnusable
from einquery_server.runtime.devices import Device, Devices, take_out_failed
from einquery_server.runtime.explain import describe
from einquery_server.runtime.steps import Either, Load, Step, in_order
from einquery_server.runtime.whole import NeedsBlocks, run_whole
from einquery_server.stats import Stats

logger = logging.getLogger(__name__)
_PLANS_KEPT = 8
# Other requests may hold much of a device, so a second try counts on less of it.
_BUDGET_DIVISORS: tuple[int, ...] = (1, 4)
_RELOADS = 3


class Needs(NamedTuple):
    peak_bytes: int  # when it runs whole
    longest_s: tuple[float, float]  # its slowest step, on a CPU and on a GPU
    total_s: tuple[float, float]


class Program:
    """The steps behind some results. It holds no state of any run, so requests can share it."""

    def __init__(self, results: Sequence[Step]) -> None:
        self.results = tuple(results)
        self.steps = in_order(results)
        self.uses = Counter([*results, *(operand.step for step in self.steps for operand in step.operands)])
        self._plans: dict[tuple[Target, Wishes], dict[Step, list[Stage]]] = {}
        self._careful: dict[Step, Program] = {}

    @cached_property
    def descriptions(self) -> dict[Step, dict[str, Any]]:
        names: dict[Step, str] = {}
        return {step: describe(step, names) for step in self.steps}

    @cached_property
    def needs(self) -> Needs:
        uses, live, peak = self.uses.copy(), 0, 0
        on_cpu, on_gpu = [0.0], [0.0]
        for step in self.steps:
            live += _stored_bytes(step)
            peak = max(peak, live)
            if not isinstance(step, Load | Either):
                space = Space(step)
                on_cpu.append(space.seconds(space.extents, False))
                on_gpu.append(space.seconds(space.extents, True))
            for operand in step.operands:
                uses[operand.step] -= 1
                live -= 0 if uses[operand.step] else _stored_bytes(operand.step)
        return Needs(peak, (max(on_cpu), max(on_gpu)), (sum(on_cpu), sum(on_gpu)))

    def suits(self, device: Device) -> bool:
        """Whether the device can hold every step whole, and finish each soon enough for a cancellation to be seen."""
        needs = self.needs
        return needs.peak_bytes <= device.budget and (device.is_gpu or needs.longest_s[0] <= SLICE_SECONDS)

    def careful(self, step: Either) -> Program:
        if step not in self._careful:
            self._careful[step] = Program([step.careful])
        return self._careful[step]

    def in_blocks(self, target: Target, wishes: Wishes) -> dict[Step, list[Stage]]:
        if (plan := self._plans.get((target, wishes))) is None:
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            plan = plan_blocks(self.steps, self.results, self.descriptions, target, wishes)
            self._plans[target, wishes] = plan
        return plan

    def run(
        self,
        devices: Devices,
        stats: Stats,
        check: Callable[[], None],
        wishes: Wishes = NO_WISHES,
        arrivals: Arrivals = NONE_LAG,
    ) -> list[np.ndarray]:
        """The results, in host memory. What a cluster or a GPU cannot hold or finish runs again nearer home.

        Raises OutOfMemory if even the host has too little.
        """
        mark, group = len(stats.steps), devices.working
        if wishes.names:
            self._note_unknown_modes(wishes, stats)
        if devices.cluster and self._wants_cluster(group[0], wishes):
            try:
                return self._run_on_cluster(devices, stats, check, wishes)
            except (ClusterUnusable, OutOfMemory) as error:
                logger.warning("a program runs on the server, not the cluster: %s", error)
                stats.decline(f"ran on the server, not the cluster: {error}")
        while True:
            del stats.steps[mark:]
            try:
                return self._run_on(group, devices.cpu, stats, check, wishes, arrivals)
            except OutOfMemory as error:
                if group == [devices.cpu]:
                    raise
                stats.decline(f"ran on the CPU: {_names(group)} has too little memory ({error})")
                group = [devices.cpu]
            except DeviceFailed as error:
                if group == [devices.cpu]:
                    raise
                failed, group = take_out_failed(group, error), devices.working
                stats.decline(
                    f"ran on {'the CPU' if group == [devices.cpu] else _names(group)}: {_names(failed)} has failed"
                )

    def explain(self, devices: Devices, stats: Stats, wishes: Wishes = NO_WISHES) -> None:
        group = devices.working
        self._note_unknown_modes(wishes, stats)
        if devices.cluster and devices.cluster.workers and self._wants_cluster(group[0], wishes):
            try:
                return self._explain_blocks(devices.cluster.site(_never_stop), wishes, stats)
            except (ClusterUnusable, OutOfMemory) as error:
                stats.decline(f"would run on the server, not the cluster: {error}")
        for own in (group, [devices.cpu]):
            home = self._home(own)
            try:
                if self._runs_whole(own, home, wishes):
                    return self._explain_whole(home, stats)
                return self._explain_blocks(self._site(own, home, 1, _never_stop), wishes, stats)
            except OutOfMemory as error:
                stats.decline(f"{_names(own)} has too little memory ({error})")

    def _run_on(
        self,
        group: list[Device],
        host: Device,
        stats: Stats,
        check: Callable[[], None],
        wishes: Wishes,
        arrivals: Arrivals,
    ) -> list[np.ndarray]:
        home, mark, divisors = self._home(group), len(stats.steps), _BUDGET_DIVISORS
        if self._runs_whole(group, home, wishes):
            try:
                return run_whole(self, home, stats, check, arrivals)
            except NeedsBlocks:
                pass
            except OutOfMemory:
                divisors = tuple(2 * divisor for divisor in divisors)
        for divisor in divisors:
            del stats.steps[mark:]
            try:
                return BlockedRun(self._site(group, home, divisor, check), host, wishes, stats, check).results(self)
            except OutOfMemory as error:
                reason = str(error)
        raise OutOfMemory(reason)

    def _run_on_cluster(
        self, devices: Devices, stats: Stats, check: Callable[[], None], wishes: Wishes
    ) -> list[np.ndarray]:
        """Dask reruns the tasks of a lost worker, but cannot remake its input blocks. Those are shipped again."""
        assert devices.cluster is not None
        mark = len(stats.steps)
        for _ in range(_RELOADS + 1):
            del stats.steps[mark:]
            try:
                return BlockedRun(devices.cluster.site(check), devices.cpu, wishes, stats, check).results(self)
            except BlocksLost:
                stats.decline("ran again: a worker was lost, with its blocks")
        raise ClusterUnusable(f"workers were lost {_RELOADS + 1} times")

    def _home(self, group: list[Device]) -> Device:
        """The device that already holds the most of the inputs, or else the least busy."""
        if len(group) == 1:
            return group[0]
        loads = [step for step in self.steps if isinstance(step, Load)]

        def merit(device: Device) -> tuple[int, int, int]:
            held = sum(load.nbytes for load in loads if device.resident.holds(load.tensor))
            return held, -len(device.users), -device.resident.nbytes

        return max(group, key=merit)

    def _runs_whole(self, group: list[Device], home: Device, wishes: Wishes) -> bool:
        if wishes != NO_WISHES or not self.suits(home):
            return False
        return len(group) == 1 or self.needs.longest_s[home.is_gpu] <= spreading_seconds(home.is_gpu)

    def _wants_cluster(self, device: Device, wishes: Wishes) -> bool:
        """Inputs are not charged for, since they stay on the workers."""
        fetching = LATENCY_S + sum(step.nbytes for step in self.results) / BYTES_PER_SECOND
        slow = self.needs.total_s[device.is_gpu] > 2 * fetching
        return slow or wishes != NO_WISHES or self.needs.peak_bytes > device.budget

    def _site(self, group: list[Device], home: Device, divisor: int, check: Callable[[], None]) -> LocalSite:
        budget = min(device.budget for device in group) // divisor
        return LocalSite(group, home, budget, len(group) == 1 and self.needs.peak_bytes <= budget, check)

    def _note_unknown_modes(self, wishes: Wishes, stats: Stats) -> None:
        known = {name for step in self.steps for operand in step.operands for name in operand.names}
        if unknown := wishes.names - known:
            stats.decline(f"no mode is named {', '.join(sorted(unknown))}; blocks can cut {', '.join(sorted(known))}")

    def _explain_whole(self, device: Device, stats: Stats) -> None:
        for step in self.steps:
            if isinstance(step, Load):
                if step.tensor.name:
                    stats.step(device=device.name, **self.descriptions[step], cached=device.resident.holds(step.tensor))
            elif not isinstance(step, Either):
                stats.step(device=device.name, **self.descriptions[step], kernel=_kernel_family(step, device.name))

    def _explain_blocks(self, site: Site, wishes: Wishes, stats: Stats) -> None:
        plan = self.in_blocks(site.target, wishes)
        for step in self.steps:
            if isinstance(step, Load) and step.tensor.name:
                device = site.where(site.home)["device"]
                stats.step(device=device, **self.descriptions[step], cached=site.holds(step.tensor))
            for stage in plan.get(step, ()):
                for place, count in stage.launches_by_place(site.target.places).items():
                    where = site.where(place if stage.is_cut else site.home)
                    blocks: dict[str, Any] = {"blocks": count} if stage.is_cut else {}
                    kernel = _kernel_family(stage.space.step, where["device"])
                    stats.step(**where, **stage.details(), **blocks, kernel=kernel)


def _stored_bytes(step: Step) -> int:
    return step.tensor.data.nbytes if isinstance(step, Load) else step.nbytes


def _names(devices: Sequence[Device]) -> str:
    return ", ".join(dict.fromkeys(device.name for device in devices))


def _never_stop() -> None:
    """An explanation runs nothing that could be cancelled."""


def _kernel_family(step: Step, device: str) -> str:
    """Which variant runs is settled at launch; this names the family that it will come from."""
    return f"{'numpy' if device == 'cpu' else 'cute'} {type(step).__name__.lower()} {step.dtype.name}"
