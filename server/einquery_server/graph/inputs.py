"""The leaves of a graph: constants that planning made, tables' columns, and values that are new on every run."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from einquery_kernels.formula import Op
from einquery_kernels.layout import Mode, Strided
from einquery_server.graph.axes import Axis, Position, content, extents, intern, spread, tabulable
from einquery_server.graph.terms import FALSE, TRUE, Node, Read, Term, all_of, is_op, read, select
from einquery_server.graph.variables import Environment, Unmet, Variable
from einquery_server.tensor.handle import Tensor


@dataclass(frozen=True, eq=False, repr=False)
class Given(Node):
    """An array that each run is given or works out on the host: a factor, a probe vector, a filter's mask."""

    value: Variable[np.ndarray]
    name: str = ""
    magnitude: int = 0  # the most that an integer cell can be in size; 0 if that is not known


@dataclass(frozen=True, eq=False, repr=False)
class Input(Node):
    """A tensor that stays on a device between runs. Planning asks `cells` what it needs to know of the values."""

    cells: Cells
    layout: tuple[Strided, ...]
    size: int  # of its flat buffer
    name: str  # empty for labels and masks that planning made
    zero_outside: tuple[Input, ...] = ()  # masks of the same layout; where one is false, the cell holds 0

    @cached_property
    def modes(self) -> tuple[Strided, ...]:
        return self.layout

    @classmethod
    def of(cls, cells: Cells, tensor: Tensor, names: Sequence[str] = (), zero_outside: Iterable[Input] = ()) -> Input:
        axes = tuple(Axis(names[n] if names else "", extent) for n, extent in enumerate(tensor.shape))
        return cls(axes, tensor.dtype, cells, tensor.modes, tensor.size, tensor.name, tuple(zero_outside))


class Cells(Variable[Tensor]):
    """An input's values. These are the same on every run."""

    is_known = True  # whether planning can look at them
    most_bytes: int | None = None  # that may be put together at once, if they lie in chunks

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor

    def evaluate(self, env: Environment) -> Tensor:
        return self._tensor

    def values(self) -> np.ndarray:
        """The flat buffer."""
        return self._tensor.data

    def bounds(self) -> tuple[int, int]:
        """No integer cell lies outside these."""
        return self._tensor.bounds

    def exponent(self) -> float:
        """No finite cell other than 0 is above 2 to this power in size, nor below 2 to minus it."""
        return _exponent(self._tensor)

    def finite(self) -> bool:
        """True only if every cell is."""
        return self._tensor.finite

    @property
    def nbytes(self) -> int:
        """What a plan keeps alive through it."""
        return self._tensor.nbytes


@dataclass(eq=False)
class Slot(Cells):
    """Values that may be others on the next run. What planning learns of them is checked on every later one."""

    reads_tables = True
    source: Variable[Tensor]
    sample: weakref.ref[Tensor]  # those that it is planned with
    generic: bool  # whether to assume less than is known, so that more values will do
    _kept: Tensor | None = None
    _bounds: tuple[int, int] | None = None
    _exponent: float | None = None
    _finite: bool = False
    _checked: weakref.ref[Tensor] | None = field(default=None, repr=False)

    def evaluate(self, env: Environment) -> Tensor:
        tensor = env[self.source]
        if tensor is not self.sample() and (self._checked is None or tensor is not self._checked()):
            if not self._serves(tensor):
                raise Unmet
            self._checked = weakref.ref(tensor)
        return tensor

    def values(self) -> np.ndarray:
        self._kept = self._planned
        return self._kept.data

    def bounds(self) -> tuple[int, int]:
        self._bounds = widened(self._planned.bounds, self._planned.dtype) if self.generic else self._planned.bounds
        return self._bounds

    def exponent(self) -> float:
        self._exponent = 4 * math.ceil(_exponent(self._planned) / 4 + self.generic)
        return self._exponent

    def finite(self) -> bool:
        self._finite = self._planned.finite
        return self._finite

    @property
    def nbytes(self) -> int:
        return 0 if self._kept is None else self._kept.nbytes

    @property
    def _planned(self) -> Tensor:
        tensor = self.sample()
        assert tensor is not None, "a slot's values can be asked about only while it is planned"
        return tensor

    def _serves(self, tensor: Tensor) -> bool:
        if self._kept is not None:
            return np.array_equal(self._kept.data.view(np.uint8), tensor.data.view(np.uint8))
        if self._bounds and not self._bounds[0] <= tensor.bounds[0] <= tensor.bounds[1] <= self._bounds[1]:
            return False
        return (self._exponent is None or _exponent(tensor) <= self._exponent) and (not self._finite or tensor.finite)


def widened(bounds: tuple[int, int], dtype: np.dtype) -> tuple[int, int]:
    """Bounds that many other values will keep too, with the same sign.

    >>> widened((3, 200), np.dtype("int16")), widened((-9, 2), np.dtype("int8"))
    ((1, 255), (-127, 127))
    """
    if dtype.kind == "b":
        return 0, 1
    least, greatest = bounds
    limit = max(127, (1 << max(abs(least), abs(greatest)).bit_length()) - 1)
    return max(-limit if least < 0 else min(least, 1), np.iinfo(dtype).min), min(limit, np.iinfo(dtype).max)


def _exponent(tensor: Tensor) -> float:
    return max(abs(math.log2(size)) for size in tensor.magnitudes)


def constant(values: np.ndarray | Tensor, at: Iterable[Position]) -> Read:
    """A read of values that are the same on every run. Equal ones are one node."""
    tensor = values if isinstance(values, Tensor) else Tensor.of(values)
    return read(intern((Input, tensor.modes, tensor.name, content(tensor.data)), Input.of(Cells(tensor), tensor)), at)


ONE = constant(Tensor(np.ones(1, np.int8), ()), ())


def is_on_host(term: Term) -> bool:
    """Whether planning can look at a term's cells. A plan that does so holds only for the same ones."""
    return isinstance(term, Read) and isinstance(term.node, Input) and term.node.cells.is_known


def cells_of(term: Term) -> Cells | None:
    return term.node.cells if isinstance(term, Read) and isinstance(term.node, Input) else None


def host_cells(source: Term, axes: Sequence[Axis]) -> np.ndarray:
    """The cells of a read of an input, arranged to broadcast over `axes`."""
    assert isinstance(source, Read) and isinstance(source.node, Input)
    data, dims = source.node.cells.values(), list(zip(source.node.modes, source.at, strict=True))
    flat = [mode.stride[0] for mode, _ in dims if len(mode.shape) == 1]
    separate = all(len(at.axes) < 2 for at in source.at) and sum(len(at.axes) for at in source.at) == len(source.axes)
    if len(flat) == len(dims) and separate:  # one dimension at a time, with no table of offsets
        strides = [stride * data.itemsize for stride in flat]
        cells = np.lib.stride_tricks.as_strided(data, extents(source.node.axes), strides)
        for number, at in sorted(enumerate(source.at), key=lambda pair: len(pair[1].axes)):
            cells = cells if isinstance(at, Axis) else cells.take(at.table.reshape(-1), number)
        return spread(cells.reshape(extents(source.axes)), source.axes, axes)
    return spread(np.asarray(data[offsets(dims, source.axes)]), source.axes, axes)


def offsets(dims: Sequence[tuple[Mode, Position]], axes: Sequence[Axis]) -> np.ndarray:
    """Where each cell of the axes lies in a buffer whose modes are read at these positions."""
    total = np.zeros(extents(tabulable(axes)), np.int64)
    for mode, at in dims:
        total += mode.offsets_at(spread(at.table, at.axes, axes))
    return total


def zero_filled(term: Term, masks: Sequence[Term]) -> Term:
    """The term where the masks pass, and 0 elsewhere."""
    if term is TRUE:
        return all_of(masks)
    if isinstance(term, Read) and isinstance(term.node, Input):
        already = [read(mask, term.at) for mask in term.node.zero_outside]
        masks = [mask for mask in masks if mask not in already]
    return select(all_of(masks), term, FALSE)


def prefix_lengths(mask: Term, along: Axis) -> tuple[tuple[Axis, ...], np.ndarray] | None:
    """For a mask that passes just the first few positions of an axis: its other axes, and how many for each cell."""
    others = tuple(axis for axis in mask.axes if axis is not along)
    if is_on_host(mask):
        passes = host_cells(mask, (*others, along))
        return None if (passes[..., 1:] > passes[..., :-1]).any() else (others, np.asarray(passes.sum(-1)))
    if not (is_op(mask, Op.LT, Op.LE) and all(map(is_on_host, mask.args))):
        return None
    if mask.args[0].axes != (along,) or along in mask.args[1].axes:
        return None
    keys, limits = host_cells(mask.args[0], [along]), host_cells(mask.args[1], others)
    if not (keys[1:] >= keys[:-1]).all():
        return None
    return others, np.searchsorted(keys, limits, "left" if is_op(mask, Op.LT) else "right")
