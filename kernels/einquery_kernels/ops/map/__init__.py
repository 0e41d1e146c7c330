"""A formula on every cell."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.formula import Formula
from einquery_kernels.layout import View
from einquery_kernels.ops.map import launch, reference

MAP = Operation(reference.map_cells, launch.map_cells)


def map_cells(
    backend: Backend, formula: Formula, inputs: Sequence[View], dtype: np.dtype, row_modes: int = 0
) -> Computed:
    """Run a formula over one or more inputs of one shape. The last `row_modes` modes make a row."""
    return backend.run(MAP, formula, inputs, dtype, row_modes)
