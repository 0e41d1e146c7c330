"""safetensors: named arrays, 16-bit floats included."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import ml_dtypes  # noqa: F401, it tells NumPy what "bfloat16" is
import numpy as np

from einquery.errors import Error
from einquery.loaders import choose


def read(path: Path, select: Sequence[str]) -> dict[str, np.ndarray]:
    from safetensors import safe_open

    with safe_open(path, framework="numpy") as file:
        names = choose.arrays(file.keys(), select)
        for name in names:
            if (kind := file.get_slice(name).get_dtype()).startswith(("F4", "F6", "F8")):
                raise Error(f"the array {name!r} is {kind}, which cannot be stored; --select picks the arrays to load")
        return {name: file.get_tensor(name) for name in names}
