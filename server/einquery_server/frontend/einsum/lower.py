"""An equation over operands, as a frame."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.database.sql.names import fold
from einquery_server.frontend.bound.types import SqlType
from einquery_server.frontend.einsum.align import Align, Aligned, align
from einquery_server.frontend.einsum.equation import Equation, invalid
from einquery_server.frontend.einsum.operands import ABSENT, Dimension, Operand, result_dtype
from einquery_server.frontend.einsum.sparse import along_entries, sparse_contraction
from einquery_server.frontend.frame import Frame, Labelled, Numeric, RowOrder
from einquery_server.frontend.planner import Planner
from einquery_server.graph.axes import Axis, Index, Position, cells, extents, union, unravel
from einquery_server.graph.inputs import constant
from einquery_server.graph.nodes import Contraction, anywhere, contract, reduce, store
from einquery_server.graph.terms import (
    EXACT_IN_FLOAT64,
    FALSE,
    FLOAT64,
    INT64,
    Read,
    Substitution,
    Term,
    all_of,
    apply,
    const,
    read,
    select,
)
from einquery_server.tensor.grid import Labels
from einquery_server.tensor.handle import Tensor

_INT64_MAX = 2**63 - 1


@dataclass(frozen=True)
class Einsum:
    frame: Frame  # its guard trips if an integer overflows
    names: tuple[str, ...]
    dtype: np.dtype
    positional: tuple[bool, ...]


def column_names(equation: Equation) -> tuple[str, ...]:
    """The output indices and `v`. SQL ignores case, so an index that would clash with another name gains a `_`."""
    names: list[str] = []
    for name in ("".join(group) for group in equation.groups):
        while fold(name) in ("v", *map(fold, names)):
            name += "_"
        names.append(name)
    return (*names, "v")


def lower_einsum(
    planner: Planner,
    equation: Equation,
    operands: Sequence[Operand],
    how: Align = "exact",
    alpha: float = 1,
    addend: tuple[float, Operand] | None = None,
) -> Einsum:
    """`alpha` times the contraction, plus the addend: a factor and an operand with the result's axes."""
    uses: dict[str, list[tuple[int, int]]] = {}
    for number, indices in enumerate(equation.inputs):
        for place, index in enumerate(indices):
            uses.setdefault(index, []).append((number, place))
    aligned: dict[str, Aligned] = {}
    for index, places in uses.items():
        dimensions = [operands[number].dimensions[place] for number, place in places]
        for number, indices in enumerate(equation.inputs):
            own = {
                (d.extent, d.positional)
                for i, d in zip(indices, operands[number].dimensions, strict=True)
                if i == index
            }
            if len(own) > 1 and all(positional for _, positional in own):
                raise invalid(f"{operands[number].name} repeats the index {index!r} on axes of different extents")
        aligned[index] = align(planner, index, dimensions, [operands[number].name for number, _ in places], how)
    reads, positions = [], []
    for number, (operand, indices) in enumerate(zip(operands, equation.inputs, strict=True)):
        axes = [(aligned[index], uses[index].index((number, place))) for place, index in enumerate(indices)]
        reads.append(_aligned_read(operand, axes))
        for dimension, (along, use) in zip(operand.dimensions, axes, strict=True):
            if dimension.entries and (at := along_entries(dimension, along, use)):
                positions.append((along.axis, at))
    out = [aligned[index].axis for index in equation.output]
    planner.require_room(max(cells(out), *extents(out), 0), "the result")
    dtype = result_dtype([operand.dtype for operand in (*operands, *(addend[1:] if addend else ()))])
    beta = addend[0] if addend else 0
    if dtype == INT64 and not (float(alpha).is_integer() and float(beta).is_integer()):
        dtype = FLOAT64
    summed = [a.axis for index, a in aligned.items() if index not in equation.output]
    magnitudes, guards = [operand.magnitude for operand in operands], tuple[Term, ...]()
    if positions and cells([*out, *summed]):
        exact = magnitudes if dtype == INT64 else None
        total, bound = sparse_contraction(planner, reads, positions, out, summed, exact)
    else:
        total, guards, bound = _contract(planner, reads, out, summed, dtype, magnitudes)
    results = [_folded(group, aligned) for group in equation.groups]
    if len(results) < len(out):
        total = _unfolded_read(total, [[aligned[index].axis for index in group] for group in equation.groups], results)
    if alpha != 1 or addend:
        old = None
        if addend:
            results, total, old = _align_addend(planner, results, total, addend[1], how)
        total, guards, bound = _scaled(
            total, alpha, old, beta, dtype, guards, bound, addend[1].magnitude if addend else 0
        )
    keys = [Labelled(r.dimension.type, Labels(r.dimension.labels), r.axis, r.axis.name) for r in results]
    value = Numeric(SqlType.of(dtype), total, bounds=(-bound, bound))
    frame = Frame(tuple(result.axis for result in results), (*keys, value), (), RowOrder.GRID, 1, guards, True)
    return Einsum(frame, column_names(equation), dtype, tuple(result.dimension.positional for result in results))


def _aligned_read(operand: Operand, axes: Sequence[tuple[Aligned, int]]) -> Read:
    """The operand over the shared axes, with 0 at the labels that it lacks."""
    mapping: dict[Axis, Position] = {}
    masks: list[Term] = []
    for dimension, (aligned, number) in zip(operand.dimensions, axes, strict=True):
        if dimension.entries:
            continue
        if (lookup := aligned.lookups[number]) is None:
            mapping |= {dimension.axis: aligned.axis} if dimension.axis else {}
            continue
        table, filled = lookup
        table, filled = np.maximum(table, 0), filled & (table != ABSENT)
        own: tuple[Axis, ...] = (aligned.axis,)
        if table.shape[1] > 1:
            own += (Axis(f"{aligned.axis.name}#", table.shape[1]),)
        if dimension.axis is not None:
            mapping[dimension.axis] = Index(own, table.reshape(extents(own)))
        if not filled.all():
            masks.append(constant((filled.reshape(extents(own))), own))
    if any(not dimension.extent for dimension in operand.dimensions):
        return constant(Tensor(np.zeros(1, operand.dtype), ()), ())
    source = Substitution(mapping).term(operand.term)
    assert isinstance(source, Read)
    if not masks:
        return source
    if operand.magnitude > EXACT_IN_FLOAT64:
        mask = store(all_of(masks))
        return contract([source, mask], union([source.axes, mask.axes]), INT64, "full", operand.magnitude)
    return store(select(all_of(masks), source, FALSE), operand.dtype)


def _contract(
    planner: Planner, reads: list[Read], out: list[Axis], summed: list[Axis], dtype: np.dtype, magnitudes: list[int]
) -> tuple[Term, tuple[Term, ...], int]:
    present = union(source.axes for source in reads)
    if not cells([*out, *summed, *present]):
        return FALSE, (), 0
    for axis in (axis for axis in summed if axis not in present and axis.extent > 1):
        reads = [*reads, constant((np.ones(axis.extent, np.int8)), [axis])]
    kept = [axis for axis in out if axis in present]
    if len(reads) == 1 and len(kept) == len(present) and reads[0].node.dtype != np.uint64:
        return reads[0], (), magnitudes[0]
    if dtype != INT64:
        if len(reads) == 1:
            return reduce("sum", reads[0], kept), (), 0
        return contract(reads, kept, dtype, planner.precision), (), 0
    bound = math.prod(magnitudes) * cells(axis for axis in union([present, summed]) if axis not in out)
    total = contract(reads, kept, INT64, "full", min(bound, _INT64_MAX))
    if bound <= _INT64_MAX:
        return total, (), bound
    return total, (_overflow_guard(reads, kept, total),), _INT64_MAX


def _overflow_guard(reads: list[Read], out: list[Axis], wrapped: Term) -> Term:
    """int64 sums wrap, which moves them by a multiple of 2^64. A float64 estimate shows whether they have."""
    estimate = contract(reads, out, FLOAT64, "full")
    sizes = contract([store(apply(Op.ABS, source)) for source in reads], out, FLOAT64, "full")
    count = cells(axis for axis in union(source.axes for source in reads) if axis not in out)
    error = apply(Op.MUL, sizes, const((count + 2 * len(reads)) * 2.0**-52))
    gap = apply(Op.ADD, apply(Op.ABS, apply(Op.SUB, estimate, wrapped)), error)
    return anywhere(apply(Op.LT, const(2.0**63), gap))


def _folded(group: Sequence[str], aligned: dict[str, Aligned]) -> Aligned:
    if len(group) == 1:
        return aligned[group[0]]
    axis = Axis("".join(group), cells(aligned[index].axis for index in group))
    return Aligned(Dimension(axis.extent, axis), axis)


def _unfolded_read(total: Term, groups: list[list[Axis]], results: list[Aligned]) -> Term:
    mapping: dict[Axis, Position] = {}
    for group, result in zip(groups, results, strict=True):
        if len(group) > 1 and result.axis.extent:
            parts = unravel(result.axis.table, group)
            mapping |= {axis: Index((result.axis,), part) for axis, part in zip(group, parts, strict=True)}
    return Substitution(mapping).term(total)


def _align_addend(
    planner: Planner, results: list[Aligned], total: Term, addend: Operand, how: Align
) -> tuple[list[Aligned], Term, Read]:
    if len(addend.dimensions) != len(results):
        raise invalid(f"{addend.name} has {len(addend.dimensions)} axes, but the result has {len(results)}")
    own = [result.dimension for result in results]
    merged = [
        align(planner, result.axis.name, pair, ["the result", addend.name], how)
        for result, pair in zip(results, zip(own, addend.dimensions, strict=True), strict=True)
    ]
    stored = total if isinstance(total, Read) else store(total)
    dtype = stored.node.dtype
    result = Operand("the result", stored, tuple(own), dtype, _INT64_MAX if dtype == INT64 else 0)
    old = _aligned_read(addend, [(axis, 1) for axis in merged])
    axes = [axis.axis for axis in merged]
    if not set(old.axes) <= set(axes):
        old = contract([old], [a for a in axes if a in old.axes], result_dtype([addend.dtype]), "full")
    return merged, _aligned_read(result, [(axis, 0) for axis in merged]), old


def _scaled(
    total: Term,
    alpha: float,
    old: Read | None,
    beta: float,
    dtype: np.dtype,
    guards: tuple[Term, ...],
    bound: int,
    old_bound: int,
) -> tuple[Term, tuple[Term, ...], int]:
    value = apply(Op.ADD, apply(Op.MUL, total, const(alpha)), apply(Op.MUL, old, const(beta)) if old else FALSE)
    bound = abs(int(alpha)) * bound + abs(int(beta)) * old_bound if dtype == INT64 else 0
    if bound <= EXACT_IN_FLOAT64:
        return _in_epilogue(total, alpha, old, beta, dtype) or value, guards, bound
    if max(abs(alpha), abs(beta)) > EXACT_IN_FLOAT64:
        raise invalid("with integer operands, alpha and beta must be at most 2^53 in size")
    axes = value.axes
    exact = read(Contraction(axes, INT64, (total,), "full", _INT64_MAX, alpha, beta if old else 0, old), axes)
    sizes = apply(Op.ADD, apply(Op.ABS, apply(Op.MUL, total, const(alpha))), apply(Op.ABS, value))
    gap = apply(Op.ADD, apply(Op.ABS, apply(Op.SUB, value, exact)), apply(Op.MUL, sizes, const(2.0**-50)))
    return exact, (*guards, anywhere(apply(Op.LT, const(2.0**63), gap))), min(bound, _INT64_MAX)


def _in_epilogue(total: Term, alpha: float, old: Read | None, beta: float, dtype: np.dtype) -> Read | None:
    """The contraction that made `total` scales and adds as it stores, if its result is read as it stands."""
    if not (isinstance(total, Read) and isinstance(total.node, Contraction) and total.at == total.axes):
        return None
    if total.node.dtype != dtype or (old and not set(old.axes) <= set(total.axes)):
        return None
    addend = old and Substitution(dict(zip(total.axes, total.node.axes, strict=True))).term(old)
    return read(replace(total.node, alpha=alpha, beta=beta if old else 0, addend=addend), total.axes)
