"""Which encoding a text file is in."""

from __future__ import annotations

import codecs
import re
from collections.abc import Callable, Iterator
from typing import IO

from einquery.loaders.csv.options import Note, shown, unclear

_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8"),
)
_NOT_TEXT = {b"PK\x03\x04": "a zip file or a workbook", b"\xd0\xcf\x11\xe0": "a workbook", b"\x1f\x8b": "gzipped"}
# What other encodings look like when read as Windows-1252: its rarest characters, or too many accents in a row.
_NOT_WESTERN = re.compile(
    "[\ufffd\u201a\u0192\u2020\u2021\u02c6\u02dc\u017d\u0178\u00a4\u00a6\u00a8\u00ac\u00af\u00b8]"
    "|[\u00c0-\u00ff]{4}|[\u00c2\u00c3][^\0-\x7f\u00c0-\u00ff]|\u00e2\u20ac|[a-z][\u00b1\u00b3\u00b9\u00be\u00bf][a-z]"
)


def detect(file: IO[bytes], note: Note, check: Callable[[], None]) -> str:
    file.seek(0)
    head = file.read(4096)
    for magic, what in _NOT_TEXT.items():
        if head.startswith(magic):
            raise unclear(f"the file is not text: it is {what}")
    for bom, encoding in _BOMS:
        if head.startswith(bom):
            return encoding
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > max(len(head) // 8, 8 * min(even, odd)):
        return "utf-16-le" if odd > even else "utf-16-be"
    try:
        for _ in codecs.iterdecode(_pieces(file, check), "utf-8"):
            pass
        return "utf-8"
    except UnicodeDecodeError:
        pass
    line, example = 1, ""
    for text in codecs.iterdecode(_pieces(file, check), "cp1252", "replace"):
        if odd_text := _NOT_WESTERN.search(text):
            line += text.count("\n", 0, odd_text.start())
            raise unclear(
                f"the file is neither UTF-8 nor Western Windows text (see line {line}); "
                "name its encoding with --encoding, such as cp1250, cp1251, cp932, gbk or mac_roman"
            )
        line += text.count("\n")
        if not example and (word := re.search(r"\w{0,20}[^\0-\x7f]\w{0,20}", text)):
            example = word[0]
    note(f"the file is not UTF-8, so it was read as Windows-1252; if {shown(example)} looks wrong, give --encoding")
    return "cp1252"


def _pieces(file: IO[bytes], check: Callable[[], None]) -> Iterator[bytes]:
    file.seek(0)
    while piece := file.read(1 << 20):
        check()
        yield piece
