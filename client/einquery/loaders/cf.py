"""The CF conventions for one variable: from its metadata and any raw block of it, to values and their validity.

Missing values and packing are read as the netCDF4 library reads them, and times as xarray does. Nothing here opens a
file or keeps state, so blocks may be decoded in any order.
"""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from einquery import arrays, calendars
from einquery.errors import Error

FillAs = Literal["data", "null"]

_ENCODING_ATTRS = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned", "_Encoding", "coordinates")


@dataclass(frozen=True)
class Options:
    fill_as: FillAs | None = None  # what a fill value that no attribute declares is taken for
    ignore_valid_range: bool = False
    raw_times: bool = False

    def __post_init__(self) -> None:
        if self.fill_as not in (None, "data", "null"):
            raise Error(f"--fill-as must be data or null, not {self.fill_as!r}")


@dataclass(frozen=True)
class Fill:
    """What a format gives for cells that were never written, and what that is taken for. None if it could be either."""

    value: Any
    means: FillAs | None


@dataclass(frozen=True)
class Coding:
    """How one variable is stored. Missing values and limits are in the stored type, before any scaling."""

    stored: np.dtype
    dtype: np.dtype  # of the decoded values
    attrs: dict[str, Any]  # those that still hold of the decoded values
    missing: tuple[Any, ...] = ()
    unclear: tuple[Any, ...] = ()  # values that may be data or may be missing, and so stop the decoding
    low: Any = None
    high: Any = None
    limits_may_be_unpacked: bool = False
    scale: Any = None
    offset: Any = None
    text_encoding: str | None = None
    conversion: dict[str, Any] = field(default_factory=dict)  # the attributes of times, durations and truth values
    calendar: str | None = None  # if the decoded values are cftime dates

    @property
    def is_time(self) -> bool:
        return "since" in self.conversion.get("units", "")


def coding_of(dtype: np.dtype, attrs: Mapping[str, Any], fill: Fill | None, options: Options, is_axis: bool) -> Coding:
    """The labels of an axis may not be missing, so limits and unclear fill values do not apply to them."""
    kept = {name: value for name, value in attrs.items() if name not in _ENCODING_ATTRS}
    declared = [value for name in ("_FillValue", "missing_value") for value in np.ravel(attrs.get(name, [])).tolist()]
    dtype = dtype if dtype.isnative else dtype.newbyteorder("=")
    if dtype.kind not in "iuf":
        encoding = attrs.get("_Encoding") if dtype.kind == "S" else None
        text = tuple(value for value in declared if isinstance(value, bytes if dtype.kind == "S" else str))
        return Coding(dtype, np.dtype(object) if encoding else dtype, kept, text, text_encoding=encoding)

    sign = {"true": "u", "false": "i"}.get(str(attrs.get("_Unsigned")).lower(), dtype.kind)
    stored = dtype if dtype.kind == "f" else np.dtype(f"{sign}{dtype.itemsize}")

    def numbers(given: Any) -> list[Any]:
        found = (_as_stored(value, dtype, stored) for value in np.ravel(given).tolist())
        return [value for value in found if value is not None]

    missing, unclear = [number for value in declared for number in numbers(value)], []
    if fill is not None and "_FillValue" not in attrs:
        means = options.fill_as or fill.means
        if is_axis and fill.means != "null":
            means = "data"
        missing += numbers(fill.value) if means == "null" else []
        unclear += [value for value in numbers(fill.value) if value not in missing] if means is None else []

    scale, offset = (_factor(attrs, name) for name in ("scale_factor", "add_offset"))
    factors = [factor for factor in (scale, offset) if factor is not None]
    coding = Coding(
        stored, np.result_type(stored, *factors), kept, tuple(missing), tuple(unclear), scale=scale, offset=offset
    )
    if not (is_axis or options.ignore_valid_range):
        given = [attrs["valid_range"]] if len(numbers(attrs.get("valid_range", []))) == 2 else []
        ends = [attrs.get("valid_min", []), attrs.get("valid_max", [])]
        low, high = numbers(given[0]) if given else (next(iter(numbers(end)), None) for end in ends)
        are_floats = all(np.asarray(limit).dtype.kind == "f" for limit in given or ends)
        coding = replace(
            coding, low=low, high=high, limits_may_be_unpacked=are_floats and bool(factors) and sign != "f"
        )
    return _with_conversion(coding, options.raw_times)


def spanning(coding: Coding, times: np.ndarray) -> Coding:
    """The coding of a time variable that holds these unpacked numbers, among them its least and its greatest.

    Dates of the standard calendar are NumPy's where all fit its nanoseconds, and otherwise cftime's.
    """
    dates = _converted(times, coding.conversion, None)
    return replace(coding, dtype=dates.dtype, calendar=calendars.calendar_of(dates))


def decode(coding: Coding, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """The values, and which of them are valid: None if all are. Invalid cells hold anything."""
    values, valid = unpack(coding, raw)
    if coding.text_encoding:
        return np.asarray(np.strings.decode(values, coding.text_encoding)).astype(object), valid
    if not coding.conversion:
        return values, valid
    valid = np.asarray(~np.isnan(values) if valid is None else valid & ~np.isnan(values))
    distinct, places = np.unique(values[valid], return_inverse=True)
    decoded = np.zeros(values.shape, coding.dtype)
    if len(distinct):
        decoded[valid] = _converted(distinct, coding.conversion, coding.calendar is not None or None)[places]
    return decoded, None if valid.all() else valid


def unpack(coding: Coding, raw: np.ndarray) -> tuple[np.ndarray, np.ndarray | None]:
    """As `decode`, but times stay numbers."""
    raw = arrays.native(np.asarray(raw))
    raw = raw.view(coding.stored) if raw.dtype.kind in "iu" else raw
    if any((raw == value).any() for value in coding.unclear):
        raise Error(
            f"it holds {coding.unclear[0]}, which is also its store's fill value. Give --fill-as data if those cells "
            "are values, or --fill-as null if they are missing"
        )
    invalid = np.zeros(raw.shape, bool)
    for value in coding.missing:
        invalid |= raw == value
    values = raw
    if coding.scale is not None or coding.offset is not None:
        with np.errstate(over="ignore"):  # as a fill value may
            values = raw.astype(np.result_type(raw.dtype, *(f for f in (coding.scale, coding.offset) if f is not None)))
            if coding.scale is not None:
                values *= coding.scale
            if coding.offset is not None:
                values += coding.offset
    if coding.low is not None or coding.high is not None:
        outside = _outside(raw, coding) & ~invalid
        if coding.limits_may_be_unpacked and 2 * (outside & ~_outside(values, coding)).sum() > (~invalid).sum():
            raise Error(
                "its valid range should bound the packed numbers, most of which lie outside it; it seems to be in "
                "unpacked units. Give --ignore-valid-range"
            )
        invalid |= outside
    return values, np.asarray(~invalid) if invalid.any() else None


def _outside(values: np.ndarray, coding: Coding) -> np.ndarray:
    below = values < coding.low if coding.low is not None else False
    return np.asarray(below | (values > coding.high if coding.high is not None else False))


def _as_stored(value: Any, dtype: np.dtype, stored: np.dtype) -> Any:
    """None for what no cell can equal. An attribute of an `_Unsigned` variable may be written with either sign."""
    if not isinstance(value, int | float) or value != value:
        return None
    if dtype.kind == "f":
        with np.errstate(over="ignore"):
            return dtype.type(value)
    for kind in (stored, dtype):
        if np.iinfo(kind).min <= value <= np.iinfo(kind).max and value == int(value):
            return np.array(int(value), kind).view(stored)[()]
    return None


def _factor(attrs: Mapping[str, Any], name: str) -> np.floating | None:
    if name not in attrs:
        return None
    try:
        (factor,) = np.ravel(attrs[name])
        return factor if isinstance(factor, np.floating) else np.float64(factor)
    except (ValueError, TypeError):
        raise Error(f"its {name} is {attrs[name]!r}, which is not one number") from None


def _with_conversion(coding: Coding, raw_times: bool) -> Coding:
    attrs = coding.attrs
    kind, units = str(attrs.get("dtype")), attrs.get("units")
    if kind == "bool":
        used = ["dtype"]
    elif isinstance(units, str) and not raw_times and (" since " in units or kind.startswith("timedelta64")):
        used = ["units", "calendar" if "since" in units else "dtype"]
    else:
        return coding
    conversion = {name: attrs[name] for name in used if name in attrs}
    if str(conversion.get("calendar")).lower() == "tai":  # Gregorian dates, with no leap seconds
        conversion["calendar"] = "proleptic_gregorian"
    coding = replace(
        coding, attrs={name: value for name, value in attrs.items() if name not in used}, conversion=conversion
    )
    return spanning(coding, np.zeros(1, coding.dtype))


def _converted(numbers: np.ndarray, attrs: dict[str, Any], use_cftime: bool | None) -> np.ndarray:
    import xarray

    dataset = xarray.Dataset({"v": ("n", numbers, attrs)})
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that dates are cftime's, or have years before 1
            coder = xarray.coders.CFDatetimeCoder(use_cftime=use_cftime)
            return np.asarray(xarray.decode_cf(dataset, decode_times=coder, decode_timedelta=None)["v"].to_numpy())
    except (ValueError, OverflowError, TypeError):
        described = ", ".join(f"{name} {value!r}" for name, value in attrs.items())
        raise Error(f"cannot decode its times ({described}); --raw-times keeps them as numbers") from None
