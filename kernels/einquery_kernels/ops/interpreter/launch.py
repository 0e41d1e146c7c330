"""Launching the interpreter, which `copy`, `map` and `reduce` fall back on for any formula and layout."""

from __future__ import annotations

import math
from collections.abc import Sequence

from einquery_kernels.cuda.catalogue import Variant
from einquery_kernels.cuda.device import CudaDevice, address
from einquery_kernels.cuda.memory import DeviceBuffer
from einquery_kernels.cuda.words import on_device
from einquery_kernels.formula import Formula, Op
from einquery_kernels.layout import View
from einquery_kernels.ops.interpreter.linker import Bytecode, Card, Source
from einquery_kernels.ops.interpreter.opcodes import CELLS, LEAN_POINTERS, POINTERS, Tier

_SOURCE = "interpreter.cute.interpret"
_SIGNATURE = "i32 i32 i32 i32 i32 i64 i64 i32 i64 i64 i64 i32 i32"
LEAN = Variant("interpret_lean", _SOURCE, _SIGNATURE + " i64" * LEAN_POINTERS, {"tier": "LEAN"})
FULL = Variant("interpret", _SOURCE, _SIGNATURE + " i64" * POINTERS, {"tier": "FULL"})
RARE = Variant("interpret_rare", _SOURCE, FULL.signature, {"tier": "RARE"})
WIDE = Variant("interpret_wide", _SOURCE, LEAN.signature, {"tier": "LEAN", "wide": True}, ("sm_90a",))
VARIANTS = (LEAN, FULL, RARE, WIDE)


def run(device: CudaDevice, program: Bytecode, inputs: Sequence[View], out: DeviceBuffer) -> str:
    """Gives the name of the variant that ran."""
    variant = (LEAN if program.cells == CELLS else WIDE, FULL, RARE)[program.tier]
    count = LEAN_POINTERS if program.tier == Tier.LEAN else POINTERS
    words = on_device(device, program)
    pointers = [address(view) for view in inputs[:count]] + [0] * (count - len(inputs))
    device.launch(variant, program.cluster, *program.shape, words.pointer, out.pointer, *program.counts, *pointers)
    return variant.name


def card_of(device: CudaDevice) -> Card:
    return Card(device.sm_count, device.shared_limit, device.arch in (WIDE.architectures or ()))


def sources_of(inputs: Sequence[View]) -> tuple[Source, ...]:
    return tuple([Source(view.modes, view.buffer.dtype) for view in inputs])


def signs_of(formula: Formula) -> tuple[float, ...]:
    """Belongs in a cache key beside the formula, because 0.0 and -0.0 compare equal."""
    return tuple([math.copysign(1, immediate) for op, _, immediate in formula if op == Op.CONSTANT])
