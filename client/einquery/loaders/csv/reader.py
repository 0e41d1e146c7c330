"""The two passes over a file, and the rows that are not data: blank ones, repeated headers, and footers."""

from __future__ import annotations

import functools
import itertools
import re
from collections import deque
from collections.abc import Callable, Iterator
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from einquery.loaders.csv import encoding
from einquery.loaders.csv.columns import Column
from einquery.loaders.csv.layout import Layout, find_layout
from einquery.loaders.csv.options import CsvOptions, Note, shown, unclear
from einquery.loaders.csv.records import Block, Splitter, decoded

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
    name = options.encoding or encoding.detect(file, note, check)
    with decoded(file, name) as text:
        layout = find_layout(text, options, tabs, note)
    columns = [Column(column, options) for column in _names(layout.header, note)]
    for wanted in options.text:
        if wanted not in (column.name for column in columns):
            raise unclear(f"--text names {shown(wanted)}, but the columns are {[c.name for c in columns][:50]}")

    body = _Body(file, name, layout, options)
    for block in body.blocks():
        check()
        for column, values in zip(columns, block.columns, strict=True):
            column.observe(values, block.lines)
    body.review(note)

    kept = [at for at, column in enumerate(columns) if layout.header[at] or not column.is_empty or len(columns) == 1]
    marks = {mark for column in columns if (mark := column.decimal_mark())}
    orders = functools.reduce(frozenset.__and__, (column.date_orders() for column in columns))
    conversions = [columns[at].conversion(marks, orders, layout.dialect.delimiter == ";", note) for at in kept]
    schema = pa.schema([(columns[at].name, conversion.type) for at, conversion in zip(kept, conversions, strict=True)])

    def batches() -> Iterator[pa.RecordBatch]:
        for block in _Body(file, name, layout, options).blocks():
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


def _names(header: list[str], note: Note) -> list[str]:
    names: list[str] = []
    taken: set[str] = set()
    written = {name.lower() for name in header}
    for at, given in enumerate(header):
        name = stem = given or f"column{at}"
        for number in itertools.count(1):
            if name.lower() not in taken and (name == given or name.lower() not in written):
                break
            name = f"{stem}_{number}"
        if given and name != given:
            note(f"two columns are called {shown(given)}, so the later one became {shown(name)}")
        names.append(name)
        taken.add(name.lower())
    return names


class _Body:
    """One pass over the rows below the header."""

    def __init__(self, file: IO[bytes], encoding: str, layout: Layout, options: CsvOptions) -> None:
        self._file, self._encoding, self._layout, self._options = file, encoding, layout, options
        self._splitter = Splitter(layout.dialect, len(layout.header), options.pad_rows)
        self._empty_rows = 0
        self._headers: list[int] = []
        self._totals = 0
        self._tail: deque[tuple[int, list[str]]] = deque(maxlen=6)  # the last rows, with their lines

    def blocks(self) -> Iterator[Block]:
        """Holds back as many rows as the footer may have."""
        held: deque[Block] = deque()
        footer = self._options.skip_footer or 0
        with decoded(self._file, self._encoding) as text:
            for _ in itertools.islice(text.lines(), self._layout.first_line - 1):
                pass
            for block in self._splitter.blocks(text):
                held.append(self._data_rows(block))
                while held and sum(len(each.lines) for each in held) - len(held[0].lines) >= footer:
                    yield self._accepted(held.popleft())
        left = sum(len(each.lines) for each in held) - footer
        if held and left > 0:
            yield self._accepted(held[0].filter(np.arange(len(held[0].lines)) < left))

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
        for lines, what in ((self._splitter.comments, "a comment"), (self._headers, "the header again")):
            if lines:
                more = f", and {len(lines) - 1:,} more like it" if len(lines) > 1 else ""
                note(f"skipped line {lines[0]}, which is {what}{more}")

    def _data_rows(self, block: Block) -> Block:
        header = self._layout.header
        if self._layout.dialect.padded:
            block = Block([pc.utf8_trim(column, " ") for column in block.columns], block.lines)
        blank = self._rows_equal_to(block, [""] * len(header))
        blank &= ~np.isin(block.lines, list(self._splitter.misfits))
        repeated = self._rows_equal_to(block, header) & ~blank & (len(header) > 1)
        self._headers += block.lines[repeated].tolist()
        self._empty_rows += int(blank[: len(blank) - np.argmin(blank[::-1])].sum()) if not blank.all() else 0
        block = block.filter(~(blank | repeated))
        if len(header) == 1:
            return Block([pc.replace_substring(block.columns[0], "\0", "")], block.lines)
        return block

    @staticmethod
    def _rows_equal_to(block: Block, row: list[str]) -> np.ndarray:
        equal = np.ones(len(block.lines), bool)
        for column, value in zip(block.columns, row, strict=True):
            if not equal.any():
                break
            equal &= pc.equal(pc.utf8_trim_whitespace(column), value).to_numpy(zero_copy_only=False)
        return equal

    def _accepted(self, block: Block) -> Block:
        misfits, count = self._splitter.misfits, len(block.lines)
        if count and misfits and min(misfits) <= block.lines[-1]:
            raise unclear(misfits[min(misfits)])
        if self._options.skip_footer is None:
            self._tail.extend((int(block.lines[at]), block.row(at)) for at in range(max(0, count - 6), count))
            pattern = f"(?i)^(?:{_TOTAL.pattern})$"
            self._totals += pc.sum(pc.match_substring_regex(block.columns[0], pattern)).as_py() or 0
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
