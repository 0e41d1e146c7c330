"""Zarr 2 and 3, opened lazily: a store that xarray wrote, or plain arrays."""

from __future__ import annotations

import contextlib
import posixpath
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from einquery import arrays
from einquery.errors import Error
from einquery.loaders import choose


def read(path: Path, select: Sequence[str], group: str | None, raw_times: bool, opened: contextlib.ExitStack) -> Any:
    import xarray
    import zarr

    store = opened.enter_context(zarr.storage.LocalStore(path, read_only=True))
    root = zarr.open(store, mode="r")
    if isinstance(root, zarr.Array):
        return _lazy(path.name, root)
    root = zarr.open_group(store, mode="r", use_consolidated=False)  # which may be out of date
    found = {name: node for name, node in root.members(max_depth=None) if isinstance(node, zarr.Array)}
    data = [name for name, array in found.items() if _dims(array) != (posixpath.basename(name),)]
    chosen = choose.group({posixpath.dirname(name) for name in data}, group).strip("/")
    members = {posixpath.basename(name): array for name, array in found.items() if posixpath.dirname(name) == chosen}
    if any(_dims(array) is None for array in members.values()):
        return {name: _lazy(name, members[name]) for name in choose.arrays(sorted(members), select)}
    for name, array in found.items():
        _refuse_pickle(name, array)
    options: dict[str, Any] = {"engine": "zarr", "consolidated": False, "decode_cf": False, "cache": False}
    if chosen:  # as a tree, so that the group has its parents' coordinates
        dataset = xarray.open_datatree(store, **options)[chosen].to_dataset()  # type: ignore[union-attr, arg-type]
    else:
        dataset = xarray.open_dataset(store, **options)  # type: ignore[arg-type]
    return choose.decoded(dataset[sorted(map(str, dataset.data_vars))], select, raw_times)


def _dims(array: Any) -> tuple[str, ...] | None:
    names = getattr(array.metadata, "dimension_names", None) or array.attrs.get("_ARRAY_DIMENSIONS")
    return tuple(names) if names and all(names) else None if array.ndim else ()


def _lazy(name: str, array: Any) -> Any:
    import dask.array
    import xarray

    _refuse_pickle(name, array)
    dims = _dims(array) or arrays.axis_names(None, array.ndim)
    return xarray.DataArray(dask.array.from_zarr(array), dims=dims, attrs=_plain(array.attrs)).rename(None)


def _plain(attrs: Any) -> dict[str, Any]:
    return {name: value for name, value in attrs.items() if name != "_ARRAY_DIMENSIONS"}


def _refuse_pickle(name: str, array: Any) -> None:
    metadata = array.metadata.to_dict()
    if "pickle" in str([metadata.get(key) for key in ("filters", "compressor", "codecs")]).lower():
        raise Error(f"the array {name!r} holds pickled objects, which are never loaded")
