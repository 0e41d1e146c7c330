"""The kinds of node that compute something, and the functions that make them and give a read of the result."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from einquery_kernels.backend import Precision
from einquery_kernels.formula import MAX_INPUTS, MAX_INSTRUCTIONS
from einquery_kernels.formula import Reduction as Reducer
from einquery_server.graph.axes import Axis, Index, Position, cells, intern, table_over
from einquery_server.graph.inputs import ONE
from einquery_server.graph.terms import BOOL, FLOAT64, Apply, Node, Read, Substitution, Term, apply, map_reads, read


@dataclass(frozen=True, eq=False, repr=False)
class Aggregate(Node):
    """The sum, least or greatest of a term over the cells of `over` that pass the masks, however it is computed.

    Where no cell passes, it may be anything.
    """

    op: Reducer
    term: Term
    masks: tuple[Term, ...]
    over: tuple[Axis, ...]
    magnitude: int | None = None  # for an exact sum of integers, the most that one can be in size
    written: bool = True  # the user can see it, and so can compare it with another


@dataclass(frozen=True, eq=False, repr=False)
class Reduction(Node):
    """One pass that reduces a term over some of its axes, and stores none of its values."""

    op: Reducer
    term: Term
    over: tuple[Axis, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Reductions(Node):
    """Several of them in one pass. The first axis numbers them."""

    ops: tuple[Reducer, ...]
    parts: tuple[Term, ...]
    over: tuple[Axis, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Stored(Node):
    """A term's value in a buffer of its own. ROW operations in it reduce over the last `row_axes` axes."""

    term: Term
    row_axes: int = 0


@dataclass(frozen=True, eq=False, repr=False)
class Contraction(Node):
    """`alpha` times the product of the operands, summed over the axes that the node lacks, plus `beta * addend`."""

    operands: tuple[Term, ...]
    precision: Precision = "full"
    bound: int = 0  # on the size of any integer that is computed on the way; 0 if none is known
    alpha: float = 1
    beta: float = 0
    addend: Term | None = None
    magnitudes: tuple[int, int] | None = None  # of two integer operands
    path: tuple[tuple[int, int], ...] = ()  # the order of its pairs, if that is settled: see `passes/paths.py`
    is_complex: bool = False  # the operands that have the axis `complex_numbers.PART` multiply as complex numbers


@dataclass(frozen=True, eq=False, repr=False)
class Attention(Node):
    """`softmax(scale * query . key) . value` over (*batch, *rows, *outputs). Row `i` sees `limits[i]` keys."""

    query: Term
    key: Term
    value: Term
    batch: tuple[Axis, ...]
    rows: tuple[Axis, ...]
    over: tuple[Axis, ...]
    features: tuple[Axis, ...]
    scale: float
    limits: np.ndarray | None
    precision: Precision


@dataclass(frozen=True, eq=False, repr=False)
class TopK(Node):
    """The best cells of `over`, numbered row-major, along the node's last axis. The first of equals comes first."""

    scores: Term
    over: tuple[Axis, ...]
    largest: bool


@dataclass(frozen=True, eq=False, repr=False)
class Gather(Node):
    """`source` at the cells of `over` that `positions` numbers row-major."""

    source: Term
    over: tuple[Axis, ...]
    positions: Term


@dataclass(frozen=True, eq=False, repr=False)
class Fallback(Node):
    """`fast`, unless the scalar `doubt` is positive. Only then is `careful` computed."""

    fast: Term
    doubt: Term
    careful: Term


def fits(term: Term) -> bool:
    """Whether one kernel can compute it."""
    return len(term.parts) < MAX_INSTRUCTIONS and len(term.reads) <= MAX_INPUTS


def fit(term: Term) -> Term:
    """The same value, with enough of it stored that one kernel can do the rest."""
    if not isinstance(term, Apply) or fits(term):
        return term
    term = apply(term.op, *map(fit, term.args))
    while isinstance(term, Apply) and not fits(term):
        largest = max(term.args, key=lambda arg: len(arg.parts) + 8 * len(arg.reads))
        stored = store(largest)
        term = apply(term.op, *(stored if arg is largest else arg for arg in term.args))
    return term


def store(term: Term, dtype: np.dtype | None = None) -> Read:
    """The term's value as a read: of a new buffer, unless it is a read already."""
    if isinstance(term, Read) and dtype in (None, term.node.dtype):
        return term
    if gather := _shared_gather(term):
        return _store_before_gather(term, dtype, *gather)
    return compact(term, dtype)


def compact(term: Term, dtype: np.dtype | None = None) -> Read:
    """The term's value as a read of a buffer with one cell for each of its own, even if it is a read already."""
    own = term.node.dtype if isinstance(term, Read) else BOOL if term.is_truth else FLOAT64
    return laid_out(term, memory_order(term, term.axes), dtype or own)


def laid_out(term: Term, axes: Sequence[Axis], dtype: np.dtype) -> Read:
    """The term's value in a buffer that is row-major over these axes."""
    return read(intern((Stored, id(term), *map(id, axes), dtype), Stored(tuple(axes), dtype, term)), axes)


def reduce(op: Reducer, term: Term, kept: Sequence[Axis]) -> Term:
    """Reduce a term over those of its axes that are not kept."""
    own = tuple(axis for axis in kept if axis in term.axes)
    over = memory_order(term, [axis for axis in term.axes if axis not in kept])
    if not over:
        return term
    return read(intern((Reduction, op, id(term), *map(id, own)), Reduction(own, FLOAT64, op, term, over)), own)


def contract(
    operands: Sequence[Term], out: Sequence[Axis], dtype: np.dtype, precision: Precision = "full", bound: int = 0
) -> Read:
    return read(Contraction(tuple(out), dtype, tuple(operands), precision, bound), out)


def anywhere(condition: Term) -> Term:
    """A scalar that is positive if the condition holds for any cell."""
    return reduce("max", condition, ())


def fallback(fast: Term, unless: Term, careful: Term) -> Read:
    """`fast`, unless the condition holds for any cell."""
    return read(Fallback(fast.axes, FLOAT64, fast, anywhere(unless), careful), fast.axes)


def memory_order(term: Term, axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The axes, slowest first, as the largest read of the term has them."""
    largest = max(term.reads, key=lambda source: cells(source.axes), default=ONE)
    strides = {
        axis: abs(mode.stride[0])
        for mode, at in zip(largest.node.modes, largest.at, strict=True)
        for axis in at.axes
        if mode.stride
    }
    return tuple(sorted(axes, key=lambda axis: -strides.get(axis, np.inf)))


def _shared_gather(term: Term) -> tuple[Index, list[Position]] | None:
    """An index over several axes that decides every position on them, and has fewer values than they have cells.

    A convolution's `2 * y + p` is one. Storing the term over its values avoids an unrolled copy.
    """
    positions = list(dict.fromkeys(at for source in term.reads for at in source.at))
    for leader in positions:
        if isinstance(leader, Axis) or len(leader.axes) < 2 or not leader.table.size:
            continue
        size = int(leader.table.max()) + 1
        followers = [at for at in positions if set(at.axes) & set(leader.axes)]
        if size < leader.table.size and all(_follow(at, leader, size) is not None for at in followers):
            return leader, followers
    return None


def _follow(position: Position, leader: Index, size: int) -> np.ndarray | None:
    """A position as a function of the leader's value, if it is one."""
    if not set(position.axes) <= set(leader.axes):
        return None
    table = table_over(position, leader.axes)
    lookup = np.zeros(size, np.int64)
    lookup[leader.table] = table
    return lookup if (lookup[leader.table] == table).all() else None


def _store_before_gather(term: Term, dtype: np.dtype | None, leader: Index, followers: list[Position]) -> Read:
    axis = Axis("+".join(own.name for own in leader.axes), int(leader.table.max()) + 1)
    moved = {at: Index((axis,), np.asarray(_follow(at, leader, axis.extent))) for at in followers}
    stored = store(map_reads(term, lambda source: read(source.node, (moved.get(at, at) for at in source.at))), dtype)
    return read(stored.node, map(Substitution({axis: leader}).position, stored.at))
