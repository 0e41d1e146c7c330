"""The passes, in the order that they run."""

from __future__ import annotations

from collections.abc import Callable

from einquery_server.graph.rewrite import Graph
from einquery_server.passes.attention import fuse_attention
from einquery_server.passes.before_gathers import compute_before_gathers
from einquery_server.passes.bin_aggregates import bin_aggregates
from einquery_server.passes.contract import choose_contractions
from einquery_server.passes.differentiate import differentiate
from einquery_server.passes.equal_sums import keep_sums_equal
from einquery_server.passes.fuse_rows import fuse_rows
from einquery_server.passes.fuse_segments import fuse_segments, sample_products
from einquery_server.passes.layer_norm import simplify_layer_norms
from einquery_server.passes.materialise import materialise
from einquery_server.passes.order import order_contractions
from einquery_server.passes.order_segments import order_segment_sums
from einquery_server.passes.push_windows import push_windows
from einquery_server.passes.read_entries import read_through_positions
from einquery_server.passes.searches import choose_scores, search_in_place
from einquery_server.passes.select_chunks import select_chunks
from einquery_server.passes.share import share_nodes
from einquery_server.passes.share_scans import share_scans

PASSES: tuple[Callable[[Graph], Graph], ...] = (
    choose_scores,
    share_nodes,
    push_windows,
    differentiate,
    search_in_place,
    simplify_layer_norms,
    fuse_attention,
    order_segment_sums,
    keep_sums_equal,
    compute_before_gathers,
    fuse_segments,
    sample_products,
    bin_aggregates,
    choose_contractions,
    order_contractions,
    materialise,
    read_through_positions,
    share_nodes,
    fuse_rows,
    select_chunks,
    share_scans,
)


def optimise(graph: Graph, check: Callable[[], None] = lambda: None) -> Graph:
    """A graph with the same results, each of whose nodes is one step. `check` raises if the request is cancelled."""
    for rewrite in PASSES:
        check()
        graph = rewrite(graph)
    return graph
