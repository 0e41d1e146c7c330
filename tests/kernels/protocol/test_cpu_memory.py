import tracemalloc

import numpy as np
import pytest

from einquery_kernels.backend import OutOfMemory
from einquery_kernels.cpu import CpuBackend
from einquery_kernels.formula import IDENTITY, Op, formula_of
from einquery_kernels.ops.contract import contract
from einquery_kernels.ops.contract.contraction import Contraction
from einquery_kernels.ops.copy import copy
from einquery_kernels.ops.reduce import reduce
from support.backend_oracles import plain

F64 = np.dtype(np.float64)


def peak_bytes(call):
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_the_budget_counts_live_buffers():
    backend = CpuBackend(memory_budget=2000)
    view = plain(backend, np.ones(100))
    first = copy(backend, view, F64)
    assert backend.info().memory_used == 1600
    with pytest.raises(OutOfMemory):
        copy(backend, view, F64)
    del first
    assert backend.download(copy(backend, view, F64).view).sum() == 100
    assert backend.info().memory_used == 800


def test_a_reduction_never_stores_its_space():
    backend = CpuBackend()
    x = np.arange(5000.0)
    views = [plain(backend, array) for array in np.broadcast_arrays(x[:, None], x)]
    result, peak = peak_bytes(lambda: reduce(backend, "sum", formula_of((Op.LT, "0", "1")), views, 0))
    assert backend.download(result.view) == 5000 * 4999 / 2
    assert peak < 8e6


def test_constant_axes_are_not_visited():
    backend = CpuBackend()
    view = plain(backend, np.broadcast_to(np.arange(3.0)[:, None, None], (3, 2**20, 2**20)))
    np.testing.assert_array_equal(backend.download(reduce(backend, "sum", IDENTITY, [view], 1).view), [0, 2**40, 2**41])


def test_blas_reads_a_transposed_operand_in_place():
    backend = CpuBackend()
    a, b = plain(backend, np.ones((1500, 1500)), (1, 0)), plain(backend, np.ones((1500, 4)))
    result, peak = peak_bytes(lambda: contract(backend, Contraction(a, (0, 1), b, (1, 2), (2, 0), F64)))
    np.testing.assert_array_equal(backend.download(result.view), np.full((4, 1500), 1500))
    assert peak < 1e6
