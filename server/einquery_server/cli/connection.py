"""The flags of the commands that are clients of a running server."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator

import einquery
from einquery_server.cli import CommandError

DEFAULT_URL = "grpc://127.0.0.1:8815"


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--url", help=f"the server's Flight or HTTP address (default: EINQUERY_URL, else {DEFAULT_URL})")
    parser.add_argument("--token", help="the server's token (default: EINQUERY_TOKEN)")


@contextlib.contextmanager
def connected(args: argparse.Namespace) -> Iterator[einquery.Client]:
    """A client of the server that the flags name. Its errors end the command with their message."""
    url = args.url or os.environ.get("EINQUERY_URL") or DEFAULT_URL
    try:
        with einquery.connect(url, token=args.token or os.environ.get("EINQUERY_TOKEN") or None) as db:
            yield db
    except einquery.Error as error:
        raise CommandError(str(error)) from None
