"""What the command and its shell both take: SQL from a file, and the choices for running it."""

from __future__ import annotations

import sys
from pathlib import Path

from einquery_server.cli import CommandError

ROUTES = ("auto", "always", "never")
PRECISIONS = ("full", "float32", "bfloat16")


def read_sql(file: Path | None) -> str:
    """A file's text, or standard input's. It is UTF-8, or UTF-16 with a byte-order mark."""
    try:
        content = sys.stdin.buffer.read() if file is None else file.read_bytes()
        return content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
    except OSError as error:
        raise CommandError(f"cannot read {file}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise CommandError(f"{file or 'the input'} is not UTF-8 (at byte {error.start}); save it as UTF-8") from None
