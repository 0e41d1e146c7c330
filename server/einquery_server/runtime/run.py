"""Run tensor programs: whole where that will do, else in blocks, and elsewhere if that fails."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from typing import Any

from einquery_kernels.backend import DeviceFailed, OutOfMemory
from einquery_kernels.layout import row_major
from einquery_server.runtime.bindings import Bind, Bindings
from einquery_server.runtime.blocks.choose import NO_BLOCK_OPTIONS, BlockOptions
from einquery_server.runtime.blocks.chunks import load_grains
from einquery_server.runtime.blocks.local import LocalSite, spreading_seconds
from einquery_server.runtime.blocks.plan import plan_blocks
from einquery_server.runtime.blocks.run import BlockedRun
from einquery_server.runtime.blocks.site import Site
from einquery_server.runtime.cluster import BYTES_PER_SECOND, LATENCY_S, BlocksLost, ClusterUnusable
from einquery_server.runtime.cost import Rates, nominal_rates
from einquery_server.runtime.device import Device, take_out_failed
from einquery_server.runtime.devices import Devices
from einquery_server.runtime.schedule import Schedule
from einquery_server.runtime.steps import Copy, Load, Operand, Slot, Step
from einquery_server.runtime.whole import NeedsBlocks, WholeRunner, fits
from einquery_server.stats import Stats
from einquery_server.tensor.handle import Tensor

logger = logging.getLogger(__name__)
# Other requests may hold much of a device, so a second try counts on less of it.
_BUDGET_DIVISORS: tuple[int, ...] = (1, 4)
_RELOADS = 3


class Program:
    """The steps behind some results. It holds no data, and any number of requests may run it at once."""

    def __init__(self, results: Sequence[Step]) -> None:
        self.results = tuple(results)
        self.schedule = Schedule([_row_major(step) for step in results])
        self.steps = self.schedule.steps
        self._whole = WholeRunner(self.schedule)

    def seconds(self, rates: Rates) -> float:
        """An estimate of a run whose loads are resident, with the download of its results."""
        return rates.seconds(self.schedule.work)

    def run(
        self,
        bind: Bind,
        devices: Devices,
        stats: Stats,
        check: Callable[[], None],
        block_options: BlockOptions = NO_BLOCK_OPTIONS,
    ) -> list[Tensor]:
        """The row-major results. What a cluster or a GPU cannot hold or finish runs again nearer home.

        `check` raises if the request has been cancelled. Raises OutOfMemory if even the host has too little.
        """
        mark, group, bound = len(stats.steps), devices.working, Bindings(bind)
        self._note_unknown_modes(block_options, stats)
        if devices.cluster and self._wants_cluster(group[0], block_options):
            try:
                return self._run_on_cluster(bound, devices, stats, check, block_options)
            except (ClusterUnusable, OutOfMemory) as error:
                logger.warning("a program runs on the server, not the cluster: %s", error)
                stats.decline(f"ran on the server, not the cluster: {error}")
        while True:
            del stats.steps[mark:]
            try:
                return self._run_on(bound, group, devices.cpu, stats, check, block_options)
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

    def explain(
        self, bind: Bind, devices: Devices, stats: Stats, block_options: BlockOptions = NO_BLOCK_OPTIONS
    ) -> None:
        """Add to the stats the steps that a run would take. It binds loads, and no arguments."""
        group, bound = devices.working, Bindings(bind)
        self._note_unknown_modes(block_options, stats)
        if devices.cluster and devices.cluster.workers and self._wants_cluster(group[0], block_options):
            try:
                return self._explain_blocks(bound, devices.cluster.site(_never_stop), block_options, stats)
            except (ClusterUnusable, OutOfMemory) as error:
                stats.decline(f"would run on the server, not the cluster: {error}")
        for own in (group, [devices.cpu]):
            home = self._home(bound, own)
            try:
                if self._runs_whole(own, home, block_options):
                    return self._explain_whole(bound, home, stats)
                return self._explain_blocks(bound, self._site(own, home, 1, _never_stop), block_options, stats)
            except OutOfMemory as error:
                stats.decline(f"{_names(own)} has too little memory ({error})")

    def _run_on(
        self,
        bound: Bindings,
        group: list[Device],
        host: Device,
        stats: Stats,
        check: Callable[[], None],
        options: BlockOptions,
    ) -> list[Tensor]:
        home, mark, divisors = self._home(bound, group), len(stats.steps), _BUDGET_DIVISORS
        if self._runs_whole(group, home, options):
            try:
                return self._whole.run(bound, home, stats, check)
            except NeedsBlocks:
                pass
            except OutOfMemory:
                divisors = tuple(2 * divisor for divisor in divisors)
        for divisor in divisors:
            del stats.steps[mark:]
            try:
                site = self._site(group, home, divisor, check)
                return BlockedRun(bound, site, host, options, stats, check).results(self.schedule)
            except OutOfMemory as error:
                reason = str(error)
        raise OutOfMemory(reason)

    def _run_on_cluster(
        self, bound: Bindings, devices: Devices, stats: Stats, check: Callable[[], None], options: BlockOptions
    ) -> list[Tensor]:
        """Dask reruns the tasks of a lost worker, but cannot remake its input blocks. Those are shipped again."""
        assert devices.cluster is not None
        mark = len(stats.steps)
        for _ in range(_RELOADS + 1):
            del stats.steps[mark:]
            try:
                site = devices.cluster.site(check)
                return BlockedRun(bound, site, devices.cpu, options, stats, check).results(self.schedule)
            except BlocksLost:
                stats.decline("ran again: a worker was lost, with its blocks")
        raise ClusterUnusable(f"workers were lost {_RELOADS + 1} times")

    def _home(self, bound: Bindings, group: list[Device]) -> Device:
        """The device that already holds the most of the inputs, or else the least busy."""
        if len(group) == 1:
            return group[0]
        tensors = [bound.tensor(load) for load in self.schedule.loads]

        def merit(device: Device) -> tuple[int, int, int]:
            held = sum(tensor.nbytes for tensor in tensors if device.resident.holds(tensor.storage))
            return held, -len(device.users), -device.resident.nbytes

        return max(group, key=merit)

    def _runs_whole(self, group: list[Device], home: Device, options: BlockOptions) -> bool:
        if options != NO_BLOCK_OPTIONS or not fits(self.schedule, home):
            return False
        return len(group) == 1 or self.schedule.longest_seconds[home.is_gpu] <= spreading_seconds(home.is_gpu)

    def _wants_cluster(self, device: Device, options: BlockOptions) -> bool:
        """Inputs are not charged for, since they stay on the workers."""
        fetching = LATENCY_S + sum(step.nbytes for step in self.results) / BYTES_PER_SECOND
        slow = nominal_rates(device.is_gpu).seconds(self.schedule.kernel_work) > 2 * fetching
        is_large = self.schedule.peak_bytes > device.budget or self.schedule.must_stream
        return slow or is_large or options != NO_BLOCK_OPTIONS

    def _site(self, group: list[Device], home: Device, divisor: int, check: Callable[[], None]) -> LocalSite:
        budget = min(device.budget for device in group) // divisor
        return LocalSite(group, home, budget, len(group) == 1 and self.schedule.peak_bytes <= budget, check)

    def _note_unknown_modes(self, options: BlockOptions, stats: Stats) -> None:
        if options == NO_BLOCK_OPTIONS:
            return
        known = {name for step in self.steps for operand in step.operands for name in operand.names}
        if unknown := options.names - known:
            stats.decline(f"no mode is named {', '.join(sorted(unknown))}; blocks can cut {', '.join(sorted(known))}")

    def _explain_whole(self, bound: Bindings, device: Device, stats: Stats) -> None:
        for step, description in self.schedule.descriptions.items():
            if isinstance(step, Slot):
                cached = isinstance(step, Load) and device.resident.holds(bound.tensor(step).storage)
                stats.step(device=device.name, **description, cached=cached)
            else:
                stats.step(device=device.name, **description, kernel=_kernel_family(step, device.name))

    def _explain_blocks(self, bound: Bindings, site: Site, options: BlockOptions, stats: Stats) -> None:
        plan = plan_blocks(self.schedule, site.target, options, load_grains(self.schedule, bound))
        for step, description in self.schedule.descriptions.items():
            if isinstance(step, Slot):
                cached = isinstance(step, Load) and site.holds(bound.tensor(step))
                stats.step(device=site.where(site.home)["device"], **description, cached=cached)
            for stage in plan.get(step, ()):
                for place, count in stage.launches_by_place(site.target.places).items():
                    where = site.where(place if stage.is_cut else site.home)
                    blocks: dict[str, Any] = {"blocks": count} if stage.is_cut else {}
                    kernel = _kernel_family(stage.space.step, where["device"])
                    stats.step(**where, **stage.details(), **blocks, kernel=kernel)


def _row_major(step: Step) -> Step:
    """A selection lasts no longer than its statement, so it cannot be a result itself."""
    is_ready = step.modes == row_major(step.shape) and not (isinstance(step, Load) and step.most_bytes is not None)
    return step if is_ready else Copy(step.shape, step.dtype, (Operand.whole(step),))


def _names(devices: Sequence[Device]) -> str:
    return ", ".join(dict.fromkeys(device.name for device in devices))


def _never_stop() -> None:
    """An explanation runs nothing that could be cancelled."""


def _kernel_family(step: Step, device: str) -> str:
    """Which variant runs is settled at launch; this names the family that it will come from."""
    return f"{'numpy' if device == 'cpu' else 'cute'} {type(step).__name__.lower()} {step.dtype.name}"
