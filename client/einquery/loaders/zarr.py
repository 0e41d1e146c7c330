"""Zarr 2 and 3, read a block at a time: a store that xarray wrote, or plain arrays."""

from __future__ import annotations

import base64
import contextlib
import posixpath
import struct
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from einquery import arrays
from einquery.errors import Error
from einquery.loaders import cf, choose, stored
from einquery.names import Note
from einquery.variables import Block, Dataset, Variable


class Array(NamedTuple):
    """An array's metadata, whichever library has opened it, and a function that reads its raw cells."""

    zarr_format: int
    shape: tuple[int, ...]
    chunks: tuple[int, ...]
    dtype: np.dtype
    fill_value: Any
    attrs: Mapping[str, Any]
    dimension_names: Sequence[str | None] | None
    read: Callable[[Block], np.ndarray]
    is_pickled: bool = False
    source: Any = None  # for `Variable.source`

    @classmethod
    def of(cls, array: Any) -> Array:
        """From an array of the zarr library."""
        metadata, dtype = array.metadata, np.dtype(array.dtype)
        codecs = [metadata.to_dict().get(key) for key in ("filters", "compressor", "codecs")]
        return cls(
            *(metadata.zarr_format, array.shape, array.chunks, dtype, metadata.fill_value, dict(array.attrs)),
            dimension_names=getattr(metadata, "dimension_names", None),
            read=lambda block: np.asarray(array[block], dtype),
            is_pickled="pickle" in str(codecs).lower(),
        )

    @property
    def dims(self) -> tuple[str, ...] | None:
        names = self.dimension_names or self.attrs.get("_ARRAY_DIMENSIONS")
        is_named = names and all(names) and len(names) == len(self.shape)
        return tuple(map(str, names or ())) if is_named or not self.shape else None


def read(
    path: Path, select: Sequence[str], group: str | None, options: cf.Options, note: Note, opened: contextlib.ExitStack
) -> Dataset | dict[str, Dataset]:
    import zarr

    store = opened.enter_context(zarr.storage.LocalStore(path, read_only=True))
    root = zarr.open(store, mode="r")
    if isinstance(root, zarr.Array):
        return alone(path.name, Array.of(root), options, note)
    top = zarr.open_group(store, mode="r", use_consolidated=False)  # which may be out of date
    found = {name: Array.of(node) for name, node in top.members(max_depth=None) if isinstance(node, zarr.Array)}
    return dataset(found, lambda name: dict((top[name] if name else top).attrs), select, group, options, note)


def dataset(
    found: Mapping[str, Array],
    attrs_of: Callable[[str], Mapping[str, Any]],
    select: Sequence[str],
    group: str | None,
    options: cf.Options,
    note: Note,
) -> Dataset | dict[str, Dataset]:
    """One group, from all of a store's arrays by their paths. `attrs_of` gives the attributes of a group."""
    data = [name for name, array in found.items() if array.dims != (posixpath.basename(name),)]
    chosen = choose.group({posixpath.dirname(name) for name in data}, group).strip("/")
    held = {posixpath.basename(name): found[name] for name in sorted(found) if posixpath.dirname(name) == chosen}
    if any(array.dims is None for array in held.values()):
        return {name: alone(name, held[name], options, note) for name in choose.arrays(held, select)}
    sizes = _sizes(held)
    for parent in PurePosixPath(chosen).parents:  # a group has the coordinates of those above it
        for dim, size in sizes.items():
            if (labels := found.get(str(parent / dim))) is not None and (labels.dims, labels.shape) == (
                (dim,),
                (size,),
            ):
                held.setdefault(dim, labels)
    variables = {name: _stored(name, array) for name, array in held.items()}
    return stored.dataset(variables, attrs_of(chosen), select, options, note)


def alone(name: str, array: Array, options: cf.Options, note: Note) -> Dataset:
    """An array that does not name its dimensions does not follow the CF conventions either."""
    raw, fill = _stored(name, array)
    if array.dims is not None:
        variable = stored.decoded(name, stored.Stored(raw, fill), options, note)
    else:
        bare = stored.Stored(replace(raw, attrs={}), cf.Fill(array.fill_value, "data"))
        variable = replace(stored.decoded(name, bare, options, note), attrs=array.attrs)
    return Dataset({arrays.VALUE: variable}, is_array=True, unnamed=True)


def _sizes(held: dict[str, Array]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name, array in held.items():
        for dim, size in zip(array.dims or (), array.shape, strict=True):
            if sizes.setdefault(dim, size) != size:
                raise Error(
                    f"the dimension {dim!r} has {size:,} cells in {name!r}, and {sizes[dim]:,} in another array"
                )
    return sizes


def _stored(name: str, array: Array) -> stored.Stored:
    """xarray keeps `_FillValue` as the fill value of a Zarr 2 array. But zarr gives every array one, by default 0."""
    if array.is_pickled:
        raise Error(f"the array {name!r} holds pickled objects, which are never loaded")
    attrs = {key: value for key, value in array.attrs.items() if key != "_ARRAY_DIMENSIONS"}
    dtype, value = array.dtype, array.fill_value
    if dtype.kind == "f" and isinstance(declared := attrs.get("_FillValue"), str):
        attrs["_FillValue"] = _float(declared)
    fill = None
    if array.zarr_format > 2:
        fill = cf.Fill(value, "data")
    elif dtype.kind in "iufSUT" and value:
        attrs["_FillValue"] = [value, *np.ravel(attrs.get("_FillValue", [])).tolist()]
    elif value is not None:
        fill = cf.Fill(value, "data" if "missing_value" in attrs else None)
    dims = array.dims or arrays.axis_names(None, len(array.shape))
    return stored.Stored(Variable(dims, array.shape, dtype, array.read, attrs, array.chunks, source=array.source), fill)


def _float(text: str) -> float:
    """Spelt out, as "NaN" is, or as xarray writes it in Zarr 3: its eight bytes, in base 64."""
    try:
        return float(text)
    except ValueError:
        return float(struct.unpack("<d", base64.b64decode(text))[0])
