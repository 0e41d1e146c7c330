"""Run a network whose intermediates would not fit, one slice at a time on each device, and add up the slices."""

from __future__ import annotations

import contextvars
import itertools
import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from einquery_server import memory
from einquery_server.engine.route.footprint import program_bytes
from einquery_server.engine.route.request import REQUEST
from einquery_server.frontend.einsum.network import Cut
from einquery_server.graph.rewrite import Graph
from einquery_server.graph.terms import FLOAT64, INT64, Read
from einquery_server.graph.variables import Environment, Variable
from einquery_server.passes.emit import emit
from einquery_server.passes.pipeline import optimise
from einquery_server.runtime.blocks.choose import NO_BLOCK_OPTIONS
from einquery_server.runtime.devices import Devices
from einquery_server.runtime.run import Program
from einquery_server.runtime.steps import Slot
from einquery_server.stats import Stats, summarised


class SlicedSum(Variable[np.ndarray]):
    """The slices are added on the host in their own order, so the bits do not depend on where each ran."""

    def __init__(self, one_slice: Read, cuts: Sequence[Cut], check: Callable[[], None]) -> None:
        self._program, self._cuts = Program(emit(optimise(Graph((one_slice,)), check))), cuts
        self._details = {"count": math.prod(cut.count for cut in cuts), "cut": {c.axis.name: c.count for c in cuts}}
        self.nbytes = program_bytes(self._program.steps)

    def explain(self, env: Environment) -> None:
        request = env[REQUEST]
        request.stats.step("slices", request.resources.devices.working[0].name, **self._details)
        self._program.explain(lambda slot: env[slot.source], request.resources.devices, request.stats)

    def evaluate(self, env: Environment) -> np.ndarray:
        request, (result,) = env[REQUEST], self._program.results
        devices, stats, steps = request.resources.devices, request.stats, list[dict[str, Any]]()
        # On a cluster, or with blocks of the request's choice, each slice's steps are spread instead.
        in_blocks = devices.cluster or request.block_options != NO_BLOCK_OPTIONS
        lanes = [devices] if in_blocks else [Devices([device], devices.cpu) for device in devices.working]

        def run(lane: Devices, parts: Sequence[int]) -> tuple[np.ndarray, Stats]:
            starts = {cut: part * cut.width for cut, part in zip(self._cuts, parts, strict=True)}

            def bind(slot: Slot) -> Any:
                source = slot.source
                return starts[source] + np.arange(source.width) if isinstance(source, Cut) else env[source]

            (tensor,) = self._program.run(bind, lane, own := Stats(), request.context.check, request.block_options)
            for step in own.steps if len(lanes) > 1 else ():
                step["slot"] = lanes.index(lane)
            return tensor.data, own

        memory.expect(8 * math.prod(result.shape), "the sum of the slices")
        total = np.full(math.prod(result.shape), 0, INT64 if result.dtype == INT64 else FLOAT64)
        slices = itertools.product(*(range(cut.count) for cut in self._cuts))
        with ThreadPoolExecutor(len(lanes), "einquery-slice") as threads, np.errstate(all="ignore"):
            while turn := list(zip(lanes, slices, strict=False)):
                for future in [threads.submit(contextvars.copy_context().run, partial(run, *each)) for each in turn]:
                    cells, own = future.result()
                    total += cells
                    steps = summarised([*steps, *own.steps])
                    for reason in own.declined:
                        stats.decline(reason)
        stats.step("slices", devices.working[0].name, **self._details)
        stats.steps += steps
        return total
