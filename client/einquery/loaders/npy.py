"""NumPy's .npy, in either byte order and either memory order."""

from __future__ import annotations

import io
import math
import tokenize
from pathlib import Path
from typing import IO

import numpy as np

from einquery.errors import Error

_MAX_HEADER_BYTES = 1 << 16


def check(file: IO[bytes], size: int | None = None) -> tuple[tuple[int, ...], np.dtype]:
    """The shape and type, once the header is known to fit the file: NumPy would allocate whatever it claims."""
    try:
        old = np.lib.format.read_magic(file) == (1, 0)
        head = io.BytesIO(file.read(_MAX_HEADER_BYTES))  # NumPy would read as long a header as the file claims
        shape, _, dtype = (np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0)(head)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise Error(f"it is not a .npy file, or its header is damaged: {error}", "invalid_upload") from None
    if dtype.hasobject:
        raise Error("the array holds pickled objects, which are never loaded", "invalid_upload")
    if dtype.kind == "V" and not dtype.names:
        raise Error("the .npy format did not record the array's type; save bfloat16 as safetensors", "invalid_upload")
    if min(shape, default=0) < 0:
        raise Error(f"the array's shape is {shape}", "invalid_upload")
    wanted, start = math.prod(shape) * dtype.itemsize, np.lib.format.MAGIC_LEN + head.tell()
    held = (file.seek(0, 2) if size is None else size) - start
    if held < wanted:
        raise Error(f"the .npy file is cut off: it has {held:,} of its {wanted:,} bytes", "incomplete_upload")
    if held > wanted:
        raise Error(f"{held - wanted:,} bytes follow the array; save several arrays as .npz", "invalid_upload")
    file.seek(0)
    return shape, dtype


def read(file: IO[bytes], size: int | None = None) -> np.ndarray:
    check(file, size)
    return np.lib.format.read_array(file, allow_pickle=False)


def read_mapped(path: Path) -> np.ndarray:
    with path.open("rb") as file:
        shape, dtype = check(file)
        if not shape or not math.prod(shape) * dtype.itemsize:
            return read(file)
    return np.asarray(np.load(path, mmap_mode="r", allow_pickle=False))
