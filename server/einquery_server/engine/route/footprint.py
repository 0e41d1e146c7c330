"""The host memory that a kept program holds."""

from __future__ import annotations

from collections.abc import Sequence

from einquery_kernels.layout import Tabled
from einquery_server.graph.inputs import Cells
from einquery_server.passes.read_entries import is_reordered
from einquery_server.runtime.steps import KernelStep, Load, Step

STEP_BYTES = 2048


def program_bytes(steps: Sequence[Step]) -> int:
    """Its steps, their tables of offsets and their constants."""
    tables = sum(m.table.nbytes for s in steps for o in s.operands for m in o.modes if isinstance(m, Tabled))
    tables += sum(step.structure_bytes for step in steps if isinstance(step, KernelStep))
    loads = [step for step in steps if isinstance(step, Load) and isinstance(step.source, Cells)]
    constants = sum(load.source.nbytes for load in loads if not load.name or is_reordered(load.source))
    return STEP_BYTES * len(steps) + tables + constants
