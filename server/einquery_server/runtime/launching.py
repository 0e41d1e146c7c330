"""Launch a schedule's steps on one device, in order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

from einquery_kernels.layout import Buffer, View
from einquery_server.runtime.schedule import Schedule
from einquery_server.runtime.steps import Fallback, KernelStep, Operand, Step

Buffers = dict[Step, Buffer]


def view_of(operand: Operand, buffers: Mapping[Step, Buffer]) -> View:
    return View(buffers[operand.step], operand.modes, operand.offset)


def walk(schedule: Schedule, buffers: Buffers, launch: Callable[[KernelStep, list[View]], Buffer]) -> Iterator[Step]:
    """Launch each kernel step, and drop each buffer after its last reader.

    The caller must add the buffer of each step that this yields: a slot, or a Fallback whose flag has to be read.
    """
    last_reads = schedule.last_reads
    for step in schedule.steps:
        if isinstance(step, KernelStep):
            buffers[step] = launch(step, [view_of(operand, buffers) for operand in step.operands])
        elif isinstance(step, Fallback) and step in schedule.branches:
            buffers[step] = buffers[schedule.branches[step]]
        else:
            yield step
        for each in last_reads[step]:
            del buffers[each]
