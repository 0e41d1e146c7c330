"""Dates and times, however they are written, as ISO 8601."""

from __future__ import annotations

import datetime
import re

from einquery.loaders.csv.values import DATES, MONTHS

_PATTERNS = [re.compile(pattern, re.ASCII) for pattern in DATES.values()]


def to_iso(value: str, order: str) -> str | None:
    """None if there is no such date, with its numbers read in this order. A year first or a named month needs none."""
    match = next(filter(None, (pattern.fullmatch(value) for pattern in _PATTERNS)), None)
    if match is None:
        return None
    parts = match.groupdict()
    year, month, day = parts["year"], parts.get("month", ""), parts.get("day", "")
    if "a" in parts and order == "ymd":
        if len(year) > 2:
            return None
        year, month, day = parts["a"], parts["b"], year
    elif "a" in parts:
        day, month = (parts["a"], parts["b"]) if order == "dmy" else (parts["b"], parts["a"])
    century = 0 if len(year) > 2 else 2000 if int(year) < 69 else 1900  # as POSIX has it
    hour = int(parts["hour"] or 0)
    if parts["half"]:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + 12 * (parts["half"].lower() == "pm")
    number = int(month) if month.isdigit() else MONTHS.index(month[:3].lower()) + 1
    try:
        moment = datetime.datetime(
            int(year) + century, number, int(day), hour, int(parts["minute"] or 0), int(parts["second"] or 0)
        )
    except ValueError:
        return None
    if parts["hour"] is None:
        return moment.date().isoformat()
    zone = "Z" if parts["zone"] in ("UTC", "GMT") else parts["zone"] or ""
    return moment.isoformat() + (f".{parts['fraction']}" if parts["fraction"] else "") + zone
