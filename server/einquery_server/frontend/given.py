"""The arrays that a run works out from its arguments: numbers, vectors, and masks over labels."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from einquery_server.frontend.bound.types import SqlType
from einquery_server.frontend.parameters.arguments import ARGUMENTS
from einquery_server.frontend.scalars import Scalar
from einquery_server.frontend.scratch import SCRATCH
from einquery_server.graph.declined import Declined
from einquery_server.graph.variables import Environment, Unmet, Variable
from einquery_server.tensor.grid import Labels
from einquery_server.tensor.host import storage_type

# NaN is the greatest value, so a test that it passes is the negation of one that it fails.
_NUMPY = {"=": np.equal, "<": np.less, "<=": np.less_equal}
_ARROW = {"=": pc.equal, "<": pc.less, "<=": pc.less_equal}
_NEGATIONS = {"<>": "=", ">=": "<", ">": "<=", "NOT IN": "IN"}
_QUICK_TO_COMPARE = 1 << 16  # labels


@dataclass(frozen=True, eq=False)
class Fixed(Variable[None]):
    """The assumption that an argument has the value that it was planned with."""

    name: str
    sql: str

    def evaluate(self, env: Environment) -> None:
        if env[ARGUMENTS][self.name].sql != self.sql:
            raise Unmet


@dataclass(frozen=True, eq=False)
class Numbers(Variable[np.ndarray]):
    """A finite number, or an array of a known shape. Integers keep within their bounds."""

    scalar: Scalar
    shape: tuple[int, ...]
    dtype: np.dtype
    bounds: tuple[int, int] | None

    def evaluate(self, env: Environment) -> np.ndarray:
        value = env[self.scalar]
        if np.shape(value) != self.shape if self.shape else not math.isfinite(value):
            raise Unmet
        if self.bounds and not self.bounds[0] <= np.min(value) <= np.max(value) <= self.bounds[1]:
            raise Unmet
        return np.asarray(value, self.dtype)


@dataclass(frozen=True, eq=False)
class Compared(Variable[np.ndarray]):
    """Which labels pass a comparison with a scalar, or are IN some scalars or a list. At a NULL it is anything."""

    labels: Labels
    test: str
    scalars: tuple[Scalar, ...]

    @staticmethod
    def takes(labels: Labels) -> bool:
        held = labels.values.type
        return pa.types.is_string(held) or (storage_type(held) is not None and not pa.types.is_decimal(held))

    @property
    def plain_test(self) -> tuple[str, bool]:
        """=, <, <= or IN, and whether this is its negation."""
        return _NEGATIONS.get(self.test, self.test), self.test in _NEGATIONS

    @property
    def is_of_integers(self) -> bool:
        held = storage_type(self.labels.values.type)
        return held is not None and held.kind in "iu"

    def look_up(self, env: Environment) -> np.ndarray | None:
        """The positions that pass an equality with many labels, with no look at each."""
        is_exact = self.is_of_integers or pa.types.is_string(self.labels.values.type)
        is_long = self.test == "=" and is_exact and len(self.labels) > _QUICK_TO_COMPARE
        return self.labels.positions_of(env[self.scalars[0]]) if is_long else None

    def evaluate(self, env: Environment) -> np.ndarray:
        test, values = self.plain_test[0], [env[scalar] for scalar in self.scalars]
        wanted: Any = values[0] if test != "IN" or isinstance(values[0], list | np.ndarray) else values
        if pa.types.is_string(self.labels.values.type):
            labels = self.labels.values
            found = pc.is_in(labels, pa.array(wanted, pa.string())) if test == "IN" else _ARROW[test](labels, wanted)
            passes = found.fill_null(False).to_numpy(zero_copy_only=False)
        elif test != "IN":
            passes = _NUMPY[test](self.labels.numbers[0].data, wanted)
        else:
            numbers = self.labels.numbers[0].data
            if (wanted := np.asarray(wanted, numbers.dtype)).dtype.kind == "f" and np.isnan(wanted).any():
                raise Unmet
            passes = np.isin(numbers, wanted)
        return np.asarray(passes if test == self.test else ~passes)


@dataclass(frozen=True, eq=False)
class Tested(Variable[pa.Array]):
    """Any other function of labels and arguments, which DuckDB evaluates on each run."""

    sql: str
    labels: Sequence[pa.Array]
    types: Sequence[SqlType]

    def evaluate(self, env: Environment) -> pa.Array:
        try:
            return env[SCRATCH].select(env[ARGUMENTS].render(self.sql), self.labels, self.types)
        except Declined:
            raise Unmet from None


@dataclass(frozen=True, eq=False)
class Truth(Variable[np.ndarray]):
    """Where a condition is true, or else where it is not NULL."""

    tested: Tested
    validity: bool

    def evaluate(self, env: Environment) -> np.ndarray:
        found = env[self.tested]
        return np.asarray(
            (found.is_valid() if self.validity else found.fill_null(False)).to_numpy(zero_copy_only=False)
        )


@dataclass(frozen=True, eq=False)
class Weights(Variable[np.ndarray]):
    """The values of a numeric function. All are finite, none is NULL, and integers keep within their bounds."""

    tested: Tested
    dtype: np.dtype
    bounds: tuple[int, int] | None

    def evaluate(self, env: Environment) -> np.ndarray:
        found = env[self.tested]
        if found.null_count or not np.isfinite(numbers := found.to_numpy()).all():
            raise Unmet
        if self.bounds and not self.bounds[0] <= numbers.min() <= numbers.max() <= self.bounds[1]:
            raise Unmet
        return np.asarray(numbers, self.dtype)


@dataclass(frozen=True, eq=False)
class Page(Variable[np.ndarray]):
    """Which of the first `capacity` rows a LIMIT and an OFFSET keep."""

    count: Scalar
    offset: Scalar
    capacity: int

    def evaluate(self, env: Environment) -> np.ndarray:
        count, offset = env[self.count], env[self.offset]
        if min(count, offset) < 0 or count + offset > self.capacity:
            raise Unmet
        kept = np.zeros(self.capacity, bool)
        kept[offset : offset + count] = True
        return kept
