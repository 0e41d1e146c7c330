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


def _listing(names: Sequence[str]) -> str:
    return ", ".join(names[:20]) + (f" and {len(names) - 20} more" if len(names) > 20 else "")
