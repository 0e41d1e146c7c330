"""Order statistics, ranges, inverse permutations and bins, against plain loops in NumPy."""

import math

import numpy as np
import pytest

from einquery_kernels.ops.bins import reduce_bins
from einquery_kernels.ops.invert import invert
from einquery_kernels.ops.nth_least import nth_least
from einquery_kernels.ops.ranges import reduce_ranges
from support.backend_oracles import DTYPES, SPECIALS, assert_close, plain, random_array, reduced, scrambled


def stored(backend, rng, array):
    if rng.random() < 0.5:
        return scrambled(backend, rng, array)
    return plain(backend, array, rng.permutation(array.ndim) if rng.random() < 0.5 else None)


def random_shape(rng, most=2):
    return rng.choice([0, 1, 2, 5, 9, 34], rng.integers(most + 1), p=[0.02, 0.18, 0.3, 0.3, 0.1, 0.1]).tolist()


def partly_broadcast(rng, shape, make):
    return np.broadcast_to(make([1 if rng.random() < 0.4 else n for n in shape]), shape)


def with_specials(rng, array, share):
    with np.errstate(over="ignore"):
        return np.where(rng.random(array.shape) < share, rng.choice(SPECIALS, array.shape), array).astype(array.dtype)


def check_nth_least(backend, rng, shape, length):
    values = (random_array(rng, (*shape, length)) + rng.choice([0, 288])).astype(
        rng.choice(["f4", "f8", "f2", "i4"], p=[0.4, 0.4, 0.1, 0.1])
    )
    values = with_specials(rng, values, rng.choice([0, 0.1, 1])) if values.dtype.kind == "f" else values
    ranks = partly_broadcast(rng, shape, lambda core: rng.integers(-2, length + 1, core))
    result = nth_least(backend, stored(backend, rng, values), stored(backend, rng, ranks)).view
    wanted = np.clip(ranks[..., np.newaxis] + [0, 1], 0, length - 1)
    np.testing.assert_array_equal(
        backend.download(result), np.take_along_axis(np.sort(values.astype("f8")), wanted, -1), strict=True
    )


def test_nth_least_of_short_rows(backend):
    for rng in map(np.random.default_rng, range(120)):
        check_nth_least(backend, rng, random_shape(rng), int(rng.choice([1, 2, 3, 31, 64, 128, 129, 700])))


def test_nth_least_of_long_rows(backend):
    for rng in map(np.random.default_rng, range(24)):
        check_nth_least(backend, rng, random_shape(rng, 1), int(rng.choice([3500, 7000, 8193, 40_000])))


def of_range(kind, cells):
    with np.errstate(all="ignore"):
        if kind != "comoment":
            return cells[0].prod() if kind == "product" else reduced(kind, cells[0], 0)
        x, y = (values[cells[0] > 0] for values in cells[1:])
        return ((x - x.mean()) * (y - y.mean())).sum() if len(x) else 0


@pytest.mark.parametrize("kind", ["sum", "min", "max", "product", "comoment"])
def test_ranges(backend, kind):
    for seed, rng in enumerate(map(np.random.default_rng, range(40))):
        outer, inner = random_shape(rng, 1), random_shape(rng, 1)
        length, count = int(rng.choice([1, 2, 7, 16, 75])), int(rng.choice([1, 4, 9]))
        shape, ends = (*outer, length, *inner), (*outer, count, *inner)
        inputs = [random_array(rng, shape, rng.choice(["f8", "f8", "f4", "f2", "?"]))]
        if kind == "comoment":
            counted = rng.random(shape) < rng.choice([0.5, 1])
            inputs = [counted, np.where(counted, random_array(rng, shape) + 100, np.nan), *inputs]
        elif kind != "product":
            inputs = [with_specials(rng, inputs[0], 0.05)]
        first, last = (partly_broadcast(rng, ends, lambda core: rng.integers(-2, length + 2, core)) for _ in range(2))  # noqa: B023
        first = np.broadcast_to(-(2**63), ends) if seed % 5 == 0 else first
        last = np.broadcast_to(2**63 - 1, ends) if seed % 7 == 0 else last
        views = [stored(backend, rng, array) for array in (*inputs, first, last)]
        result = backend.download(reduce_ranges(backend, kind, views[:-2], *views[-2:], len(outer)).view)
        expected = np.empty(ends)
        for cell in np.ndindex(ends):
            part = slice(max(int(first[cell]), 0), max(int(last[cell]) + 1, 0))
            line = (*cell[: len(outer)], part, *cell[len(outer) + 1 :])
            expected[cell] = of_range(kind, [array[line].astype(np.float64) for array in inputs])
        assert_close(result, expected, 1e-10, 1e-10, seed)


def test_a_huge_value_leaves_no_error_in_later_ranges(backend):
    values, last = np.arange(100_000.0), np.arange(100_000)
    values[[10, 500, 900]] = 1e300, np.inf, np.nan
    views = [plain(backend, array) for array in (values, last - 89, last)]
    sums = backend.download(reduce_ranges(backend, "sum", views[:1], *views[1:], 0).view)
    np.testing.assert_array_equal(sums[89:], np.lib.stride_tricks.sliding_window_view(values, 90).sum(1))


def test_invert(backend):
    for rng in map(np.random.default_rng, range(40)):
        outer = random_shape(rng, 1)
        order = np.argsort(rng.random((*outer, rng.choice([1, 6, 300]), *random_shape(rng, 1))), len(outer))
        result = invert(backend, stored(backend, rng, order), len(outer)).view
        np.testing.assert_array_equal(backend.download(result), np.argsort(order, len(outer)), strict=True)


@pytest.mark.parametrize("reduction", ["sum", "min", "max"])
def test_bins(backend, reduction):
    for seed, rng in enumerate(map(np.random.default_rng, range(40))):
        kept, count = random_shape(rng, 1), int(rng.choice([1, 3, 40]))
        shape, dtype = (*kept, *random_shape(rng, 1), *[700] * (seed % 2)), DTYPES[seed % len(DTYPES)]
        values = random_array(rng, shape, dtype)
        values = with_specials(rng, values, 0.01) if dtype.kind == "f" else values
        bins = partly_broadcast(rng, shape, lambda core: rng.integers(-1, count + 1, core, np.int32))  # noqa: B023
        arguments = reduction, stored(backend, rng, values), stored(backend, rng, bins), len(kept), count
        result, again = (backend.download(reduce_bins(backend, *arguments).view) for _ in range(2))
        rows, chosen = (a.reshape(math.prod(kept), math.prod(shape[len(kept) :])) for a in (values.astype("f8"), bins))
        expected = [
            reduced(reduction, row[own == n], 0) for row, own in zip(rows, chosen, strict=True) for n in range(count)
        ]
        assert_close(result, np.reshape(expected, (*kept, count)), 1e-9, 1e-9, seed)
        assert result.tobytes() == again.tobytes()
