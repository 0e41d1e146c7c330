"""The arguments of `numpy.einsum`, as a request."""

from __future__ import annotations

import operator
import string
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np

from einquery import arrays, sources, wire
from einquery.dense import Cells, Dense
from einquery.errors import Error

Casting = Literal["no", "equiv", "safe", "same_kind", "unsafe"]

FIELDS = ("into", "align", "alpha", "beta", "optimize", "dtype", "casting")

_LETTERS = string.ascii_uppercase + string.ascii_lowercase
_FIRST_SYMBOL, _SYMBOLS = 0x10000, 1_000_000  # for the numbers past the letters
# opt_einsum's symbols include some halves of surrogate pairs, which JSON cannot hold. They move to a private plane.
_NO_SURROGATES = {code: code - 0xD800 + 0x10F000 for code in range(0xD800, 0xE000)}
_SMALL_BYTES = 64 << 10


class Einsum:
    """One call. `fields` are those of FIELDS that it gives."""

    def __init__(self, first: Any, rest: Sequence[Any], fields: Mapping[str, Any], out: np.ndarray | None = None):
        first = first.decode() if isinstance(first, bytes) else first
        equation, operands = (first, rest) if isinstance(first, str) else _from_sublists([first, *rest])
        self._equation = equation if equation.isascii() else equation.translate(_NO_SURROGATES)
        self._operands = list(map(_operand, operands))
        self._fields, self._out = dict(fields), out
        self._casting: Casting = self._fields.pop("casting", "safe")
        np.can_cast(float, float, self._casting)  # raises for an unknown rule
        self._fields["optimize"] = _optimize(self._fields.get("optimize"))
        if (dtype := self._result_dtype()) is not None:
            self._fields["dtype"] = dtype.name
            self._operands = [self._cast(number, dtype) for number in range(len(self._operands))]

    def command(self, options: Mapping[str, Any]) -> tuple[dict[str, Any], list[np.ndarray]]:
        """The command, and the bytes that follow it.

        Small arrays with no labels go together, as raw numbers. Any other array follows in the dense form, and its
        operand holds its place in that order.
        """
        named: list[Any] = []
        small: dict[int, np.ndarray] = {}
        manifests: list[wire.Manifest] = []
        segments: list[np.ndarray] = []
        for number, operand in enumerate(self._operands):
            if isinstance(operand, np.ndarray):
                small[number], operand = operand, None
            elif isinstance(operand, Dense):
                manifest, own = wire.pack(operand)
                operand = {"array": len(manifests)}
                manifests.append(manifest)
                segments += own
            named.append(operand)
        body = {"equation": self._equation, "operands": named, **wire.plain_fields(self._fields), "options": options}
        forms, numbers = wire.pack_small(small)
        command = {"request": body, "arrays": manifests, "small": forms}
        if numbers.size > wire.MOST_INLINE_BYTES:
            return command | {"streamed": True}, [numbers, *segments]
        return command | {"numbers": [numbers]}, segments

    def fill_out(self, result: np.ndarray) -> np.ndarray:
        assert self._out is not None
        if result.shape != self._out.shape:
            raise Error(f"out has the shape {self._out.shape}, but the result has {result.shape}", "shape_mismatch")
        np.copyto(self._out, result, self._casting)
        return self._out

    def _result_dtype(self) -> np.dtype | None:
        """As in NumPy, `out` takes part in the choice of the type to compute in."""
        asked, out = self._fields.get("dtype"), self._out
        dtype = None if asked is None else np.dtype(asked).newbyteorder("=")
        if out is None:
            return dtype
        if not isinstance(out, np.ndarray) or self._fields.get("into") is not None:
            raise Error("out must be a NumPy array, and cannot be given with into")
        if dtype is None:
            dtype = np.result_type(out.dtype, *{own for own in map(_dtype_of, self._operands) if own is not None})
        self._check_cast("the result", dtype, out.dtype)
        return dtype

    def _cast(self, number: int, dtype: np.dtype) -> Any:
        """An operand that would lose something in the type is converted here. The server widens the others."""
        operand = self._operands[number]
        if (own := _dtype_of(operand)) is None:
            return operand
        self._check_cast(f"operand {number}", own, dtype)
        if np.can_cast(own, dtype):
            return operand
        arrays.check_number(dtype)
        if isinstance(operand, np.ndarray):
            return operand.astype(dtype)
        *keys, cells = operand.columns
        schema = operand.schema.set(len(keys), operand.schema.field(-1).with_type(arrays.arrow_type(dtype)))
        return replace(operand, schema=schema, columns=(*keys, Cells(cells.values.astype(dtype), cells.valid)))

    def _check_cast(self, name: str, source: np.dtype, target: np.dtype) -> None:
        if not np.can_cast(source, target, self._casting):
            raise Error(f"{name} cannot be cast from {source} to {target} with casting={self._casting!r}")


def _from_sublists(arguments: Sequence[Any]) -> tuple[str, Sequence[Any]]:
    """The interleaved form: each operand and then its indices, and perhaps the output's last.

    >>> _from_sublists(["x", [0, ...], "y", [26], [..., 26]])
    ('A...,a->...a', ['x', 'y'])
    """
    pairs, has_output = divmod(len(arguments), 2)
    if not pairs:
        raise Error("give an equation and its operands, or each operand and a list of its indices", "invalid_einsum")
    equation = ",".join(map(_subscripts, arguments[1::2]))
    return equation + (f"->{_subscripts(arguments[-1])}" if has_output else ""), arguments[: 2 * pairs : 2]


def _subscripts(sublist: Any) -> str:
    return "".join(["..." if index is Ellipsis else _symbol(operator.index(index)) for index in sublist])


def _symbol(number: int) -> str:
    """Symbols ascend with their numbers, which keeps the order of an implicit output."""
    if not 0 <= number < _SYMBOLS:
        raise Error(f"the index {number} is not from 0 to {_SYMBOLS - 1:,}", "invalid_einsum")
    return _LETTERS[number] if number < len(_LETTERS) else chr(_FIRST_SYMBOL + number)


def _operand(given: Any) -> Any:
    """A table's name or description, a small array, or the dense form of any other."""
    if type(given) is np.ndarray and given.nbytes <= _SMALL_BYTES and wire.can_pack(given.dtype):
        return given
    if isinstance(given, Mapping) and "array" in given:
        return _operand(np.asarray(given["array"], given.get("dtype")))
    return given if isinstance(given, str | Mapping) else sources.operand(given)


def _dtype_of(operand: Any) -> np.dtype | None:
    cells = operand.columns[-1] if isinstance(operand, Dense) else operand
    return cells.dtype if isinstance(cells, np.ndarray | Cells) else None


def _optimize(given: Any) -> Any:
    """NumPy's forms: a flag, a method's name alone or with a memory limit, or a path after the word `einsum_path`."""
    if given is None or isinstance(given, bool | np.bool_):
        return None
    if isinstance(given, str):
        return given
    if len(given) and isinstance(given[0], str):
        return _optimize(given[1:] if given[0] == "einsum_path" else given[0])
    return [list(map(operator.index, step)) for step in given]
