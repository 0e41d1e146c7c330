"""Blocking, as a pass over a program: each step that computes becomes a stage, or two where a sum is merged."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from einquery_kernels.layout import Strided, row_major
from einquery_server.runtime.blocks.choose import USABLE_SHARE, BlockOptions, Target, choose
from einquery_server.runtime.blocks.chunks import NO_GRAINS, Grains, index_grains
from einquery_server.runtime.blocks.stage import Stage
from einquery_server.runtime.schedule import Schedule
from einquery_server.runtime.space import Space
from einquery_server.runtime.steps import Fallback, KernelStep, Operand, Step
from einquery_server.runtime.steps.merge import Merge

_KEPT_SHARE = 1 / 3  # of a device's budget, for the results that wait there for later steps
_BLOCKS_AHEAD = 3


def plan_blocks(
    schedule: Schedule, target: Target, options: BlockOptions, grains: Grains = NO_GRAINS
) -> dict[Step, list[Stage]]:
    """Raises OutOfMemory if some step cannot be cut small enough."""
    key = target, options, *grains.values()
    with schedule.lock:
        plan = schedule.block_plans.get(key)
    if plan is None:
        plan = _plan(schedule, target, options, grains)
        with schedule.lock:
            schedule.block_plans[key] = plan
    return plan


def _plan(schedule: Schedule, target: Target, options: BlockOptions, grains: Grains) -> dict[Step, list[Stage]]:
    results, descriptions = schedule.results, schedule.descriptions
    held: dict[Step, Stage] = {}  # by the step whose result they keep
    plan: dict[Step, list[Stage]] = {}

    def stage_of(step: KernelStep, description: dict[str, Any], final: bool) -> Stage:
        space, waiting = Space(step), sum(map(_bytes_at_each, held.values()))
        read = {operand.step for operand in step.operands}
        room = int(target.budget * USABLE_SHARE) - sum(_bytes_at_each(held[each]) for each in held.keys() - read)
        blocking = choose(space, target, options, room, _cuts_so_far(space, held), final, index_grains(space, grains))
        stage = Stage(space, blocking, int(target.budget * USABLE_SHARE) - waiting, description)
        leaves = final and stage.partials == 1 and stage.is_cut
        stage.kept = not leaves and waiting + _bytes_at_each(stage) <= target.budget * _KEPT_SHARE
        if stage.kept and blocking.streamed:
            stage.room -= _bytes_at_each(stage)
        if not read.isdisjoint(grains):  # blocks of chunks are not used twice, so few need to be ahead
            stage.room -= max(0, stage.input_room - _BLOCKS_AHEAD * sum(space.operand_bytes(blocking.sizes)))
        return stage

    for step in schedule.steps:
        if isinstance(step, Fallback):
            if step.operands[0].step in held:
                held[step] = held.pop(step.operands[0].step)
        elif isinstance(step, KernelStep):
            stages = plan[step] = [stage_of(step, descriptions[step], step in results)]
            if (first := stages[0]).partials > 1:
                held |= {first.result: first} if first.kept else {}
                kept = {key: descriptions[step][key] for key in ("tensor", "shape", "dtype")}
                description = {"op": "merge", **kept, "partials": first.partials}
                stages.append(stage_of(_merge(first), description, step in results))
                held.pop(first.result, None)
            if stages[-1].kept:
                held[step] = stages[-1]
        for each in schedule.last_reads[step]:
            held.pop(each, None)
    return plan


def _bytes_at_each(stage: Stage) -> int:
    return stage.result.nbytes // math.prod(stage.blocking.devices[: len(stage.space.out)])


def _cuts_so_far(space: Space, held: Mapping[Step, Stage]) -> dict[int, tuple[int, int]]:
    """A step is cut as its operands already are, so that their blocks can stay where they lie."""
    cuts: dict[int, tuple[int, int]] = {}
    for operand, own in zip(space.step.operands, space.operands, strict=True):
        if (stage := held.get(operand.step)) is None:
            continue
        axes = {mode: axis for axis, mode in enumerate(row_major(stage.shape[1:])) if stage.counts[axis] > 1}
        for mode, number in zip(operand.modes, own, strict=True):
            if isinstance(mode, Strided) and (axis := axes.get(mode)) is not None:
                cuts.setdefault(number, (stage.blocking.sizes[axis], stage.blocking.devices[axis]))
    return cuts


def _merge(stage: Stage) -> KernelStep:
    step, shape = stage.space.step, stage.shape[1:]
    names = tuple(stage.space.indices[number].name for number in stage.space.out)
    partials = tuple(
        Operand(stage.result, row_major(shape), n * math.prod(shape), names) for n in range(stage.partials)
    )
    return step.merger(partials) or Merge(shape, step.dtype, partials, step.merged_by)
