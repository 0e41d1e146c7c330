"""An aggregate whose mask says which bin each cell is in visits each cell once, and not once for every bin."""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from einquery_kernels.formula import EMPTY_REDUCTIONS, Op
from einquery_server.graph.axes import Axis, Index, cells, extents, union
from einquery_server.graph.bins import INT32, Binned, bin_choice
from einquery_server.graph.nodes import Aggregate, store
from einquery_server.graph.positions import looked_up
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.terms import FLOAT64, Node, Term, all_of, apply, const, read, select, total

_MOST_BINS = 1 << 30


def bin_aggregates(graph: Graph) -> Graph:
    def rule(_: Node, node: Node) -> Term | None:
        return _binned(node) if isinstance(node, Aggregate) and node.dtype == FLOAT64 else None

    return rewrite(graph, rule)


def _binned(node: Aggregate) -> Term | None:
    choices = {found[0]: (mask, found[1]) for mask in node.masks if (found := bin_choice(mask))}
    codes = {axis: code for axis, (_, code) in choices.items() if axis in node.axes}
    chosen_by = union(code.axes for code in codes.values())
    if not codes or codes.keys() & set(chosen_by) or cells(codes) > _MOST_BINS:
        return None

    def in_own_bin(term: Term) -> Term:
        for axis, code in codes.items():
            term = looked_up(term, [axis], code)
        return term

    masks = [in_own_bin(mask) for mask in node.masks if mask not in [choices[axis][0] for axis in codes]]
    on_codes = [mask for mask in masks if set(mask.axes) <= set(chosen_by)]
    values = _for_each_code(node, in_own_bin(node.term), [m for m in masks if m not in on_codes], chosen_by)
    sizes = extents(codes)
    number = total(apply(Op.MUL, code, const(math.prod(sizes[n + 1 :]))) for n, code in enumerate(codes.values()))
    bins = store(select(all_of(on_codes), number, const(-1)), INT32)
    kept, over = [axis for axis in node.axes if axis not in codes], tuple(a for a in chosen_by if a in node.over)
    binned = Binned((*kept, Axis("bin", cells(codes))), FLOAT64, node.op, values, bins, over)
    return read(binned, (*kept, Index(tuple(codes), np.arange(cells(codes)).reshape(sizes))))


def _for_each_code(node: Aggregate, term: Term, masks: list[Term], chosen_by: tuple[Axis, ...]) -> Term:
    """The aggregate over just the axes along which the bin stays the same. That may be a contraction.

    `choose_contractions` runs next, and gives the reduction's identity where no cell passes.
    """
    over = tuple(axis for axis in node.over if axis not in chosen_by)
    inner = tuple(mask for mask in masks if set(mask.axes) & set(over))
    if over:
        axes = tuple(axis for axis in union(part.axes for part in (term, *inner)) if axis not in over)
        term = read(replace(node, axes=axes, term=term, masks=inner, over=over), axes)
    return select(all_of(mask for mask in masks if mask not in inner), term, const(EMPTY_REDUCTIONS[node.op]))
