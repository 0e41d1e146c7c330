"""Turn a read over named axes into a view of a buffer: the point at which labels become layouts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from einquery_kernels.layout import Mode, Strided, Tabled
from einquery_server.graph.axes import Axis, Position, content, extents, intern, tied
from einquery_server.graph.inputs import offsets
from einquery_server.runtime.steps import Copy, Operand, Step

_DEEPEST_NESTING = 4


def view(step: Step, positions: Sequence[Position], axes: Sequence[Axis]) -> Operand:
    """An operand with one mode for each axis. Axes that the read does not depend on are broadcast."""
    modes: dict[Axis, Mode] = {}
    tangled: list[tuple[tuple[Axis, ...], np.ndarray]] = []
    offset = 0
    for group, dims in tied((at.axes, (mode, at)) for mode, at in zip(step.modes, positions, strict=True)):
        if len(dims) == 1 and isinstance(dims[0][1], Axis):
            modes[group[0]] = dims[0][0]
            continue
        table = offsets(dims, group)
        offset += (first := int(table.flat[0]) if table.size else 0)
        table = table - first
        if (lines := _separate(table)) is None:
            tangled.append((group, table))
        else:
            modes.update(zip(group, map(as_mode, lines), strict=True))
    if tangled:  # an offset that is not a sum over the axes: gather once, through one table for the group
        order = (*(axis for group, _ in tangled for axis in group), *modes)
        names = (*("*".join(axis.name for axis in group) for group, _ in tangled), *(axis.name for axis in modes))
        gather = Operand(step, (*(Tabled(t.ravel()) for _, t in tangled), *modes.values()), offset, names)
        return view(Copy(extents(order), step.dtype, (gather,)), order, axes)
    full = tuple(modes.get(axis) or Strided((axis.extent,), (0,)) for axis in axes)
    return Operand(step, full, offset, tuple(axis.name for axis in axes))


def folded_view(flat: Operand, groups: Sequence[Sequence[Axis]]) -> Operand:
    """From a view with one mode for each axis, one with a mode for each group that counts its cells row-major."""
    modes: list[Mode] = []
    rest = list(flat.modes)
    for group in groups:
        own, rest = rest[: len(group)], rest[len(group) :]
        strided = [mode for mode in reversed(own) if isinstance(mode, Strided)]
        if len(strided) == len(own):
            shape, stride = (sum((getattr(mode, part) for mode in strided), ()) for part in ("shape", "stride"))
            modes.append(Strided(shape or (1,), stride or (0,)))
        else:
            modes.append(as_mode(np.ravel(sum(np.ix_(*(mode.offsets() for mode in own))))))
    return Operand(flat.step, tuple(modes), flat.offset, tuple("*".join(a.name for a in group) for group in groups))


def as_mode(line: np.ndarray) -> Mode:
    """The nested strides that give these offsets, which start at 0, or else the table itself.

    >>> as_mode(np.array([0, -1, 10, 9, 20, 19]))
    Strided(shape=(2, 3), stride=(-1, 10))
    """
    shape: list[int] = []
    stride: list[int] = []
    rest = line
    while len(rest) > 1:
        step = int(rest[1])
        breaks = np.flatnonzero(rest != np.arange(len(rest)) * step)
        run = int(breaks[0]) if len(breaks) else len(rest)
        lines = rest.reshape(-1, run) if len(rest) % run == 0 and len(shape) < _DEEPEST_NESTING else None
        if lines is None or not (lines - lines[:, :1] == lines[0]).all():
            table = np.ascontiguousarray(line, np.int64)
            return intern((Tabled, content(table)), Tabled(table))
        shape.append(run)
        stride.append(step)
        rest = lines[:, 0]
    return Strided(tuple(shape) or (len(line),), tuple(stride) or (0,))


def _separate(table: np.ndarray) -> list[np.ndarray] | None:
    """One line for each dimension, such that the table is their sum, if there are such lines."""
    if not table.size:
        return [np.zeros(extent, np.int64) for extent in table.shape]
    lines = [table[(0,) * n + (slice(None),) + (0,) * (table.ndim - n - 1)] for n in range(table.ndim)]
    return lines if table.ndim < 2 or np.array_equal(sum(np.ix_(*lines)), table) else None
