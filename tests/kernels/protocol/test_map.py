import numpy as np
import pytest

from einquery_kernels.formula import MAX_INPUTS, MAX_INSTRUCTIONS, RARE_FUNCTIONS, Instruction, Op, formula_of
from einquery_kernels.ops.map import map_cells
from support.backend_oracles import (
    ARITY,
    DTYPES,
    SPECIALS,
    assert_close,
    evaluated,
    plain,
    random_array,
    scrambled,
)

F64 = np.dtype(np.float64)
EXACT = [Op.ADD, Op.SUB, Op.MUL, Op.MIN, Op.MAX, Op.EQ, Op.LT, Op.LE, Op.AND, Op.OR, Op.NOT, Op.SELECT, Op.NEG, Op.ABS]
SHIFTED = (Op.EXP, (Op.SUB, "0", (Op.ROW_MAX, "0")))
CENTRED = (Op.SUB, "0", (Op.DIV, (Op.ROW_SUM, "0"), (Op.ROW_SUM, 1)))
ROW_FORMULAS = {
    "softmax": (Op.DIV, SHIFTED, (Op.ROW_SUM, SHIFTED)),
    "rms_norm": (Op.MUL, (Op.DIV, "0", (Op.SQRT, (Op.ADD, (Op.ROW_SUM, (Op.MUL, "0", "0")), 1e-6))), "1"),
    "layer_norm": (Op.ADD, (Op.DIV, CENTRED, (Op.SQRT, (Op.ADD, (Op.ROW_SUM, (Op.POW, CENTRED, 2)), 1e-5))), "1"),
    "masked": (Op.SELECT, (Op.LT, 0, "1"), (Op.DIV, "1", "0"), (Op.ROW_MAX, (Op.TANH, "0"))),
    "range": (Op.SUB, (Op.ROW_MAX, "1"), (Op.ROW_MIN, (Op.ROW_MIN, "0"))),
}


def run(backend, formula, views, dtype=F64, row_modes=0):
    return backend.download(map_cells(backend, formula, views, np.dtype(dtype), row_modes).view)


@pytest.mark.parametrize("op", ARITY, ids=lambda op: op.name)
def test_each_operation(backend, op):
    rng = np.random.default_rng(0)
    values = np.concatenate([SPECIALS, rng.standard_normal(12) * 10, rng.standard_normal(8) * 1e9])
    arrays = np.meshgrid(*[values] * ARITY[op], indexing="ij")
    views = [plain(backend, array) for array in arrays]
    names = [str(number) for number in range(ARITY[op])]
    trees = [(op, *names)]
    if ARITY[op] == 2:
        trees += [tree for value in SPECIALS for tree in ((op, "0", value), (op, value, "1"))]
    for tree in trees:
        formula = formula_of(tree)
        rounded = op in (Op.POW, Op.EXP, Op.LN, Op.TANH, Op.SIN, Op.COS, *RARE_FUNCTIONS)
        expected = evaluated(formula, arrays)
        tolerance = 1e-14 if op in (Op.GAMMA, Op.LGAMMA) else 1e-15 * rounded
        assert_close(run(backend, formula, views), expected, tolerance, 1e-322 * rounded, tree)


@pytest.mark.parametrize(
    ("op", "whole", "arguments"),
    [
        (Op.LOG2, range(-1074, 1024), lambda n: 2.0**n),
        (Op.LOG10, range(-307, 309), lambda n: float(f"1e{n}")),
    ],
)
def test_a_power_of_the_base_has_a_whole_logarithm(backend, op, whole, arguments):
    view = plain(backend, np.array([*map(arguments, whole)]))
    assert run(backend, formula_of((op, "0")), [view]).tolist() == [*whole]


def test_random_formulas_over_random_layouts(backend):
    for seed in range(120):
        rng = np.random.default_rng(seed)
        shape = tuple(rng.choice([0, 1, 2, 6, 12, 35], rng.integers(4), p=[0.02, 0.1, 0.18, 0.2, 0.3, 0.2]))
        arrays = [
            np.broadcast_to(random_array(rng, [n if rng.random() < 0.7 else 1 for n in shape], dtype), shape)
            for dtype in rng.choice(np.array(DTYPES, object), rng.integers(1, MAX_INPUTS + 1))
        ]
        formula = [Instruction(Op.INPUT, (), number) for number in range(len(arrays))]
        formula.append(Instruction(Op.CONSTANT, (), 0.5))
        for _ in range(rng.integers(MAX_INSTRUCTIONS - len(formula) + 1)):
            op = EXACT[rng.integers(len(EXACT) if rng.random() < 0.4 else 2)]
            formula.append(Instruction(op, tuple(int(n) for n in rng.integers(len(formula), size=ARITY[op]))))
        result = run(backend, tuple(formula), [scrambled(backend, rng, array) for array in arrays])
        np.testing.assert_array_equal(result, evaluated(formula, arrays), err_msg=str(seed), strict=True)


def test_many_values_live_at_once(backend):
    array = random_array(np.random.default_rng(0), 5000)
    formula = [Instruction(Op.INPUT)]
    formula += [Instruction(Op.ADD, (number, 0)) for number in range(23)]
    formula += [Instruction(Op.MAX if number % 2 else Op.SUB, (23 + number, 23 - number)) for number in range(24)]
    np.testing.assert_array_equal(run(backend, tuple(formula), [plain(backend, array)]), evaluated(formula, [array]))


def test_a_product_is_rounded_before_it_is_added(backend):
    array = np.full(100, 1 + 2.0**-30)
    formula = formula_of((Op.SUB, (Op.MUL, "0", "0"), 1))
    np.testing.assert_array_equal(run(backend, formula, [plain(backend, array)]), np.full(100, 2.0**-29))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_result_types(backend, dtype):
    array = np.arange(3001.0) % 50
    result = run(backend, formula_of((Op.MUL, "0", 2)), [plain(backend, array)], dtype)
    np.testing.assert_array_equal(result, (array * 2).astype(dtype), strict=True)


@pytest.mark.parametrize("dtype", ["f8", "f4"])
@pytest.mark.parametrize("shape", [(613, 1031), (300, 2048), (200_003, 3)])
def test_large_broadcasts(backend, shape, dtype):
    rng = np.random.default_rng(0)
    shapes = (shape, shape, shape[1:], (shape[0], 1))
    arrays = [np.broadcast_to(random_array(rng, part, dtype), shape) for part in shapes]
    formula = formula_of((Op.ADD, (Op.DIV, "0", (Op.ADD, 1, (Op.EXP, (Op.NEG, "1")))), (Op.MUL, (Op.TANH, "2"), "3")))
    for order in ((0, 1), (1, 0)):
        views = [plain(backend, arrays[0], order), *(plain(backend, array) for array in arrays[1:])]
        assert_close(run(backend, formula, views), evaluated(formula, arrays))


@pytest.mark.parametrize("name", ROW_FORMULAS)
@pytest.mark.parametrize(
    ("shape", "row_modes"),
    [((5, 3), 0), ((7, 1), 1), ((3, 0), 1), ((1001, 10), 1), ((9, 6, 64), 2), ((2, 150_001), 2)]
    + [((37, n), 1) for n in (31, 128, 257, 1024, 2050, 4096, 8192)]
    + [((3, n), 1) for n in (6145, 20_001, 65_537, 131_072)]
    + [((67, 9001), 1)],
)
def test_rows(backend, name, shape, row_modes):
    rng = np.random.default_rng(0)
    formula = formula_of(ROW_FORMULAS[name])
    for dtype in ("f8", "f4"):
        arrays = [random_array(rng, shape, dtype), np.broadcast_to(random_array(rng, shape[-1], dtype), shape)]
        views = [plain(backend, a) if dtype == "f8" else scrambled(backend, rng, a) for a in arrays]
        assert_close(run(backend, formula, views, F64, row_modes), evaluated(formula, arrays, row_modes))


@pytest.mark.parametrize("name", ROW_FORMULAS)
@pytest.mark.parametrize(("rows", "length"), [(300, 2), (300, 512), (30, 9000)])
def test_rows_with_special_values(backend, name, rows, length):
    rng = np.random.default_rng(0)
    arrays = [np.tile(rng.choice(SPECIALS, (rows, 2)), length // 2) for _ in range(2)]
    formula = formula_of(ROW_FORMULAS[name])
    result = run(backend, formula, [plain(backend, array) for array in arrays], F64, 1)
    assert_close(result, evaluated(formula, arrays, 1))
