"""Every family of kernels gives the same bits from a CUDA graph as it does when it is launched."""

import ml_dtypes
import numpy as np
import pytest

from einquery_kernels.backend import CannotRecord
from einquery_kernels.formula import IDENTITY, Op, formula_of
from einquery_kernels.layout import Strided, View, row_major
from einquery_kernels.ops.attention import attention
from einquery_kernels.ops.contract import contract
from einquery_kernels.ops.contract.selection import Selector
from einquery_kernels.ops.copy import copy
from einquery_kernels.ops.map import map_cells
from einquery_kernels.ops.reduce import reduce
from einquery_kernels.ops.top_k import top_k
from support.backend_oracles import random_array
from support.gpu import contraction_of, open_cuda, require_hopper

pytestmark = pytest.mark.gpu
F64, LIMIT = np.dtype(np.float64), 1 << 30
SHIFTED = (Op.EXP, (Op.SUB, "0", (Op.ROW_MAX, "0")))
SOFTMAX = formula_of((Op.DIV, SHIFTED, (Op.ROW_SUM, SHIFTED)))
DISTANCE = formula_of((Op.ABS, (Op.SUB, "0", "1")))


@pytest.fixture(scope="module")
def backend():
    opened = open_cuda()
    yield opened
    opened.close()


def recorded(backend, operation, like):
    def work(arrays, buffers, lap):
        return [], [operation(View(arrays[0], row_major(like.shape))).view.buffer]

    return backend.record(work, [like.ravel()], [], LIMIT)


def check_replays(backend, operation, shape, dtype):
    arrays = [random_array(np.random.default_rng(seed), shape, dtype) for seed in range(3)]
    launched = [operation(View(backend.upload(array.ravel()), row_major(shape))) for array in arrays]
    replay = recorded(backend, operation, arrays[0])
    backend.device.forget()
    for array, (view, kernel) in zip(arrays, launched, strict=True):
        finished, (buffer,) = replay.run([array.ravel()], [])
        assert not finished.refused
        assert backend.download(View(buffer, view.modes)).tobytes() == backend.download(view).tobytes(), kernel


def pairs_of(x):
    (rows, columns), none = x.modes, Strided(x.shape[:1], (0,))
    return [View(x.buffer, (rows, none, columns)), View(x.buffer, (none, rows, columns))]


@pytest.mark.parametrize(
    ("element", "result"),
    [(np.float64, np.float64), (np.float32, np.float32), (ml_dtypes.bfloat16, ml_dtypes.bfloat16), (np.int8, np.int64)],
)
def test_every_family_of_contractions(backend, element, result):
    selector, shape = backend.device.part(Selector), (256, 512)
    example = View(backend.upload(np.zeros(256 * 512, element)), row_major(shape))
    plans = selector.choice(contraction_of("ik,jk->ij", example, example, result)).plans
    for name in {(plan.name.partition("_")[0], plan.name.count("+")): plan.name for plan in plans}.values():

        def product(x, name=name):
            contraction = contraction_of("ik,jk->ij", x, x, result)
            selector.choice(contraction).prefer([name])
            computed = contract(backend, contraction)
            assert computed.kernel == name
            return computed

        check_replays(backend, product, shape, element)


@pytest.mark.parametrize(
    ("shape", "operation"),
    [
        ((64, 96), lambda on, x: copy(on, View(x.buffer, x.modes[::-1]), x.dtype)),
        ((8, 1024), lambda on, x: map_cells(on, SOFTMAX, [x], F64, 1)),
        ((4, 40_000), lambda on, x: map_cells(on, SOFTMAX, [x], F64, 1)),
        ((4, 40_001), lambda on, x: map_cells(on, SOFTMAX, [x], F64, 1)),
        ((2, 300_000), lambda on, x: reduce(on, "sum", IDENTITY, [x], 1)),
        ((70, 300), lambda on, x: reduce(on, "sum", DISTANCE, pairs_of(x), 2)),
        ((3, 100_000), lambda on, x: top_k(on, x, 10, True)),
        ((3, 100_000), lambda on, x: top_k(on, x, 5000, False)),
        ((2, 300, 64), lambda on, x: attention(on, x, x, x, 0.1, np.arange(300) + 1)),
        ((2, 300, 64), lambda on, x: attention(on, x, x, x, 0.1, np.arange(300) + 1, "bfloat16")),
    ],
)
def test_the_other_operations(backend, shape, operation):
    check_replays(backend, lambda x: operation(backend, x), shape, np.float32)


def test_a_replay_says_when_its_data_does_not_suit_a_kernel(backend):
    require_hopper(backend)
    good = random_array(np.random.default_rng(0), (1, 200, 64), np.float32)
    bad = np.where(good > 3, np.float32("nan"), good)
    replay = recorded(backend, lambda x: attention(backend, x, x, x, 0.1, None, "bfloat16"), good)
    refusals = [replay.run([array.ravel()], [])[0].refused for array in (good, bad, good, bad)]
    assert refusals == [False, True, False, True]


def test_work_that_reads_back_or_takes_too_much_is_not_recorded(backend):
    ones, used = np.ones(1000), backend.info().memory_used
    with pytest.raises(CannotRecord, match="host reads"):
        recorded(backend, backend.download, ones)
    with pytest.raises(CannotRecord, match="more than"):
        recorded(backend, lambda x: copy(backend, View(x.buffer, (Strided((LIMIT,), (0,)),)), F64), ones)
    assert backend.info().memory_used <= used
    assert backend.download(copy(backend, View(backend.upload(ones), row_major([1000])), F64).view).sum() == 1000
