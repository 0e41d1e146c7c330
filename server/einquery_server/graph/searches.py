"""The nodes that search among vectors, and store no scores. `einquery_kernels.ops.search` has their contracts."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from einquery_kernels.ops.search.problem import Outcome, Ranking
from einquery_server.graph.axes import Axis, Index
from einquery_server.graph.terms import Node, Term

# Positions along a search's last axis.
SCORE, ROW, PROBE = (Index((), np.array(field)) for field in range(3))


@dataclass(frozen=True, eq=False, repr=False)
class Search(Node):
    """Its `rows` lie along `over`, and the elements of every vector along `along`."""

    ranking: Ranking
    probes: Term
    rows: Term
    over: Axis
    along: Axis
    present: Term  # which rows count
    numbers: Term  # what the result calls each row
    keys: tuple[Term, ...]  # a probe's and a row's, for each comparison
    passes: tuple[Outcome, ...]


@dataclass(frozen=True, eq=False, repr=False)
class Nearest(Search):
    """Each probe's best rows, over (*probes, rank, field). Past the last, the ROW is -1."""


@dataclass(frozen=True, eq=False, repr=False)
class Within(Search):
    """The pairs that are at least as good as their probe's limit, over (line, field). Line 0 has their count."""

    across: Axis  # the probes'
    limits: Term
    probe_numbers: Term  # negative for a probe that is left out
    reach: np.ndarray | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Rescored(Node):
    """The scores of the pairs that a search has found, in three forms that differ by rounding."""

    found: Term  # as the search gives them
    summed: Term  # from ordinary sums for just those pairs
    looked_up: Term  # among the sums for all pairs
