"""Text cut into fields by Arrow. Arrow takes any quotes and counts no lines, so those two matters are settled here."""

from __future__ import annotations

import collections
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from einquery.loaders.csv.options import shown, unclear
from einquery.loaders.csv.text import MAX_LINE_CHARS

MAX_COLUMNS = 20_000
_BLOCK_CELLS = 1 << 21


@dataclass(frozen=True)
class Dialect:
    delimiter: str  # a space stands for any run of spaces
    quote: str
    escape: str
    padded: bool = False  # spaces around the delimiter are not data

    def patterns(self) -> tuple[str, str]:
        """Of a quoted value less its closing quote, and of a record's fields as far as their quotes are in order."""
        mark, quote, escape = map(re.escape, (self.delimiter, self.quote or "\0", self.escape))
        space, escaped = " *+" * self.padded, rf"|{escape}[\s\S]" if escape else ""
        opened = f"{quote}(?:[^{quote}{escape}]++|{quote}{quote}{escaped})*+"
        field = rf"{space}(?:{opened}{quote}{space}|(?!{quote})(?:[^{mark}\r\n{escape}]++{escaped})*+)"
        return opened, rf"(?:[^\r\n{quote}{escape}]*+(?=\n)|(?:{field}{mark})*+(?:{field})?+)"

    def tidied(self, text: str) -> str:
        """With plain line ends, and none of the spaces that Arrow would take for data or for further delimiters."""
        quote = re.escape(self.quote or "\0")
        start, value = rf"(?<![^{re.escape(self.delimiter)}\r\n])", f"({self.patterns()[0]}{quote})"
        if self.padded:
            text = re.sub(f"{start} *+{value} *+", r"\1", text) if self.quote and self.quote in text else text
        if "\r" in text:
            text = re.sub(rf"{start}{value}|\r\n?", lambda found: found[1] or "\n", text)
        return re.sub(rf"{start}(?:{value}| +)| +(?=\n)", r"\1", text) if self.delimiter == " " else text


@dataclass(frozen=True)
class Block:
    """Records as columns of text. Those of another width are padded or cut to fit."""

    columns: list[pa.Array]
    lines: np.ndarray  # on which each starts
    sources: pa.Array  # that line
    widths: np.ndarray  # its fields, less any empty ones past the last column

    def __len__(self) -> int:
        return len(self.lines)

    def filter(self, keep: np.ndarray) -> Block:
        if keep.all():
            return self
        columns = [column.filter(keep) for column in self.columns]
        return Block(columns, self.lines[keep], self.sources.filter(keep), self.widths[keep])

    def row(self, index: int) -> list[str]:
        return [column[index].as_py() for column in self.columns]


def blocks(pieces: Iterable[str], line: int, dialect: Dialect, width: int) -> Iterator[Block]:
    """The records of text that starts at `line`. A quoted value may run on from one piece to the next."""
    opened, fields = dialect.patterns()
    whole = re.compile(rf"(?:{fields}(?:\n|\r\n?)){{1,{_BLOCK_CELLS // max(width, 32)}}}+")
    unclosed = re.compile(f"{fields} *{opened}")
    rest = ""
    for piece in pieces:
        text, at = rest + piece, 0
        while match := whole.match(text, at):
            records = dialect.tidied(match[0])
            yield _block(records, line, dialect, width)
            line, at = line + records.count("\n"), match.end()
        rest = text[at:]
        if rest and (len(rest) > MAX_LINE_CHARS or not unclosed.fullmatch(rest)):
            break
    if rest:
        raise unclear(
            f"the quotes in line {line}, {shown(rest.partition(chr(10))[0])}, do not pair up. The file may be cut off. "
            "Give --quote none if quotes are plain text, or --escape '\\' if they are escaped"
        )


def widths(text: str, dialect: Dialect) -> list[int]:
    """The fields in each record of a sample, whose quotes may be cut or out of order."""
    table, others = _parse(dialect.tidied(text), dialect, 1)
    found = {row.number: row.actual_columns for row in others}
    return [found.get(number, 1) for number in range(1, table.num_rows + len(others) + 1)]


def rows(text: str, dialect: Dialect) -> list[list[str]]:
    """The records of a sample, each with as many fields as it has."""
    table, others = _parse(dialect.tidied(text), dialect, 1)
    found: dict[int, list[str]] = {}
    by_width = collections.defaultdict(list)
    for row in others:
        by_width[row.actual_columns].append(row)
    for width, alike in by_width.items():
        if width > MAX_COLUMNS:
            raise unclear(f"the file has {width:,} columns, over the limit of {MAX_COLUMNS:,}; save it as .npy")
        columns = _parse("".join(f"{row.text}\n" for row in alike), dialect, width)[0].to_pydict().values()
        found.update(zip((row.number for row in alike), map(list, zip(*columns, strict=True)), strict=True))
    single = iter(table.column(0).to_pylist())
    return [found.get(number) or [next(single)] for number in range(1, table.num_rows + len(others) + 1)]


def _block(text: str, line: int, dialect: Dialect, width: int) -> Block:
    table, others = _parse(text, dialect, width)
    counts = np.full(table.num_rows + len(others), width)
    starts, spans = np.arange(len(counts)), np.ones(len(counts), np.int64)
    places = [row.number - 1 for row in others]
    if others:
        fitted, counts[places] = zip(*(_fitted(row, dialect) for row in others), strict=True)
        table = pa.concat_tables([table, _parse("\n".join([*fitted, ""]), dialect, width)[0]])
        table = table.take(np.argsort(np.concatenate([np.delete(starts, places), places])))
    columns = [column.combine_chunks() for column in table.columns]
    if len(counts) < text.count("\n"):
        spans += sum(pc.count_substring(column, "\n").to_numpy() for column in columns)
        spans[places] = [1 + row.text.count("\n") for row in others]
    starts = spans.cumsum() - spans
    return Block(columns, line + starts, pc.split_pattern(text, "\n").values.take(starts), counts)


def _fitted(row: pyarrow.csv.InvalidRow, dialect: Dialect) -> tuple[str, int]:
    """A record's text at the table's width, and the width that it has once empty fields past that are dropped."""
    surplus = row.actual_columns - row.expected_columns
    if surplus < 0:
        return row.text + dialect.delimiter * -surplus, row.actual_columns
    if surplus <= MAX_COLUMNS:
        kept, *dropped = row.text.rsplit(dialect.delimiter, surplus)
        if {field.strip() for field in dropped} <= {"", 2 * dialect.quote} and kept[-1:] != (dialect.escape or None):
            return kept, row.expected_columns
    return dialect.delimiter * (row.expected_columns - 1), row.actual_columns


def _parse(text: str, dialect: Dialect, width: int) -> tuple[pa.Table, list[pyarrow.csv.InvalidRow]]:
    """The records of this width, and the others."""
    data, names, others = text.encode(), [str(index) for index in range(width)], []

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        others.append(row)
        return "skip"

    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(data),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
            pyarrow.csv.ParseOptions(
                delimiter=dialect.delimiter,
                quote_char=dialect.quote or False,
                escape_char=dialect.escape or False,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=set_aside,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
        ), others
    except pa.ArrowInvalid as error:
        raise unclear(f"cannot cut the file into fields: {error}") from None
