"""Repacking and converting a view, and laying buffers side by side."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.layout import Buffer, View
from einquery_kernels.ops.copy import launch, reference

COPY = Operation(reference.copy, launch.copy)
STACK = Operation(reference.stack, launch.stack)


def copy(backend: Backend, view: View, dtype: np.dtype) -> Computed:
    """Convert as `ndarray.astype` does. Integers do not pass through a float."""
    return backend.run(COPY, view, dtype)


def stack(backend: Backend, buffers: Sequence[Buffer], size: int) -> Computed:
    """A row of `size` cells from the start of each buffer, all of one type. Past its end, a row is anything."""
    return backend.run(STACK, buffers, size)
