"""The ways in which a value can be written. Arrow and Python both read these patterns."""

from __future__ import annotations

import re

NULLS = ("NA", "N/A", "n/a", "na", "NULL", "null", "None", "#N/A", "<NA>", "\\N", "NaT")  # in a column that is not text

MINUS = "\u2212"
_SPACES = "\u00a0\u202f\u2009"
GROUP_MARKS = _SPACES + "'\u2019"
_SIGN = f"[-+{MINUS}]?"
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_LEAD = r"[1-9]\d{0,2}"
_TIME = (
    r"(?:(?:T|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d)(?:[.,](?P<fraction>\d{1,9}))?)?"
    rf"[ {_SPACES}]?(?P<half>[AaPp][Mm])? ?(?P<zone>Z|UTC|GMT|[-+]\d\d(?::?\d\d)?)?)?"
)
MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_MONTH = (
    "(?i:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?|sep(?:t|tember)?|oct(?:ober)?"
    "|nov(?:ember)?|dec(?:ember)?)"
)

DATES = {
    "year_first": r"(?P<year>\d{4})[-/.](?P<month>\d\d?)[-/.](?P<day>\d\d?)" + _TIME,
    "dotted": r"(?P<a>\d\d?)\. ?(?P<b>\d\d?)\. ?(?P<year>\d{4})" + _TIME,
    "year_last": r"(?P<a>\d\d?)[-/](?P<b>\d\d?)[-/](?P<year>\d{4})" + _TIME,
    "short_year": r"(?P<a>\d\d?)[-/](?P<b>\d\d?)[-/](?P<year>\d\d)" + _TIME,
    "short_dotted": r"(?P<a>\d\d)\.(?P<b>\d\d)\.(?P<year>\d\d)" + _TIME,
    "day_and_name": rf"(?P<day>\d\d?)[- ](?P<month>{_MONTH})[- ](?P<year>\d{{4}}|\d\d)" + _TIME,
    "name_and_day": rf"(?P<month>{_MONTH})\.? (?P<day>\d\d?),? (?P<year>\d{{4}})" + _TIME,
}

# A value is of the first kind that it matches.
KINDS = {
    "code": r"0\d+|\+\d{9,}|-?\d{39,}",  # as a number, it would lose something
    "integer": rf"{_SIGN}\d{{1,18}}",
    "point_or_group": rf"{_SIGN}{_LEAD}\.\d{{3}}",
    "point": (
        rf"{_SIGN}(?:\d+\.\d*|\.\d+){_EXPONENT}"
        rf"|{_SIGN}{_LEAD}(?:[, {GROUP_MARKS}]\d{{3}})+\.\d+|{_SIGN}{_LEAD}(?:,\d{{3}}){{2,}}"
    ),
    "long": rf"{_SIGN}\d+",
    "grouped": rf"{_SIGN}{_LEAD}(?:[{GROUP_MARKS}]\d{{3}})+",
    "float": rf"{_SIGN}(?:\d+[eE][-+]?\d+|(?i:nan|inf|infinity))",
    "comma_or_group": rf"{_SIGN}{_LEAD},\d{{3}}",
    "comma": rf"{_SIGN}\d*,\d+{_EXPONENT}|{_SIGN}{_LEAD}(?:[. {GROUP_MARKS}]\d{{3}})+,\d+",
    "point_groups": rf"{_SIGN}{_LEAD}(?:\.\d{{3}}){{2,}}",
    "boolean": "(?i:true|false)",
    **DATES,
    "decorated": rf"[-+(<>~]?(?:[$€£¥] ?)?-?\d[\d., {_SPACES}]*(?:[-)%$€£¥]| [A-Za-zµ°/%]{{1,4}})?",
}
NUMBERS = frozenset(KINDS) - {"boolean", "decorated", *DATES}

_TYPED = [re.compile(pattern, re.ASCII) for kind, pattern in KINDS.items() if kind != "decorated"]


def is_typed(value: str) -> bool:
    """Whether it is a number, a date or a truth value."""
    return any(pattern.fullmatch(value) for pattern in _TYPED)
