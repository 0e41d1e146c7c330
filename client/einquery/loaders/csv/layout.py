"""From the top of a file: its delimiter, where the table starts, and what its columns are called."""

from __future__ import annotations

import itertools
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from einquery.loaders.csv import records
from einquery.loaders.csv.options import CsvOptions, shown, unclear
from einquery.loaders.csv.records import Dialect
from einquery.loaders.csv.text import LINE_END, MAX_LINE_CHARS
from einquery.loaders.csv.values import is_typed
from einquery.names import Note

_SAMPLE_CHARS = 1 << 18
_SAMPLE_LINES = 20
_DELIMITERS = "\t;|,"  # a tie goes to the earlier: commas are the likeliest to be part of the values
_HINT = re.compile(r'"?sep=(.)"?\s*', re.IGNORECASE)
_YEAR = re.compile(r"(1[89]|2[01])\d\d")


@dataclass(frozen=True)
class Row:
    fields: list[str]  # stripped
    line: int
    last_line: int
    source: str  # its first line

    @property
    def filled(self) -> int:
        return sum(map(bool, self.fields))

    @property
    def is_comment(self) -> bool:
        return self.source.startswith("#")

    @property
    def has_values(self) -> bool:
        return any(map(is_typed, self.fields))


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    header: list[str]  # as written: a name may be empty or repeated
    first_line: int  # of the data


def find_layout(pieces: Iterator[str], start: int, options: CsvOptions, tabs: bool, note: Note) -> Layout:
    """`pieces` are the text from line `start` on."""
    lines, size = [], 0
    for line in (found[0] for piece in pieces for found in re.finditer(f"[^\r\n]*(?:{LINE_END.pattern})", piece)):
        lines.append(line)
        if (size := size + len(line)) > (_SAMPLE_CHARS if len(lines) >= _SAMPLE_LINES else MAX_LINE_CHARS):
            break
    delimiter = options.delimiter
    if lines and (hint := _HINT.fullmatch(lines[0])) and hint[1].isascii():  # Excel's way to name it
        delimiter, lines, start = delimiter or hint[1], lines[1:], start + 1
    if not lines:
        raise unclear("the file holds no rows")
    dialect = _dialect(lines, delimiter, options, tabs)
    rows = [row for row in _rows(lines, start, dialect) if row.filled]
    if not rows:
        raise unclear("the file holds no rows")
    width = _usual_width(rows)
    above = 0 if options.skip_rows is not None else _count_titles(rows, width)
    titles, rows = rows[:above], rows[above:]
    count = options.header_rows if options.header_rows is not None else _count_headers(rows, titles, note)
    if titles:
        where = f"line {titles[0].line}" if above == 1 else f"lines {titles[0].line} to {titles[-1].last_line}"
        note(f"skipped {where}, above the table: {shown(titles[0].source.strip())}; --skip-rows says where it starts")
    if count > len(rows):
        raise unclear(f"--header-rows is {count}, but the file has only {len(rows)} rows")
    header = _header(rows[:count], width) if count else [""] * width
    return Layout(dialect, header, rows[count - 1].last_line + 1 if count else rows[0].line)


def _rows(lines: list[str], start: int, dialect: Dialect) -> list[Row]:
    rows, taken = [], 0
    for fields in records.rows("".join(lines), dialect):
        end = taken + 1 + len(LINE_END.findall(" ".join(fields)))
        source = lines[min(taken, len(lines) - 1)]
        rows.append(Row([field.strip() for field in fields], start + taken, start + end - 1, source))
        taken = end
    return rows


def _dialect(lines: list[str], delimiter: str | None, options: CsvOptions, tabs: bool) -> Dialect:
    body = [line for line in lines if line.strip() and not line.startswith("#")] or lines
    quote = options.quote
    if quote is None:
        single = body and re.fullmatch(r"'[^']*'([,;\t|] ?'[^']*')+\s*", body[0])
        quote = "'" if single else '"'
    dialect = Dialect(delimiter or ",", quote, options.escape or "")
    marks = [*filter(None, (delimiter, quote, dialect.escape))]
    if len(set(marks)) < len(marks):
        raise unclear("the delimiter, the quote and the escape must differ")
    if delimiter is None:
        dialect = replace(dialect, delimiter=_delimiter(body, dialect, options, tabs))
    if dialect.delimiter == " ":
        return dialect
    rows = [row for row in _rows(body[:200], 1, replace(dialect, padded=True)) if len(row.fields) > 1]
    mark = re.escape(dialect.delimiter)
    spaced = rows and all(re.search(f" {mark}|{mark} ", row.source) for row in rows if row.filled > 1)
    outside_quotes = any(re.search(f" {mark}|{mark} ", re.sub(r'"[^"]*"', "", row.source)) for row in rows[:2])
    return replace(dialect, padded=bool(spaced and outside_quotes))


def _delimiter(lines: list[str], dialect: Dialect, options: CsvOptions, tabs: bool) -> str:
    """The one that gives most rows the same number of fields."""
    best, best_share = "\t" if tabs else ";" if options.decimal == "," else ",", 0.0
    for mark in (mark for mark in _DELIMITERS if mark not in (dialect.quote, dialect.escape)):
        if mark == "," and options.decimal == "," and not any('"' in line for line in lines):
            continue
        rows = records.widths("".join(lines[:1000]), replace(dialect, delimiter=mark, padded=True))
        widths = Counter(width for width in rows if width > 1)
        if 2 * widths.total() < len(rows) or not widths:
            continue
        # Rows that the delimiter splits at all count for most, so that ragged rows do not hand it to another.
        share = (widths.total() + max(widths.values()) / 2) / len(rows)
        if share > best_share:
            best, best_share = mark, share
    words = [line.split() for line in lines[1:200] or lines]
    numbers = all(len(line) == len(words[0]) > 1 and all(map(is_typed, line)) for line in words)
    return " " if not best_share and words and numbers and not is_typed(lines[-1].strip()) else best


def _usual_width(rows: list[Row]) -> int:
    widths = Counter(len(row.fields) for row in rows if not row.is_comment) or Counter([len(rows[-1].fields)])
    return max(widths, key=lambda width: (width > 1 or 2 * widths[1] > widths.total(), widths[width], width))


def _count_titles(rows: list[Row], width: int) -> int:
    """Comments, and rows much emptier than the header, which is the first full row."""
    fullest = min(width, max((row.filled for row in rows[:200] if not row.is_comment), default=0))
    for index, (row, following) in enumerate(itertools.pairwise(rows)):
        if row.is_comment:
            fits = len(row.fields) == width or (len(row.fields) == width + 1 and row.fields[0] == "#")
            if fits and not following.is_comment and following.has_values and not _is_years(following):
                return index  # a header as NumPy writes it, or data that starts with a #
        elif not (
            (row.filled == 1 and fullest > 1 and (row.fields[0] or fullest > 2))
            or (2 * row.filled <= fullest and fullest > 3)
            or (row.filled < fullest and _gap_before_header(rows, index, fullest))
        ):
            return index
    return len(rows) - 1 if len(rows) > 1 and (rows[-1].filled > 1 or rows[-2].is_comment) else 0


def _gap_before_header(rows: list[Row], index: int, fullest: int) -> bool:
    full = next(at for at in range(len(rows)) if rows[at].filled >= fullest and not rows[at].is_comment)
    return full > index and rows[full].line > rows[full - 1].last_line + 1 and not rows[full].has_values


def _is_years(row: Row) -> bool:
    """As in `country,2020,2021`."""
    numbers = [field for field in row.fields if is_typed(field)]
    steps = {int(b) - int(a) for a, b in itertools.pairwise(numbers)} if all(map(_YEAR.fullmatch, numbers)) else set()
    return len(steps) == 1 and steps <= {-1, 1, 5, 10} and len(numbers) < len(row.fields)


def _count_headers(rows: list[Row], titles: list[Row], note: Note) -> int:
    first = rows[0]
    if len(first.fields) == 1 and rows[1:] and rows[1].line > first.last_line + 1 and not rows[1].has_values:
        raise unclear(
            f"line {first.line}, {shown(first.fields[0])}, could be a title or the header: give "
            f"--skip-rows {rows[1].line - 1} if it is a title, or --header-rows 1 if not"
        )
    if not first.has_values or _is_years(first):
        return 1
    below = rows[1:50]
    names_a_typed_column = any(
        field and not is_typed(field) and below and all(is_typed("".join(row.fields[at : at + 1])) for row in below)
        for at, field in enumerate(first.fields)
    )
    counting = len(first.fields) > 1 and first.fields == [str(n) for n in range(len(first.fields))]
    bare_title = any(not title.is_comment for title in titles)
    if all(map(is_typed, filter(None, first.fields))) and first.fields[0] and not counting and not bare_title:
        if not all(map(_YEAR.fullmatch, first.fields)):
            note("the first row holds values, so the columns are named column0, column1...; --header-rows 1 overrides")
            return 0
    elif names_a_typed_column and not bare_title:
        note(f"took line {first.line} as the header, though it holds numbers; --header-rows 0 overrides")
        return 1
    advice = (
        "; if it is one number with a decimal comma, give --decimal ,"
        if re.fullmatch(r"-?\d+,\d+\s*", first.source)
        else ""
    )
    raise unclear(
        f"line {first.line}, {shown(first.source.strip())}, could be a header or data: "
        f"give --header-rows 1 if it names the columns, or --header-rows 0 if not{advice}"
    )


def _header(rows: list[Row], width: int) -> list[str]:
    fields = [list(row.fields) for row in rows]
    if rows[0].is_comment and ((rows[0].source.startswith("# ") and fields[0][0] != "#") or len(fields[0]) > width):
        fields[0] = [fields[0][0].lstrip("# "), *fields[0][1:]][len(fields[0]) > width :]
    return [" ".join(filter(None, parts)) for parts in itertools.zip_longest(*fields, fillvalue="")]
