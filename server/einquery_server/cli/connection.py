"""The flags of the commands that are clients of a running server."""

from __future__ import annotations

import argparse
import contextlib
import os
from collections.abc import Iterator

import einquery
from einquery.client import DEFAULT_URL
from einquery_server.cli import CommandError


def add_connection_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--url", help=f"the server's Flight or HTTP address (default: EINQUERY_URL, else {DEFAULT_URL})"
    )
    parser.add_argument("--token", help="the server's token (default: EINQUERY_TOKEN)")
    parser.add_argument("--tls-ca", metavar="FILE", help="a PEM file of certificates to trust")


@contextlib.contextmanager
def connected(args: argparse.Namespace) -> Iterator[einquery.Client]:
    """A client of the server that the flags name. Its errors end the command with their message."""
    url = args.url or os.environ.get("EINQUERY_URL") or DEFAULT_URL
    token = args.token or os.environ.get("EINQUERY_TOKEN") or None
    try:
        with einquery.connect(url, token, tls_ca=args.tls_ca) as db:
            yield db
    except einquery.Error as error:
        raise CommandError(str(error)) from None
