"""What a search is given."""

from __future__ import annotations

from enum import IntEnum, IntFlag
from typing import NamedTuple

import numpy as np

from einquery_kernels.layout import View

MOST_NEAREST = 1024
MOST_COMPARISONS = 2
LONGEST_VECTOR = 1 << 16


class Metric(IntEnum):
    """The score of two vectors. Each `r` rounds to float32 in a ranking that is `rounded`, and else does nothing."""

    INNER = 0  # r(x . y)
    SQUARED = 1  # r(|x - y|^2)
    DISTANCE = 2  # r(sqrt(r(|x - y|^2)))
    COSINE = 3  # r(x . y / sqrt(|x|^2 |y|^2)), kept between -1 and 1
    COSINE_DISTANCE = 4  # r(1 - COSINE)

    @property
    def base(self) -> Metric:
        """INNER, SQUARED or COSINE: the one that this is a function of."""
        return {Metric.DISTANCE: Metric.SQUARED, Metric.COSINE_DISTANCE: Metric.COSINE}.get(self, self)


class Ranking(NamedTuple):
    metric: Metric
    rounded: bool
    largest: bool  # whether a greater score is better
    nan_first: bool  # whether NaN is the best score, or else the worst

    @property
    def sign(self) -> int:
        """1 if similar vectors are the better ones, and -1 if they are the worse."""
        return 1 if self.largest == (self.metric in (Metric.INNER, Metric.COSINE)) else -1


class Outcome(IntFlag):
    """How a row's key compares with a probe's."""

    LESS = 1
    EQUAL = 2
    GREATER = 4


class Comparison(NamedTuple):
    """A pair counts only if its keys compare in one of the ways that pass. Keys are exact in float64, and not NaN."""

    probe_keys: View
    row_keys: View
    passes: Outcome


class Search(NamedTuple):
    """A backend keeps what it derives from `rows` for as long as their buffer lives."""

    probes: View  # (..., length)
    rows: View  # (rows, length)
    present: View  # bool; a row counts only where this is true
    numbers: View  # int64; what the result calls each row. Those of present rows differ, and are not negative
    comparisons: tuple[Comparison, ...]
    ranking: Ranking


class Threshold(NamedTuple):
    """For probes along one axis, and an unrounded metric that is its own base."""

    limits: View  # for each probe. Every score is as good as a limit that is NaN
    numbers: View  # int64; what the result calls each probe. One with a negative number is left out
    reach: np.ndarray | None = None  # a hint: for each probe, no row past so many passes its comparisons
