"""A column's type, learnt from all its values, and the conversion to it."""

from __future__ import annotations

import contextlib
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from einquery.loaders.csv.dates import to_iso
from einquery.loaders.csv.options import CsvOptions, shown, unclear
from einquery.loaders.csv.values import DATES, GROUP_MARKS, KINDS, MINUS, NULLS, NUMBERS
from einquery.names import Note

_ORDERS = ("dmy", "mdy", "ymd")
_NEEDS_ORDER = frozenset({"dotted", "year_last", "short_year", "short_dotted"})
_INTEGERS = frozenset({"integer", "long", "grouped"})
_WITH_POINT = frozenset({"point", "point_or_group"})
_SURELY_TEXT = 10_000  # once this many values are words, and they are the most, the rest need not be looked at
_UNSEEN = "^ | $|\u00a0|[\u0300-\u036f]"  # it looks like other text, and does not equal it
_DATE_NAME = re.compile(r"date|time|day", re.IGNORECASE)
_SERIAL_DATE = re.compile(r"[3-5]\d{4}([.,]\d+)?")
_TIME_TRAITS = {"time": r"\d:\d\d", "nanoseconds": r":\d\d[.,]\d{7}", "zone": r":\d\d.*(Z|UTC|GMT|[-+]\d\d(:?\d\d)?)$"}


@dataclass(frozen=True, order=True)
class Example:
    line: int
    value: str

    def __str__(self) -> str:
        return f"{shown(self.value)} in line {self.line}"


@dataclass(frozen=True)
class Conversion:
    type: pa.DataType
    convert: Callable[[pa.Array], pa.Array]


class Column:
    """Counts the kinds of value in a column, and keeps the first of each."""

    def __init__(self, name: str, options: CsvOptions) -> None:
        self.name = name
        self.counts: Counter[str] = Counter()
        self._options = options
        self._first: dict[str, Example] = {}
        self._nulls = pa.array(["", *NULLS, *options.null])
        self._no_date: dict[str, Example] = {}  # by order, the first value that is no date when read in it
        self._traits: Counter[str] = Counter()
        self._unseen: Example | None = None
        self._fraction_seen = self._overflows = False

    def observe(self, values: pa.Array, lines: np.ndarray) -> None:
        if self._unseen is None and (found := matches(values, _UNSEEN)).any():
            self._unseen = Example(int(lines[found.argmax()]), values[int(found.argmax())].as_py())
        words = self.counts["text"]
        if words > _SURELY_TEXT and 2 * words > self.counts.total():
            return
        values = pc.utf8_trim_whitespace(values)
        present = _mask(pc.invert(pc.is_in(values, self._nulls)))
        self._traits["markers"] += int((~present & _mask(pc.not_equal(values, ""))).sum())
        values, lines = values.filter(present), lines[present]
        for kind, pattern in (*KINDS.items(), ("text", "(?s:.*)")):
            if not len(values):
                return
            found = matches(values, f"^(?:{pattern})$")
            if found.any():
                self._record(kind, values.filter(found), lines[found])
                values, lines = values.filter(~found), lines[~found]

    @property
    def is_empty(self) -> bool:
        return not self.counts and not self._traits["markers"]

    def decimal_mark(self) -> str | None:
        """The one that this column shows beyond doubt, if it holds only numbers."""
        marks = self.counts.keys() & {"point", "comma"}
        if self.counts.keys() <= NUMBERS and len(marks) == 1 and self.name not in self._options.text:
            return "." if "point" in marks else ","
        return None

    def date_orders(self) -> frozenset[str]:
        """The orders in which all its dates exist."""
        return frozenset(_ORDERS).difference(self._no_date)

    def conversion(self, marks: set[str], orders: frozenset[str], semicolons: bool, note: Note) -> Conversion:
        """`marks` are the decimal marks that the file's columns show, and `orders` the date orders they allow."""
        kinds = self.counts.keys()
        if self.name in self._options.text or not kinds:
            return self._as_text()
        family = max((NUMBERS, DATES.keys(), {"boolean"}), key=self._count)
        if strangers := kinds - family:
            return self._mixed(set(family), strangers, note)
        if "boolean" in kinds:
            return Conversion(pa.bool_(), lambda values: pc.equal(pc.utf8_lower(self._cleaned(values)), "true"))
        if kinds <= DATES.keys():
            return self._as_dates(orders, note)
        if "code" in kinds:
            note(f"kept {self._label} as text, because {self._first['code']} would not survive as a number")
            return self._as_text()
        if _DATE_NAME.search(self.name) and all(_SERIAL_DATE.fullmatch(each.value) for each in self._first.values()):
            note(f"read {self._label} as numbers; if {self._earliest} is a spreadsheet's date, add it to 1899-12-30")
        return self._as_numbers(self._choose_mark(marks, semicolons), note)

    def _record(self, kind: str, values: pa.Array, lines: np.ndarray) -> None:
        self.counts[kind] += len(values)
        self._first.setdefault(kind, Example(int(lines[0]), values[0].as_py()))
        if kind == "long":
            self._overflows |= any(abs(int(v.replace(MINUS, "-"))) >= 1 << 63 for v in values.to_pylist())
        elif kind in ("point", "comma") and not self._fraction_seen:
            self._fraction_seen = not matches(values, r"^[^.]*,.*,[^.]*$").all()
        elif kind in DATES:
            for trait, pattern in _TIME_TRAITS.items():
                self._traits[trait] += int(matches(values, pattern).sum())
            self._check_dates(kind, values, lines)

    def _check_dates(self, kind: str, values: pa.Array, lines: np.ndarray) -> None:
        for target in (pa.timestamp("us"), pa.timestamp("us", "UTC")) if kind == "year_first" else ():
            with contextlib.suppress(pa.ArrowInvalid):
                values.cast(target)
                return
        distinct = values.unique().to_pylist()
        for order in self.date_orders():
            if bad := next((value for value in distinct if to_iso(value, order) is None), None):
                self._no_date[order] = Example(int(lines[pc.index(values, bad).as_py()]), bad)

    def _mixed(self, family: set[str], strangers: Iterable[str], note: Note) -> Conversion:
        odd = min(self._first[kind] for kind in strangers)
        what = "numbers" if family == NUMBERS else "truth values" if "boolean" in family else "dates"
        if 2 * self._count(family - {"code"}) > self.counts.total():
            second_header = "; --header-rows 2 if that line is part of the header" if odd == self._earliest else ""
            raise unclear(
                f"{self._label} holds {what}, but also {odd}. Give --null {shown(odd.value)} if that means no value; "
                f"--skip-footer N if it is below the table{second_header}; or {self._keep}"
            )
        if 2 * self._count({*family, "decorated"} - {"code"}) >= self.counts.total():
            note(f"kept {self._label} as text, because of {odd}")
        elif self._unseen is not None:
            note(f"kept the text of {self._label} as written: {self._unseen} has stray spaces or loose accents")
        return self._as_text()

    def _choose_mark(self, marks: set[str], semicolons: bool) -> str:
        kinds = self.counts.keys()
        own = {"." if kind == "point" else "," for kind in kinds & {"point", "comma"}}
        if mark := self._options.decimal or (own.pop() if len(own) == 1 and len(marks) < 2 else None):
            return mark
        unsure = kinds & {"point", "comma", "point_or_group", "comma_or_group", "point_groups"}
        if not unsure:
            return "."
        if len(marks) == 1 and not own:
            return next(iter(marks))
        if not marks and unsure <= _WITH_POINT and not semicolons:
            return "."
        examples = " and ".join(str(self._first[kind]) for kind in sorted(unsure)[:2])
        raise unclear(
            f"{self._label} has {examples}, and the file does not show whether its decimal mark is a point or a "
            f"comma. Give --decimal . or --decimal , or {self._keep}"
        )

    def _as_numbers(self, mark: str, note: Note) -> Conversion:
        kinds = self.counts.keys()
        if wrong := kinds & ({"comma", "point_groups"} if mark == "." else {"point"}):
            odd = min(self._first[kind] for kind in wrong)
            raise unclear(
                f"{self._label} has {odd}, which is no number if the decimal mark is {mark!r}; give {self._keep}"
            )
        grouping = kinds & ({"comma_or_group"} if mark == "." else {"point_or_group", "point_groups"})
        if grouping and self._options.decimal is None:
            note(f"read {self._first[min(grouping)]} as a whole number, since the file's decimal mark is {mark!r}")
        whole = _INTEGERS | grouping | (set() if self._fraction_seen or mark == "," else {"point"})
        target = pa.float64() if kinds - whole else pa.decimal128(38, 0) if self._overflows else pa.int64()

        def convert(values: pa.Array) -> pa.Array:
            values = self._cleaned(values)
            if mark == ".":
                with contextlib.suppress(pa.ArrowInvalid):
                    return values.cast(target)
            values = pc.replace_substring_regex(values, f"^\\+|[ {GROUP_MARKS}{'.' if mark == ',' else ','}]", "")
            return pc.replace_substring(pc.replace_substring(values, ",", "."), MINUS, "-").cast(target)

        return Conversion(target, convert)

    def _as_dates(self, file_orders: frozenset[str], note: Note) -> Conversion:
        order, traits = self._choose_order(file_orders), self._traits
        if 0 < traits["zone"] < self.counts.total():
            raise unclear(
                f"only some times in {self._label} name their time zone, from {self._earliest}; give {self._keep}"
            )
        unit, zone = "ns" if traits["nanoseconds"] else "us", "UTC" if traits["zone"] else None
        target = pa.timestamp(unit, zone) if traits["time"] else pa.date32()
        if short := self.counts.keys() & {"short_year", "short_dotted"}:
            note(f"read the two-digit years in {self._label}, such as {self._first[min(short)]}, as 1969 to 2068")

        def convert(values: pa.Array) -> pa.Array:
            values = self._cleaned(values)
            with contextlib.suppress(pa.ArrowInvalid):
                return values.cast(target)
            coded = values.dictionary_encode()
            distinct = pa.array([to_iso(value, order) for value in coded.dictionary.to_pylist()], pa.string())
            return distinct.cast(target).take(coded.indices)

        return Conversion(target, convert)

    def _choose_order(self, file_orders: frozenset[str]) -> str:
        kinds, possible = self.counts.keys() & _NEEDS_ORDER, self.date_orders()
        if self._options.date_order is not None or not kinds or kinds == {"dotted"}:
            possible = frozenset({self._options.date_order or "dmy"})  # no custom puts the month first with dots
        elif possible & file_orders:
            possible &= file_orders
        if not possible - self._no_date.keys():
            odd = max(self._no_date[order] for order in possible or _ORDERS)
            raise unclear(
                f"{self._label} holds dates, but {odd} is not one, or is in another order. "
                f"Give --date-order, --null {shown(odd.value)} or {self._keep}"
            )
        if len(possible) > 1:
            choices = " or ".join(f"--date-order {order}" for order in sorted(possible))
            first = min(self._first[kind] for kind in kinds)
            raise unclear(
                f"the dates in {self._label}, such as {first}, can be read in several ways: "
                f"give {choices}, or {self._keep}"
            )
        return next(iter(possible))

    def _as_text(self) -> Conversion:
        nulls = pa.array(["", *self._options.null]) if self.counts or self.name in self._options.text else self._nulls
        return Conversion(pa.string(), lambda values: pc.if_else(pc.is_in(values, nulls), None, values))

    def _cleaned(self, values: pa.Array) -> pa.Array:
        values = pc.utf8_trim_whitespace(values)
        return pc.if_else(pc.is_in(values, self._nulls), None, values)

    def _count(self, kinds: Iterable[str]) -> int:
        return sum(self.counts[kind] for kind in kinds)

    @property
    def _earliest(self) -> Example:
        return min(self._first.values())

    @property
    def _label(self) -> str:
        return f"the column {shown(self.name)}"

    @property
    def _keep(self) -> str:
        return f"--text {shown(self.name)} to keep the column as text"


def matches(values: pa.Array, pattern: str) -> np.ndarray:
    return _mask(pc.match_substring_regex(values, pattern))


def _mask(flags: pa.Array) -> np.ndarray:
    return np.asarray(flags.to_numpy(zero_copy_only=False))
