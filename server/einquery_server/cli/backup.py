"""`einquery backup`: download a backup, check it, and only then put it in the file's place."""

from __future__ import annotations

import argparse
import contextlib
import http.client
import json
import os
import shutil
import ssl
import tempfile
import urllib.parse
from pathlib import Path
from typing import BinaryIO

import duckdb

from einquery.client import DEFAULT_URL
from einquery.errors import Error, reported
from einquery.transport import CONNECT_TIMEOUT_S, Transport
from einquery_server.cli import CommandError
from einquery_server.cli.connection import add_connection_flags
from einquery_server.database.backup import check_backup
from einquery_server.database.sql.names import literal
from einquery_server.database.storage.connection import CONFIG, is_in_use


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "FILE is replaced only by a whole, checked copy. To restore: einquery serve --database FILE"
    parser.add_argument("file", metavar="FILE", type=Path, help="where to save it, as a DuckDB file")
    add_connection_flags(parser)


def run(args: argparse.Namespace) -> int:
    url = args.url or os.environ.get("EINQUERY_URL") or DEFAULT_URL
    token = args.token or os.environ.get("EINQUERY_TOKEN") or None
    file = Path(os.path.realpath(args.file))
    try:
        _refuse_if_unsafe_to_replace(file)
        with tempfile.TemporaryDirectory(".partial", f".{file.name}-", file.parent) as folder:
            partial = Path(folder, "backup.duckdb")
            with partial.open("wb") as copy:
                _download(_http_address(url, token, args.tls_ca), token, args.tls_ca, copy)
                copy.flush()
                os.fsync(copy.fileno())
            rows, size = check_backup(partial), partial.stat().st_size
            partial.chmod(file.stat().st_mode if file.exists() else 0o600)
            partial.replace(file)
    except (Error, OSError, duckdb.Error) as error:
        cause = f"the copy failed its check: {error}" if isinstance(error, duckdb.Error) else str(error)
        raise CommandError(f"no backup was saved, and {args.file} is unchanged: {cause}") from None
    print(f"Saved {_count(sum(rows.values()), 'row')} of {_count(len(rows), 'table')} to {args.file} ({size:,} bytes)")
    return 0


def _refuse_if_unsafe_to_replace(file: Path) -> None:
    if not file.parent.is_dir():
        raise Error(f"there is no folder {file.parent}")
    if file.exists() and not file.is_file():
        raise Error("it is not a plain file")
    if Path(f"{file}.wal").exists():
        raise Error(f"the log {file}.wal shows that it is a database in use, or one that was not closed")
    if file.exists():
        try:
            with duckdb.connect(config=CONFIG) as cursor:
                cursor.execute(f"ATTACH {literal(str(file))} AS _old (TYPE duckdb, READ_ONLY)")
        except duckdb.Error as error:
            if is_in_use(error):
                raise Error("it is a database that another program has open") from None


def _http_address(url: str, token: str | None, tls_ca: str | None) -> urllib.parse.SplitResult:
    """Given the Flight address, ask the server which port its HTTP one has."""
    with reported(f"connect to {url}"):
        if url.startswith(("http://", "https://")):
            return urllib.parse.urlsplit(url)
        with contextlib.closing(Transport(url, token, tls_ca)) as transport:
            port = transport.action("einquery.hello", {}, CONNECT_TIMEOUT_S)["http_port"]
        flight = urllib.parse.urlsplit(transport.url)
        scheme = "https" if flight.scheme == "grpc+tls" else "http"
        return flight._replace(scheme=scheme, netloc=f"{flight.netloc.rpartition(':')[0]}:{port}")


def _download(address: urllib.parse.SplitResult, token: str | None, tls_ca: str | None, copy: BinaryIO) -> None:
    if token is not None and not (token.isascii() and token.isprintable()):  # or the error would quote it
        raise Error("a token must be printable ASCII with no spaces")
    with reported(f"download from {address.geturl()}"):
        link = http.client.HTTPConnection(address.netloc, timeout=CONNECT_TIMEOUT_S)
        if address.scheme == "https":
            trusted = ssl.create_default_context(cafile=tls_ca)
            link = http.client.HTTPSConnection(address.netloc, timeout=CONNECT_TIMEOUT_S, context=trusted)
        with contextlib.closing(link):
            headers = {} if token is None else {"Authorization": f"Bearer {token}"}
            link.request("GET", f"{address.path.rstrip('/')}/v1/backup", headers=headers)
            link.sock.settimeout(None)  # the server says nothing until it has written the whole backup
            response = link.getresponse()
            if response.status != 200:
                raise Error(_refusal(response))
            shutil.copyfileobj(response, copy, 1 << 20)
            if response.length:
                raise Error(f"the connection ended {response.length:,} bytes before the end of the backup")


def _refusal(response: http.client.HTTPResponse) -> str:
    try:
        return str(json.loads(response.read(1 << 16))["error"]["message"])
    except (ValueError, TypeError, KeyError):
        return f"the server answered {response.status} {response.reason}"


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
