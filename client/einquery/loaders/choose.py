"""Picking among what a file holds."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from einquery.errors import Error


def arrays(held: Iterable[Any], select: Sequence[str]) -> list[str]:
    names = [str(name) for name in held]
    if not names:
        raise Error("the file holds no arrays")
    for name in select:
        if name not in names:
            raise Error(f"the file has no array {name!r}; it has {_listing(names)}")
    return list(dict.fromkeys(select)) or names


def group(filled: Iterable[str], wanted: str | None) -> str:
    """The path of one of the groups that hold data."""
    paths = sorted("/" + path.strip("/") for path in filled)
    if not paths:
        raise Error("the file holds no variables")
    if wanted is None and len(paths) > 1:
        raise Error(f"the file has variables in several groups; choose one with --group: {_listing(paths)}")
    path = paths[0] if wanted is None else "/" + wanted.strip("/")
    if path not in paths:
        raise Error(f"the file has no variables in a group {wanted!r}; --group takes one of {_listing(paths)}")
    return path


def decoded(dataset: Any, select: Sequence[str], raw_times: bool) -> Any:
    """The chosen variables of a Dataset that was opened raw, with the CF conventions applied."""
    import xarray

    def decode(times: bool) -> Any:
        whole = xarray.decode_cf(dataset, decode_times=times, decode_timedelta=None if times else False)
        return whole[arrays(whole.data_vars, select)] if select else whole

    try:
        return decode(not raw_times)
    except (ValueError, OverflowError) as error:
        if raw_times:
            raise
        decode(False)
        cause = str(error).partition(" Try opening")[0]
        raise Error(f"cannot decode the file's times: {cause} --raw-times keeps them as numbers") from None


def _listing(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
