"""Walking a graph, and making a changed copy of it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property

from einquery_kernels.backend import Precision
from einquery_server.graph.terms import Apply, Node, Read, Term, apply, opened, read


@dataclass(frozen=True)
class Graph:
    results: tuple[Term, ...]
    precision: Precision = "full"

    @cached_property
    def nodes(self) -> list[Node]:
        """Those that the results need, each after those that it reads. Graphs can be deep, so this does not recurse."""
        ordered: list[Node] = []
        seen: set[Node] = set()
        stack = [(node, False) for node in reversed(read_by(self.results))]
        while stack:
            node, expanded = stack.pop()
            if expanded:
                ordered.append(node)
            elif node not in seen:
                seen.add(node)
                stack.append((node, True))
                stack.extend((source, False) for source in reversed(read_by(node.terms)))
        return ordered

    @cached_property
    def readers(self) -> dict[Node, list[Node | None]]:
        """The nodes that read each node. None stands for the results."""
        readers: dict[Node, list[Node | None]] = defaultdict(list)
        for reader in (*self.nodes, None):
            for node in read_by(reader.terms if reader else self.results):
                readers[node].append(reader)
        return readers


def read_by(terms: Iterable[Term]) -> list[Node]:
    return list(dict.fromkeys(source.node for term in terms for source in term.reads))


NodeRule = Callable[[Node, Node], Term | None]
"""Given a node as it was and as it is over its rewritten inputs: a term over its axes to put in its place, or None."""

TermRule = Callable[[Apply], Term | None]


def rewrite(graph: Graph, node_rule: NodeRule | None = None, term_rule: TermRule | None = None) -> Graph:
    """Apply the rules once to each node and each operation, from the inputs up. What was shared stays shared."""
    replaced: dict[Node, Term] = {}
    done: dict[Term, Term] = {}

    def rewritten(term: Term) -> Term:
        if term not in done:
            for part in (*term.parts, term):
                if part not in done:
                    done[part] = rebuilt(part)
        return done[term]

    def rebuilt(part: Term) -> Term:
        if isinstance(part, Read) and (new := replaced.get(part.node)):
            return read(new.node, part.at) if isinstance(new, Read) and new.at == part.node.axes else opened(part, new)
        if isinstance(part, Apply):
            args = tuple(done[arg] for arg in part.args)
            part = part if args == part.args else apply(part.op, *args)
            return (term_rule and isinstance(part, Apply) and term_rule(part)) or part
        return part

    for old in graph.nodes:
        new = old.map_terms(rewritten)
        if term := node_rule and node_rule(old, new):
            replaced[old] = term
        elif new is not old:
            replaced[old] = read(new, new.axes)
    results = tuple(map(rewritten, graph.results))
    return graph if results == graph.results else replace(graph, results=results)
