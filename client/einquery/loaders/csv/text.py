"""A file's bytes as text, in pieces of whole lines."""

from __future__ import annotations

import io
import re
from collections.abc import Callable, Iterator
from typing import IO

import charset_normalizer

from einquery.loaders.csv.options import shown, unclear
from einquery.names import Note

PIECE_CHARS = 2 << 20
MAX_LINE_CHARS = 16 << 20
LINE_END = re.compile(r"\r\n?|\n")

_SAMPLE_BYTES = 1 << 16
_NARROW = ["utf_8", "cp1252"]
_WIDE = ["utf_8", "utf_16", "utf_32", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]  # in which a comma has a NUL
_NOT_TEXT = {b"PK\x03\x04": "a zip file or a workbook", b"\xd0\xcf\x11\xe0": "a workbook", b"\x1f\x8b": "gzipped"}
# Nearly any bytes are valid cp1252. Its rarest characters, or too many accents in a row, mean another code page.
_NOT_WESTERN = re.compile(
    "[\u201a\u0192\u2020\u2021\u02c6\u02dc\u017d\u0178\u00a4\u00a6\u00a8\u00ac\u00af\u00b8]"
    "|[\u00c0-\u00ff]{4}|[\u00c2\u00c3][^\0-\x7f\u00c0-\u00ff]|\u00e2\u20ac|[a-z][\u00b1\u00b3\u00b9\u00be\u00bf][a-z]"
)


def find_encoding(file: IO[bytes], note: Note, check: Callable[[], None]) -> str:
    """From the first part of the file that is not plain ASCII."""
    file.seek(0)
    head = file.read(4)
    if what := next((what for magic, what in _NOT_TEXT.items() if head.startswith(magic)), None):
        raise unclear(f"the file is not text: it is {what}")
    file.seek(0)
    while (sample := file.read(_SAMPLE_BYTES) + file.readline(MAX_LINE_CHARS)).isascii() and b"\0" not in sample:
        check()
        if not sample:
            return "utf_8"
    is_wide = b"\0" in sample
    matches = charset_normalizer.from_bytes(
        sample + bytes(-len(sample) % 4 * is_wide),
        cp_isolation=_WIDE if is_wide else _NARROW,
        threshold=float("inf"),  # a table is not prose, and may look like noise in its own encoding
        preemptive_behaviour=False,
    )
    best = matches.best() if is_wide else min(matches, key=lambda match: match.encoding != "utf_8", default=None)
    if best is not None and best.encoding != "cp1252":
        return best.encoding
    word = best and re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", str(best))
    if not word or _NOT_WESTERN.search(str(best)):
        raise unclear(
            "the file is neither Unicode nor Western Windows text; "
            "name its encoding with --encoding, such as cp1250, cp1251, cp932, gbk or mac_roman"
        )
    note(f"the file is not UTF-8, so it was read as Windows-1252; if {shown(word[0])} looks wrong, give --encoding")
    return "cp1252"


def pieces(file: IO[bytes], encoding: str, first_line: int) -> Iterator[str]:
    """From that line on. Where lines end as on Windows, so do those inside quotes, and all become plain new lines."""
    file.seek(0)
    newline = None if b"\r" in file.readline(MAX_LINE_CHARS) else ""
    file.seek(0)
    stream, line = io.TextIOWrapper(file, encoding, newline=newline), 1  # type: ignore[type-var]
    try:
        while text := stream.read(PIECE_CHARS):
            text += (rest := stream.readline(MAX_LINE_CHARS))
            if len(rest) == MAX_LINE_CHARS:
                raise unclear(f"a line after line {line} is over the limit of {MAX_LINE_CHARS:,} characters")
            if "\0" in text:
                line += text.count("\n", 0, text.index("\0"))
                raise unclear(f"line {line} holds a NUL character, so the file is not text, or needs --encoding")
            if not text.endswith(("\n", "\r")):
                text = text.rstrip("\x1a").removesuffix("\n") + "\n"  # less the end-of-file mark of DOS
            text = text.removeprefix("\ufeff").replace("\n\ufeff", "\n")  # files joined end to end each have a mark
            if wanted := LINE_END.split(text, first_line - line)[-1] if line < first_line else text:
                yield wanted
            line += text.count("\n") + text.count("\r") - text.count("\r\n")
    except UnicodeError as error:
        raise unclear(f"the file is not {encoding} text after line {line} ({error}); give --encoding") from None
    finally:
        if not stream.closed:
            stream.detach()
