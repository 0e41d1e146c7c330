"""Softmax and the norms: which formulas get their own kernels, and that those agree with NumPy."""

import itertools

import numpy as np
import pytest

from einquery_kernels.formula import Op, formula_of, simplified
from einquery_kernels.layout import Strided, row_major
from einquery_kernels.ops.interpreter.linker import Card, Source
from einquery_kernels.ops.map import map_cells, normalise
from einquery_kernels.ops.map.normal_forms import Flag, recognise
from support.backend_oracles import assert_close, evaluated, place, plain, random_array
from support.gpu import open_cuda

F32, F64 = np.dtype(np.float32), np.dtype(np.float64)


def rounded(tree):
    return (Op.TO_FLOAT32, tree)


def softmax(inner=lambda tree: tree, x="0", peak_of="0"):
    weights = (Op.EXP, inner((Op.SUB, x, (Op.ROW_MAX, peak_of))))
    return (Op.DIV, weights, (Op.ROW_SUM, weights))


def scale(cells, inner=lambda tree: tree, epsilon=1e-5):
    mean = (Op.DIV, (Op.ROW_SUM, inner((Op.POW, cells, 2))), 37)
    return (Op.SQRT, (Op.ADD, epsilon, mean) if epsilon else mean)


CENTRED = (Op.SUB, "0", (Op.DIV, (Op.ROW_SUM, "0"), 41))
RMS, LAYER = (Op.DIV, "0", scale("0")), (Op.DIV, CENTRED, scale(CENTRED))
FORMS = {
    "softmax": (softmax(), Flag(0)),
    "softmax of FLOAT": (softmax(rounded), Flag.ROUNDS_INNER),
    "RMS": (RMS, Flag(0)),
    "RMS with no epsilon": ((Op.DIV, "0", scale("0", epsilon=0)), Flag(0)),
    "RMS of FLOAT, gained first": (
        (Op.DIV, rounded((Op.MUL, "1", "0")), scale("0", rounded)),
        Flag.ROUNDS_INNER | Flag.GAIN_FIRST | Flag.ROUNDS_GAINED,
    ),
    "layer": ((Op.ADD, (Op.MUL, LAYER, "1"), "2"), Flag.CENTRED | Flag.GAIN_LAST | Flag.BIASED),
    "layer, gained first": (
        (Op.ADD, "1", (Op.DIV, (Op.MUL, CENTRED, "2"), scale(CENTRED))),
        Flag.CENTRED | Flag.GAIN_FIRST | Flag.BIASED,
    ),
}
NEAR_MISSES = {
    "another's maximum": softmax(peak_of="1"),
    "another's squares": (Op.DIV, "1", scale("0")),
    "centred above only": (Op.DIV, CENTRED, scale("0")),
    "centred below only": (Op.DIV, "0", scale(CENTRED)),
    "centred on another's mean": (Op.DIV, (c := (Op.SUB, "0", (Op.DIV, (Op.ROW_SUM, "1"), 9))), scale(c)),
    "a product for a square": (Op.DIV, "0", (Op.SQRT, (Op.DIV, (Op.ROW_SUM, (Op.MUL, "0", "1")), 9))),
    "a square with no sum": (Op.DIV, "0", (Op.SQRT, (Op.MUL, "0", "0"))),
    "upside down": (Op.DIV, scale("0"), "0"),
    "a gain after the bias": (Op.MUL, (Op.ADD, RMS, "1"), "2"),
    "two gains": (Op.MUL, (Op.MUL, RMS, "1"), "2"),
    "two biases": (Op.ADD, (Op.ADD, RMS, "1"), "2"),
    "rounded, yet stored wide": rounded(RMS),
}


@pytest.mark.parametrize("name", FORMS)
def test_forms_are_recognised(name):
    tree, flags = FORMS[name]
    assert recognise(simplified(formula_of(tree)), F64).flags == flags
    assert recognise(simplified(formula_of(rounded(tree))), F32).flags == flags


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_other_formulas_are_not(name):
    assert recognise(simplified(formula_of(NEAR_MISSES[name])), F64) is None


def test_a_launch_covers_every_cell_or_is_not_offered():
    formula, card = simplified(formula_of(softmax())), Card(132, 227 << 10, True)

    def plan(modes, skew=0):
        return normalise.plan(card, formula, [Source(modes, F32)], F64, 1, [skew])

    for rows, columns in itertools.product((1, 131, 70_001), (2, 30, 384, 514, 8192, 8194, 65_536)):
        found = plan(row_major((rows, columns)))
        team, lanes, block_rows, blocks, _ = found.shape
        assert team * lanes * found.variant.options["cells"] >= columns
        assert blocks // team * block_rows >= rows
    assert plan(row_major((5, 8)), skew=4) is None
    for modes in (row_major((5, 7)), row_major((8, 6))[::-1], (Strided((5,), (9,)), Strided((8,), (1,)))):
        assert plan(modes) is None


@pytest.fixture(scope="module")
def backend():
    opened = open_cuda()
    yield opened
    opened.close()


def check(backend, tree, arrays, dtype, first=None):
    formula = formula_of(tree)
    arrays = np.broadcast_arrays(*arrays)
    views = [first or plain(backend, arrays[0]), *(plain(backend, array) for array in arrays[1:])]
    result = map_cells(backend, formula, views, dtype, 1)
    with np.errstate(all="ignore"):
        expected = evaluated(formula, arrays, 1).astype(dtype)
    tolerance = 1e-12 if dtype == F64 else 2e-7
    assert_close(backend.download(result.view), expected, tolerance, 1e-13, (result.kernel, arrays[0].shape))
    return result.kernel


@pytest.mark.gpu
def test_every_variant_at_awkward_small_sizes(backend):
    """Small enough for compute-sanitizer's racecheck."""
    rng, ran = np.random.default_rng(0), set()
    for shape in ((1, 2), (131, 22), (7, 62), (5, 382), (3, 1018), (2, 4094), (3, 8198), (2, 40_006)):
        for name, element in itertools.product(("softmax", "layer"), (F32, F64)):
            vectors = [random_array(rng, shape[1:], kind) for kind in (element, F64)]
            ran.add(check(backend, FORMS[name][0], [random_array(rng, shape, element), *vectors], element))
    arch = backend.device.arch
    assert ran >= {variant.name for variant in normalise.VARIANTS if arch in (variant.architectures or [arch])}


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMS)
def test_forms_with_every_kind_of_value(backend, name):
    rng = np.random.default_rng(0)
    for columns, element, dtype in itertools.product((6, 384, 1030, 9000), (F32, F64), (F32, F64)):
        x = random_array(rng, (12, columns), element)
        x[0], x[1], x[2, 1], x[3, -1], x[4, 0], x[5, ::2] = 0, -np.inf, np.nan, np.inf, -np.inf, 0
        x[6] *= 1e-30 if element == F32 else 1e-170
        x[7] *= 1e30 if element == F32 else 1e170
        x[8] *= 400
        vectors = [random_array(rng, (columns,), kind) for kind in (F32, element)]
        vectors[0][:2] = 0, np.inf
        kernel = check(backend, FORMS[name][0], [x, *vectors], dtype)
        if backend.device.arch == "sm_90a" and (name, element) != ("softmax of FLOAT", F64):
            assert kernel.startswith(("softmax", "norm"))


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(3, 701, 10), (2, 1201, 8200)])
def test_many_rows_in_any_order(backend, shape):
    x = random_array(np.random.default_rng(0), shape, F32)
    pitch = shape[2] + 2
    modes = Strided(shape[:1], (-pitch,)), Strided(shape[1:2], (pitch * shape[0],)), Strided(shape[2:], (1,))
    view = place(backend, x, modes, lead=2)
    for tree in (softmax(), LAYER):
        for dtype in (F32, F64):
            kernel = check(backend, tree, [x], dtype, view)
            assert kernel.startswith(("softmax", "norm")) or backend.device.arch != "sm_90a"
