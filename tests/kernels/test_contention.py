"""Products that write far more than they compute. Stores then queue up, which exposes races that no sanitizer sees."""

import ml_dtypes
import numpy as np
import pytest

from einquery_kernels.formula import Op, formula_of
from einquery_kernels.layout import View, row_major
from einquery_kernels.ops.contract import contract
from einquery_kernels.ops.contract.selection import Selector
from einquery_kernels.ops.reduce import reduce
from support.backend_oracles import plain
from support.gpu import contraction_of, open_cuda

pytestmark = pytest.mark.gpu
DIFFERS = formula_of((Op.NOT, (Op.EQ, "0", "1")))


@pytest.fixture(scope="module")
def backend():
    opened = open_cuda()
    yield opened
    opened.close()


@pytest.mark.parametrize("equation", ["ik,jk->ij", "ki,jk->ij", "ki,kj->ij"])
@pytest.mark.parametrize(
    ("element", "result"),
    [(np.float64, np.float64), (np.float32, np.float32), (ml_dtypes.bfloat16, ml_dtypes.bfloat16), (np.int8, np.int64)],
)
def test_every_plan_is_exact_time_after_time(backend, equation, element, result):
    a, b = np.random.default_rng(0).integers(-2, 3, (2, 8192, 64)).astype(np.float32)
    expected = View(backend.upload((a @ b.T).ravel()), row_major((8192, 8192)))
    terms = equation.partition("->")[0].split(",")
    views = [
        plain(backend, (x.T if term[0] == "k" else x).astype(element)) for x, term in zip((a, b), terms, strict=True)
    ]
    contraction = contraction_of(equation, *views, result)
    choice, wrong = backend.device.part(Selector).choice(contraction), {}
    for plan in list(choice.plans):
        choice.prefer([plan.name])
        for _ in range(3):
            view, kernel = contract(backend, contraction)
            if count := backend.download(reduce(backend, "sum", DIFFERS, [view, expected], 0).view):
                wrong[kernel] = int(count)
    assert not wrong
