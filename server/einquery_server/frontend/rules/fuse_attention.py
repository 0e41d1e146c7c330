"""Attention in one kernel: a softmax of one product, multiplied into another, with the scores never stored.

SQL writes it as `SUM(p * v)` with `p = w / SUM(w)`, or as `SUM(w * v) / SUM(w)`. In both, `w = exp(s - MAX(s))` and
`s` is a scaled sum of `q * k`. The rule looks through the reductions that planning has noted, so it does not matter
whether they were windows or joins, nor how many CTEs lie between them.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from einquery_kernels.formula import Op, Reduction
from einquery_server.frontend import steps, terms
from einquery_server.frontend.planner import Planner, Reduced
from einquery_server.frontend.terms import Apply, Axis, Const, Read, Substitution, Term, is_op
from einquery_server.frontend.views import folded_view, host_cells, is_on_host
from einquery_server.runtime.steps import FLOAT64, Attention, Contract


def attend(planner: Planner, term: Term, masks: Sequence[Term], over: Sequence[Axis]) -> Term | None:
    """The sum of `w / SUM(w) * v`, if that is what the term is."""
    for share, value in _either_order(term):
        if is_op(share, Op.DIV) and _reduces(planner, share.args[1], "sum", share.args[0], masks, over):
            return _attention(planner, share.args[0], value, masks, over)
    return None


def normalise_last(planner: Planner, term: Term) -> Term | None:
    """`SUM(w * v) / SUM(w)`, if that is what the term is."""
    if not is_op(term, Op.DIV) or not (opened := _open(planner, term.args[0], "sum")):
        return None
    summed, masks, over = opened
    for weight, value in _either_order(summed):
        if _reduces(planner, term.args[1], "sum", weight, masks, over):
            return _attention(planner, weight, value, masks, over)
    return None


def prefix_lengths(planner: Planner, mask: Term, along: Axis) -> tuple[tuple[Axis, ...], np.ndarray] | None:
    """For a mask that passes just the first few positions of an axis: its other axes, and how many for each cell."""
    others = tuple(axis for axis in mask.axes if axis is not along)
    if is_on_host(mask):
        passes = host_cells(mask, (*others, along))
        return None if (passes[..., 1:] > passes[..., :-1]).any() else (others, np.asarray(passes.sum(-1)))
    if not (isinstance(mask, Apply) and mask.op in (Op.LT, Op.LE) and all(map(is_on_host, mask.args))):
        return None
    if mask.args[0].axes != (along,) or along in mask.args[1].axes:
        return None
    planner.inspect(mask)
    keys, limits = host_cells(mask.args[0], [along]), host_cells(mask.args[1], others)
    if not (keys[1:] >= keys[:-1]).all():
        return None
    return others, np.searchsorted(keys, limits, "left" if mask.op == Op.LT else "right")


def _attention(planner: Planner, weight: Term, value: Term, masks: Sequence[Term], over: Sequence[Axis]) -> Term | None:
    if not (is_op(weight, Op.EXP) and is_op(weight.args[0], Op.SUB)):
        return None
    score, peak = weight.args[0].args
    if not _reduces(planner, peak, "max", score, masks, over):
        return None
    scale, product = _unscaled(score)
    # Only a bare contraction: one that is checked afterwards has masks or factors that the kernel knows nothing of.
    opened = (
        _open(planner, product, "sum") if isinstance(product, Read) and isinstance(product.step, Contract) else None
    )
    if not opened or opened[1] or not math.isfinite(scale):
        return None
    dot, _, features = opened
    for query, key in _either_order(dot.args[0] if is_op(dot, Op.TO_FLOAT32) else dot):
        if set(over) & set(query.axes) or not set(over) <= set(key.axes):
            continue
        rows = [axis for axis in query.axes if axis not in (*key.axes, *value.axes, *features)]
        outputs = [axis for axis in value.axes if axis not in (*score.axes, *over)]
        batch = [axis for axis in score.axes if axis not in (*rows, *over)]
        limits = None
        if masks:
            prefix = prefix_lengths(planner, masks[0], over[0]) if len(masks) == len(over) == 1 else None
            if not prefix or not set(prefix[0]) <= set(rows):
                return None
            limits = np.broadcast_to(terms.spread(prefix[1], prefix[0], rows), terms.extents(rows)).flatten()
            limits.flags.writeable = False  # so that a device knows it again at a glance
        if not (rows and outputs):
            return None
        groups = (batch, rows, features), (batch, over, features), (batch, over, outputs)
        operands = tuple(folded_view(steps.store(t), g) for t, g in zip((query, key, value), groups, strict=True))
        axes = (*batch, *rows, *outputs)
        return terms.read(Attention(terms.extents(axes), FLOAT64, operands, scale, limits, planner.precision), axes)
    return None


def _either_order(term: Term) -> list[tuple[Term, ...]]:
    return [term.args, term.args[::-1]] if is_op(term, Op.MUL) else []


def _unscaled(term: Term) -> tuple[float, Term]:
    for factor, rest in _either_order(term):
        if isinstance(factor, Const):
            scale, inner = _unscaled(rest)
            return scale * factor.value, inner
    if is_op(term, Op.DIV) and isinstance(divisor := term.args[1], Const) and divisor.value:
        scale, inner = _unscaled(term.args[0])
        return scale / divisor.value, inner
    return 1, term


def _noted(planner: Planner, term: Term, reduction: Reduction) -> tuple[Read, Reduced] | None:
    noted = planner.reductions.get(term.step) if isinstance(term, Read) else None
    return (term, noted) if noted and isinstance(term, Read) and noted.reduction == reduction else None


def _open(
    planner: Planner, term: Term, reduction: Reduction, over: Sequence[Axis] | None = None
) -> tuple[Term, tuple[Term, ...], tuple[Axis, ...]] | None:
    """What a read of a reduction reduces, in terms of the reader's axes and `over`; with its masks and those axes."""
    if not (found := _noted(planner, term, reduction)):
        return None
    source, noted = found
    axes = tuple(Axis(axis.name, axis.extent) for axis in noted.over) if over is None else tuple(over)
    if terms.extents(axes) != terms.extents(noted.over):
        return None
    substitution = Substitution(dict(zip((*noted.kept, *noted.over), (*source.at, *axes), strict=True)))
    return substitution.term(noted.term), tuple(map(substitution.term, noted.masks)), axes


def _reduces(
    planner: Planner, term: Term, reduction: Reduction, of: Term, masks: Sequence[Term], over: Sequence[Axis]
) -> bool:
    """Whether a term is that reduction of just this term, under just these masks."""
    opened = _open(planner, term, reduction, over)
    return opened is not None and opened[0] is of and set(opened[1]) == set(masks) and not set(term.axes) & set(over)
