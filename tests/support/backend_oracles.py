"""Arrays stored in awkward layouts, and what a formula means, for testing any backend."""

import ctypes.util
import math

import ml_dtypes
import numpy as np

from einquery_kernels.formula import Op
from einquery_kernels.layout import Strided, Tabled, View

FLOATS = [np.dtype(t) for t in (np.float64, np.float32, np.float16, ml_dtypes.bfloat16)]
INTEGERS = [np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPES = [*FLOATS, *INTEGERS, np.dtype(bool)]
SPECIALS = np.array([0.0, -0.0, 1, -1, 0.5, -0.5, 2, 2.5, -3, 1e-310, 1e-40, 745, -800, 1e300, np.inf, -np.inf, np.nan])


def random_array(rng, shape, dtype=np.float64):
    dtype = np.dtype(dtype)
    if dtype.kind in "iu":
        return np.asarray(rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True))
    values = np.asarray(rng.standard_normal(shape))
    return np.asarray(values > 0) if dtype.kind == "b" else values.astype(dtype)


def place(backend, array, modes, lead=0):
    """Store `array` under these modes, with every other cell of the buffer poisoned."""
    offsets = np.zeros((), np.int64)
    for mode in modes:
        offsets = np.add.outer(offsets, mode.offsets())
    start = lead - int(offsets.min(initial=0))
    flat = np.full((start + int(offsets.max(initial=0)) + 1) * array.itemsize, 1 if array.dtype == bool else 255, "u1")
    flat = flat.view(array.dtype)
    flat[offsets + start] = array
    return View(backend.upload(flat), tuple(modes), start)


def plain(backend, array, order=None, lead=0, step=1):
    """Stored compactly with the axes in `order`, slowest first. Axes that `array` broadcasts keep stride 0."""
    array = np.asarray(array)
    strides, stride = [0] * array.ndim, step
    for axis in reversed(range(array.ndim) if order is None else order):
        if array.strides[axis]:
            strides[axis] = stride
            stride *= array.shape[axis]
    core = array[(*(slice(None) if s else slice(0, 1) for s in strides), ...)]
    view = place(backend, core, [Strided((n,), (s,)) for n, s in zip(core.shape, strides, strict=True)], lead)
    modes = tuple(Strided((n,), (s,)) for n, s in zip(array.shape, strides, strict=True))
    return View(view.buffer, modes, view.offset)


def scrambled(backend, rng, array):
    """Stored in a random layout: permuted, nested, reversed, padded, misaligned or relabelled."""
    shapes = []
    for extent in array.shape:
        divisors = [d for d in range(2, min(extent, 40)) if extent % d == 0]
        inner = int(rng.choice(divisors)) if divisors and rng.random() < 0.4 else 0
        shapes.append((inner, extent // inner) if inner else (extent,))
    leaves = [(axis, depth) for axis, shape in enumerate(shapes) for depth in range(len(shape))]
    strides, stride = {}, int(rng.choice([1, 1, 1, 2]))
    for number in rng.permutation(len(leaves)):
        axis, depth = leaves[number]
        constant = array.size > 0 and array.strides[axis] == 0
        strides[axis, depth] = 0 if constant else stride * int(rng.choice([1, 1, 1, -1]))
        stride *= 1 if constant else max(1, shapes[axis][depth]) + int(rng.random() < 0.2)
    modes = []
    for axis, shape in enumerate(shapes):
        mode = Strided(shape, tuple(strides[axis, depth] for depth in range(len(shape))))
        modes.append(Tabled(rng.permutation(mode.offsets()) + 3) if rng.random() < 0.2 else mode)
    return place(backend, array, modes, int(rng.integers(3)))


def sql_less(a, b):
    return np.where(np.isnan(a), False, np.where(np.isnan(b), True, a < b))


def reduced(reduction, values, kept):
    rows = values.reshape((*values.shape[:kept], math.prod(values.shape[kept:])))
    if reduction == "sum":
        with np.errstate(all="ignore"):
            return rows.sum(axis=-1)
    if rows.shape[-1] == 0:
        return np.full(rows.shape[:-1], np.nan if reduction == "min" else -np.inf)
    return np.sort(rows, axis=-1)[..., 0 if reduction == "min" else -1]


def _from_libm(name):
    return ctypes.CFUNCTYPE(ctypes.c_double, ctypes.c_double)((name, ctypes.CDLL(ctypes.util.find_library("m"))))


_MEANINGS = {
    Op.ADD: lambda a, b: a + b,
    Op.SUB: lambda a, b: a - b,
    Op.MUL: lambda a, b: a * b,
    Op.DIV: lambda a, b: a / b,
    Op.FMOD: np.fmod,
    Op.POW: lambda a, b: np.power(a.copy(), b.copy()),
    Op.MIN: lambda a, b: np.where(sql_less(b, a), b, a),
    Op.MAX: lambda a, b: np.where(sql_less(a, b), b, a),
    Op.EQ: lambda a, b: ~sql_less(a, b) & ~sql_less(b, a),
    Op.LT: sql_less,
    Op.LE: lambda a, b: ~sql_less(b, a),
    Op.AND: np.logical_and,
    Op.OR: np.logical_or,
    Op.NOT: np.logical_not,
    Op.SELECT: lambda c, a, b: np.where(c != 0, a, b),
    Op.NEG: lambda a: -a,
    Op.LN: np.log,
    Op.GAMMA: np.vectorize(_from_libm("tgamma"), [float]),
    Op.LGAMMA: np.vectorize(_from_libm("lgamma"), [float]),
    Op.IS_FINITE: np.isfinite,
    Op.TO_FLOAT32: lambda a: a.astype(np.float32),
}
ARITY = {
    op: 3 if op == Op.SELECT else 2 if Op.ADD <= op <= Op.OR else 1
    for op in Op
    if op not in (Op.INPUT, Op.CONSTANT) and not op.name.startswith("ROW")
}


def evaluated(formula, arrays, row_modes=0):
    shape, values = arrays[0].shape, []
    with np.errstate(all="ignore"):
        for op, arguments, immediate in formula:
            operands = [values[argument] for argument in arguments]
            if op == Op.INPUT:
                value = arrays[int(immediate)]
            elif op == Op.CONSTANT:
                value = immediate
            elif op.name.startswith("ROW"):
                value = reduced(op.name[4:].lower(), operands[0], len(shape) - row_modes)[(..., *[None] * row_modes)]
            else:
                value = (_MEANINGS.get(op) or getattr(np, op.name.lower()))(*operands)
            values.append(np.broadcast_to(np.asarray(value).astype(np.float64), shape))
    return values[-1]


def assert_close(actual, expected, rtol=1e-12, atol=1e-12, label=""):
    assert actual.shape == expected.shape, label
    np.testing.assert_allclose(actual.astype(np.float64), expected.astype(np.float64), rtol, atol, err_msg=str(label))
