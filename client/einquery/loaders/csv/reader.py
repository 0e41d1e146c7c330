"""The two passes over a file, and the rows that are not data: blank ones, repeated headers, and footers."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from einquery import names
from einquery.loaders.csv import records, text
from einquery.loaders.csv.columns import Column, matches
from einquery.loaders.csv.layout import Layout, find_layout
from einquery.loaders.csv.options import CsvOptions, shown, unclear
from einquery.loaders.csv.records import Block
from einquery.names import Note

_MAX_FOOTER_BYTES = 64 << 20
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum(me)?:?|gesamt:?|\(\d+ rows?( affected)?\)", re.IGNORECASE)


def read(
    file: IO[bytes],
    options: CsvOptions = CsvOptions(),  # noqa: B008, it is frozen
    *,
    tabs: bool = False,
    note: Note = lambda message: None,
    check: Callable[[], None] = lambda: None,
) -> pa.RecordBatchReader:
    """The rows of a seekable file, which must stay open. `check` is called often, and may raise to stop the work."""
    pieces = functools.partial(text.pieces, file, options.encoding or text.find_encoding(file, note, check))
    start = 1 + (options.skip_rows or 0)
    layout = find_layout(pieces(start), start, options, tabs, note)
    columns = [Column(name, options) for name in names.columns(layout.header, note)]
    for wanted in options.text:
        if wanted not in (column.name for column in columns):
            raise unclear(f"--text names {shown(wanted)}, but the columns are {[c.name for c in columns][:50]}")

    body = _Body(layout, options, check)
    for block in body.blocks(pieces(layout.first_line)):
        for column, values in zip(columns, block.columns, strict=True):
            column.observe(values, block.lines)
    body.review(note)

    kept = [at for at, column in enumerate(columns) if layout.header[at] or not column.is_empty or len(columns) == 1]
    marks = {mark for column in columns if (mark := column.decimal_mark())}
    orders = functools.reduce(frozenset.__and__, (column.date_orders() for column in columns))
    conversions = [columns[at].conversion(marks, orders, layout.dialect.delimiter == ";", note) for at in kept]
    schema = pa.schema([(columns[at].name, conversion.type) for at, conversion in zip(kept, conversions, strict=True)])

    def batches() -> Iterator[pa.RecordBatch]:
        for block in _Body(layout, options, check).blocks(pieces(layout.first_line)):
            arrays = []
            for at, conversion in zip(kept, conversions, strict=True):
                try:
                    arrays.append(conversion.convert(block.columns[at]))
                except pa.ArrowInvalid as error:
                    column = shown(columns[at].name)
                    raise unclear(
                        f"cannot read the column {column}: {error}; --text {column} keeps it as text"
                    ) from None
            yield pa.record_batch(arrays, schema=schema)

    return pa.RecordBatchReader.from_batches(schema, batches())


class _Body:
    """One pass over the rows below the header."""

    def __init__(self, layout: Layout, options: CsvOptions, check: Callable[[], None]) -> None:
        self._layout, self._options, self._check = layout, options, check
        self._empty_rows = self._totals = 0
        self._skipped: dict[str, tuple[int, int]] = {}  # for each kind of line, the first and how many
        self._tail: deque[tuple[int, list[str]]] = deque(maxlen=6)  # the last rows, with their lines

    def blocks(self, pieces: Iterator[str]) -> Iterator[Block]:
        """Holds back as many rows as the footer may have."""
        held: deque[Block] = deque()
        layout, footer = self._layout, self._options.skip_footer or 0
        for block in records.blocks(pieces, layout.first_line, layout.dialect, len(layout.header)):
            self._check()
            held.extend(filter(len, [self._data_rows(block)]))
            while held and sum(map(len, held)) - len(held[0]) >= footer:
                yield self._accepted(held.popleft())
            if sum(column.nbytes for each in list(held)[1:] for column in each.columns) > _MAX_FOOTER_BYTES:
                raise unclear(f"--skip-footer {footer} would leave out more than {_MAX_FOOTER_BYTES >> 20} MiB")
        if (left := sum(map(len, held)) - footer) > 0:
            yield self._accepted(held[0].filter(np.arange(len(held[0])) < left))

    def review(self, note: Note) -> None:
        """Once the pass is over: refuse what may be a footer, and note what was passed over."""
        if self._options.skip_footer is None and (count := self._footer_rows()):
            line, row = self._tail[-count]
            raise unclear(
                f"line {line}, {shown(self._layout.dialect.delimiter.join(row))}, looks like a total or a note below "
                f"the table: give --skip-footer {count} to leave it out, or --skip-footer 0 to load it"
            )
        if self._empty_rows:
            note(f"skipped {self._empty_rows:,} blank {'row' if self._empty_rows == 1 else 'rows'} in the table")
        for what, (line, count) in self._skipped.items():
            note(f"skipped line {line}, which is {what}" + f", and {count - 1:,} more like it" * (count > 1))

    def _data_rows(self, block: Block) -> Block:
        header = self._layout.header
        if self._layout.dialect.padded:
            block = dataclasses.replace(block, columns=[pc.utf8_trim(column, " ") for column in block.columns])
        comment = pc.starts_with(block.sources, "#").to_numpy(zero_copy_only=False)
        if comment.any():
            comment &= matches(block.sources, "^# ") | (block.widths != len(header))
        blank = self._rows_equal_to(block, [""] * len(header)) & (block.widths <= len(header))
        if len(header) == 1:  # a quoted empty value is a row, unlike a blank line
            blank &= ~matches(block.sources, "^[\"']{2}$")
        repeated = (
            self._rows_equal_to(block, header) & (block.widths == len(header)) & ~blank & ~comment & (len(header) > 1)
        )
        for what, lines in (("a comment", block.lines[comment]), ("the header again", block.lines[repeated])):
            if len(lines):
                first, count = self._skipped.get(what, (lines[0], 0))
                self._skipped[what] = first, count + len(lines)
        self._empty_rows += int(blank[: len(blank) - np.argmin(blank[::-1])].sum()) if not blank.all() else 0
        return block.filter(~(blank | repeated | comment))

    @staticmethod
    def _rows_equal_to(block: Block, row: list[str]) -> np.ndarray:
        equal = np.ones(len(block), bool)
        for column, value in zip(block.columns, row, strict=True):
            if not equal.any():
                break
            equal &= pc.equal(pc.utf8_trim_whitespace(column), value).to_numpy(zero_copy_only=False)
        return equal

    def _accepted(self, block: Block) -> Block:
        width, count = len(self._layout.header), len(block)
        misfits = block.widths > width if self._options.pad_rows else block.widths != width
        if misfits.any():
            at = int(misfits.argmax())
            advice = (
                "Quote any value that holds the delimiter, or give --delimiter or --skip-rows"
                if block.widths[at] > width
                else "The file may be cut off. --pad-rows fills short rows with NULL, and --skip-footer N leaves out "
                "the last N rows"
            )
            raise unclear(
                f"line {block.lines[at]} has {block.widths[at]} fields where the table has {width}: "
                f"{shown(block.sources[at].as_py())}. {advice}"
            )
        if self._options.skip_footer is None:
            self._tail.extend((int(block.lines[at]), block.row(at)) for at in range(max(0, count - 6), count))
            self._totals += int(matches(block.columns[0], f"(?i)^(?:{_TOTAL.pattern})$").sum())
        return block

    def _footer_rows(self) -> int:
        """A last row that is the only total, or last rows of one cell each that stand apart or read as prose."""
        rows = list(self._tail)
        if len(rows) < 2 or len(self._layout.header) < 2:
            return 0
        if _TOTAL.fullmatch(next(filter(None, map(str.strip, rows[-1][1])), "")) and self._totals < 2:
            return 1
        count = sum(1 for _ in itertools.takewhile(lambda each: not "".join(each[1][1:]).strip(), reversed(rows)))
        if not 0 < count < len(rows):
            return 0
        (before, previous), (line, first) = rows[-count - 1], rows[-count]
        apart = line > before + 1 + "".join(previous).count("\n")
        return count if apart or ": " in first[0] or len(first[0].split()) > len(previous[0].split()) + 2 else 0
