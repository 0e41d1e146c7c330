"""`einquery load`: store a data file as a table."""

from __future__ import annotations

import argparse
import dataclasses
import sys
from collections.abc import Callable

from einquery import loaders
from einquery_server.cli.connection import add_connection_flags, connected


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a data file, a Zarr store, or a folder of Parquet files")
    parser.add_argument("--table", metavar="NAME", help="the table's name (default: the file's)")
    parser.add_argument("--dims", type=_names, metavar="I,J", help="an array's axes, or a table's key columns")
    parser.add_argument(
        "--mode", choices=("create", "replace", "append"), default="create", help="what to do if the table exists"
    )
    parser.add_argument("--format", choices=loaders.FORMATS, help="the file's format, if its name does not say")
    add_connection_flags(parser)

    add = parser.add_argument_group("NetCDF, Zarr, .npz and safetensors").add_argument
    add("--select", action="append", default=[], metavar="NAME", help="load only this array; may be repeated")
    add("--keep-nan", action="store_true", help="store a variable's NaN as NaN, not as NULL")
    add_decoding_flags(add)

    add = parser.add_argument_group("CSV and TSV", "Each is inferred unless it is given.").add_argument
    add("--encoding", metavar="NAME", help="such as utf-8, cp1252 or shift_jis")
    add("--delimiter", metavar="CHAR", help="a character, or tab, or space")
    add("--quote", metavar="CHAR", help="the character around quoted values, or none")
    add("--escape", metavar="CHAR", help="the character before a quote that is part of a value")
    add("--skip-rows", type=int, metavar="N", help="the lines above the table")
    add("--header-rows", type=int, metavar="N", help="the rows that name the columns; 0 if none does")
    add("--skip-footer", type=int, metavar="N", help="the rows below the table")
    add("--pad-rows", action="store_true", help="end short rows with NULLs")
    add("--decimal", choices=(".", ","), metavar="MARK", help="the decimal mark: . or ,")
    add("--date-order", choices=("dmy", "mdy", "ymd"), help="how to read a date such as 01/02/03")
    add("--null", action="append", default=[], metavar="VALUE", help="a value that means NULL; may be repeated")
    add("--text", action="append", default=[], metavar="COLUMN", help="keep this column as text; may be repeated")


def add_decoding_flags(add: Callable[..., object]) -> None:
    add("--group", metavar="PATH", help="the group to read, where there are several")
    add("--raw-times", action="store_true", help="keep times as the numbers that the file holds")
    add("--fill-as", choices=("data", "null"), help="how to take a fill value that no attribute declares")
    add("--ignore-valid-range", action="store_true", help="keep values outside a variable's valid range")


def run(args: argparse.Namespace) -> int:
    given = {field.name: getattr(args, field.name) for field in dataclasses.fields(loaders.CsvOptions)}
    given.update(null=tuple(args.null), text=tuple(args.text))
    with connected(args) as db:
        loaded = loaders.load(
            db,
            args.file,
            args.table,
            args.dims,
            args.mode,
            format=args.format,
            select=args.select,
            group=args.group,
            keep_nan=args.keep_nan,
            raw_times=args.raw_times,
            fill_as=args.fill_as,
            ignore_valid_range=args.ignore_valid_range,
            csv_options=loaders.CsvOptions(**given),
            note=lambda message: print(f"note: {message}", file=sys.stderr),
        )
    print(f"Loaded {loaded.rows:,} {'row' if loaded.rows == 1 else 'rows'} into {', '.join(loaded.tables)}")
    return 0


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]
