"""Arrays with named dimensions that are read a block at a time, whether from xarray, NetCDF or Zarr."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from einquery import arrays, calendars

if TYPE_CHECKING:
    import xarray

BLOCK_BYTES = 32 << 20  # how much of a lazy table is in memory at once, unless one of its chunks is larger

Block = tuple[slice, ...]


@dataclass(frozen=True)
class Variable:
    dims: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[Block], np.ndarray]  # may give a masked array
    attrs: Mapping[Any, Any] = field(default_factory=dict)
    chunks: tuple[int, ...] | None = None  # what its store reads at once; None if it is in memory
    is_coordinate: bool = False
    calendar: str | None = None  # of its values, if they are cftime dates
    lookup: pa.Array | None = None  # for a type that NumPy lacks: `read` gives positions in this
    source: Any = None  # whatever the reader of its store needs to know of where its chunks lie

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def whole(self) -> np.ndarray:
        return self.read(tuple(slice(0, extent) for extent in self.shape))

    def scan(self) -> Iterator[np.ndarray]:
        """All of its values that are not masked, in flat pieces."""
        for block in blocks(self.shape, self.chunks or (1,) * len(self.shape), max(self.dtype.itemsize, 8)):
            yield np.ma.compressed(self.read(block))


@dataclass(frozen=True)
class Dataset:
    variables: dict[str, Variable]
    attrs: Mapping[Any, Any] = field(default_factory=dict)
    is_array: bool = False  # one array, whose axes `dims` may rename
    unnamed: bool = False  # that array had no name, and is called `v`


def blocks(shape: Sequence[int], chunks: Sequence[int], cell_bytes: int) -> Iterator[Block]:
    """A grid cut into runs of whole chunks. Inner axes grow first, which keeps the cells near row-major order."""
    steps = [max(1, min(chunk, extent)) for chunk, extent in zip(chunks, shape, strict=True)]
    budget = max(1, BLOCK_BYTES // cell_bytes)
    for axis in range(len(steps)):  # a chunk too large to hold is read in parts, where its store allows
        if math.prod(steps) > 8 * budget:
            steps[axis] = max(1, 8 * budget // math.prod(steps[:axis] + steps[axis + 1 :]))
    for axis in reversed(range(len(steps))):
        steps[axis] = min(steps[axis] * max(1, budget // math.prod(steps)), max(shape[axis], 1))
        if steps[axis] < shape[axis]:
            break
    spans = (
        [slice(start, min(start + step, extent)) for start in range(0, extent, step)]
        for step, extent in zip(steps, shape, strict=True)
    )
    return itertools.product(*spans)


def from_xarray(data: xarray.Dataset | xarray.DataArray) -> Dataset:
    import xarray

    is_array = isinstance(data, xarray.DataArray)
    unnamed = is_array and (data.name is None or data.name in data.coords)
    if isinstance(data, xarray.DataArray):
        data = data.to_dataset(name=arrays.VALUE if unnamed else data.name)
    if stacked := [dim for dim in data.dims if dim in data.xindexes and data.xindexes.is_multi(dim)]:
        data = data.reset_index(stacked)
    held = {str(name): from_variable(variable, name in data.coords) for name, variable in data.variables.items()}
    return Dataset(held, data.attrs, is_array, unnamed)


def from_variable(variable: xarray.Variable, is_coordinate: bool) -> Variable:
    dims, shape, dtype = tuple(map(str, variable.dims)), variable.shape, variable.dtype
    if getattr(dtype, "tz", None) is not None or getattr(dtype, "ordered", False):  # pandas's, which have one axis
        lookup, positions = pa.array(variable.to_index()), np.arange(variable.size)
        if not pa.types.is_dictionary(lookup.type) or lookup.type.value_type in (pa.string(), pa.large_string()):
            return Variable(
                dims, shape, np.dtype(object), positions.__getitem__, variable.attrs, None, is_coordinate, None, lookup
            )
    if len(set(dims)) < len(dims):  # xarray cannot index it as it is
        variable = variable.copy(deep=False)
        variable.dims = tuple(f"axis{axis}" for axis in range(len(dims)))

    def read(block: Block) -> np.ndarray:
        return np.asarray(variable[block].to_numpy())

    dtype = dtype if isinstance(dtype, np.dtype) else np.dtype(object)
    calendar = calendars.calendar_of(read(corner(shape))) if dtype.kind == "O" else None
    return Variable(dims, shape, dtype, read, variable.attrs, _chunks(variable), is_coordinate, calendar)


def corner(shape: Sequence[int]) -> Block:
    """A few of the first cells."""
    return tuple(slice(0, min(extent, 1024 if axis == len(shape) - 1 else 1)) for axis, extent in enumerate(shape))


def _chunks(variable: xarray.Variable) -> tuple[int, ...] | None:
    if variable.chunks is not None:
        return tuple(max(sizes, default=1) for sizes in variable.chunks)
    # A variable that is backed by a file has no chunks, yet is not in memory. xarray notes its file, but keeps the
    # note once the values are read, so such a variable is always taken a block at a time.
    if "source" not in variable.encoding and "preferred_chunks" not in variable.encoding:
        return None
    stored = variable.encoding.get("preferred_chunks", {})
    return tuple(int(np.max(stored.get(dim, 1))) for dim in variable.dims)
