"""Einsum's operands, from arrays and from tables."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
import pyarrow as pa

from einquery import arrays
from einquery import dense as wire
from einquery.wire import can_pack
from einquery_kernels.formula import Op
from einquery_server import memory
from einquery_server.database.sql.names import fold
from einquery_server.frontend.bound.types import BIGINT, SqlType
from einquery_server.frontend.einsum.equation import invalid
from einquery_server.frontend.frame import Frame, Labelled, Vector
from einquery_server.frontend.planner import Planner
from einquery_server.graph.axes import Axis, Position
from einquery_server.graph.complex_numbers import PART, real_dtype
from einquery_server.graph.inputs import Given, constant, zero_filled
from einquery_server.graph.nodes import laid_out
from einquery_server.graph.terms import FLOAT64, INT64, Read, Substitution, Term, all_of, apply, conjuncts, const, read
from einquery_server.graph.variables import Environment, Unmet, Variable
from einquery_server.tensor.grid import Labels
from einquery_server.tensor.handle import Tensor
from einquery_server.tensor.host import one_array

ABSENT = -1  # the position of a label that no row has
BFLOAT16 = np.dtype(ml_dtypes.bfloat16)


@dataclass(frozen=True)
class Dimension:
    """One axis of an operand: its labels, in order, and where each is along the term's axis."""

    extent: int
    axis: Axis | None  # None where the term does not vary along it
    type: SqlType = BIGINT
    own_labels: pa.Array | None = None  # None where it came with none, and so has 0 to n-1
    order: np.ndarray | None = None  # None where the n-th label is at position n
    entries: Position | None = None  # of a sparse operand: where each entry is along `axis`, which its term lacks

    @property
    def positional(self) -> bool:
        return self.own_labels is None

    @property
    def labels(self) -> pa.Array:
        if self.own_labels is not None:
            return self.own_labels
        memory.expect(8 * self.extent, "the labels of an axis")
        return pa.array(np.arange(self.extent, dtype=self.type.dtype))

    @property
    def positions(self) -> np.ndarray:
        return np.arange(self.extent) if self.order is None else self.order


@dataclass(frozen=True)
class Operand:
    """Absent and NULL cells are 0. The term may have axes of no dimension, over rows with the same keys.

    A complex operand's term has the axis PART too, unless it is all 0.
    """

    name: str
    term: Term
    dimensions: tuple[Dimension, ...]
    dtype: np.dtype
    magnitude: int  # of integer cells


class Inline(NamedTuple):
    """An array that came with the request."""

    array: np.ndarray
    labels: dict[int, pa.Array]  # of the axes that have any

    @classmethod
    def of(cls, name: str, data: Any, dtype_name: str | None) -> Inline:
        labels: dict[int, pa.Array] = {}
        if dtype_name is None and type(data) is np.ndarray and can_pack(data.dtype):
            return cls(data, labels)
        if isinstance(data, wire.Dense):
            own = [c for c in data.columns if isinstance(c, wire.Labels) and not c.positional]
            labels, data = {column.axis: one_array(column.values) for column in own}, _filled(name, data)
        return cls(_numbers(name, data, dtype_name), labels)

    @property
    def magnitude(self) -> int:
        is_integer = self.array.dtype.kind in "biu" and self.array.size
        return max(abs(int(self.array.min())), abs(int(self.array.max()))) if is_integer else 0


INLINE: Variable[Mapping[int, Inline]] = Variable()  # by the numbers of their operands


@dataclass(frozen=True, eq=False)
class _InlineCells(Variable[np.ndarray]):
    """Those of any array of the same shape, type and labels, if its integers are no larger."""

    number: int
    labels: dict[int, Labels]
    magnitude: int  # 0 unless they are integers
    parts: np.dtype | None  # of complex cells

    def evaluate(self, env: Environment) -> np.ndarray:
        inline = env[INLINE][self.number]
        same = not self.labels or all(own.equals(Labels(inline.labels[axis])) for axis, own in self.labels.items())
        if not same or (self.magnitude and inline.magnitude > self.magnitude):
            raise Unmet
        return inline.array if self.parts is None else inline.array.ravel().view(self.parts)


def of_array(planner: Planner, number: int) -> Operand:
    inline, name = planner.env[INLINE][number], f"operand {number}"
    array, labels, magnitude = *inline, (1 << inline.magnitude.bit_length()) - 1
    magnitude = max(magnitude, 1) * (array.dtype.kind in "biu") if magnitude < 2**31 else inline.magnitude
    axes = tuple(Axis(f"{name}[{n}]", extent) for n, extent in enumerate(array.shape))
    planner.require_room(max(array.shape, default=0), f"{name}'s labels")
    dimensions = [
        Dimension(axis.extent, axis, *planner.scratch.import_labels(labels[n], planner.timezone))
        if n in labels
        else Dimension(axis.extent, axis)
        for n, axis in enumerate(axes)
    ]
    parts = real_dtype(array.dtype) if array.dtype.kind == "c" else None
    values = _InlineCells(number, {axis: Labels(own) for axis, own in labels.items()}, magnitude, parts)
    planner.assume(values)
    axes += () if parts is None else (PART,)
    term = read(Given(axes, real_dtype(array.dtype), values, name, magnitude), axes)
    return Operand(name, term, tuple(dimensions), array.dtype, magnitude)


def of_frame(planner: Planner, name: str, frame: Frame, positional: Mapping[str, int], uploaded: bool) -> Operand:
    """The frame's last column is the value. Labels keep the order of their upload, or else ascend."""
    column, axes, present, inner = frame.columns[-1], frame.axes, frame.masks, list[Dimension]()
    if isinstance(column, Vector):
        axes, present = (*axes, column.along), (*present, *conjuncts(all_of([column.valid, column.filled])))
        inner, column = [Dimension(column.length, column.along)], column.element
    elif column.type.is_vector:
        raise invalid(f"the vectors of {name} are of unequal lengths, are all NULL or hold a NULL; mend those rows")
    number = planner.numeric(column)
    term = zero_filled(number.value, [*present, *conjuncts(number.valid)])
    dtype = number.value.node.dtype if isinstance(number.value, Read) else number.type.dtype
    if number.type.id == "DECIMAL":
        term, dtype = apply(Op.DIV, term, const(10**number.type.scale)), FLOAT64
    if not isinstance(term, Read) or set(term.axes) != set(axes):
        term = laid_out(term, axes, dtype)
    keys = map(planner.labelled, frame.columns[:-1])
    dimensions = tuple(_dimension(planner, key, positional.get(key.name), uploaded) for key in keys)
    return Operand(name, term, (*dimensions, *inner), dtype, number.magnitude)


def of_pairs(pairs: Operand) -> Operand:
    """The complex operand whose two parts lie along the last dimension of a real one."""
    *dimensions, parts = pairs.dimensions
    assert parts.axis is not None
    term, dtype = Substitution({parts.axis: PART}).term(pairs.term), np.promote_types(pairs.dtype, np.complex64)
    return replace(pairs, term=term, dimensions=tuple(dimensions), dtype=dtype)


def of_no_rows(
    name: str, keys: Mapping[str, SqlType], dtype: np.dtype, positional: Mapping[str, int], planner: Planner
) -> Operand:
    dimensions = []
    for key, sql_type in keys.items():
        labels = one_array(pa.array([], planner.scratch.arrow_type(sql_type, planner.timezone)))
        counted = key in positional and sql_type.is_integer
        dimensions.append(
            Dimension(positional[key], None, sql_type) if counted else Dimension(0, None, sql_type, labels)
        )
    return Operand(name, constant(Tensor(np.zeros(1, real_dtype(dtype)), (), name), ()), tuple(dimensions), dtype, 0)


def value_column(
    name: str, types: Mapping[str, SqlType], dims: Sequence[str] | None, value: str | None
) -> tuple[list[str], str]:
    """A table's dimensions and its value column, each found from the other where it is not given."""
    spelled = {fold(column): column for column in types}
    for column in (*(dims or ()), *([value] if value else ())):
        if fold(column) not in spelled:
            raise invalid(f"{name} has no column {column!r}; it has {', '.join(types)}")
    keys = None if dims is None else [spelled[fold(dim)] for dim in dims]
    others = [column for column in types if column not in (keys or ())]
    if value is None and keys is not None and len(others) != 1 and "v" not in map(fold, others):
        raise invalid(f"say which column of {name} holds the values: give `value` as one of {', '.join(others)}")
    value = spelled[fold(value)] if value else spelled["v"] if "v" in map(fold, others) else others[-1]
    keys = [column for column in types if column != value] if keys is None else keys
    if value in keys or len(set(keys)) < len(keys):
        raise invalid(f"the dims and the value of {name} must all be different columns")
    if not (types[value].is_numeric or types[value].is_vector or types[value].is_complex):
        raise invalid(f"{name}.{value} is {types[value].sql}, but einsum needs numbers; give `value` or cast it")
    if complex_keys := [key for key in keys if types[key].is_complex]:
        raise invalid(f"{name}.{complex_keys[0]} is complex, and so cannot be a dimension; give `dims` and `value`")
    return keys, value


def result_dtype(dtypes: Sequence[np.dtype]) -> np.dtype:
    """NumPy's choice for floats, and int64 for integers."""
    if all(dtype.kind in "biu" for dtype in dtypes):
        return INT64
    if BFLOAT16 not in dtypes:
        return np.result_type(*dtypes)
    if all(dtype == BFLOAT16 or dtype.itemsize == 1 for dtype in dtypes):
        return BFLOAT16
    return np.result_type(*(np.float32 if dtype == BFLOAT16 else dtype for dtype in dtypes))


def named_dtype(owner: str, name: str) -> np.dtype:
    try:
        dtype = BFLOAT16 if name == "bfloat16" else np.dtype(name).newbyteorder("=")
    except (TypeError, ValueError, SyntaxError):
        raise invalid(f"{owner} has the unknown dtype {name!r}") from None
    _check_numbers(owner, dtype)
    return dtype


def _check_numbers(owner: str, dtype: np.dtype) -> None:
    if not (arrays.is_number(dtype) or arrays.is_complex(dtype)):
        raise invalid(f"{owner} is of type {dtype}, but einsum needs booleans, integers, floats or complex numbers")


def _dimension(planner: Planner, key: Labelled, extent: int | None, uploaded: bool) -> Dimension:
    labels, axis = key.labels.values, key.axes[0] if key.axes else None
    if extent is not None and pa.types.is_integer(labels.type) and not labels.null_count:
        held = labels.to_numpy()
        if held.min() >= 0 and held.max() < extent:
            if len(held) == extent and key.labels.ascending:
                return Dimension(extent, axis, key.type)
            planner.require_room(extent, f"the axis {key.name}")
            memory.expect(40 * extent, f"the axis {key.name}")
            positions = np.full(extent, ABSENT)
            positions[held] = np.arange(len(held))
            return Dimension(extent, axis, key.type, None, positions)
    if uploaded or key.labels.ascending:
        return Dimension(len(labels), axis, key.type, labels)
    order = np.argsort(planner.scratch.ranks(labels, key.type), kind="stable")
    return Dimension(len(labels), axis, key.type, labels.take(order), order)


def _filled(name: str, dense: wire.Dense) -> np.ndarray:
    columns = [column for column in dense.columns if isinstance(column, wire.Cells)]
    if len(columns) != 1:
        raise invalid(f"{name} has {len(columns)} value columns, but einsum needs one")
    values = columns[0].values
    memory.expect(values.nbytes * ((columns[0].valid is not None) + (dense.present is not None)), name)
    for mask in (columns[0].valid, dense.present):
        values = values if mask is None else np.where(mask, values, np.zeros((), values.dtype))
    return values


def _numbers(name: str, data: Any, dtype_name: str | None) -> np.ndarray:
    wanted = None if dtype_name is None else named_dtype(name, dtype_name)
    try:
        array = np.asarray(data)
        if not isinstance(data, np.ndarray) and (
            array.dtype.kind in "OU" or (wanted is not None and wanted.kind in "iu")
        ):
            array = _from_json(np.asarray(data, object), wanted)
    except (TypeError, ValueError, OverflowError) as error:
        raise invalid(f"{name} is not a rectangular array of numbers that fit its type: {error}") from None
    _check_numbers(name, array.dtype)
    if array.dtype.kind == "c" and wanted is not None and wanted.kind != "c":
        raise invalid(f"{name} has complex values, which {wanted} cannot hold")
    if wanted is not None and wanted != array.dtype:
        memory.expect(array.size * (wanted.itemsize + 1), f"converting {name}")
    with np.errstate(all="ignore"):
        converted = array.astype(
            (wanted or array.dtype).newbyteorder("=") if (wanted or array.dtype) != BFLOAT16 else BFLOAT16, copy=False
        )
    if converted.dtype.kind in "biu" and converted is not array and not (converted == array).all():
        raise invalid(f"{name} has values that {converted.dtype} cannot hold")
    return converted


def _from_json(cells: np.ndarray, wanted: np.dtype | None) -> np.ndarray:
    """JSON writes NULL as null, and NaN, infinities and long integers as strings. A complex is {"re", "im"}."""

    def number(cell: Any) -> int | float:
        if isinstance(cell, str):
            return int(cell) if cell.lstrip("-").isdigit() else float(cell)
        return 0 if cell is None else cell + 0

    def of_parts(cell: Any) -> complex:
        if not isinstance(cell, dict):
            return number(cell)
        if cell.keys() != {"re", "im"}:
            raise ValueError('a complex number has just the keys "re" and "im"')
        return complex(number(cell["re"]), number(cell["im"]))

    if any(isinstance(cell, dict) for cell in cells.flat):
        return np.array([of_parts(cell) for cell in cells.flat], np.complex128).reshape(cells.shape)
    numbers = [number(cell) for cell in cells.flat]
    if not all(isinstance(n, int) for n in numbers) or (wanted is not None and wanted.kind not in "iu"):
        return np.array(numbers, FLOAT64).reshape(cells.shape)
    return np.array(numbers, wanted or INT64).reshape(cells.shape)
