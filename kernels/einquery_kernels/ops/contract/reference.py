"""A contraction as a batched matrix product: in place where BLAS can follow the strides, else in packed blocks."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np

from einquery_kernels.axes import Axis, coalesce, common_axes, distance, is_tabled, split_mode, varies, with_output
from einquery_kernels.backend import Computed
from einquery_kernels.cpu.backend import CpuBackend
from einquery_kernels.cpu.blocks import Block, Reader, Tiling, part_of, readers
from einquery_kernels.layout import Strided
from einquery_kernels.ops.contract.contraction import Contraction

_PACKED_CELLS = 1 << 22  # the most that a packed operand or a temporary result holds
_TILE = 8  # rows or columns
_LIMB_BITS = 20
_LIMB_TERMS = 1 << 13  # so many products of two limbs stay exact in float64
_SMALL_INTEGER_WORK = 1 << 14
_A, _B, _OUT = range(3)
_FLOAT32, _FLOAT64, _INT64 = np.dtype(np.float32), np.dtype(np.float64), np.dtype(np.int64)


def contract(host: CpuBackend, contraction: Contraction) -> Computed:
    out, result = host.empty(contraction.shape, contraction.dtype)
    return Computed(result, f"numpy_{_contract_into(out, contraction) if out.size else 'empty'}")


def _contract_into(out: np.ndarray, contraction: Contraction) -> str:
    """Fill a flat array that is not empty, and name the method."""
    scaled = contraction.alpha != 1 or (contraction.beta != 0 and contraction.c is not None)
    total = np.empty(out.size, _FLOAT32) if out.itemsize == 2 else out
    with np.errstate(all="ignore"):
        if 0 in contraction.a.shape:
            total.fill(0)
            method = "empty"
        else:
            method = _Product(contraction).run(total)
        if scaled:
            _scale(total, contraction)
        if total is not out:
            out[...] = total
    return method


def _scale(total: np.ndarray, contraction: Contraction) -> None:
    def factor(value: float) -> np.ndarray:
        if total.dtype == _INT64:
            return np.array(int(value) % 2**64, np.uint64).astype(_INT64)
        return np.array(value, total.dtype)

    if contraction.alpha != 1:
        total *= factor(contraction.alpha)
    if contraction.beta != 0 and contraction.c is not None:
        axes = common_axes([contraction.c.modes])
        extents = [axis.extent for axis in axes]
        (reader,) = readers([contraction.c], axes)
        shape = list(extents)
        _shrink(shape, range(len(shape)), _PACKED_CELLS)
        tiling, target = Tiling(extents, shape), total.reshape(extents)
        for block in map(tiling.block, range(tiling.count)):
            part_of(target, block)[...] += factor(contraction.beta) * reader.read(block).astype(total.dtype, copy=False)


class _Product:
    def __init__(self, contraction: Contraction) -> None:
        self._contraction = contraction
        batch, m, n, k = _fold(contraction)
        terms = math.prod(axis.extent for axis in k)
        self._choose_arithmetic(terms, terms * math.prod(axis.extent for axis in batch + m + n))
        # Outer free axes that keep an operand from being a matrix can be looped over instead, at no cost in copies.
        for free, other, view in ((m, n, contraction.a), (n, m, contraction.b)):
            worthwhile = min(256, max(16, math.prod(axis.extent for axis in other)))
            if len(free) > 1 and len(k) == 1 and view.dtype == self._dtype and free[-1].extent >= worthwhile:
                operand = _A if free is m else _B
                if _is_matrix(free[-1:], k, operand):
                    batch += free[:-1]
                    del free[:-1]
        self._groups = batch, m, n, k
        self._axes = batch + m + n + k
        self._starts = len(batch), len(batch) + len(m), len(batch) + len(m) + len(n)

    def _choose_arithmetic(self, terms: int, work: int) -> None:
        contraction = self._contraction
        types = contraction.a.dtype, contraction.b.dtype
        self._max_terms, self._limbs = terms, (1, 1)
        if contraction.dtype != _INT64:
            narrow = all(np.can_cast(dtype, _FLOAT32) for dtype in types)
            allowed = contraction.dtype != _FLOAT64 or contraction.precision != "full"
            self._dtype: np.dtype = _FLOAT32 if narrow and allowed else _FLOAT64
            return
        a, b = map(int, contraction.magnitudes or [1 << 8 * dtype.itemsize for dtype in types])
        if terms == 1 or work <= _SMALL_INTEGER_WORK:
            self._dtype = _INT64
        elif a * b * terms <= 2**24:
            self._dtype = _FLOAT32
        elif a * b * min(terms, 256) <= 2**53:
            self._dtype, self._max_terms = _FLOAT64, 2**53 // (a * b)
        else:
            self._dtype, self._max_terms = _INT64, _LIMB_TERMS
            self._limbs = (-(-min(64, a.bit_length()) // _LIMB_BITS), -(-min(64, b.bit_length()) // _LIMB_BITS))

    def run(self, out: np.ndarray) -> str:
        m, n, k = self._starts
        axes, contraction = self._axes, self._contraction
        extents, shape = [axis.extent for axis in axes], self._block_shape(out.dtype)
        strides = [axis.steps[_OUT] * out.itemsize for axis in axes[:k]]
        target = np.ndarray(extents[:k], out.dtype, out, 0, strides)  # type: ignore[arg-type]
        a, b = readers([contraction.a, contraction.b], axes)
        results, terms = Tiling(extents[:k], shape[:k]), Tiling(extents[k:], shape[k:])
        for part in map(results.block, range(results.count)):
            cells = part_of(target, part)
            rows, columns = math.prod(cells.shape[m:n]), math.prod(cells.shape[n:])
            direct = cells.dtype == self._dtype and n - m <= 1 and k - n <= 1 and self._limbs == (1, 1)
            matrix = cells.reshape((*cells.shape[:m], rows, columns)) if direct else None
            for number in range(terms.count):
                block = part + terms.block(number)
                left, right = self._matrix(a, block, range(m, n)), self._matrix(b, block, range(n, k))
                if number == 0 and matrix is not None and (_blas_can_read(matrix) or left.shape[-1] == 1):
                    self._multiply(left, right, matrix)
                    continue
                product = self._multiply(left, right, None)
                product = np.broadcast_to(product, (*cells.shape[:m], rows, columns)).reshape(cells.shape)
                if number == 0:
                    cells[...] = product
                else:
                    cells += product.astype(cells.dtype, copy=False)
        return "blas_limbs" if self._limbs != (1, 1) else "int64" if self._dtype == _INT64 else f"blas_{self._dtype}"

    def _block_shape(self, out_dtype: np.dtype) -> list[int]:
        shape = [axis.extent for axis in self._axes]
        (m, n, k), (batch, ms, ns, ks) = self._starts, self._groups
        summed = range(k, len(shape))
        _shrink(shape, summed, self._max_terms)
        if math.prod(shape) <= _PACKED_CELLS:
            return shape
        packed = []
        for operand, view, free, span in (
            (_A, self._contraction.a, ms, range(m, n)),
            (_B, self._contraction.b, ns, range(n, k)),
        ):
            gathered = any(isinstance(axis.steps[operand], np.ndarray) for axis in batch)
            if view.dtype != self._dtype or self._limbs != (1, 1) or gathered or not _is_matrix(free, ks, operand):
                packed.append((span, summed))
        if out_dtype != self._dtype or packed or not _is_matrix(ms, ns, _OUT):
            packed.append((range(m, n), range(n, k)))
        for first, second in packed:
            # Keep blocks near square, so that packing stays a small part of the work.
            side = math.isqrt(_PACKED_CELLS)
            _shrink(shape, first, max(side, _PACKED_CELLS // math.prod(shape[axis] for axis in second)))
            _shrink(shape, second, _PACKED_CELLS // math.prod(shape[axis] for axis in first))
        for first, second in packed:
            _shrink(shape, range(m), _PACKED_CELLS // math.prod(shape[axis] for axis in (*first, *second)))
        return shape

    def _matrix(self, reader: Reader, block: Block, free: range) -> np.ndarray:
        """An operand's block, shaped (batch..., free, summed)."""
        m, _, k = self._starts
        cells = reader.read(block)
        sizes = [block[axis].stop - block[axis].start for axis in (*free, *range(k, len(block)))]
        cells = cells.reshape(cells.shape[:m] + cells.shape[free.start : free.stop] + cells.shape[k:])
        if list(cells.shape[m:]) != sizes:
            cells = np.broadcast_to(cells, (*cells.shape[:m], *sizes))
        shape = (*cells.shape[:m], math.prod(sizes[: len(free)]), math.prod(sizes[len(free) :]))
        if cells.dtype == self._dtype and len(free) <= 1 and len(block) - k <= 1:
            matrix = cells.reshape(shape)
            if shape[-1] == 1 or shape[-2] == 1 or _blas_can_read(matrix):
                return matrix
        # Pack in the orientation that reads memory in order.
        gaps = [
            abs(stride) if stride and size > 1 else math.inf
            for stride, size in zip(cells.strides[m:], sizes, strict=True)
        ]
        if gaps and gaps.index(min(gaps)) < len(free):
            cells = np.moveaxis(cells, range(m, m + len(free)), range(-len(free), 0))
            return np.ascontiguousarray(cells, self._dtype).reshape((*shape[:-2], shape[-1], shape[-2])).mT
        return np.ascontiguousarray(cells, self._dtype).reshape(shape)

    def _multiply(self, left: np.ndarray, right: np.ndarray, out: np.ndarray | None) -> np.ndarray:
        if left.shape[-1] == 1:
            product = np.multiply(left, right.mT, out=out)
            product += 0  # the sum starts from +0, so a product of -0 must not stay so
            return product
        if left.shape[-2] == right.shape[-2] == 1 and left.ndim > 2 and self._dtype != _FLOAT32:
            return np.einsum("...ik,...jk->...ij", left, right, out=out)
        if self._limbs == (1, 1):
            return _in_whole_tiles(left, right, out) if self._dtype == _FLOAT64 else np.matmul(left, right.mT, out=out)
        lefts, rights = _split(left, self._limbs[0]), _split(right, self._limbs[1])
        return sum(  # type: ignore[return-value]
            (a @ b.mT).astype(_INT64) << _LIMB_BITS * (i + j)
            for i, a in enumerate(lefts)
            for j, b in enumerate(rights)
            if _LIMB_BITS * (i + j) < 64
        )


def _in_whole_tiles(left: np.ndarray, right: np.ndarray, out: np.ndarray | None) -> np.ndarray:
    """`left @ right.mT`, such that equal rows give equal bits wherever they stand.

    BLAS adds in another order in tiles that an edge cuts short, and in small calls. So a ragged side is taken as two
    equal halves of whole tiles, which overlap.
    """
    rows, columns = left.shape[-2], right.shape[-2]
    if out is None:
        out = np.empty((*np.broadcast_shapes(left.shape[:-2], right.shape[:-2]), rows, columns), left.dtype)

    def spans(extent: int) -> list[slice]:
        half = -(-extent // (2 * _TILE)) * _TILE
        return [slice(half), slice(-half, None)] if extent > _TILE and extent % _TILE else [slice(None)]

    for m, n in itertools.product(spans(rows), spans(columns)):
        np.matmul(left[..., m, :], right[..., n, :].mT, out=out[..., m, n])
    return out


def _fold(contraction: Contraction) -> tuple[list[Axis], list[Axis], list[Axis], list[Axis]]:
    """The batch, M, N and K axes, with steps for a, b and the result."""
    a = dict(zip(contraction.a_indices, contraction.a.modes, strict=True))
    b = dict(zip(contraction.b_indices, contraction.b.modes, strict=True))
    kept, owners = [], []
    for index in contraction.out_indices:
        constant = Strided(((a.get(index) or b[index]).extent,), (0,))
        axes = split_mode([a.get(index, constant), b.get(index, constant)])
        kept += axes
        owners += [0 if index in a and index in b else 1 if index in a else 2] * len(axes)
    groups: list[list[Axis]] = [[], [], []]
    for owner, axis in zip(owners, with_output(kept), strict=True):
        groups[owner].append(axis)
    summed = [axis for index in a if index not in contraction.out_indices for axis in split_mode([a[index], b[index]])]
    if len(summed) > 1:
        larger = _A if math.prod(contraction.a.shape) >= math.prod(contraction.b.shape) else _B
        summed.sort(key=lambda axis: -distance(axis.steps[larger]))
    return coalesce(groups[0]), coalesce(groups[1]), coalesce(groups[2]), coalesce(summed)


def _is_matrix(rows: Sequence[Axis], columns: Sequence[Axis], operand: int) -> bool:
    axes = [Axis(axis.extent, (axis.steps[operand],)) for axis in (*rows, *columns)]
    if len(rows) > 1 or len(columns) > 1 or any(is_tabled(axis) or not varies(axis.steps[0]) for axis in axes):
        return False
    if len(axes) < 2:
        return all(axis.steps[0] > 0 for axis in axes)
    fast, slow = sorted(axes, key=lambda axis: int(axis.steps[0]))
    return bool(fast.steps[0] == 1 and slow.steps[0] >= fast.extent)


def _blas_can_read(matrix: np.ndarray) -> bool:
    (rows, columns), (down, across), size = matrix.shape[-2:], matrix.strides[-2:], matrix.itemsize
    return (
        rows == 1
        or columns == 1
        or (across == size and down >= columns * size)
        or (down == size and across >= rows * size)
    )


def _shrink(shape: list[int], axes: range, limit: int) -> None:
    """Cut these axes, slowest first, until they span at most `limit` cells."""
    for axis in reversed(axes):
        shape[axis] = max(1, min(shape[axis], limit))
        limit //= shape[axis]


def _split(values: np.ndarray, limbs: int) -> list[np.ndarray]:
    """Digits in base 2**_LIMB_BITS as float64, least first. The last carries the sign."""
    digits = [(values >> _LIMB_BITS * limb) & (2**_LIMB_BITS - 1) for limb in range(limbs - 1)]
    return [digit.astype(_FLOAT64) for digit in (*digits, values >> _LIMB_BITS * (limbs - 1))]
