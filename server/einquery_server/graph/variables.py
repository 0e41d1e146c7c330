"""What differs from one run of a plan to the next: tables' values, parameters, and what follows from them."""

from __future__ import annotations

from typing import Any, Generic, TypeVar

T = TypeVar("T", covariant=True)
V = TypeVar("V")


class Unmet(Exception):
    """A plan has assumed something that is not true of this run, which needs another plan."""


class Variable(Generic[T]):
    """Something that each run works out for itself. The base class stands for one that the run is given."""

    reads_tables = False

    def evaluate(self, env: Environment) -> T:
        """Raises Unmet if the value is not one that the plan was made for."""
        raise LookupError(f"the run was given no value for {self}")


class Environment:
    """The variables of one request. Each is evaluated once, however many plans are tried."""

    def __init__(self, given: dict[Variable[Any], Any]) -> None:
        self._values = given

    def __getitem__(self, variable: Variable[V]) -> V:
        if variable not in self._values:
            self._values[variable] = variable.evaluate(self)
        value: V = self._values[variable]
        return value
