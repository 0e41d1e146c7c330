"""A text file's lines, cut into fields."""

from __future__ import annotations

import codecs
import contextlib
import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from einquery.loaders.csv.options import shown, unclear

BLOCK_CHARS = 2 << 20
MAX_LINE_CHARS = 16 << 20


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quote: str
    escape: str
    padded: bool = False  # spaces around the delimiter are not data

    def reader(self, lines: Iterable[str], strict: bool = True) -> Iterator[list[str]]:
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_CHARS))
        if self.delimiter == " " or self.padded:
            lines = (line.rstrip("\r\n").strip(" ") + "\n" for line in lines)
        return csv.reader(
            lines,
            delimiter=self.delimiter,
            quotechar=self.quote or None,
            quoting=csv.QUOTE_MINIMAL if self.quote else csv.QUOTE_NONE,
            escapechar=self.escape or None,
            skipinitialspace=self.padded or self.delimiter == " ",
            strict=strict,
        )


@dataclass(frozen=True)
class Block:
    """Rows of text, all of the table's width, with the line on which each starts."""

    columns: list[pa.Array]
    lines: np.ndarray

    def filter(self, keep: np.ndarray) -> Block:
        return self if keep.all() else Block([column.filter(keep) for column in self.columns], self.lines[keep])

    def row(self, index: int) -> list[str]:
        return [column[index].as_py() for column in self.columns]


class Text:
    """Decoded text that is read in whole lines, and knows which line is next."""

    def __init__(self, stream: io.TextIOWrapper) -> None:
        self._stream = stream
        self.line = 1

    def read(self, size: int) -> str:
        """About `size` characters, up to the end of a line."""
        try:
            text = self._stream.read(size)
            rest = self._stream.readline(MAX_LINE_CHARS)
        except UnicodeError as error:
            name = self._stream.encoding
            raise unclear(f"the file is not {name} text after line {self.line} ({error}); give --encoding") from None
        if len(rest) == MAX_LINE_CHARS:
            raise unclear(f"a line after line {self.line} is over the limit of {MAX_LINE_CHARS:,} characters")
        text = (text + rest).removeprefix("\ufeff") if self.line == 1 else text + rest
        if not text.endswith(("\n", "\r")):
            text = text.rstrip("\x1a")  # the end-of-file mark of DOS
        if "\0" in text:
            line = self.line + text.count("\n", 0, text.index("\0"))
            raise unclear(f"line {line} holds a NUL character, so the file is not text, or needs --encoding")
        self.line += text.count("\n") + (text.count("\r") - text.count("\r\n") if "\r" in text else 0)
        return text

    def lines(self) -> Iterator[str]:
        return iter(lambda: self.read(0), "")


@contextlib.contextmanager
def decoded(file: IO[bytes], encoding: str) -> Iterator[Text]:
    """From the start. Where lines end as on Windows, so do those inside quotes, and all become plain new lines."""
    file.seek(0)
    first_line = codecs.getincrementaldecoder(encoding)("replace").decode(file.read(1 << 16)).partition("\n")[0]
    file.seek(0)
    stream = io.TextIOWrapper(file, encoding, newline=None if "\r" in first_line else "")  # type: ignore[type-var]
    try:
        yield Text(stream)
    finally:
        if not stream.closed:
            stream.detach()


def _is_simply_quoted(chunk: str, dialect: Dialect) -> bool:
    """Quotes enclose whole fields, and no line end."""
    quote, mark = (f"\\x{ord(char):02x}" for char in (dialect.quote, dialect.delimiter))
    field = rf"(?:{quote}(?:[^{quote}\r\n]|{quote}{quote})*{quote}|[^{quote}{mark}\r\n]*)"
    return bool(pc.match_substring_regex(pa.scalar(chunk), rf"^{field}(?:[{mark}\r\n]{field})*$").as_py())


class Splitter:
    """Arrow cuts plain blocks. Python's reader takes those with odd quotes or rows: it is slower, but strict."""

    def __init__(self, dialect: Dialect, width: int, pad_rows: bool) -> None:
        self._dialect, self._width, self._pad_rows = dialect, width, pad_rows
        self.comments: list[int] = []
        self.misfits: dict[int, str] = {}  # by line, what is wrong with a row; it matters unless it is in the footer

    def blocks(self, text: Text) -> Iterator[Block]:
        while True:
            line, chunk = text.line, text.read(BLOCK_CHARS)
            if not chunk:
                return
            yield self._plain(chunk, line) or self._careful(chunk, line, text)

    def _plain(self, chunk: str, line: int) -> Block | None:
        dialect = self._dialect
        marks = filter(None, (dialect.escape, "\n#", "\r#", "\ufeff"))
        if dialect.delimiter == " " or self._width == 1 or chunk[0] == "#" or any(mark in chunk for mark in marks):
            return None
        if dialect.quote and dialect.quote in chunk and not _is_simply_quoted(chunk, dialect):
            return None
        data, names = chunk.encode(), [str(index) for index in range(self._width)]
        try:
            table = pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=len(data) + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=dialect.delimiter, quote_char=dialect.quote or False, ignore_empty_lines=False
                ),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()), check_utf8=False),
            )
        except pa.ArrowInvalid:
            return None
        return Block([column.combine_chunks() for column in table.columns], np.arange(line, line + table.num_rows))

    def _careful(self, chunk: str, first_line: int, text: Text) -> Block:
        """A quoted value may run past the chunk, and then takes the lines that it needs."""
        own = [line.removeprefix("\ufeff") for line in io.StringIO(chunk, newline="")]
        reader = self._dialect.reader(itertools.chain(own, text.lines()))
        rows, lines = [], []
        while (taken := reader.line_num) < len(own):  # type: ignore[attr-defined]
            line = first_line + taken
            try:
                row = next(reader)
            except csv.Error as error:
                raise unclear(
                    f"the quotes in line {line}, {shown(own[taken].rstrip())}, do not pair up ({error}). The file may "
                    "be cut off. Give --quote none if quotes are plain text, or --escape '\\' if they are escaped"
                ) from None
            if own[taken].startswith("#") and (len(row) != self._width or own[taken].startswith("# ")):
                self.comments.append(line)
                continue
            if self._width == 1 and row == [""]:  # a quoted empty value, which is a row, unlike a blank line
                row = ["\0"]
            if len(row) != self._width:
                row = self._fitted(row, line)
            rows.append(row)
            lines.append(line)
        columns = zip(*rows, strict=True) if rows else [()] * self._width
        return Block([pa.array(column, pa.string()) for column in columns], np.array(lines, np.int64))

    def _fitted(self, row: list[str], line: int) -> list[str]:
        text = shown(self._dialect.delimiter.join(row))
        found = f"line {line} has {len(row)} fields where the table has {self._width}: {text}"
        if any(field.strip() for field in row[self._width :]):
            self.misfits[line] = (
                f"{found}. Quote any value that holds the delimiter, or give --delimiter or --skip-rows"
            )
        elif len(row) < self._width and not self._pad_rows and any(field.strip() for field in row):
            self.misfits[line] = (
                f"{found}. The file may be cut off. --pad-rows fills short rows with NULL, "
                "and --skip-footer N leaves out the last N rows"
            )
        return (row + [""] * self._width)[: self._width]
