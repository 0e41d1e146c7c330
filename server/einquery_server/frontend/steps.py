"""Give terms to kernels: each function here adds a step to the program, and returns a read of its result."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from einquery_kernels.backend import Precision
from einquery_kernels.formula import MAX_INPUTS, MAX_INSTRUCTIONS, Formula, Instruction, Op, Reduction
from einquery_kernels.layout import Strided
from einquery_server.frontend import terms
from einquery_server.frontend.rules.fuse_rows import fuse_rows
from einquery_server.frontend.terms import Apply, Axis, Const, Index, Position, Read, Term, apply, cells, extents, read
from einquery_server.frontend.views import view
from einquery_server.runtime.steps import BOOL, FLOAT64, Contract, Copy, Fallback, Map, Operand, Reduce, Step
from einquery_server.tensor.handle import Tensor

ONE = terms.read_tensor(Tensor(np.ones(1, np.int8), ()), ())


def fit(term: Term) -> Term:
    """The same value, with enough of it stored that one kernel can do the rest."""
    if not isinstance(term, Apply) or _fits(term):
        return term
    term = apply(term.op, *map(fit, term.args))
    while isinstance(term, Apply) and not _fits(term):
        largest = max(term.args, key=lambda arg: len(arg.parts) + 8 * len(arg.reads))
        stored = store(largest)
        term = apply(term.op, *(stored if arg is largest else arg for arg in term.args))
    return term


def _fits(term: Term) -> bool:
    return len(term.parts) < MAX_INSTRUCTIONS and len(term.reads) <= MAX_INPUTS


def store(term: Term, dtype: np.dtype | None = None) -> Read:
    """The term's value as a read: of a new buffer, unless it is a read already."""
    if isinstance(term, Read) and dtype in (None, term.step.dtype):
        return term
    if gather := _shared_gather(term):
        return _store_before_gather(term, dtype, *gather)
    return compact(term, dtype)


def compact(term: Term, dtype: np.dtype | None = None) -> Read:
    """The term's value as a read of a buffer with one cell for each of its own, even if it is a read already."""
    axes = memory_order(term, term.axes)
    own = term.step.dtype if isinstance(term, Read) else BOOL if term.is_truth else FLOAT64
    return read(whole(term, axes, dtype or own), axes)


def whole(term: Term, axes: Sequence[Axis], dtype: np.dtype) -> Step:
    """A step whose result is the term's value over the axes, in row-major order."""
    shape = extents(axes)
    if isinstance(term, Read):
        operand = view(term, axes)
        row_major = Step(shape, dtype, ()).modes
        if operand.step.dtype == dtype and operand.modes == operand.step.modes == row_major and not operand.offset:
            return operand.step
        return Copy(shape, dtype, (operand,))
    formula, operands = _compile(term, axes)
    return _shared(fuse_rows(Map(shape, dtype, operands, formula)))


def reduce(reduction: Reduction, term: Term, kept: Sequence[Axis]) -> Term:
    """Reduce a term over those of its axes that are not kept."""
    own = tuple(axis for axis in kept if axis in term.axes)
    over = memory_order(term, [axis for axis in term.axes if axis not in kept])
    if not over:
        return term
    formula, operands = _compile(term, (*own, *over))
    return read(_shared(Reduce(extents(own), FLOAT64, operands, reduction, formula)), own)


def contract(
    a: Read,
    b: Read,
    out: Sequence[Axis],
    dtype: np.dtype,
    precision: Precision = "full",
    magnitudes: tuple[int, int] | None = None,
) -> Read:
    """Sum the product of two reads over the axes that are not in `out`."""
    number = {axis: n for n, axis in enumerate(terms.union([out, a.axes, b.axes]))}
    a_axes = terms.union([a.axes, (axis for axis in number if axis not in b.axes or axis not in out)])
    b_axes = terms.union([b.axes, (axis for axis in number if axis not in out)])
    a_indices, b_indices, out_indices = (tuple(number[axis] for axis in axes) for axes in (a_axes, b_axes, out))
    operands = (view(a, a_axes), view(b, b_axes))
    return read(Contract(extents(out), dtype, operands, a_indices, b_indices, out_indices, precision, magnitudes), out)


def anywhere(condition: Term) -> Step:
    """A scalar that is positive if the condition holds for any cell."""
    return whole(reduce("max", condition, ()), (), FLOAT64)


def fresh(term: Term) -> Read:
    """The term's value as a read of the whole of a float64 buffer, which is what `either` takes."""
    stored = store(term, FLOAT64)
    return stored if stored.at == stored.axes else read(whole(term, term.axes, FLOAT64), term.axes)


def either(fast: Read, unless: Term, plan_careful: Callable[[], Term]) -> Read:
    """A freshly stored result, unless the condition holds for any cell; then what `plan_careful` gives."""
    step, axes = fast.step, fast.axes
    operands = (Operand.whole(step), Operand.whole(anywhere(unless)))
    return read(
        Fallback(step.shape, step.dtype, operands, plan_fallback=lambda: whole(plan_careful(), axes, step.dtype)), axes
    )


def memory_order(term: Term, axes: Iterable[Axis]) -> tuple[Axis, ...]:
    """The axes, slowest first, as the largest read of the term has them."""
    largest = max(term.reads, key=lambda source: cells(source.axes), default=ONE)
    strides = {
        axis: abs(mode.stride[0])
        for mode, at in zip(largest.step.modes, largest.at, strict=True)
        for axis in at.axes
        if isinstance(mode, Strided) and mode.stride
    }
    return tuple(sorted(axes, key=lambda axis: -strides.get(axis, np.inf)))


def _shared(step: Map | Reduce) -> Step:
    """An equal step that is already in the program, if there is one."""
    operands = tuple((id(operand.step), operand.modes, operand.offset) for operand in step.operands)
    kind = step.reduction if isinstance(step, Reduce) else step.row_modes
    return terms.intern((kind, step.shape, step.dtype, repr(step.formula), operands), step)


def _compile(term: Term, axes: Sequence[Axis]) -> tuple[Formula, tuple[Operand, ...]]:
    term = fit(term)
    if not term.reads:
        term = apply(Op.SELECT, ONE, term, ONE)  # a kernel takes its shape from an input
    numbers: dict[Term, int] = {}
    formula: list[Instruction] = []
    operands: list[Operand] = []
    for part in (*term.parts, term):
        numbers[part] = len(formula)
        if isinstance(part, Read):
            formula.append(Instruction(Op.INPUT, (), len(operands)))
            operands.append(view(part, axes))
        elif isinstance(part, Const):
            formula.append(Instruction(Op.CONSTANT, (), part.value))
        elif isinstance(part, Apply):
            formula.append(Instruction(part.op, tuple(numbers[arg] for arg in part.args)))
    return tuple(formula), tuple(operands)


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
    table = terms.table_over(position, leader.axes)
    lookup = np.zeros(size, np.int64)
    lookup[leader.table] = table
    return lookup if (lookup[leader.table] == table).all() else None


def _store_before_gather(term: Term, dtype: np.dtype | None, leader: Index, followers: list[Position]) -> Read:
    axis = Axis("+".join(own.name for own in leader.axes), int(leader.table.max()) + 1)
    moved = {at: Index((axis,), np.asarray(_follow(at, leader, axis.extent))) for at in followers}
    rebuilt: dict[Term, Term] = {}
    for part in (*term.parts, term):
        if isinstance(part, Read):
            rebuilt[part] = read(part.step, (moved.get(at, at) for at in part.at))
        else:
            rebuilt[part] = apply(part.op, *(rebuilt[arg] for arg in part.args)) if isinstance(part, Apply) else part
    stored = store(rebuilt[term], dtype)
    return read(stored.step, map(terms.Substitution({axis: leader}).position, stored.at))
