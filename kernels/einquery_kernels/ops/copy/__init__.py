"""Repacking and converting a view."""

from __future__ import annotations

import numpy as np

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.layout import View
from einquery_kernels.ops.copy import launch, reference

COPY = Operation(reference.copy, launch.copy)


def copy(backend: Backend, view: View, dtype: np.dtype) -> Computed:
    """Convert as `ndarray.astype` does. Integers do not pass through a float."""
    return backend.run(COPY, view, dtype)
