"""Layouts and formulas in words, for stats and explanations."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import tensor_layouts

from einquery_kernels.formula import Formula, Op
from einquery_kernels.layout import Mode, Strided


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


def formula_text(formula: Formula) -> str:
    """The operations by name, in the order that they run."""
    return " ".join(i.op.name.lower() for i in formula if i.op not in (Op.INPUT, Op.CONSTANT)) or "cells"
