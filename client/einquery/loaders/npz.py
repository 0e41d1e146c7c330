"""NumPy's .npz: named arrays in a zip file, or one of SciPy's sparse matrices."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from einquery.errors import Error
from einquery.loaders import choose, npy


def read(path: Path, select: Sequence[str]) -> dict[str, Any]:
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.removesuffix(".npy"): member for member in archive.infolist()}
        if {"format", "shape", "data"} <= members.keys() and not select and _is_sparse(members):
            import scipy.sparse

            return {"matrix": scipy.sparse.load_npz(path)}  # which does not allow pickle
        arrays = {}
        for name in choose.arrays(members, select):
            try:
                with archive.open(members[name]) as file:
                    arrays[name] = npy.read(file, members[name].file_size)
            except Error as error:
                raise Error(f"the array {name!r}: {error}; --select picks the arrays to load", error.code) from None
        return arrays


def _is_sparse(members: dict[str, zipfile.ZipInfo]) -> bool:
    return bool(members.keys() & {"indptr", "row", "coords", "offsets"})
