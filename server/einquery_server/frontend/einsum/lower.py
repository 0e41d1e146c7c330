"""An equation over operands, as a frame."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from einquery.wire import MAX_RANK
from einquery_kernels.formula import Op
from einquery_server.database.sql.names import fold
from einquery_server.frontend.bound.types import SqlType
from einquery_server.frontend.einsum.align import Align, Aligned, align
from einquery_server.frontend.einsum.equation import Equation, invalid
from einquery_server.frontend.einsum.network import Network, Optimize, Slicing, check_path
from einquery_server.frontend.einsum.operands import ABSENT, Dimension, Operand, result_dtype
from einquery_server.frontend.einsum.sparse import along_entries, sparse_contraction
from einquery_server.frontend.frame import Frame, Labelled, Numeric, RowOrder
from einquery_server.frontend.planner import Planner
from einquery_server.graph.axes import Axis, Index, Position, cells, extents, union, unravel
from einquery_server.graph.complex_numbers import PART, as_complex, real_dtype
from einquery_server.graph.declined import Declined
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
_MOST_SPARSE_OPERANDS = 256  # of a product that is summed over a sparse table's entries, as one formula
_WIDTH_OF_KIND = {"b": 0, "i": 0, "u": 0, "f": 1, "V": 1, "c": 2}


@dataclass(frozen=True)
class Choices:
    """What a request can ask for beside its equation and its operands."""

    align: Align = "exact"
    alpha: float = 1
    beta: float = 0
    addend: Operand | None = None  # it has the result's axes
    dtype: np.dtype | None = None
    optimize: Optimize = "auto"
    slicing: Slicing | None = None


_DEFAULTS = Choices()


@dataclass(frozen=True)
class Einsum:
    frame: Frame  # its guard trips if an integer overflows. If the result is complex, its last axis is PART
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
    planner: Planner, equation: Equation, operands: Sequence[Operand], choices: Choices = _DEFAULTS
) -> Einsum:
    """`alpha` times the contraction, plus `beta` times the addend."""
    how, alpha, beta, addend = choices.align, choices.alpha, choices.beta, choices.addend
    check_path(choices.optimize, len(operands))
    typed = _result_dtype([*operands, *filter(None, [addend])], choices)
    dtype, part = INT64 if typed.kind in "biu" else real_dtype(typed), [PART] * (typed.kind == "c")
    if len(output := equation.output) + len(part) > MAX_RANK:
        raise invalid(f"the output has {len(output):,} indices, and may have at most {MAX_RANK - len(part)}")
    aligned, reads, positions = _aligned_operands(planner, equation, operands, how)
    out = [*(aligned[index].axis for index in output), *part]
    planner.require_room(max(cells(out), *extents(out), 0), "the result")
    summed = [a.axis for index, a in aligned.items() if index not in output]
    magnitudes, guards = [operand.magnitude for operand in operands], tuple[Term, ...]()
    if positions and cells([*out, *summed]):
        if sum(PART in source.axes for source in reads) > 1 or len(reads) > _MOST_SPARSE_OPERANDS:
            raise Declined("a sparse operand cannot be read through its entries in this product")
        kept = [axis for axis in out if axis is not PART or any(PART in source.axes for source in reads)]
        total, bound = sparse_contraction(
            planner, reads, positions, kept, summed, magnitudes if dtype == INT64 else None
        )
    else:
        total, guards, bound = _contract(planner, reads, out, summed, dtype, magnitudes, choices)
    results = [_folded(group, aligned) for group in equation.groups]
    if len(results) < len(output):
        total = _unfolded_read(total, [[aligned[index].axis for index in group] for group in equation.groups], results)
    old = None
    if addend:
        results, total, old = _align_addend(planner, results, total, addend, how)
    if part:
        total, old = as_complex(total), old and store(as_complex(old))
    if alpha != 1 or addend:
        total, guards, bound = _scaled(total, alpha, old, beta, dtype, guards, bound, addend.magnitude if addend else 0)
    if dtype == INT64 and typed != INT64:
        total, guards, bound = _narrowed(total, guards, bound, typed)
    keys = [Labelled(r.dimension.type, Labels(r.dimension.labels), r.axis, r.axis.name) for r in results]
    value = Numeric(SqlType.of(real_dtype(typed)), total, bounds=(-bound, bound))
    frame = Frame((*(result.axis for result in results), *part), (*keys, value), (), RowOrder.GRID, 1, guards, True)
    return Einsum(frame, column_names(equation), typed, tuple(result.dimension.positional for result in results))


def _result_dtype(operands: Sequence[Operand], choices: Choices) -> np.dtype:
    natural = result_dtype(list({operand.dtype for operand in operands}))
    if natural == INT64 and not (float(choices.alpha).is_integer() and float(choices.beta).is_integer()):
        natural = FLOAT64
    if (asked := choices.dtype) is None:
        return natural
    if _WIDTH_OF_KIND[asked.kind] < _WIDTH_OF_KIND[natural.kind]:
        raise invalid(f"the result is {natural}, and cannot be given as {asked}; cast the operands")
    return asked


def _aligned_operands(
    planner: Planner, equation: Equation, operands: Sequence[Operand], how: Align
) -> tuple[dict[str, Aligned], list[Read], list[tuple[Axis, Position]]]:
    """An axis for each index, the operands over those, and where the entries of sparse operands are along them."""
    uses: dict[str, list[tuple[Dimension, str]]] = {}
    numbers: list[list[int]] = []  # of each operand's dimensions, among the uses of their indices
    for operand, indices in zip(operands, equation.inputs, strict=True):
        numbers.append([])
        own: dict[str, Dimension] = {}
        for index, dimension in zip(indices, operand.dimensions, strict=True):
            first = own.setdefault(index, dimension)
            if first.extent != dimension.extent and first.positional and dimension.positional:
                raise invalid(f"{operand.name} repeats the index {index!r} on axes of different extents")
            numbers[-1].append(len(uses.setdefault(index, [])))
            uses[index].append((dimension, operand.name))
    aligned, reads, positions = {}, [], []
    for index, used in uses.items():
        planner.check()
        aligned[index] = align(planner, index, [dimension for dimension, _ in used], [name for _, name in used], how)
    for operand, indices, own_numbers in zip(operands, equation.inputs, numbers, strict=True):
        planner.check()
        axes = [(aligned[index], number) for index, number in zip(indices, own_numbers, strict=True)]
        reads.append(_aligned_read(operand, axes))
        for dimension, (along, use) in zip(operand.dimensions, axes, strict=True):
            if dimension.entries and (at := along_entries(dimension, along, use)):
                positions.append((along.axis, at))
    return aligned, reads, positions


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
        return constant(Tensor(np.zeros(1, real_dtype(operand.dtype)), ()), ())
    source = Substitution(mapping).term(operand.term)
    assert isinstance(source, Read)
    if not masks:
        return source
    if operand.magnitude > EXACT_IN_FLOAT64:
        mask = store(all_of(masks))
        return contract([source, mask], union([source.axes, mask.axes]), INT64, "full", operand.magnitude)
    return store(select(all_of(masks), source, FALSE), real_dtype(operand.dtype))


def _contract(
    planner: Planner,
    reads: list[Read],
    out: list[Axis],
    summed: list[Axis],
    dtype: np.dtype,
    magnitudes: list[int],
    choices: Choices,
) -> tuple[Term, tuple[Term, ...], int]:
    present = {axis for source in reads for axis in source.axes}
    if not all(axis.extent for axis in (*out, *summed, *present)):
        return FALSE, (), 0
    repeats = [axis for axis in summed if axis not in present and axis.extent > 1]
    reads = [*reads, *(constant(np.ones(axis.extent, np.int8), [axis]) for axis in repeats)]
    kept = [axis for axis in out if axis in present]
    if len(reads) == 1 and len(kept) == len(present) and (reads[0].node.dtype != np.uint64 or dtype != INT64):
        return reads[0], (), magnitudes[0] if dtype == INT64 else 0
    if len(reads) == 1 and dtype != INT64:
        return reduce("sum", reads[0], kept), (), 0
    network = Network(planner, reads, kept, choices.optimize, choices.slicing)
    if dtype != INT64:
        return network.contract(reads, dtype, planner.precision), (), 0
    bound = math.prod(magnitudes) * cells({*present, *summed} - {*out})
    total = network.contract(reads, INT64, "full", min(bound, _INT64_MAX))
    if bound <= _INT64_MAX:
        return total, (), bound
    return total, (_overflow_guard(network, reads, total),), _INT64_MAX


def _overflow_guard(network: Network, reads: list[Read], wrapped: Term) -> Term:
    """int64 sums wrap, which moves them by a multiple of 2^64. A float64 estimate shows whether they have."""
    estimate = network.contract(reads, FLOAT64, "full")
    sizes = network.contract([store(apply(Op.ABS, source)) for source in reads], FLOAT64, "full")
    error = apply(Op.MUL, sizes, const((network.additions + 2 * len(reads)) * 2.0**-52))
    gap = apply(Op.ADD, apply(Op.ABS, apply(Op.SUB, estimate, wrapped)), error)
    return anywhere(apply(Op.LT, const(2.0**63), gap))


def _narrowed(total: Term, guards: tuple[Term, ...], bound: int, dtype: np.dtype) -> tuple[Term, tuple[Term, ...], int]:
    """An exact integer in another type than int64. A boolean is true if any of its terms is."""
    if dtype.kind == "b":
        return apply(Op.NOT, apply(Op.EQ, total, FALSE)), guards, 1
    least, greatest = np.iinfo(dtype).min, np.iinfo(dtype).max
    outside = apply(Op.OR, apply(Op.LT, total, const(least)), apply(Op.LT, const(greatest), total))
    return total, (*guards, anywhere(outside)), min(bound, greatest)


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
    axes = [*(axis.axis for axis in merged), PART]
    if not set(old.axes) <= set(axes):
        old = contract([old], [a for a in axes if a in old.axes], real_dtype(result_dtype([addend.dtype])), "full")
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
