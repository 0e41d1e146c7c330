"""Steps in words, for stats and explanations."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import tensor_layouts

from einquery_kernels.formula import Formula, Op
from einquery_kernels.layout import Mode, Strided
from einquery_server.runtime.steps import Contract, Copy, Gather, Load, Map, Operand, Reduce, Step, TopK


def layout_text(modes: Sequence[Mode]) -> str:
    """A layout as CuTe writes it. An axis that is read through a table of offsets has the stride `table`.

    >>> layout_text([Strided((64, 4), (32, 16384)), Strided((4, 8), (1, 4))])
    '((64,4),32):((32,16384),1)'
    """
    texts = [_coalesced(mode) if isinstance(mode, Strided) else (str(mode.extent), "table") for mode in modes]
    return f"({','.join(shape for shape, _ in texts)}):({','.join(stride for _, stride in texts)})".replace(" ", "")


@functools.lru_cache(4096)
def _coalesced(mode: Strided) -> tuple[str, str]:
    layout = tensor_layouts.coalesce(tensor_layouts.Layout(mode.shape or 1, mode.stride or 0))
    return str(layout.shape), str(layout.stride)


def describe(step: Step, names: dict[Step, str]) -> dict[str, Any]:
    """What a step does, less where and how fast. `names` gains a name for its result."""
    if isinstance(step, Load):
        names[step] = step.tensor.name or "labels"
        return {"op": "load", "tensor": names[step], "dtype": step.dtype.name, "layouts": [layout_text(step.modes)]}
    names[step] = f"t{len(names)}"
    inputs = [_operand_text(operand, names) for operand in step.operands]
    details: dict[str, Any] = {
        "tensor": names[step],
        "inputs": inputs,
        "shape": list(step.shape),
        "dtype": step.dtype.name,
        "layouts": [layout_text(operand.modes) for operand in step.operands],
    }
    if isinstance(step, Contract):
        return {"op": "contract", **details, "fold": _fold(step)}
    if isinstance(step, Reduce):
        over = list(step.operands[0].names[len(step.shape) :])
        return {"op": "reduce", **details, "formula": f"{step.reduction} {_formula_text(step.formula)}", "over": over}
    if isinstance(step, Map):
        return {"op": "map", **details, "formula": _formula_text(step.formula)}
    ops = {Copy: "view", Gather: "view", TopK: "top_k"}
    return {"op": ops.get(type(step), type(step).__name__.lower()), **details}


def _operand_text(operand: Operand, names: dict[Step, str]) -> str:
    return f"{names.get(operand.step, '')}[{', '.join(operand.names)}]"


def _fold(step: Contract) -> dict[str, str]:
    a, b, out = set(step.a_indices), set(step.b_indices), set(step.out_indices)
    axes = {
        index: f"{name}={extent}"
        for operand, indices in zip(step.operands, (step.a_indices, step.b_indices), strict=False)
        for index, name, extent in zip(indices, operand.names, operand.shape, strict=True)
    }
    groups = {"M": a - b, "N": b - a, "K": (a & b) - out, "batch": a & b & out}
    return {group: ", ".join(axes[index] for index in sorted(indices)) for group, indices in groups.items()}


def _formula_text(formula: Formula) -> str:
    """The operations by name, in the order that they run."""
    return " ".join(i.op.name.lower() for i in formula if i.op not in (Op.INPUT, Op.CONSTANT)) or "cells"
