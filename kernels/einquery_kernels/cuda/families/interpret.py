"""Launching the interpreter, which `copy`, `map` and `reduce` fall back on for any formula and layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import Device, address
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.cuda.opcodes import POINTERS
from einquery_kernels.cuda.programs import Card, Program, Source
from einquery_kernels.cuda.words import on_device
from einquery_kernels.formula import Formula, Op
from einquery_kernels.layout import View

INTERPRET = Variant("interpret", "interpret", "i32 i32 i32 i32 i64 i64 i32 i64 i64 i64 i32 i32" + " i64" * POINTERS)
VARIANTS = (INTERPRET,)


def run(device: Device, program: Program, inputs: Sequence[View], out: DeviceBuffer) -> None:
    words = on_device(device, program)
    pointers = [address(view) for view in inputs] + [0] * (POINTERS - len(inputs))
    device.launch(INTERPRET, *program.shape, words.pointer, out.pointer, *program.counts, *pointers)


def card_of(device: Device) -> Card:
    return Card(device.sm_count, device.shared_limit)


def sources_of(inputs: Sequence[View]) -> tuple[Source, ...]:
    return tuple([Source(view.modes, view.buffer.dtype) for view in inputs])


def signs_of(formula: Formula) -> tuple[float, ...]:
    """Belongs in a cache key beside the formula, because 0.0 and -0.0 compare equal."""
    return tuple([math.copysign(1, immediate) for op, _, immediate in formula if op == Op.CONSTANT])
