"""Dates of the calendars that climate models use (cftime), as column values and back.

Where every date of the calendar is also a real date, it is a timestamp, so SQL's date functions work on it.
Otherwise (a 30th of February) it is a count of microseconds since 1970-01-01 in its own calendar.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

_UNITS = "microseconds since 1970-01-01"
_REAL = ("standard", "gregorian", "proleptic_gregorian", "noleap", "365_day")


def calendar_of(values: np.ndarray) -> str | None:
    if values.dtype.kind == "O" and values.size and "cftime" in sys.modules:
        first = values.flat[0]
        if isinstance(first, sys.modules["cftime"].datetime):
            return str(first.calendar)
    return None


def encode(dates: np.ndarray, calendar: str) -> np.ndarray:
    if calendar in _REAL:
        return np.array([date.isoformat() for date in dates.flat], "M8[us]").reshape(dates.shape)
    return np.asarray(sys.modules["cftime"].date2num(dates, _UNITS, calendar), np.int64)


def decode(values: np.ndarray, calendar: str) -> Any:
    import cftime

    if values.dtype.kind == "i":
        return cftime.num2date(values, _UNITS, calendar)
    kind = type(cftime.num2date(0, _UNITS, calendar))
    real = cftime.num2date(values.astype("M8[us]").astype(np.int64).reshape(-1), _UNITS, "proleptic_gregorian")
    dates = [kind(d.year, d.month, d.day, d.hour, d.minute, d.second, d.microsecond) for d in real]
    return np.array(dates, object).reshape(values.shape)
