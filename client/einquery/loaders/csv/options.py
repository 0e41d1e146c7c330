"""What a user can say about a text file, where it does not speak for itself."""

from __future__ import annotations

import io
import re
from dataclasses import dataclass, fields
from typing import Literal

from einquery.errors import Error

_NAMED = {"tab": "\t", "\\t": "\t", "space": " ", "comma": ",", "semicolon": ";", "none": ""}


@dataclass(frozen=True)
class CsvOptions:
    """None leaves a matter to be inferred."""

    encoding: str | None = None
    delimiter: str | None = None  # a space stands for any run of spaces
    quote: str | None = None  # empty if nothing is quoted
    escape: str | None = None
    skip_rows: int | None = None  # lines above the table
    header_rows: int | None = None  # 0 if there is no header; several are joined
    skip_footer: int | None = None  # rows below the table
    pad_rows: bool = False  # a short row ends in NULLs
    decimal: Literal[".", ","] | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    null: tuple[str, ...] = ()  # more values that mean NULL
    text: tuple[str, ...] = ()  # columns to keep as they are written

    def __post_init__(self) -> None:
        for name in ("delimiter", "quote", "escape"):
            if (given := getattr(self, name)) is not None:
                mark = _NAMED.get(given, given)
                if (
                    len(mark) > 1
                    or not mark.isascii()
                    or mark in ("\r", "\n", "\0")
                    or (name == "delimiter" and not mark)
                ):
                    raise Error(f"--{name} must be one ASCII character, not {given!r}")
                object.__setattr__(self, name, mark)
        for name in ("skip_rows", "header_rows", "skip_footer"):
            if not 0 <= (getattr(self, name) or 0) <= 100_000:
                raise Error(f"--{name.replace('_', '-')} must be from 0 to 100000")
        if self.decimal not in (None, ".", ","):
            raise Error(f"--decimal must be '.' or ',', not {self.decimal!r}")
        if self.date_order not in (None, "dmy", "mdy", "ymd"):
            raise Error(f"--date-order must be dmy, mdy or ymd, not {self.date_order!r}")
        try:
            io.TextIOWrapper(io.BytesIO(), "utf-8" if self.encoding is None else self.encoding)
        except (LookupError, ValueError):
            raise Error(f"--encoding {self.encoding!r} is not a known text encoding") from None


def for_http(message: str) -> str:
    """A message with its options spelt as query parameters: `date_order=dmy` for `--date-order dmy`."""
    flags = "|".join(field.name.replace("_", "-") for field in fields(CsvOptions))
    pattern = rf"--({flags})\b( (?=[\d'\".,]|(?:N|none|dmy|mdy|ymd)\b))?"
    return re.sub(pattern, lambda found: found[1].replace("-", "_") + "=" * bool(found[2]), message)


def unclear(message: str) -> Error:
    return Error(message, "invalid_upload")


def shown(value: str) -> str:
    return repr(value if len(value) <= 60 else value[:57] + "...")
