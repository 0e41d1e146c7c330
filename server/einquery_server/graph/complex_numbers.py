"""Complex numbers as real ones. A complex term has the axis PART, along which lie its real and imaginary parts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.graph.axes import FIRST, Axis, Index
from einquery_server.graph.inputs import constant
from einquery_server.graph.nodes import laid_out
from einquery_server.graph.terms import FALSE, Read, Substitution, Term, apply, select

PART = Axis("re/im", 2)

_SUMMED_PART = Axis("re/im'", 2)
_REAL, _IMAGINARY = {PART: FIRST}, {PART: Index((), np.ones((), np.int64))}
_IS_REAL = constant(np.array([True, False]), [PART])
_SIGNS = constant(np.array([[0.0, 1.0], [-1.0, 0.0]]), [_SUMMED_PART, PART])


def real_dtype(dtype: np.dtype) -> np.dtype:
    """That of a complex type's parts, or else the type itself."""
    return np.dtype(f"f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def as_complex(term: Term) -> Term:
    return term if PART in term.axes else select(_IS_REAL, term, FALSE)


def real_factors(a: Term, b: Term, summed: Sequence[Axis], dtype: np.dtype) -> tuple[Term, Read]:
    """Two real terms whose contraction is that of two complex ones over the `summed` axes.

    Each cell of `b` becomes the matrix [[re, im], [-im, re]], which the pair (re, im) of `a` multiplies. That is laid
    out as the right-hand side of one matrix product, with four real multiply-adds for each complex one.
    """
    real, imaginary = (Substitution(part).term(b) for part in (_REAL, _IMAGINARY))
    matrix = select(apply(Op.EQ, _SIGNS, FALSE), real, apply(Op.MUL, _SIGNS, imaginary))
    batch = [axis for axis in a.axes if axis in b.axes and axis not in summed and axis is not PART]
    free = [axis for axis in b.axes if axis not in a.axes]
    rows = [axis for axis in a.axes if axis in summed and axis in b.axes]
    return Substitution({PART: _SUMMED_PART}).term(a), laid_out(
        matrix, (*batch, *rows, _SUMMED_PART, *free, PART), dtype
    )
