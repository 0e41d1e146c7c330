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
        if root.data_model.startswith("NETCDF3"):  # the library gives zeros for whatever is missing from these
            wanted = sum(variable.size * variable.dtype.itemsize for variable in root.variables.values())
            if path.stat().st_size < wanted:
                raise Error(f"{path.name} is cut off: it is smaller than the {wanted:,} bytes of its variables")
        chosen = choose.group(_filled_groups(root), group)
    if chosen == "/":
        dataset = opened.enter_context(xarray.open_dataset(path, engine="netcdf4", decode_cf=False, cache=False))
    else:  # as a tree, so that the group has its parents' coordinates
        tree = opened.enter_context(xarray.open_datatree(path, engine="netcdf4", decode_cf=False, cache=False))
        dataset = tree[chosen].to_dataset()  # type: ignore[union-attr]
    return choose.decoded(dataset, select, raw_times)


def _filled_groups(group: Any) -> Iterator[str]:
    if any(variable.dimensions != (name,) for name, variable in group.variables.items()):
        yield group.path
    for child in group.groups.values():
        yield from _filled_groups(child)
