"""Turn a read over named axes into a view of a buffer: the point at which labels become layouts."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from einquery_kernels.layout import Mode, Strided, Tabled
from einquery_server.frontend.terms import Axis, Position, Read, Term, extents, intern, read, spread, tabulable, tied
from einquery_server.runtime.steps import Copy, Load, Operand

_DEEPEST_NESTING = 4


def view(source: Read, axes: Sequence[Axis]) -> Operand:
    """An operand with one mode for each axis. Axes that the read does not depend on are broadcast."""
    modes: dict[Axis, Mode] = {}
    tangled: list[tuple[tuple[Axis, ...], np.ndarray]] = []
    offset = 0
    for group, dims in tied((at.axes, (mode, at)) for mode, at in zip(source.step.modes, source.at, strict=True)):
        if len(dims) == 1 and isinstance(dims[0][1], Axis):
            modes[group[0]] = dims[0][0]
            continue
        table = _offsets(dims, group)
        offset += (first := int(table.flat[0]) if table.size else 0)
        table = table - first
        if (lines := _separate(table)) is None:
            tangled.append((group, table))
        else:
            modes.update(zip(group, map(as_mode, lines), strict=True))
    if tangled:  # an offset that is not a sum over the axes: gather once, through one table for the group
        order = (*(axis for group, _ in tangled for axis in group), *modes)
        names = (*("*".join(axis.name for axis in group) for group, _ in tangled), *(axis.name for axis in modes))
        gather = Operand(source.step, (*(Tabled(t.ravel()) for _, t in tangled), *modes.values()), offset, names)
        return view(read(Copy(extents(order), source.step.dtype, (gather,)), order), axes)
    full = tuple(modes.get(axis) or Strided((axis.extent,), (0,)) for axis in axes)
    return Operand(source.step, full, offset, tuple(axis.name for axis in axes))


def folded_view(source: Read, groups: Sequence[Sequence[Axis]]) -> Operand:
    """An operand with one mode for each group of axes, whose positions count the group's cells in row-major order."""
    flat = view(source, [axis for group in groups for axis in group])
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


def is_on_host(term: Term) -> bool:
    return isinstance(term, Read) and isinstance(term.step, Load)


def host_cells(source: Term, axes: Sequence[Axis]) -> np.ndarray:
    """The cells of a read of a loaded tensor, arranged to broadcast over `axes`."""
    assert isinstance(source, Read) and isinstance(source.step, Load)
    data, dims = source.step.source.data, list(zip(source.step.modes, source.at, strict=True))
    flat = [mode.stride[0] for mode, _ in dims if isinstance(mode, Strided) and len(mode.shape) == 1]
    separate = all(len(at.axes) < 2 for at in source.at) and sum(len(at.axes) for at in source.at) == len(source.axes)
    if len(flat) == len(dims) and separate:  # one dimension at a time, with no table of offsets
        cells = np.lib.stride_tricks.as_strided(data, source.step.shape, [stride * data.itemsize for stride in flat])
        for number, at in sorted(enumerate(source.at), key=lambda pair: len(pair[1].axes)):
            cells = cells if isinstance(at, Axis) else cells.take(at.table.reshape(-1), number)
        return spread(cells.reshape(extents(source.axes)), source.axes, axes)
    return spread(np.asarray(data[_offsets(dims, source.axes)]), source.axes, axes)


def as_mode(offsets: np.ndarray) -> Mode:
    """The nested strides that give these offsets, which start at 0, or else the table itself.

    >>> as_mode(np.array([0, -1, 10, 9, 20, 19]))
    Strided(shape=(2, 3), stride=(-1, 10))
    """
    shape: list[int] = []
    stride: list[int] = []
    rest = offsets
    while len(rest) > 1:
        step = int(rest[1])
        breaks = np.flatnonzero(rest != np.arange(len(rest)) * step)
        run = int(breaks[0]) if len(breaks) else len(rest)
        lines = rest.reshape(-1, run) if len(rest) % run == 0 and len(shape) < _DEEPEST_NESTING else None
        if lines is None or not (lines - lines[:, :1] == lines[0]).all():
            table = np.ascontiguousarray(offsets, np.int64)
            return intern((Tabled, table.tobytes()), Tabled(table)) if table.size <= 1 << 17 else Tabled(table)
        shape.append(run)
        stride.append(step)
        rest = lines[:, 0]
    return Strided(tuple(shape) or (len(offsets),), tuple(stride) or (0,))


def _offsets(dims: list[tuple[Mode, Position]], axes: Sequence[Axis]) -> np.ndarray:
    total = np.zeros(extents(tabulable(axes)), np.int64)
    for mode, at in dims:
        total += mode.offsets_at(spread(at.table, at.axes, axes))
    return total


def _separate(table: np.ndarray) -> list[np.ndarray] | None:
    """One line for each dimension, such that the table is their sum, if there are such lines."""
    if not table.size:
        return [np.zeros(extent, np.int64) for extent in table.shape]
    lines = [table[(0,) * n + (slice(None),) + (0,) * (table.ndim - n - 1)] for n in range(table.ndim)]
    return lines if table.ndim < 2 or np.array_equal(sum(np.ix_(*lines)), table) else None
