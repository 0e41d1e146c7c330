"""The fields of DuckDB's serialised plan that its reader accounts for.

A field that the reader passed over could change what a node means, and so the answer. Any other must be unset.
"""

from __future__ import annotations

from typing import Any

from einquery_server.database.sql.names import words
from einquery_server.graph.declined import Declined

_READ = words(
    """type children expressions table_index cte_index chunk_types qname function_data parameters names returned_types
    column_indexes groups grouping_sets grouping_functions join_type condition conditions left_projection_map
    right_projection_map projection_map orders distinct_targets order_by limit_val offset_val setop_all
    expression_class return_type index value alias child case_checks else_expr aggregate_type filter filters order_bys
    state_export partitions arg_orders distinct ignore_nulls start end start_expr end_expr exclude_clause
    identifier parameter_data"""
)
_MEANINGLESS = words(  # names, places in the text, hints, and what other fields say again
    """query_location query_location_length has_serialize is_operator arguments positional_arguments extra_info
    group_index aggregate_index groupings_index window_index unnest_index mark_index mark_types distinct_validity
    distinct_type bound_columns column_count ctename materialize input_table_types input_table_names
    table_filters_by_projection sql_range_start sql_range_end sql_range_order_type sql_range_order_casts
    sql_range_start_boundary sql_range_end_boundary allow_out_of_order"""
)
_NO_INDEX = 2**64 - 1
_UNSET = {
    "table_filters": {"filters": [], "multi_column_filters": []},
    "source_ordinality": "WITHOUT_ORDINALITY",
    "ordinality_idx": _NO_INDEX,
    "unpruned_offset": _NO_INDEX,
}


def check_fields(node: dict[str, Any]) -> None:
    packs = "qname" in node and node["qname"]["path"][-1] == "struct_pack"  # whose type holds the arguments' names
    for field in node.keys() - _READ - _MEANINGLESS - ({"named_arguments"} if packs else set()):
        if (node[field] != _UNSET[field]) if field in _UNSET else node[field]:
            what = field.replace("_", " ")
            raise Declined(f"a part of it has {what}, which is not planned for; give the aggregate a CTE of its own")
