"""The variables of a NetCDF or Zarr group as they are stored, and the Dataset that the CF conventions make of them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from einquery.errors import Error
from einquery.loaders import cf, choose
from einquery.names import Note
from einquery.variables import Block, Dataset, Variable


class Stored(NamedTuple):
    raw: Variable
    fill: cf.Fill | None


def dataset(
    held: Mapping[str, Stored], attrs: Mapping[str, Any], select: Sequence[str], options: cf.Options, note: Note
) -> Dataset:
    """The variables in `select` with their coordinates, or all of them."""
    raw = _with_text(_with_bounds({name: each.raw for name, each in held.items()}))
    listed = [attrs.get("coordinates"), *(variable.attrs.get("coordinates") for variable in raw.values())]
    coordinates = {name for names in listed if isinstance(names, str) for name in names.split()}
    coordinates |= {name for name, variable in raw.items() if name in variable.dims}
    if select:
        chosen = choose.arrays((name for name in raw if name not in coordinates), select)
        dims = {dim for name in chosen for dim in raw[name].dims}
        raw = {name: raw[name] for name in chosen} | {
            n: v for n, v in raw.items() if n in coordinates and set(v.dims) <= dims
        }
    variables = {
        name: replace(
            decoded(name, Stored(variable, held[name].fill), options, note), is_coordinate=name in coordinates
        )
        for name, variable in raw.items()
    }
    return Dataset(variables, {name: value for name, value in attrs.items() if name != "coordinates"})


def decoded(name: str, stored: Stored, options: cf.Options, note: Note) -> Variable:
    raw, fill = stored
    with _blaming(name):
        coding = cf.coding_of(raw.dtype, raw.attrs, fill, options, raw.dims == (name,))
        if coding.is_time and len(ends := _extremes(raw, coding)):
            coding = cf.spanning(coding, ends)

    def read(block: Block) -> np.ndarray:
        with _blaming(name):
            values, valid = cf.decode(coding, raw.read(block))
        return values if valid is None else np.ma.MaskedArray(values, ~valid)

    if coding.calendar is not None and raw.dims == (name,):
        calls = f"cf_year({name}, '{coding.calendar}'), cf_month, cf_day and cf_dayofyear"
        note(f"{name!r} is in the {coding.calendar} calendar: take its dates apart with {calls}")
    return replace(raw, dtype=coding.dtype, read=read, attrs=coding.attrs, calendar=coding.calendar)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        raise Error(f"cannot read the variable {name!r}: {error}", error.code) from None


def _extremes(raw: Variable, coding: cf.Coding) -> np.ndarray:
    ends = []
    for cells in raw.scan():
        values, valid = cf.unpack(coding, cells)
        values = values[~np.isnan(values) & (values != np.iinfo(np.int64).min) & (True if valid is None else valid)]
        ends += [values.min(), values.max()] if len(values) else []
    return np.array(ends)


def _with_bounds(raw: dict[str, Variable]) -> dict[str, Variable]:
    """The bounds of a time have its units and calendar, unless they name their own."""
    for variable in list(raw.values()):
        bounds = variable.attrs.get("bounds")
        if isinstance(bounds, str) and bounds in raw and " since " in str(variable.attrs.get("units")):
            shared = {name: variable.attrs[name] for name in ("units", "calendar") if name in variable.attrs}
            raw[bounds] = replace(raw[bounds], attrs={**shared, **raw[bounds].attrs})
    return raw


def _with_text(raw: dict[str, Variable]) -> dict[str, Variable]:
    """Characters become strings, along a dimension that serves only as the last one of characters."""

    def is_length(dim: str) -> bool:
        users = [variable for variable in raw.values() if dim in variable.dims]
        return dim not in raw and all(user.dtype == "S1" and user.dims[-1] == dim for user in users)

    return {name: _joined(v) if v.dtype == "S1" and v.dims and is_length(v.dims[-1]) else v for name, v in raw.items()}


def _joined(characters: Variable) -> Variable:
    *shape, length = characters.shape
    dtype = np.dtype(f"S{max(length, 1)}")

    def read(block: Block) -> np.ndarray:
        cells = np.ascontiguousarray(characters.read((*block, slice(0, length))))
        return cells.view(dtype).reshape(cells.shape[:-1]) if length else np.zeros(cells.shape[:-1], dtype)

    chunks = characters.chunks and characters.chunks[:-1]
    return replace(characters, dims=characters.dims[:-1], shape=tuple(shape), dtype=dtype, read=read, chunks=chunks)
