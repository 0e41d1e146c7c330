"""Run a program's stages on a site, and pass their results from one to the next."""

from __future__ import annotations

import math
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from einquery_kernels.backend import OutOfMemory
from einquery_kernels.layout import Buffer, row_major
from einquery_server import memory
from einquery_server.runtime.bindings import Bindings
from einquery_server.runtime.blocks.choose import BlockOptions
from einquery_server.runtime.blocks.chunks import enclosing, load_grains
from einquery_server.runtime.blocks.layouts import Cells, locate
from einquery_server.runtime.blocks.plan import plan_blocks
from einquery_server.runtime.blocks.site import Done, Site
from einquery_server.runtime.blocks.stage import Position, Read, Stage, Task
from einquery_server.runtime.device import Device
from einquery_server.runtime.schedule import Schedule
from einquery_server.runtime.steps import Fallback, Slot, Step
from einquery_server.stats import Stats, milliseconds_since
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.selection import Selection


@dataclass(eq=False)
class _Value:
    """A step's result: in the blocks that its stage left on the site, or in one piece on the host."""

    host: Tensor | None = None
    stage: Stage | None = None
    blocks: dict[Position, tuple[tuple[slice, ...], Any]] | None = None
    reserved: Buffer | None = None  # counts `host` against the host's budget


class BlockedRun:
    def __init__(
        self, bound: Bindings, site: Site, host: Device, options: BlockOptions, stats: Stats, check: Callable[[], None]
    ) -> None:
        self._bound, self._site, self._host, self._options = bound, site, host, options
        self._stats, self._check = stats, check
        self._loads: list[tuple[Tensor, dict[str, Any]]] = []

    def results(self, schedule: Schedule) -> list[Tensor]:
        values = self._compute(schedule)
        started = time.perf_counter()
        tensors = [self._on_host(values[step]).viewed(row_major(step.shape)) for step in schedule.results]
        for tensor, record in self._loads:
            shipped = self._site.shipped.pop(tensor, 0)
            record |= {"cached": not shipped, "bytes": shipped}
        device, nbytes = self._site.where(self._site.home)["device"], sum(tensor.nbytes for tensor in tensors)
        self._stats.step("emit", device, bytes=nbytes, elapsed_ms=milliseconds_since(started))
        return tensors

    def _compute(self, schedule: Schedule) -> dict[Step, _Value]:
        plan = plan_blocks(schedule, self._site.target, self._options, load_grains(schedule, self._bound))
        values: dict[Step, _Value] = {}
        for step in schedule.steps:
            self._check()
            if isinstance(step, Slot):
                values[step] = _Value(tensor := self._bound.tensor(step))
                if description := schedule.descriptions.get(step):
                    device = self._site.where(self._site.home)["device"]
                    self._loads.append((tensor, self._stats.step(device=device, **description)))
            elif isinstance(step, Fallback):
                fast, flag = step.operands
                if self._on_host(values[flag.step]).data[flag.offset] > 0:
                    values[step] = self._compute(schedule.of_fallback(step))[step.fallback]
                else:
                    values[step] = values[fast.step]
            else:
                first, *merge = plan[step]
                values[step] = self._run(first, values)
                for stage in merge:
                    values[step] = self._run(stage, {first.result: values[step]})
            for each in schedule.last_reads[step]:
                del values[each]
        return values

    def _run(self, stage: Stage, values: dict[Step, _Value]) -> _Value:
        started = time.perf_counter()
        tasks = stage.tasks(lambda step, cells: self._read(values[step], cells))
        if not stage.is_cut:
            tasks = [task._replace(place=self._site.home) for task in tasks]
        value = _Value(stage=stage)
        with memory.reserve(self._site.host_bytes(stage) + stage.result.nbytes * (not stage.kept), "a step in blocks"):
            done = self._site.run(stage, tasks, None if stage.kept else self._allocate(value))
        if stage.kept:
            value.blocks = {task.position: (task.slices, d.block) for task, d in zip(tasks, done, strict=True)}
        self._report(stage, tasks, done, milliseconds_since(started))
        return value

    def _read(self, value: _Value, cells: Cells) -> Read:
        if value.blocks and (stage := value.stage) and (found := locate(cells, stage.shape, stage.sizes)):
            slices, block = value.blocks[found[0]]
            size = math.prod(len(range(extent)[part]) for extent, part in zip(stage.shape, slices, strict=True))
            return Read(block, size, stage.result.dtype, found[1])
        tensor = self._on_host(value)
        if isinstance(tensor.storage, Selection):
            box, cells = enclosing(cells, tensor.shape)
            return Read(part := tensor.storage.part(box), part.size, part.dtype, cells)
        return Read(tensor, tensor.size, tensor.dtype, cells)

    def _on_host(self, value: _Value) -> Tensor:
        if value.host is None:
            assert value.blocks and value.stage
            is_copied = len(value.blocks) > 1 or self._site.target.on_gpu
            with memory.reserve(value.stage.result.nbytes * is_copied, "fetching a result"):
                self._fetch(value)
        assert value.host is not None
        return value.host

    def _fetch(self, value: _Value) -> None:
        assert value.blocks
        if len(value.blocks) == 1:
            ((_, block),) = value.blocks.values()
            value.host = Tensor(self._site.fetch(block, None), ())
        else:
            array = self._allocate(value)
            for slices, block in value.blocks.values():
                self._check()
                self._site.fetch(block, array[slices])
            value.blocks = None

    def _allocate(self, value: _Value) -> np.ndarray:
        assert value.stage is not None
        try:
            array = np.empty(value.stage.shape, value.stage.result.dtype)
        except MemoryError as error:
            raise OutOfMemory(f"the host refused {value.stage.result.nbytes:,} bytes") from error
        value.host = Tensor(array.reshape(-1), ())
        value.reserved = self._host.buffer(value.host.storage)
        return array

    def _report(self, stage: Stage, tasks: Sequence[Task], done: Sequence[Done], elapsed_ms: float) -> None:
        """One step for each device that took part. They ran side by side, so each has the time of the whole."""
        launches: Counter[tuple[tuple[str, Any], ...]] = Counter()
        kernels = {each.where: each.kernel for each in reversed(done)}
        for task, each in zip(tasks, done, strict=True):
            launches[each.where] += len(task.launches)
        for where, count in sorted(launches.items()):
            blocks: dict[str, Any] = {"blocks": count} if stage.is_cut else {}
            self._stats.step(**dict(where), **stage.details(), **blocks, kernel=kernels[where], elapsed_ms=elapsed_ms)
