"""DuckDB's functions of two vectors, by name."""

from __future__ import annotations

from collections.abc import Iterable

from einquery_kernels.ops.search.problem import Metric
from einquery_server.frontend.bound import expressions as e

_METRICS = {
    "distance": Metric.DISTANCE,
    "cosine_similarity": Metric.COSINE,
    "cosine_distance": Metric.COSINE_DISTANCE,
    **{f"{sign}{name}_product": Metric.INNER for sign in ("", "negative_") for name in ("inner", "dot")},
}
DISTANCES = {f"{kind}_{name}": metric for kind in ("array", "list") for name, metric in _METRICS.items()}
DISTANCES |= {"<->": Metric.DISTANCE, "<=>": Metric.COSINE_DISTANCE}


def distances_in(exprs: Iterable[e.Expr]) -> list[e.Call]:
    """The calls of those that read a column."""
    parts = (part for expr in exprs for part in e.walk(expr))
    return [part for part in parts if isinstance(part, e.Call) and part.name in DISTANCES and e.refs(part)]
