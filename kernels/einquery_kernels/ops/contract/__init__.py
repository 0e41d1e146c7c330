"""The sum of a product of two tensors, in any layouts."""

from __future__ import annotations

from einquery_kernels.backend import Backend, Computed, Operation
from einquery_kernels.ops.contract import launch, reference
from einquery_kernels.ops.contract.contraction import Contraction

CONTRACT = Operation(reference.contract, launch.contract)


def contract(backend: Backend, contraction: Contraction) -> Computed:
    return backend.run(CONTRACT, contraction)
