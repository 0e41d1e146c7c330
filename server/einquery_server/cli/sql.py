"""`einquery sql`: one statement, a file, standard input, or a shell."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path

from einquery_server.cli import CommandError
from einquery_server.cli.connection import add_connection_flags, connected
from einquery_server.cli.output import FORMATS, Output
from einquery_server.cli.statements import PRECISIONS, ROUTES, read_sql


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "With no statement and no file, SQL is read from standard input, or a terminal gets a shell."
    source = parser.add_mutually_exclusive_group()
    source.add_argument("statement", nargs="?", help="SQL; a script gives its last result")
    source.add_argument("-f", "--file", type=Path, help="a file of SQL, run as one script")
    add_connection_flags(parser)
    parser.add_argument("--format", choices=FORMATS, help="default: by the suffix of --output, else table")
    parser.add_argument("-o", "--output", type=Path, metavar="FILE", help="write the result here")
    parser.add_argument("--max-rows", type=int, metavar="N", help="rows that a table shows (default: 40 on a terminal)")
    parser.add_argument("--spreadsheet-safe", action="store_true", help="keep CSV text from being run as a formula")
    parser.add_argument("--plan", action="store_true", help="also print what ran where, to standard error")
    parser.add_argument("--route", choices=ROUTES, default="auto")
    parser.add_argument("--precision", choices=PRECISIONS, default="full")
    parser.add_argument("--timeout-s", type=float, metavar="S")
    parser.add_argument("--timezone", metavar="ZONE")


def run(args: argparse.Namespace) -> int:
    if args.max_rows is not None and args.max_rows < 0:
        raise CommandError("--max-rows must not be negative")
    suffix = args.output.suffix.lower().lstrip(".") if args.output else "table"
    if args.format is None and suffix not in FORMATS:
        raise CommandError(f"the name {args.output} does not give a format; pass --format")
    output = Output(args.format or suffix, args.output, args.max_rows, args.spreadsheet_safe)
    options = {name: getattr(args, name) for name in ("route", "precision", "timeout_s", "timezone")}
    interactive = args.statement is None and args.file is None and sys.stdin.isatty()
    if interactive and (args.output or output.format == "parquet"):
        raise CommandError("--output and Parquet need a statement or --file; in the shell, use .save FILE")
    if output.format == "parquet" and args.output is None and sys.stdout.isatty():
        raise CommandError("Parquet is not for a terminal; pass --output FILE")

    with connected(args) as db:
        if interactive:
            from einquery_server.cli.shell import Shell

            Shell(db, output, options).run()
            return 0
        result = db.sql(read_sql(args.file) if args.statement is None else args.statement, **options)
        output.write(result)
        if args.plan:
            print(result.stats, file=sys.stderr)
    return 0
