"""A counter is a column that each round adds the same integer to.

The host can tell its value in any round, and so how many rounds will run and which are read, without the device.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from einquery_kernels.formula import Op
from einquery_server.frontend.bound.types import SqlType
from einquery_server.graph.declined import Declined
from einquery_server.graph.inputs import Given
from einquery_server.graph.terms import EXACT_IN_FLOAT64, TRUE, Apply, Const, Read, Term, either_order, is_op
from einquery_server.graph.variables import Environment

_MOST_ROUNDS = 1 << 24
_FIRST_BLOCK, _LONGEST_BLOCK = 1 << 10, 1 << 16  # rounds that are worked out at once
_FUNCTIONS: dict[Op, Any] = {
    **{Op.ADD: np.add, Op.SUB: np.subtract, Op.MUL: np.multiply, Op.DIV: np.divide, Op.FMOD: np.fmod},
    **{Op.NEG: np.negative, Op.EQ: np.equal, Op.LT: np.less, Op.LE: np.less_equal},
    **{Op.AND: np.logical_and, Op.OR: np.logical_or, Op.NOT: np.logical_not},
}


class Counter(NamedTuple):
    value: Term  # the read of the state that holds it
    start: Term
    step: int
    bounds: tuple[int, int]
    most_rounds: int  # in which it stays within those


def find_counter(kind: SqlType, value: Term, following: Term, start: Term, starts: tuple[int, int]) -> Counter | None:
    """`following` is the column's next value, and `starts` the bounds of its first."""
    steps = [b.value for a, b in either_order(following, Op.ADD) if a is value and isinstance(b, Const)]
    if is_op(following, Op.SUB) and following.args[0] is value and isinstance(following.args[1], Const):
        steps = [-following.args[1].value]
    if not (kind.is_integer and steps and (step := int(steps[0])) and not value.axes and is_on_host(start, ())):
        return None
    room = min(kind.range[1], EXACT_IN_FLOAT64) - starts[1] if step > 0 else starts[0] - max(kind.range[0], -(2**53))
    if (rounds := min(_MOST_ROUNDS, room // abs(step) - 1)) < 1:
        return None
    ends = *starts, starts[0] + step * rounds, starts[1] + step * rounds
    return Counter(value, start, step, (min(ends), max(ends)), rounds)


def is_on_host(term: Term, counters: Mapping[int, Counter] | tuple[()]) -> bool:
    """Whether it is plain arithmetic on counters, constants and parameters."""
    values = [counters[number].value for number in counters]
    return all(
        part.op in _FUNCTIONS
        if isinstance(part, Apply)
        else isinstance(part, Const) or part in values or _is_given(part)
        for part in (*term.parts, term)
    )


def _is_given(term: Term) -> bool:
    return isinstance(term, Read) and isinstance(term.node, Given) and not term.node.axes


@dataclass(frozen=True, eq=False)
class Rounds:
    """What the counters say of a loop's rounds. The first rows are round 0."""

    counters: Mapping[int, Counter]  # by column
    goes_on: Term = TRUE  # whether another round may follow one
    wanted: Term = TRUE  # whether the query may read a round

    @property
    def has_parameters(self) -> bool:
        terms = self.goes_on, self.wanted, *(counter.start for counter in self.counters.values())
        return any(_is_given(source) for term in terms for source in term.reads)

    def values(self, env: Environment, column: int, rounds: np.ndarray) -> np.ndarray:
        counter = self.counters[column]
        return int(self._evaluate(counter.start, env, {})) + counter.step * rounds

    def blocks(self, env: Environment) -> Iterator[np.ndarray]:
        """Whether each round is wanted, up to the last that may run. Raises Declined where a counter runs out."""
        most = min((counter.most_rounds for counter in self.counters.values()), default=np.inf)
        start, size = 0, _FIRST_BLOCK
        while start <= most:
            rounds = np.arange(start, int(min(start + size, most + 1)))
            values = {counter.value: self.values(env, column, rounds) for column, counter in self.counters.items()}
            goes_on, wanted = (
                np.broadcast_to(self._evaluate(term, env, values) != 0, rounds.shape)
                for term in (self.goes_on, self.wanted)
            )
            if not goes_on.all():
                yield wanted[: int(goes_on.argmin()) + 1]
                return
            yield wanted
            start, size = start + size, min(4 * size, _LONGEST_BLOCK)
        raise Declined(f"it has not ended after {most:,} rounds, which is as far as kernels count")

    def look_ahead(self, env: Environment, most: int) -> tuple[int | None, np.ndarray]:
        """The last round that may run, if it is among about the first `most`, and the wanted ones of those."""
        found, seen = [], 0
        try:
            for block in self.blocks(env):
                found.append(seen + np.flatnonzero(block))
                if (seen := seen + len(block)) > most:
                    break
            else:
                return seen - 1, np.concatenate(found)
        except Declined:
            if not found:
                raise
        return None, np.concatenate(found)

    def _evaluate(self, term: Term, env: Environment, counters: Mapping[Term, np.ndarray]) -> np.ndarray:
        values: dict[Term, Any] = {}
        try:
            with np.errstate(all="raise", under="ignore"):  # so that there is no NaN, which SQL compares otherwise
                for part in (*term.parts, term):
                    if isinstance(part, Apply):
                        value = _FUNCTIONS[part.op](*(values[arg] for arg in part.args))
                    elif isinstance(part, Read):
                        value = env[part.node.value] if isinstance(part.node, Given) else counters[part]
                    elif isinstance(part, Const) and (value := part.value) != value:
                        raise FloatingPointError
                    values[part] = np.asarray(value, np.float64)
        except FloatingPointError:
            raise Declined("a condition on its counter meets a number that is not finite") from None
        return np.asarray(values[term])
