"""Zarr 2 and 3, read a block at a time: a store that xarray wrote, or plain arrays."""

from __future__ import annotations

import base64
import contextlib
import posixpath
import struct
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from einquery import arrays
from einquery.errors import Error
from einquery.loaders import cf, choose, stored
from einquery.names import Note
from einquery.variables import Block, Dataset, Variable


def read(
    path: Path, select: Sequence[str], group: str | None, options: cf.Options, note: Note, opened: contextlib.ExitStack
) -> Dataset | dict[str, Dataset]:
    import zarr

    store = opened.enter_context(zarr.storage.LocalStore(path, read_only=True))
    root = zarr.open(store, mode="r")
    if isinstance(root, zarr.Array):
        return _alone(path.name, root, options, note)
    root = zarr.open_group(store, mode="r", use_consolidated=False)  # which may be out of date
    found = {name: node for name, node in sorted(root.members(max_depth=None)) if isinstance(node, zarr.Array)}
    data = [name for name, array in found.items() if _dims(array) != (posixpath.basename(name),)]
    chosen = choose.group({posixpath.dirname(name) for name in data}, group).strip("/")
    held = {posixpath.basename(name): array for name, array in found.items() if posixpath.dirname(name) == chosen}
    if any(_dims(array) is None for array in held.values()):
        return {name: _alone(name, held[name], options, note) for name in choose.arrays(held, select)}
    sizes = _sizes(held)
    for parent in PurePosixPath(chosen).parents:  # a group has the coordinates of those above it
        for dim, size in sizes.items():
            if (labels := found.get(str(parent / dim))) is not None and (_dims(labels), labels.shape) == (
                (dim,),
                (size,),
            ):
                held.setdefault(dim, labels)
    variables = {name: _stored(name, array) for name, array in held.items()}
    return stored.dataset(variables, dict((root[chosen] if chosen else root).attrs), select, options, note)


def _dims(array: Any) -> tuple[str, ...] | None:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names) if names and all(names) and len(names) == array.ndim else None if array.ndim else ()


def _sizes(held: dict[str, Any]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for name, array in held.items():
        for dim, size in zip(_dims(array) or (), array.shape, strict=True):
            if sizes.setdefault(dim, size) != size:
                raise Error(
                    f"the dimension {dim!r} has {size:,} cells in {name!r}, and {sizes[dim]:,} in another array"
                )
    return sizes


def _alone(name: str, array: Any, options: cf.Options, note: Note) -> Dataset:
    """An array that does not name its dimensions does not follow the CF conventions either."""
    raw, fill = _stored(name, array)
    if _dims(array) is not None:
        variable = stored.decoded(name, stored.Stored(raw, fill), options, note)
    else:
        bare = stored.Stored(replace(raw, attrs={}), cf.Fill(array.fill_value, "data"))
        variable = replace(stored.decoded(name, bare, options, note), attrs=dict(array.attrs))
    return Dataset({arrays.VALUE: variable}, is_array=True, unnamed=True)


def _stored(name: str, array: Any) -> stored.Stored:
    """xarray keeps `_FillValue` as the fill value of a Zarr 2 array. But zarr gives every array one, by default 0."""
    _refuse_pickle(name, array)
    attrs = {key: value for key, value in array.attrs.items() if key != "_ARRAY_DIMENSIONS"}
    dtype, value = np.dtype(array.dtype), array.metadata.fill_value
    if dtype.kind == "f" and isinstance(declared := attrs.get("_FillValue"), str):
        attrs["_FillValue"] = _float(declared)
    fill = None
    if array.metadata.zarr_format > 2:
        fill = cf.Fill(value, "data")
    elif dtype.kind in "iufSUT" and value:
        attrs["_FillValue"] = [value, *np.ravel(attrs.get("_FillValue", [])).tolist()]
    elif value is not None:
        fill = cf.Fill(value, "data" if "missing_value" in attrs else None)

    def read_block(block: Block) -> np.ndarray:
        return np.asarray(array[block], dtype)

    dims = _dims(array) or arrays.axis_names(None, array.ndim)
    return stored.Stored(Variable(dims, array.shape, dtype, read_block, attrs, array.chunks), fill)


def _float(text: str) -> float:
    """Spelt out, as "NaN" is, or as xarray writes it in Zarr 3: its eight bytes, in base 64."""
    try:
        return float(text)
    except ValueError:
        return float(struct.unpack("<d", base64.b64decode(text))[0])


def _refuse_pickle(name: str, array: Any) -> None:
    metadata = array.metadata.to_dict()
    if "pickle" in str([metadata.get(key) for key in ("filters", "compressor", "codecs")]).lower():
        raise Error(f"the array {name!r} holds pickled objects, which are never loaded")
