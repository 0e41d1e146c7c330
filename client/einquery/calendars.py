"""Dates of the CF calendars (cftime): as column values and back, and the SQL macros that take them apart.

Where each date of a variable is also a date of SQL's calendar, it is the TIMESTAMP that is spelt the same. Otherwise,
as with a 30th of February, it is a count of microseconds since 1970-01-01 in its own calendar.
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

TIMESTAMP_CALENDARS = ("standard", "gregorian", "proleptic_gregorian", "noleap", "365_day")

_UNITS = "microseconds since 1970-01-01"
_MAX_YEAR = 290_000

# A date is taken apart through a stand-in: a date of SQL's calendar with the same month, day and day of the year.
_IS_COUNT = "typeof(t) = 'BIGINT'"
_DAYS = "(make_timestamp(t::BIGINT)::DATE - DATE '1970-01-01')"
_LABEL = "t::TIMESTAMP"
_REFORM_DAY, _REFORM_SHIFT = -141_427, 13  # 1582-10-15 as days since 1970; the Julian calendar's lag in 1970
_JULIAN_YEAR_1 = -719_177  # its first day, as days since 1970
_IS_STANDARD = "calendar IN ('standard', 'gregorian')"


def _cycles(days: str, length: int) -> str:
    return f"floor({days} / {length})::INTEGER"


def _day_in_cycle(days: str, length: int) -> str:
    return f"(({days} % {length} + {length}) % {length})::INTEGER"


def _julian_date(days: str) -> str:
    return f"DATE '1970-01-01' + {_day_in_cycle(days, 1461)}"


def _julian_year(days: str) -> str:
    """It has no year 0."""
    year = f"year({_julian_date(days)}) + 4 * {_cycles(days, 1461)}"
    return f"{year} - ({days} < {_JULIAN_YEAR_1})::INTEGER"


def _refusal(kind: str) -> str:
    """A cast that fails. `error()` is volatile, and so would keep a query from the kernels."""
    return f"('a ' || typeof(t) || ' is no time of a calendar named ' || calendar)::{kind}"


def _part(name: str, of_360_days: str) -> str:
    """A year of 360 days has no stand-in."""
    others = f"{name}(cf_stand_in(t, calendar))"
    return f"(CASE WHEN calendar = '360_day' AND {_IS_COUNT} THEN {of_360_days} ELSE {others} END)::INTEGER"


_DAYS_LEFT_OUT = f"""(CASE WHEN NOT {_IS_STANDARD} THEN 0
    WHEN cf_stand_in(t, calendar) BETWEEN '1582-10-15' AND '1582-12-31' THEN 10 ELSE 0 END)"""  # by the reform
_OLD_DAYS = f"({_DAYS} - {_REFORM_SHIFT})"
_IS_JULIAN_LEAP = f"(year({_LABEL}) + (year({_LABEL}) < 0)::INTEGER) % 4 = 0"
_MACROS = {
    "cf_year": f"""(CASE
        WHEN NOT {_IS_COUNT} AND calendar IN {TIMESTAMP_CALENDARS} THEN year({_LABEL})
        WHEN NOT {_IS_COUNT} THEN {_refusal("INTEGER")}
        WHEN calendar = '360_day' THEN 1970 + {_cycles(_DAYS, 360)}
        WHEN calendar IN ('all_leap', '366_day') THEN 1970 + {_cycles(_DAYS, 366)}
        WHEN calendar = 'julian' THEN {_julian_year(_DAYS)}
        WHEN {_IS_STANDARD} AND {_DAYS} < {_REFORM_DAY} THEN {_julian_year(_OLD_DAYS)}
        WHEN {_IS_STANDARD} OR calendar = 'proleptic_gregorian' THEN year(make_timestamp(t::BIGINT))
        ELSE {_refusal("INTEGER")} END)::INTEGER""",
    "cf_stand_in": f"""CASE WHEN {_IS_COUNT} THEN CASE
            WHEN calendar IN ('all_leap', '366_day') THEN DATE '2000-01-01' + {_day_in_cycle(_DAYS, 366)}
            WHEN calendar = 'julian' THEN {_julian_date(_DAYS)}
            WHEN {_IS_STANDARD} AND {_DAYS} < {_REFORM_DAY} THEN {_julian_date(_OLD_DAYS)}
            WHEN {_IS_STANDARD} OR calendar = 'proleptic_gregorian' THEN make_timestamp(t::BIGINT)::DATE
            ELSE {_refusal("DATE")} END
        WHEN calendar IN ('noleap', '365_day') THEN make_date(2001, month({_LABEL}), day({_LABEL}))
        WHEN {_IS_STANDARD} AND year({_LABEL}) < 1582
            THEN make_date(2001 - ({_IS_JULIAN_LEAP})::INTEGER, month({_LABEL}), day({_LABEL}))
        WHEN calendar IN {TIMESTAMP_CALENDARS} THEN {_LABEL}::DATE
        ELSE {_refusal("DATE")} END""",
    "cf_month": _part("month", f"{_day_in_cycle(_DAYS, 360)} // 30 + 1"),
    "cf_day": _part("day", f"{_day_in_cycle(_DAYS, 30)} + 1"),
    "cf_dayofyear": _part("dayofyear", f"{_day_in_cycle(_DAYS, 360)} + 1") + f" - {_DAYS_LEFT_OUT}",
}


def macros(temporary: bool = False) -> str:
    """The SQL that makes `cf_year`, `cf_month`, `cf_day` and `cf_dayofyear`, in a database that lacks them."""
    create = f"CREATE {'TEMP ' * temporary}MACRO IF NOT EXISTS"
    return ";\n".join(f"{create} {name}(t, calendar) AS {body}" for name, body in _MACROS.items())


def calendar_of(values: np.ndarray) -> str | None:
    if values.dtype.kind == "O" and "cftime" in sys.modules:
        first = next((value for value in values.flat if value is not None and value == value), None)
        if isinstance(first, sys.modules["cftime"].datetime):
            return str(first.calendar)
    return None


def to_timestamps(dates: np.ndarray) -> np.ndarray | None:
    """For a flat array of cftime dates. None if SQL's calendar lacks one of them."""
    fields = [(d.year, d.month - 1, d.day - 1, d.hour, d.minute, d.second, d.microsecond) for d in dates]
    year, month, day, hour, minute, second, microsecond = np.array(fields, np.int64).reshape(-1, 7).T
    months = (12 * (year - 1970) + month).astype("M8[M]")
    days = months.astype("M8[D]") + day
    early = dates[year < 1]  # whose years can be numbered in two ways, of which `from_column` takes the usual one
    if (days.astype("M8[M]") != months).any() or any(d.has_year_zero == (d.calendar == "standard") for d in early):
        return None
    if np.abs(year).max(initial=0) > _MAX_YEAR:
        raise ValueError(f"SQL has no dates more than {_MAX_YEAR:,} years away")
    return np.asarray(days.astype("M8[us]") + ((hour * 60 + minute) * 60 + second) * 10**6 + microsecond)


def to_counts(dates: np.ndarray, calendar: str) -> np.ndarray:
    import cftime

    return np.asarray(cftime.date2num(dates, _UNITS, calendar) if len(dates) else [], np.int64)


def from_column(values: np.ndarray, calendar: str) -> Any:
    """cftime dates, from timestamps or counts. NaT and NaN become None."""
    import cftime

    dates, present = np.full(values.shape, None, object), ~np.isnan(values)
    if values.dtype.kind != "M":
        dates[present] = cftime.num2date(values[present].astype(np.int64), _UNITS, calendar)
        return dates
    kind = type(cftime.num2date(0, _UNITS, calendar))
    real = cftime.num2date(values[present].astype("M8[us]").astype(np.int64), _UNITS, "proleptic_gregorian")
    dates[present] = [kind(d.year, d.month, d.day, d.hour, d.minute, d.second, d.microsecond) for d in real]
    return dates
