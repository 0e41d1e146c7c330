"""NetCDF 3 and 4, read a block at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from einquery.errors import Error
from einquery.loaders import cf, choose, stored
from einquery.names import Note
from einquery.variables import Block, Dataset, Variable


def read(
    path: Path, select: Sequence[str], group: str | None, options: cf.Options, note: Note, opened: contextlib.ExitStack
) -> Dataset:
    import netCDF4

    root = opened.enter_context(netCDF4.Dataset(path.resolve()))  # it would take a name that looks like a URL for one
    if root.data_model.startswith("NETCDF3") and not _is_whole(path, root):
        raise Error(f"{path.name} is cut off: it ends before its variables do", "incomplete_upload")
    chosen = choose.group(_filled_groups(root), group)
    node = root if chosen == "/" else root[chosen]
    held = dict(node.variables)
    for dim in (dim for variable in node.variables.values() for dim in variable.get_dims()):
        labels = dim.group().variables.get(dim.name)  # which may be in a group above
        if labels is not None and labels.dimensions == (dim.name,):
            held.setdefault(dim.name, labels)
    return stored.dataset(
        {name: _stored(variable) for name, variable in held.items()}, _attrs(node), select, options, note
    )


def _stored(variable: Any) -> stored.Stored:
    import netCDF4

    variable.set_auto_maskandscale(False)
    variable.set_auto_chartostring(False)
    dtype = np.dtype(object if isinstance(variable.datatype, netCDF4.VLType) else variable.dtype)
    chunks = variable.chunking()
    chunks = tuple(chunks) if isinstance(chunks, list) else (1,) * variable.ndim
    has_default = dtype.kind in "iuf" and dtype.itemsize > 1  # a byte has too few values to spare one
    fill = cf.Fill(netCDF4.default_fillvals[dtype.str[1:]], "null") if has_default else None

    def read_block(block: Block) -> np.ndarray:
        return np.asarray(variable[block or ...], dtype)

    return stored.Stored(
        Variable(variable.dimensions, variable.shape, dtype, read_block, _attrs(variable), chunks), fill
    )


def _attrs(node: Any) -> dict[str, Any]:
    return {name: node.getncattr(name) for name in node.ncattrs()}


def _is_whole(path: Path, root: Any) -> bool:
    """netCDF4 gives zeros for whatever is missing from a classic file. SciPy's reader maps each variable at once."""
    import scipy.io

    if root.data_model == "NETCDF3_64BIT_DATA":  # which SciPy cannot read
        return path.stat().st_size > sum(each.size * each.dtype.itemsize for each in root.variables.values())
    try:
        scipy.io.netcdf_file(path, mmap=True).close()
    except (ValueError, IndexError):
        return False
    return True


def _filled_groups(group: Any) -> Iterator[str]:
    if any(variable.dimensions != (name,) for name, variable in group.variables.items()):
        yield group.path
    for child in group.groups.values():
        yield from _filled_groups(child)
