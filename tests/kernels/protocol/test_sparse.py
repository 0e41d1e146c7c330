"""The operations on sparse operands, against plain loops and SciPy."""

import numpy as np
import pytest
from scipy import sparse

from einquery_kernels.formula import IDENTITY, Op, formula_of
from einquery_kernels.layout import Strided, View
from einquery_kernels.ops.concatenate import concatenate
from einquery_kernels.ops.masked_product import masked_product
from einquery_kernels.ops.masked_product.cells import Cells
from einquery_kernels.ops.nonzero import nonzero
from einquery_kernels.ops.sample import sample
from einquery_kernels.ops.segment_reduce import segment_reduce
from einquery_kernels.ops.segment_top_k import segment_top_k
from einquery_kernels.ops.sparse_product import sparse_product
from einquery_kernels.ops.sparse_product.pairs import Pairs
from einquery_kernels.segments import Indexed, Segments
from support.backend_oracles import ARITY, DTYPES, SPECIALS, assert_close, evaluated, plain, reduced, scrambled

REDUCTIONS = "sum", "min", "max"
PRODUCT = formula_of((Op.MUL, "0", "1"))
FORMULAS = [
    IDENTITY,
    PRODUCT,
    formula_of((Op.ADD, "1", "0")),
    formula_of((Op.MIN, "0", "1")),
    formula_of((Op.MUL, "1", (Op.SUB, "0", 0.5))),
    formula_of(
        (Op.SELECT, (Op.LT, "0", "1"), (Op.MUL, (Op.TANH, "0"), "1"), (Op.DIV, "0", (Op.ADD, (Op.ABS, "1"), 2)))
    ),
]


def skewed(rng, rows, longest):
    """Mostly short or empty rows, and one that is as long as can be."""
    lengths = (longest * rng.random(rows) ** 12).astype(int) + rng.integers(0, 4, rows)
    lengths[rng.integers(rows)] = longest
    return Segments.of_lengths(lengths)


def numbers(rng, shape, dtype=np.float64):
    return (rng.integers(0, 100, shape) if np.dtype(dtype).kind in "iub" else rng.standard_normal(shape)).astype(dtype)


def operand(backend, rng, shape, axis, dtype):
    """An input that is direct or gathered, in any layout of its other modes, and the array that it stands for."""
    extent = int(rng.integers(1, 30)) if rng.random() < 0.6 else None
    own = (*shape[:axis], extent or shape[axis], *shape[axis + 1 :])
    array = np.broadcast_to(numbers(rng, [1 if rng.random() < 0.2 else n for n in own], dtype), own)
    view = scrambled(backend, rng, array)
    if not (isinstance(view.modes[axis], Strided) and len(view.modes[axis].shape) == 1):
        view = plain(backend, array, rng.permutation(len(own)), lead=1)
    if extent is None:
        return Indexed(view), array
    positions = rng.integers(extent, size=shape[axis], dtype=np.int32)
    return Indexed(view, plain(backend, positions, lead=1)), array.take(positions, axis)


def operands(backend, rng, shape, axis):
    dtypes = [np.float64] * 12 + [np.float32] * 4 + DTYPES
    return zip(*(operand(backend, rng, shape, axis, dtypes[rng.integers(len(dtypes))]) for _ in range(2)), strict=True)


def vectors(backend, *arrays):
    return [View(backend.upload(array), (Strided((len(array),), (1,)),)) for array in arrays]


@pytest.mark.parametrize("seed", range(36))
def test_segments_of_any_length_and_layout(backend, seed):
    rng = np.random.default_rng(seed)
    before, after = [((), ()), ((), (6,)), ((3,), ()), ((2,), (2, 3)), ((), (2,))][seed % 5]
    segments = skewed(rng, int(rng.choice([1, 40, 300])), int(rng.choice([5, 33, 1100])))
    inputs, arrays = operands(backend, rng, (*before, segments.entries, *after), len(before))
    reduction, formula = REDUCTIONS[seed // 6 % 3], FORMULAS[seed % 6]
    result = backend.download(segment_reduce(backend, reduction, formula, inputs, len(before), segments).view)
    terms = np.moveaxis(evaluated(formula, arrays), len(before), -1)
    rows = [reduced(reduction, row, terms.ndim - 1) for row in np.split(terms, segments.starts[1:-1], -1)]
    assert_close(result, np.stack(rows, len(before)), atol=1e-9)


@pytest.mark.parametrize("reduction", REDUCTIONS)
def test_empty_rows_and_unusual_values(backend, reduction):
    rng = np.random.default_rng(0)
    for lengths in (np.zeros(3, int), np.r_[2, np.zeros(700, int), rng.integers(0, 4, 200)]):
        segments, values = Segments.of_lengths(lengths), rng.choice(SPECIALS, lengths.sum())
        view = segment_reduce(backend, reduction, IDENTITY, [Indexed(*vectors(backend, values))], 0, segments).view
        expected = [reduced(reduction, row, 0) for row in np.split(values, segments.starts[1:-1])]
        assert_close(backend.download(view), np.array(expected))


def test_every_operation_is_interpreted(backend):
    a, b = (grid.ravel() for grid in np.meshgrid(SPECIALS, SPECIALS))
    inputs = [Indexed(view) for view in vectors(backend, a, b)]
    for op, arity in ARITY.items():
        formula = formula_of((Op.NEG, (op, *["0", "1", (Op.NEG, "0")][:arity])))
        result = backend.download(sample(backend, formula, inputs, 0, np.float64).view)
        assert_close(result, evaluated(formula, [a, b]), atol=1e-300, label=op)


@pytest.mark.parametrize("length", [7, 100, 1500, 40_000])
def test_the_same_terms_give_the_same_bits_anywhere(backend, length):
    rng = np.random.default_rng(length)
    row, lengths = rng.standard_normal(length), np.array([3, length, 45, length])
    values = np.concatenate([row[:3], row, np.ones(45), row])
    segments, (view,) = Segments.of_lengths(lengths), vectors(backend, values)
    square = formula_of((Op.MUL, "0", "0"))
    norms = backend.download(segment_reduce(backend, "sum", square, [Indexed(view)], 0, segments).view)
    wide = Indexed(plain(backend, np.repeat(values[:, np.newaxis], 4, 1)))
    columns = backend.download(segment_reduce(backend, "sum", square, [wide], 0, segments).view)

    one_row, keys = Segments.of_lengths(np.array([length])), rng.permutation(length).astype(np.int32)
    pairs = Pairs(one_row, keys, Segments(np.arange(length + 1)), 1)
    left, right, zeros = vectors(backend, row, row[np.argsort(keys)], np.zeros(length, np.int32))
    product = backend.download(sparse_product(backend, pairs, zeros, [left], [right], [("sum", PRODUCT)]).view)
    table, cell = plain(backend, searchable(one_row, keys)), Cells(one_row, one_row, np.array([0]), np.array([0]))
    masked = backend.download(masked_product(backend, cell, (table, table), [left], [left], "sum", PRODUCT).view)
    assert norms[1] == pytest.approx(row @ row)
    assert {norms[1], norms[3], *columns[1], *columns[3], product[2, 0], masked[0]} == {norms[1]}


@pytest.mark.parametrize("seed", range(36))
def test_sampled_cells_of_any_layout(backend, seed):
    rng = np.random.default_rng(seed)
    shapes = [((), (), ()), ((), (), (8,)), ((), (37,), ()), ((2,), (3,), (2, 3)), ((3,), (), ()), ((), (), (40,))]
    before, after, summed = shapes[seed // 6]
    shape = (*before, int(rng.choice([1, 50, 131])), *after)
    inputs, arrays = operands(backend, rng, (*shape, *summed), len(before))
    reduction, formula, dtype = REDUCTIONS[seed % 3], FORMULAS[seed % 6], np.float32 if seed % 5 == 0 else np.float64
    result = backend.download(sample(backend, formula, inputs, len(before), dtype, reduction, len(summed)).view)
    assert result.dtype == dtype
    assert_close(result, reduced(reduction, evaluated(formula, arrays), len(shape)).astype(dtype), 1e-6, 1e-9)


def matrix(rng, rows, width, longest):
    """Its rows, and its entries' columns, which may repeat, and values, which sum exactly."""
    segments = skewed(rng, rows, longest)
    columns = (width * rng.random(segments.entries) ** 2).astype(np.int32)
    return segments, columns, rng.integers(-4, 5, segments.entries) / 4


def searchable(segments, keys):
    order = np.lexsort((keys, segments.owners()))
    return np.stack([keys, keys[order], order]).astype(np.int32)


def joined(reduction, formula, cells, a, b):
    """Each cell's total, from a list of pairs."""
    distinct, numbers = np.unique(cells, axis=0, return_inverse=True)
    terms = evaluated(formula, [a, b])
    return {tuple(cell): reduced(reduction, terms[numbers == n], 0) for n, cell in enumerate(distinct.tolist())}


@pytest.mark.parametrize("seed", range(12))
def test_a_product_has_every_cell_that_a_pair_reaches(backend, seed):
    rng = np.random.default_rng(seed)
    width = int(rng.choice([3, 400]))
    (left, keys, a), (right, columns, b) = matrix(rng, 25, 30, 70), matrix(rng, 30, width, 40)
    columns = columns[np.lexsort((columns, right.owners()))]
    totals = [("sum", PRODUCT), *([(REDUCTIONS[seed % 3], FORMULAS[seed // 2])] * (seed % 2))][: seed or 0]
    pairs, (first, second, labels) = Pairs(left, keys, right, width), vectors(backend, a, b, columns)
    planes = backend.download(sparse_product(backend, pairs, labels, [first], [second], totals).view)

    e, f = np.nonzero(keys[:, np.newaxis] == right.owners())
    cells, filled = np.stack([left.owners()[e], columns[f]], 1), planes[1] >= 0
    np.testing.assert_array_equal(planes[0], pairs.slots.owners())
    np.testing.assert_array_equal(planes[:2, filled].T, np.unique(cells, axis=0))
    assert not planes[2:, ~filled].any()
    for plane, total in zip(planes[2:], totals, strict=True):
        assert_close(plane[filled], np.array(list(joined(*total, cells, a[e], b[f]).values())))


def test_a_large_product_is_scipys(backend):
    a = sparse.random_array((3000, 3000), density=0.004, format="csr", rng=0)
    rows, (values, columns) = Segments(a.indptr), vectors(backend, a.data, a.indices)
    product = sparse_product(
        backend, Pairs(rows, a.indices, rows, 3000), columns, [values], [values], [("sum", PRODUCT)]
    )
    planes, expected = backend.download(product.view), (a @ a).sorted_indices().tocoo()
    assert_close(planes[:, planes[1] >= 0], np.stack([*expected.coords, expected.data]))


@pytest.mark.parametrize("seed", range(6))
def test_a_masked_product_reduces_the_pairs_of_each_cell(backend, seed):
    rng = np.random.default_rng(seed)
    (left, a_keys, a), (right, b_keys, b) = matrix(rng, 12, 90, 150), matrix(rng, 9, 90, 80)
    rows, columns = (grid.ravel() for grid in np.indices((12, 9)))
    keys = plain(backend, searchable(left, a_keys)), plain(backend, searchable(right, b_keys))
    (first, second), total = vectors(backend, a, b), (REDUCTIONS[seed % 3], FORMULAS[seed])
    result = masked_product(backend, Cells(left, right, rows, columns), keys, [first], [second], *total)

    e, f = np.nonzero(a_keys[:, np.newaxis] == b_keys)
    found = joined(*total, np.stack([left.owners()[e], right.owners()[f]], 1), a[e], b[f])
    expected = [found.get(cell, reduced(total[0], a[:0], 0)) for cell in zip(rows, columns, strict=True)]
    assert_close(backend.download(result.view), np.array(expected))


@pytest.mark.parametrize(("k", "largest"), [(1, True), (3, False), (10, True), (40, False)])
def test_the_best_of_each_row(backend, k, largest):
    rng = np.random.default_rng(k)
    segments = skewed(rng, 30, 2500)
    scores = np.where(rng.random(segments.entries) < 0.02, rng.choice([*SPECIALS, -np.nan], segments.entries), 0)
    scores = np.where(scores == 0, rng.integers(-300, 300, segments.entries) * -1.0, scores)
    tiers = rng.choice(np.arange(4, dtype=np.int8), segments.entries, p=[0.1, 0.001, 0.8, 0.099])
    result = backend.download(segment_top_k(backend, *vectors(backend, scores, tiers), segments, k, largest).view)

    ranks = np.unique(scores, return_inverse=True)[1] * (-1 if largest else 1) * (tiers == 2)
    for row, entries in zip(result, np.split(np.arange(segments.entries), segments.starts[1:-1]), strict=True):
        best = sorted(entries[tiers[entries] > 0], key=lambda entry: (tiers[entry], ranks[entry]))[:k]
        assert row.tolist() == best + [-1] * (k - len(best))


@pytest.mark.parametrize(
    ("size", "share", "capacity"), [(1, 1, 1), (70, 0, 9), (3000, 0.5, 99), (140_000, 0.3, 140_000)]
)
def test_true_positions(backend, size, share, capacity):
    mask = np.random.default_rng(size).random(size) < share
    result = backend.download(nonzero(backend, plain(backend, mask, lead=3), capacity).view)
    np.testing.assert_array_equal(result, np.r_[np.flatnonzero(mask), np.full(capacity, size)][:capacity])


def test_parts_are_concatenated(backend):
    parts = [np.arange(3 * rows, dtype=np.int16).reshape(rows, 3) + rows for rows in (2, 1, 5)]
    result = concatenate(backend, [plain(backend, part, lead=1) for part in parts])
    np.testing.assert_array_equal(backend.download(result.view), np.concatenate(parts), strict=True)
