"""NetCDF 3 and 4, read a block at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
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
    return dataset(root, _stored, select, group, options, note)


def dataset(
    root: Any,
    stored_of: Callable[[Any], stored.Stored],
    select: Sequence[str],
    group: str | None,
    options: cf.Options,
    note: Note,
) -> Dataset:
    """One group of a file that is open in netCDF4, or in a library with the same interface."""
    chosen = choose.group(_filled_groups(root, "/"), group)
    node = root if chosen == "/" else root[chosen]
    held = dict(node.variables)
    for dim in (dim for variable in node.variables.values() for dim in variable.dimensions):
        owner = node
        while dim not in owner.dimensions:
            owner = owner.parent
        if (labels := owner.variables.get(dim)) is not None and labels.dimensions == (dim,):
            held.setdefault(dim, labels)
    variables = {name: stored_of(variable) for name, variable in held.items()}
    return stored.dataset(variables, attrs_of(node), select, options, note)


def default_fill(dtype: np.dtype, by_type: Mapping[str, Any]) -> cf.Fill | None:
    """What the cells that were never written hold. A byte has too few values to spare one."""
    return cf.Fill(by_type[dtype.str[1:]], "null") if dtype.kind in "iuf" and dtype.itemsize > 1 else None


def attrs_of(node: Any) -> dict[str, Any]:
    return {name: node.getncattr(name) for name in node.ncattrs()}


def _stored(variable: Any) -> stored.Stored:
    import netCDF4

    variable.set_auto_maskandscale(False)
    variable.set_auto_chartostring(False)
    dtype = np.dtype(object if isinstance(variable.datatype, netCDF4.VLType) else variable.dtype)
    chunks = variable.chunking()
    chunks = tuple(chunks) if isinstance(chunks, list) else (1,) * variable.ndim

    def read_block(block: Block) -> np.ndarray:
        return np.asarray(variable[block or ...], dtype)

    raw = Variable(variable.dimensions, variable.shape, dtype, read_block, attrs_of(variable), chunks)
    return stored.Stored(raw, default_fill(dtype, netCDF4.default_fillvals))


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


def _filled_groups(group: Any, path: str) -> Iterator[str]:
    if any(variable.dimensions != (name,) for name, variable in group.variables.items()):
        yield path
    for name, child in group.groups.items():
        yield from _filled_groups(child, f"{path}{name}/")
