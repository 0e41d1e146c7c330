"""How a variable is cut into chunks, and which files hold them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from einquery.variables import Block


class Chunking(NamedTuple):
    """The `source` of each variable of an archive."""

    edges: tuple[np.ndarray, ...]  # along each dimension, where each chunk starts, and then the extent
    paths: Callable[[Block], list[str]]  # a block may leave out a last dimension, of characters


def even_edges(shape: Sequence[int], chunks: Sequence[int]) -> tuple[np.ndarray, ...]:
    """
    >>> even_edges([5], [2])
    (array([0, 2, 4, 5]),)
    """
    return tuple(np.append(np.arange(0, n, max(size, 1)), n) for n, size in zip(shape, chunks, strict=True))
