"""A table seen as a tensor: axes, labels, a layout, and one buffer for each value column."""

from __future__ import annotations

import bisect
import math
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from einquery_kernels.layout import Strided
from einquery_server.tensor.handle import Storage, Tensor
from einquery_server.tensor.host import to_numbers
from einquery_server.tensor.placement import Placement


class TooLarge(Exception):
    """A table's dense form would take more cells than allowed."""

    def __init__(self, name: str, keys: list[str], rows: int, cells: int) -> None:
        super().__init__(f"{name} has {rows:,} rows, but {cells:,} cells or more as a grid over ({', '.join(keys)})")


@dataclass(eq=False)
class Labels:
    """Values of any SQL type, in the Arrow form that DuckDB gives them. They need not be distinct."""

    values: pa.Array

    def __len__(self) -> int:
        return len(self.values)

    def equals(self, other: Labels) -> bool:
        """To the bit, so that 0.0 is not -0.0 and NaN is NaN."""
        a, b = self.values, other.values
        if a.type == b.type and pa.types.is_floating(a.type):
            a, b = (values.view(f"int{values.type.bit_width}") for values in (a, b))
        return self is other or (not pa.types.is_nested(a.type) and bool(a.equals(b)))

    @cached_property
    def ascending(self) -> bool:
        """Whether they are integers, each greater than the last."""
        if not pa.types.is_integer(self.values.type) or self.values.null_count:
            return False
        numbers = self.values.to_numpy()
        return bool((numbers[1:] > numbers[:-1]).all())

    @cached_property
    def distinct(self) -> bool:
        """Whether no two are the same. Lists and structs are taken to be so."""
        return self.ascending or pa.types.is_nested(self.values.type) or len(self.values.unique()) == len(self)

    def positions_of(self, label: int | str) -> np.ndarray:
        """Where they equal an integer or a text, in order. Only the first call takes time in proportion to them."""
        values = self.values if pa.types.is_string(self.values.type) else pa.array(self.numbers[0].data)
        order, value_at = self._order, lambda position: values[position].as_py()
        return order[bisect.bisect_left(order, label, key=value_at) : bisect.bisect_right(order, label, key=value_at)]

    @cached_property
    def _order(self) -> np.ndarray:
        """The positions of those that are not NULL, sorted by their labels."""
        return np.asarray(pc.sort_indices(self.values).to_numpy()[: len(self) - self.values.null_count], np.int64)

    @cached_property
    def numbers(self) -> tuple[Tensor, Tensor | None]:
        """The values and their validity, for a kernel to read. Raises OverflowError past 64 bits."""
        data, valid = to_numbers(self.values)
        return Tensor.of(data), None if valid is None else Tensor.of(valid)


@dataclass(frozen=True)
class Key:
    axis: int | None  # None where the column holds one value throughout
    labels: Labels


@dataclass(frozen=True)
class Values:
    cells: Tensor
    valid: Tensor | None = None
    dictionary: Labels | None = None  # if set, the cells are positions in it
    length: int | None = None  # if set, each is a vector, whose elements lie along one more mode of `cells`
    is_key: bool = False  # a sparse key, whose cells are int32 and lie along the compressed axis alone

    @property
    def nbytes(self) -> int:
        masks = 0 if self.valid is None else self.valid.data.nbytes
        return self.cells.data.nbytes + masks + (0 if self.dictionary is None else self.dictionary.values.nbytes)

    def with_storage(
        self, modes: tuple[Strided, ...], cells: Storage, valid: Storage | None, zero_outside: Tensor | None
    ) -> Values:
        """The same column in other buffers, for a grid with these modes. NULL cells that are new hold 0."""
        name = self.cells.name
        validity = None if valid is None else Tensor(valid, modes, f"{name} IS NOT NULL")
        if self.length is not None:
            return replace(self, cells=Tensor(cells, vector_modes(modes, self.length), name), valid=validity)
        masks = zero_outside, validity if self.valid is None or self.valid in self.cells.zero_outside else None
        return replace(self, cells=Tensor(cells, modes, name, tuple(filter(None, masks))), valid=validity)


def vector_modes(modes: tuple[Strided, ...], length: int) -> tuple[Strided, ...]:
    """A grid's modes, and then one for the elements of the vector in each cell."""
    outer = (Strided(mode.shape, tuple(stride * length for stride in mode.stride)) for mode in modes)
    return *outer, Strided((length,), (1,))


@dataclass(eq=False)
class Grid:
    """Each row is one cell. An axis with no key tells apart the rows that agree on all the keys."""

    rows: int
    modes: tuple[Strided, ...]
    keys: dict[str, Key]
    placement: Placement | None = None  # None where the column, as stored, is the buffer
    present: Tensor | None = None
    in_row_order: bool = False  # walking the grid in row-major order meets the rows in the table's order
    tried: frozenset[str] = frozenset()  # the columns that were considered as keys
    values: dict[str, Values] = field(default_factory=dict)
    is_compressed: bool = field(default=False, kw_only=True)  # its first axis runs along a sparse table's entries
    by_row: bool = False  # its one axis is the rows as they are stored, and its keys' labels may repeat
    fullest: float = 0  # the greatest share of cells that were rows, in the earlier versions that it was made from

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(mode.extent for mode in self.modes)

    @property
    def cells(self) -> int:
        return math.prod(self.shape)

    @property
    def offsets(self) -> np.ndarray | None:
        """Of each row's cell."""
        return None if self.placement is None else self.placement.all_cells()

    @cached_property
    def has_unused_labels(self) -> bool:
        """Whether all the rows at some position of an axis have been deleted."""
        if self.present is None or not self.fullest:
            return False
        present, axes = self.present.array(), set(range(len(self.modes)))
        return not all(present.any(tuple(axes - {axis})).all() for axis in axes)

    @property
    def fully_keyed(self) -> bool:
        return {key.axis for key in self.keys.values()} >= set(range(len(self.modes)))

    def axis_name(self, axis: int) -> str:
        if self.is_compressed and not axis:
            return "entries"
        return next((name for name, key in self.keys.items() if key.axis == axis), "#")
