"""What the tables behind a result remember of the xarray objects that they came from.

An upload stores this as the table's attrs, under "xarray":

    attrs       the Dataset's attributes
    variables   name -> {attrs, dtype}, for each value column; a coordinate has its own dims as `coordinate`
    dims        name -> {attrs, dtype}, with `order` unless the labels ascend, and `unlabelled` if there were none
    extras      name -> {attrs, dtype, dims, values}, for small coordinates that are not dimensions

A variable of cftime dates also has its `calendar`, and `counted` if it is a count where that calendar's dates are
usually timestamps.
"""

from __future__ import annotations

import base64
import contextlib
from collections.abc import Iterable, Mapping, Set
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from einquery import calendars, grid, keys, wire

if TYPE_CHECKING:
    import xarray

_OF_UNITS = {"units", "units_metadata", "standard_name", "valid_min", "valid_max", "valid_range", "actual_range"}


def pack_labels(labels: pa.Array) -> str:
    return base64.b64encode(wire.serialize(labels)).decode()


def unpack_labels(packed: str) -> pa.Array:
    return wire.deserialize(base64.b64decode(packed))


def pack_attrs(attrs: Mapping[Any, Any]) -> dict[str, Any]:
    """Attributes as strict JSON. NumPy values, NaN, bytes and tuples are tagged, to come back as they were."""
    return {str(name): _pack(value) for name, value in attrs.items()}


def _pack(value: Any) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMU":
        spelled = {"b": bool, "m": np.int64}.get(value.dtype.kind, str)
        items = np.asarray(value).astype(spelled).tolist()
        return {"$numpy": value.dtype.str, "items": items, "scalar": isinstance(value, np.generic)}
    if isinstance(value, float) and not np.isfinite(value):
        return {"$float": repr(value)}
    if isinstance(value, bytes):
        return {"$bytes": base64.b64encode(value).decode()}
    if isinstance(value, tuple):
        return {"$tuple": [_pack(item) for item in value]}
    if isinstance(value, list | np.ndarray):
        return [_pack(item) for item in value]
    if isinstance(value, Mapping):
        return {"$dict": pack_attrs(value)}
    return value if value is None or isinstance(value, str | int | float) else str(value)


def unpack_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _unpack(value) for name, value in attrs.items()}


def _unpack(value: Any) -> Any:
    match value:
        case {"$numpy": dtype, "items": items, "scalar": scalar}:
            array = np.array(items)
            return array.astype(dtype)[()] if scalar else array.astype(dtype)
        case {"$float": spelled}:
            return np.nan if spelled == "nan" else float(spelled)  # the one object, so that attrs compare equal
        case {"$bytes": encoded}:
            return base64.b64decode(encoded)
        case {"$tuple": items}:
            return tuple(map(_unpack, items))
        case {"$dict": items}:
            return unpack_attrs(items)
        case list():
            return [_unpack(item) for item in value]
    return value


def calendars_of(attrs: Any) -> dict[str, str]:
    """The calendar of each column that a table's attrs say is a count of microseconds. Any client may have set them."""
    found: dict[str, str] = {}
    for kind in ("dims", "variables"):
        with contextlib.suppress(LookupError, TypeError, AttributeError):
            found |= {name: note["calendar"] for name, note in attrs["xarray"][kind].items() if _is_counted(note)}
    return found


def _is_counted(note: Mapping[str, Any]) -> bool:
    return bool(note.get("counted")) or note.get("calendar", "standard") not in calendars.TIMESTAMP_CALENDARS


def measured(attrs: Any) -> set[str]:
    """The variables whose units, or range of values, a table's attrs give."""
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        return {name for name, note in attrs["xarray"]["variables"].items() if _OF_UNITS & note.get("attrs", {}).keys()}
    return set()


def without_units(attrs: Any, variables: Set[str]) -> Any:
    """A table's attrs, less those that hold only while these variables are in their own units."""
    for name in measured(attrs) & variables:
        notes = attrs["xarray"]["variables"]
        kept = {key: value for key, value in notes[name]["attrs"].items() if key not in _OF_UNITS}
        attrs = attrs | {"xarray": attrs["xarray"] | {"variables": notes | {name: notes[name] | {"attrs": kept}}}}
    return attrs


def inherited(sources: Iterable[Any], columns: Iterable[str]) -> Any:
    """The attrs of a table with these columns that a query has made from tables with these attrs."""
    with contextlib.suppress(LookupError, TypeError, AttributeError):
        notes, own = [attrs["xarray"] for attrs in sources if isinstance(attrs, dict) and "xarray" in attrs], {*columns}
        merged = {
            kind: _agreed(note.get(kind, {}) for note in notes) for kind in ("attrs", "dims", "variables", "extras")
        }
        for kind in ("dims", "variables"):
            merged[kind] = {name: note for name, note in merged[kind].items() if name in own}
        merged["extras"] = {name: note for name, note in merged["extras"].items() if own >= {*note["dims"]}}
        return {"xarray": merged} if merged["dims"] or merged["variables"] else None
    return None


class Origins:
    """Columns are matched by name. Where two tables disagree about one, nothing is assumed."""

    def __init__(self, sources: list[dict[str, Any]]) -> None:
        self.dims = {name for source in sources for name in source.get("dims") or ()}
        stored = [source["attrs"] for source in sources if isinstance(source.get("attrs"), dict)]
        notes = [attrs["xarray"] for attrs in stored if "xarray" in attrs]
        self._dims, self._variables, self._extras = (
            _agreed(note.get(kind, {}) for note in notes) for kind in ("dims", "variables", "extras")
        )
        self._attrs = _agreed(note.get("attrs", {}) for note in notes)
        self._orders = _agreed({n: d.get("order") for n, d in note.get("dims", {}).items()} for note in notes)
        self.dims |= set(self._dims)
        self.variables = set(self._variables) - self.dims

    def orders(self, dims: Iterable[str]) -> dict[str, keys.Order]:
        found = {name: self._orders[name] for name in dims if self._orders.get(name)}
        return {name: order if order == "descending" else unpack_labels(order) for name, order in found.items()}

    def to_xarray(self, found: grid.Grid, as_dataset: bool) -> xarray.DataArray | xarray.Dataset:
        import xarray

        dims = tuple(found.labels)
        coords: dict[str, Any] = {}
        for name, labels in found.labels.items():
            note = self._dims.get(name, {})
            if not (note.get("unlabelled") and np.array_equal(labels, np.arange(len(labels)))):
                coords[name] = (name, _restored(_label_values(labels), note), unpack_attrs(note.get("attrs", {})))
        for name, note in self._extras.items():
            if name not in coords and name not in found.values and (extra := _extra(note, found)) is not None:
                coords[name] = extra
        variables = {}
        for name, values in found.values.items():
            note = self._variables.get(name, {})
            own = (*dims, f"{name}_element")[: values.ndim]
            variables[name] = (own, _restored(values, note), unpack_attrs(note.get("attrs", {})))
        flagged = [name for name in variables if "coordinate" in self._variables.get(name, {})]
        if len(flagged) < len(variables):
            for name in flagged:
                coords[name] = _narrowed(xarray.Variable(*variables.pop(name)), self._variables[name]["coordinate"])
        dataset = xarray.Dataset(variables, coords, unpack_attrs(self._attrs))
        if as_dataset and not (flagged and len(variables) == 1):
            return dataset
        (name,) = variables
        return dataset[name].rename(None) if self._variables.get(name, {}).get("unnamed") else dataset[name]


def _narrowed(repeated: xarray.Variable, dims: list[str]) -> xarray.Variable:
    """A coordinate's column repeats it along the table's other dimensions. Undo that, if it still holds."""
    others = {dim: 0 for dim in repeated.dims if dim not in dims}
    if not repeated.size or not (narrow := repeated.isel(others)).broadcast_equals(repeated):
        return repeated
    return narrow.transpose(*dims, missing_dims="ignore")


def _agreed(notes: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    merged: dict[str, Any] = {}
    disputed = set()
    for note in notes:
        disputed |= {name for name, value in note.items() if merged.setdefault(name, value) != value}
    return {name: value for name, value in merged.items() if name not in disputed}


def _label_values(labels: pa.Array) -> Any:
    if getattr(labels.type, "tz", None):
        import pandas

        return pandas.DatetimeIndex(labels.to_pandas())
    return labels.to_numpy(zero_copy_only=False) if labels.null_count else grid.to_numpy(labels)


def _restored(values: Any, note: Mapping[str, Any]) -> Any:
    """Values in the type that they were uploaded in, where SQL has changed only their representation."""
    if not isinstance(values, np.ndarray):
        return values
    # A column of another type, such as the years of its dates, has only taken the variable's name.
    holds_dates = values.dtype in (np.int64, np.float64) if _is_counted(note) else values.dtype.kind == "M"
    if "calendar" in note and holds_dates:
        return calendars.from_column(values, note["calendar"])
    dtype = np.dtype(note.get("dtype", values.dtype))
    if dtype.kind in "US" and values.dtype.kind == "O" and all(isinstance(v, str | bytes) for v in values.flat):
        return values.astype(dtype.kind)
    if (dtype.kind in "mM" and dtype.kind == values.dtype.kind) or (dtype == np.float16 and values.dtype == np.float32):
        with np.errstate(over="ignore"):
            changed = values.astype(dtype)
        return changed if np.array_equal(changed.astype(values.dtype), values, equal_nan=True) else values
    return values


def _extra(note: Mapping[str, Any], found: grid.Grid) -> Any:
    """A coordinate that is not a dimension, at the labels that the result has. None if it does not cover them."""
    if not set(note["dims"]) <= set(found.labels):
        return None
    axes = {name: unpack_labels(labels) for name, labels in note["dims"].items()}
    values = _restored(unpack_labels(note["values"]).to_numpy(zero_copy_only=False), note)
    values = values.reshape([len(labels) for labels in axes.values()])
    for axis, (name, labels) in enumerate(axes.items()):
        try:
            places = pc.index_in(found.labels[name].cast(labels.type), labels)
        except pa.ArrowException:
            return None
        if places.null_count:
            return None
        values = values.take(places.to_numpy(), axis)
    return tuple(axes), values, unpack_attrs(note["attrs"])
