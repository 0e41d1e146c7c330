"""The ways to reduce a range, and the block shape that the kernels and their launch code share."""

from __future__ import annotations

from typing import Literal

from einquery_kernels.formula import EMPTY_REDUCTIONS

RangeKind = Literal["sum", "min", "max", "product", "comoment"]

EMPTY_RANGES: dict[str, tuple[float, ...]] = {
    **{kind: (empty,) for kind, empty in EMPTY_REDUCTIONS.items()},
    "product": (1.0,),
    "comoment": (0.0,) * 4,
}
"""The summary of no cells, whose last entry is the result. A comoment's also has the count, and the two means."""

THREADS = 256
RUN = 8  # neighbouring nodes, or ranges, that one thread takes in turn
