"""A matrix times a vector is a contraction, whose kernels are quicker than a formula's when the matrix is in cache.

A loop reads the same matrix again and again, so this pass follows the others for its rounds.
"""

from __future__ import annotations

from einquery_kernels.formula import Op
from einquery_server.graph.nodes import Reduction, contract
from einquery_server.graph.rewrite import Graph, rewrite
from einquery_server.graph.terms import FLOAT64, Node, Read, Term, either_order


def contract_vectors(graph: Graph) -> Graph:
    def rule(_: Node, node: Node) -> Term | None:
        if not (isinstance(node, Reduction) and node.op == "sum" and node.axes):
            return None
        for matrix, vector in either_order(node.term, Op.MUL):
            are_plain = all(isinstance(each, Read) and each.node.dtype == FLOAT64 for each in (matrix, vector))
            if are_plain and set(vector.axes) == set(node.over) and set(matrix.axes) == {*node.axes, *node.over}:
                return contract([matrix, vector], node.axes, FLOAT64)
        return None

    return rewrite(graph, rule)
