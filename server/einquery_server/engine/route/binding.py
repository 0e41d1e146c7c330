"""One call of a prepared statement: its arguments, and the bound statement that serves arguments of their kinds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Sequence
from functools import cached_property, partial

from einquery_server.database.sql.names import fold
from einquery_server.database.sql.parameters import Params
from einquery_server.engine.route.einsum import einsum_columns
from einquery_server.engine.route.request import Request
from einquery_server.engine.route.splice import checked_text
from einquery_server.engine.route.statements import BoundStatement, Prepared
from einquery_server.errors import RequestError
from einquery_server.frontend.bound import relations as r
from einquery_server.frontend.bound import unparse
from einquery_server.frontend.parameters.arguments import (
    ARGUMENTS,
    PREFIX,
    Argument,
    Arguments,
    clock_name,
    clock_of,
    of_literal,
    of_parameter,
)
from einquery_server.frontend.parameters.template import LITERALS, Template, Token
from einquery_server.frontend.rooms import ROOMS
from einquery_server.frontend.sql.gradient_blocks import with_gradient_blocks
from einquery_server.frontend.sql.rules.split_aggregates import split_aggregates
from einquery_server.frontend.sql.trees.binder import Binder
from einquery_server.frontend.sql.trees.parse_tree import NeedsValues, Splitter
from einquery_server.frontend.sql.trees.syntax import Unparsed, parse_with_placeholders
from einquery_server.graph.declined import Declined

_MOST_PLACEHOLDERS = 256  # DuckDB takes far longer to bind many parameters than as many literals


class Call:
    def __init__(self, request: Request, prepared: Prepared, template: Template, params: Params) -> None:
        """Raises Declined if the parameters cannot be planned with."""
        self.request, self.prepared, self.template, self.params = request, prepared, template, params
        if template.tokens != prepared.tokens:
            prepared.varying |= {n for n, token in enumerate(template.tokens) if token != prepared.tokens[n]}
        self._names: dict[int, str] = {}  # the placeholder of each token that has one
        self._given: dict[str, Argument] = {}
        self._take_arguments()
        self.arguments = Arguments(dict(self._given), lambda sql, _: request.session.cursor.execute(sql).fetchall()[0])
        self.env = request.environment({ARGUMENTS: self.arguments, ROOMS: prepared.rooms})

    @cached_property
    def sql(self) -> str:
        return self.template.text()

    def find(self) -> BoundStatement | None:
        return self.prepared.bound.get(self._key()) if self.request.binding_state else None

    def bind(self) -> BoundStatement:
        """Split the statement into blocks, and keep it for other calls."""
        session, lasting = self.request.session, self.request.binding_state is not None
        try:
            statement, folds = self._split()
            lasting &= not folds
        except NeedsValues as error:
            if not self._note_rigid(error.names):
                raise RequestError("invalid_einsum", "einsum's equation and tables cannot be parameters") from None
            return self.bind()
        except Declined as reason:
            statement = BoundStatement(refusal=str(reason), parses=not isinstance(reason, Unparsed))
        except RecursionError:
            statement = BoundStatement(refusal="it is nested too deeply to plan")
        if lasting:
            statement.shared = all(session.version(table) is not None for table in statement.tables)
            self.prepared.keep(self._key(), statement)
        return statement

    def column_names(self, statement: BoundStatement) -> Sequence[str]:
        return statement.names or self.request.session.cursor.sql(self.sql, params=self.params or None).columns

    def _take_arguments(self) -> None:
        """Tokens that are written alike share a placeholder, so that the binder still sees them to be equal."""
        params, varying, scratch = self.params or [], self.prepared.varying, self.request.resources.scratch
        given = params.items() if isinstance(params, dict) else enumerate(params, 1)
        values, anonymous = {fold(str(name)): value for name, value in given}, 0
        used: dict[Token | str, str] = {}
        for number, token in enumerate(self.template.tokens):
            if token.kind == "clock":
                self._names[number] = clock_name(token.text)
            elif token.kind not in LITERALS or number in varying:
                anonymous += token.kind == "anonymous"
                source = token if token.kind in LITERALS else fold(token.text[1:]) or str(anonymous)
                name = self._names[number] = used.setdefault(source, f"{PREFIX}p{number}")
                if isinstance(source, str) and source not in values:
                    raise Declined("its parameters do not match the values given")
                if name not in self._given:
                    ask = partial(scratch.row, timezone=self.request.options.timezone)
                    self._given[name] = (
                        of_parameter(values[source], ask) if isinstance(source, str) else of_literal(token)
                    )
        if not values.keys() <= used.keys():
            raise Declined("its parameters do not match the values given")

    def _is_rigid(self, number: int) -> bool:
        argument = self._given.get(self._names[number])
        if len(self._given) > _MOST_PLACEHOLDERS and self.template.tokens[number].kind in LITERALS:
            return True
        return argument is not None and (argument.kind is None or (number, argument.kind) in self.prepared.rigid)

    def _note_rigid(self, names: Collection[str]) -> bool:
        """Whether that is news of some literal."""
        found = {n: self._given[name].kind for n, name in self._names.items() if name in names and name in self._given}
        news = any(self.template.tokens[n].kind in LITERALS and not self._is_rigid(n) for n in found)
        self.prepared.rigid |= set(found.items())
        return news

    def _key(self) -> Hashable:
        own = [
            (number, self._given[name].sql) if self._is_rigid(number) else (number, name, self._given[name].kind)
            for number, name in self._names.items()
            if name in self._given
        ]
        return self.request.binding_state, self.request.options.timezone, *own

    def _split(self) -> tuple[BoundStatement, bool]:
        """Also whether the binder may have folded something into it that is true only of this request."""
        request, tokens, scratch = self.request, self.template.tokens, self.request.resources.scratch
        if PREFIX in fold(self.sql):
            raise Declined(f"it has a name that starts with {PREFIX}")
        wanted = {n: name for n, name in self._names.items() if not (tokens[n].kind in LITERALS and self._is_rigid(n))}
        names, tree = parse_with_placeholders(request.session.cursor, self.template, wanted)
        self._note_rigid({wanted[n] for n in wanted.keys() - names.keys()})
        rigid = {name for number, name in names.items() if self._is_rigid(number)}
        binder = Binder(self.arguments, lambda sql: scratch.row(f"SELECT typeof({sql})", [])[0], rigid)
        splitter = Splitter(request.session, binder, partial(einsum_columns, request.session, scratch))
        blocks = r.ancestry([splitter.split(self.template.text(names), tree)])
        self._note_rigid(binder.rigid)
        if splitter.folding.random and max(Counter(read for b in blocks for read in b.inputs).values(), default=0) > 1:
            raise Declined(
                "it draws a random number as it is bound, and reads a CTE twice; store that in a table first"
            )
        split_aggregates(blocks)
        tables = tuple(dict.fromkeys(table for block in blocks for table in block.tables))
        statement = BoundStatement(tables, blocks, splitter.has_grad)
        for table in statement.tables:
            splitter.folding.visit_table(table)
        in_names = binder.named & {name for number, name in names.items() if tokens[number].kind in LITERALS}
        if statement.has_own_call:
            self._note_rigid(in_names)
        columns = self._checked_names(statement)
        statement.names = columns if statement.has_own_call or not in_names else None
        if statement.has_grad:
            statement.blocks = with_gradient_blocks(blocks, partial(checked_text, request.session.cursor))
        return statement, splitter.folding.possible or any(map(clock_of, binder.rigid))

    def _checked_names(self, statement: BoundStatement) -> tuple[str, ...]:
        """The result's names, as the statement was written, having checked that splitting it changed no type."""
        cursor, root = self.request.session.cursor, statement.blocks[-1]
        if statement.has_own_call:
            stubs = ", ".join(f"{b.name} AS ({unparse.null_row(b.names, b.types)})" for b in dict.fromkeys(root.inputs))
            return tuple(cursor.sql(f"{stubs and 'WITH'} {stubs} ({self.arguments.render(root.sql)}\n)").columns)
        if not statement.has_work:
            return root.names  # kernels will have no part in it
        original = cursor.sql(self.sql, params=self.params or None)
        if list(map(str, original.types)) != self.request.resources.scratch.type_names(root.types):
            raise Declined("a parameter or a literal takes its type from where it stands; cast it")
        return tuple(original.columns)
