"""Cut a product into panels whose residues fit a workspace. The sums are exact, so any cut gives the same bits."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from einquery_kernels.ops.contract.ozaki.jobs import MOST_TERMS, STEP, TILE_N
from einquery_kernels.ops.contract.ozaki.moduli import MODULI

LEAST_EXTENT = 64  # of M, N and K. In a thinner product, taking residues costs more than any card's float64

_MOST_RESERVED = 1 << 30
_MOST_WORKSPACE = 1 << 35  # keeps every count of blocks within int32
_UNITS = (1, TILE_N, TILE_N, STEP)


class Shape(NamedTuple):
    batches: int
    rows: int
    columns: int
    terms: int


class Panel(NamedTuple):
    batches: range
    rows: range
    columns: range
    terms: range


def reserved_bytes(operand_bytes: int) -> int:
    """The workspace that a product claims even if that evicts other things. It takes more only where there is room."""
    return min(operand_bytes // 2, _MOST_RESERVED)


def padded(extent: int, unit: int) -> int:
    return -(-extent // unit) * unit


def residue_bytes(batches: int, rows: int, terms: int) -> int:
    """Of an operand. The host does not learn how many moduli are in use, so there is room for all."""
    return len(MODULI) * batches * padded(rows, TILE_N) * padded(terms, STEP)


def product_bytes(shape: Shape) -> int:
    return len(MODULI) * shape.batches * padded(shape.rows, TILE_N) * padded(shape.columns, TILE_N)


def workspace_bytes(shape: Shape) -> int:
    sides = (residue_bytes(shape.batches, rows, shape.terms) for rows in (shape.rows, shape.columns))
    return sum(sides) + product_bytes(shape)


def largest_panel(whole: Shape, room: int) -> Shape:
    """Batches are cut first, and then the longest side. The smallest panel is given even if it does not fit."""
    cuts = [1, 1, 1, -(-whole.terms // MOST_TERMS)]
    while True:
        shape = Shape(*(min(x, padded(-(-x // n), unit)) for x, n, unit in zip(whole, cuts, _UNITS, strict=True)))
        divisible = [axis for axis in range(4) if shape[axis] > _UNITS[axis]]
        if workspace_bytes(shape) <= min(room, _MOST_WORKSPACE) or not divisible:
            return shape
        cuts[0 if 0 in divisible else max(divisible, key=lambda axis: (shape[axis], axis))] *= 2


def panels(whole: Shape, most: Shape) -> Iterator[Panel]:
    """The terms change fastest, so that each panel of the result is finished before the next begins."""
    runs = ([range(x)[start : start + n] for start in range(0, x, n)] for x, n in zip(whole, most, strict=True))
    return itertools.starmap(Panel, itertools.product(*runs))
