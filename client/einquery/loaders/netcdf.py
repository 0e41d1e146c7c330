"""NetCDF 3 and 4, opened lazily through xarray."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from einquery.errors import Error
from einquery.loaders import choose


def read(path: Path, select: Sequence[str], group: str | None, raw_times: bool, opened: contextlib.ExitStack) -> Any:
    import netCDF4
    import xarray

    path = path.resolve()  # the library would take a name that looks like a URL for one
    with netCDF4.Dataset(path) as root:
        if root.data_model.startswith("NETCDF3") and not _is_whole(path, root):
            raise Error(f"{path.name} is cut off: it ends before its variables do", "incomplete_upload")
        chosen = choose.group(_filled_groups(root), group)
    if chosen == "/":
        dataset = opened.enter_context(xarray.open_dataset(path, engine="netcdf4", decode_cf=False, cache=False))
    else:  # as a tree, so that the group has its parents' coordinates
        tree = opened.enter_context(xarray.open_datatree(path, engine="netcdf4", decode_cf=False, cache=False))
        dataset = tree[chosen].to_dataset()  # type: ignore[union-attr]
    return choose.decoded(dataset, select, raw_times)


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
