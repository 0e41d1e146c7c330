"""A graph as text, one node a line."""

from __future__ import annotations

from dataclasses import MISSING, fields
from typing import Any

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.graph.axes import Axis, Index
from einquery_server.graph.inputs import Given, Input
from einquery_server.graph.rewrite import Graph
from einquery_server.graph.terms import FLOAT64, Apply, Const, Node, Read

_INFIX = {Op.ADD: "+", Op.SUB: "-", Op.MUL: "*", Op.DIV: "/", Op.EQ: "=", Op.LT: "<", Op.LE: "<=", Op.AND: "and"}


def graph_text(graph: Graph) -> str:
    """Lines such as `t0[i, j] = aggregate(op=sum, term=(a.v[i, k] * b.v[k, j]), over=(k))`, then the results."""
    names: dict[Node, str] = {}
    lines: list[str] = []

    def text(value: Any) -> str:
        match value:
            case Axis():
                return value.name
            case Index():
                return f"at({', '.join(map(text, value.axes))})" if value.axes else str(value.table)
            case Const():
                return f"{value.value:g}"
            case Read():
                return f"{names[value.node]}[{', '.join(map(text, value.at))}]"
            case Apply() if value.op in _INFIX:
                return f"({f' {_INFIX[value.op]} '.join(map(text, value.args))})"
            case Apply():
                return value.op.name.lower() + text(value.args)
            case tuple():
                return f"({', '.join(map(text, value))})"
        return "..." if isinstance(value, np.ndarray) else str(value)

    for node in graph.nodes:
        if isinstance(node, Input | Given):
            names[node] = node.name or ("constant" if isinstance(node, Input) else "given")
            continue
        names[node] = f"t{len(lines)}"
        parts = [
            f"{field.name}={text(value)}"
            for field in fields(node)[2:]
            if text(value := getattr(node, field.name)) != text(() if field.default is MISSING else field.default)
        ]
        kind = "" if node.dtype == FLOAT64 else f" as {node.dtype}"
        lines.append(
            f"{names[node]}[{text(node.axes)[1:-1]}] = {type(node).__name__.lower()}({', '.join(parts)}){kind}"
        )
    return "\n".join([*lines, f"return {text(graph.results)[1:-1]}"])
