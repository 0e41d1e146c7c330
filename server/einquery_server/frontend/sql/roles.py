"""Work out which columns of each input a statement uses as keys, and which as values."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from einquery_server.frontend.bound import expressions as e
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound.types import SqlType
from einquery_server.tensor.load import Role

Roles = list[Role]


def find_roles(blocks: Sequence[r.Block]) -> dict[r.Relation | r.Block, Roles]:
    """The role of each column of each scan and block. `blocks` has every block after those that it reads."""
    roles: dict[r.Relation | r.Block, Roles] = {block: [Role.OTHER] * len(block.types) for block in blocks}
    for block in reversed(blocks):
        roles[block] = [Role.VALUE if n in block.tracked else role for n, role in enumerate(roles[block])]
        stack = [(block.relation, roles[block])] if block.relation else []
        named: dict[str, Roles] = {}
        while stack:
            relation, outputs = stack.pop()
            if isinstance(relation, r.Input):
                roles[relation.block] = list(map(max, roles[relation.block], outputs))
            elif isinstance(relation, r.Scan):
                roles[relation] = outputs
            elif isinstance(relation, r.Named) and relation.name in named:
                named[relation.name][:] = map(max, named[relation.name], outputs)
            elif isinstance(relation, r.Recursion):
                own = [Role.KEY if n in relation.keys else role for n, role in enumerate(outputs)]
                roles[relation] = named[relation.name] = named[relation.recurring] = own
                stack += [(child, own) for child in relation.inputs]  # a round is visited first, and adds to the list
                continue
            elif isinstance(relation, r.With):  # its readers are visited first, and fill the list in
                named[relation.name] = [Role.OTHER] * len(relation.inputs[0].types)
                stack += [(relation.inputs[0], named[relation.name]), (relation.inputs[1], outputs)]
                continue
            uses = _input_roles(relation, outputs)
            for child in relation.inputs:
                stack.append((child, uses[: len(child.types)]))
                uses = uses[len(child.types) :]
    return roles


def by_name(names: Sequence[str], types: Sequence[SqlType], roles: Roles | None) -> dict[str, Role]:
    """The roles that an input is loaded for."""
    columns = zip(names, types, roles or [Role.OTHER] * len(names), strict=True)
    return {name: Role.VECTOR if kind.is_vector or kind.is_complex else role for name, kind, role in columns}


def roles_of(scan: r.Scan, roles: Mapping[r.Relation | r.Block, Roles]) -> dict[str, Role]:
    """A scan's roles, with those of the scan of that table that has the most keys, if its own are among them.

    The two then share a layout, so the table is loaded once, and sums of the same rows are added in the same order.
    """

    def keys(named: Mapping[str, Role]) -> set[str]:
        return {name for name, role in named.items() if role == Role.KEY}

    own = by_name(scan.columns, scan.types, roles.get(scan))
    others = [by_name(s.columns, s.types, roles[s]) for s in roles if isinstance(s, r.Scan) and s.table == scan.table]
    if any(Role.VECTOR in named.values() for named in (own, *others)):
        return own
    widest = max((named for named in others if keys(named) >= keys(own)), key=lambda n: len(keys(n)), default=own)
    return own | {name: role for name, role in widest.items() if role != Role.VALUE and role > own.get(name, -1)}


def _input_roles(relation: r.Relation, outputs: Roles) -> Roles:
    uses = [Role.OTHER] * sum(len(child.types) for child in relation.inputs)

    def use(exprs: Iterable[e.Expr], role: Role, only_numbers: bool = False) -> None:
        for part in (part for expr in exprs for part in e.walk(expr) if isinstance(part, e.Ref)):
            if only_numbers and not part.type.is_numeric:  # as in MIN(time), it is more often a key
                continue
            if role != Role.VALUE or part.type.is_float or _has_no_float(exprs):
                uses[part.index] = max(uses[part.index], role)

    if isinstance(relation, r.Project):
        for output, role in zip(relation.outputs, outputs, strict=True):
            use([output], Role.VALUE if role < Role.KEY and output.args else role)
    elif isinstance(relation, r.Aggregate):
        for part in (part for key in relation.keys for part in e.walk(key) if isinstance(part, e.Ref)):
            if not part.type.is_float or part in relation.keys:  # in `floor(t)`, it may be a value or a coordinate
                use([part], Role.KEY)
    elif isinstance(relation, r.Union):
        uses = outputs * len(relation.inputs)
    elif relation.inputs:
        marked = isinstance(relation, r.Join) and relation.kind == "MARK"
        passed = len(relation.inputs[0].types) if marked else min(len(uses), len(outputs))
        uses[:passed] = outputs[:passed]
    if isinstance(relation, r.Order):
        use([key for key in relation.expressions if not key.type.is_float], Role.SORT)
    for expr in relation.expressions:
        if isinstance(expr, e.AggregateCall):
            counts_labels = expr.distinct and expr.name == "count" and _has_no_float(expr.args)
            use(expr.args, Role.KEY if counts_labels else Role.VALUE, only_numbers=expr.name != "count")
        if isinstance(expr, e.WindowCall):
            use(expr.partition, Role.KEY)
        if isinstance(relation, r.Filter | r.Join):
            for condition in e.conjuncts(expr):
                if _relates_columns(condition):
                    use(condition.args, Role.KEY)
    for window in (expr for expr in relation.expressions if isinstance(expr, e.WindowCall)):
        for key in (ordering.key for ordering in window.window_order):  # as in `t - lag(t)`, it may still be an axis
            if isinstance(key, e.Ref) and not key.type.is_float and uses[key.index] == Role.VALUE:
                uses[key.index] = Role.SORT
    return uses


def _has_no_float(exprs: Iterable[e.Expr]) -> bool:
    """An integer column that stands among floats is more often a key than a value."""
    return not any(isinstance(part, e.Ref) and part.type.is_float for expr in exprs for part in e.walk(expr))


def _relates_columns(condition: e.Expr) -> bool:
    equality = isinstance(condition, e.Form) and condition.name in ("=", "IS NOT DISTINCT FROM")
    return equality and all(e.refs(side) for side in condition.args)
