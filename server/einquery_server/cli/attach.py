"""`einquery attach`: query a Zarr store or NetCDF files where they lie."""

from __future__ import annotations

import argparse
import re
import sys
from pathlib import Path

from einquery.loaders.files import default_name
from einquery_server.cli.connection import add_connection_flags, connected
from einquery_server.cli.load import add_decoding_flags


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("location", metavar="LOCATION", help="a path, URL or quoted glob, as the server sees it")
    parser.add_argument("--table", metavar="NAME", help="the table's name (default: the store's)")
    add_decoding_flags(parser.add_argument)
    add_connection_flags(parser)


def run(args: argparse.Namespace) -> int:
    before_glob = re.split(r"[*?\[]", args.location)[0]
    name = args.table or default_name(Path(before_glob))
    decoding = {option: getattr(args, option) for option in ("raw_times", "fill_as", "ignore_valid_range")}
    with connected(args) as db:
        attached = db.attach(name, args.location, args.group, **decoding)
    for note in attached["notes"]:
        print(f"note: {note}", file=sys.stderr)
    print(
        f"Attached {attached['rows']:,} {'row' if attached['rows'] == 1 else 'rows'} as {', '.join(attached['tables'])}"
    )
    return 0
