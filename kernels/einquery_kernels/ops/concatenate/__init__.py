"""Tensors one after another."""

from __future__ import annotations

from collections.abc import Sequence

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.layout import View
from einquery_kernels.ops.concatenate import launch, reference

CONCATENATE = Operation(reference.concatenate, launch.concatenate)


def concatenate(backend: Backend, parts: Sequence[View]) -> Computed:
    """Compact views of one type, joined along their first mode."""
    return backend.run(CONCATENATE, parts)
