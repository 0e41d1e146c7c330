"""The `einquery` command. Each subcommand is a module here, with `configure(parser)` and `run(args) -> int`."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

COMMANDS = {
    "serve": "start the server",
    "sql": "run a statement, a file of them, or a shell",
    "load": "store a data file as a table",
    "attach": "query a Zarr store or NetCDF files where they lie",
    "backup": "save a copy of a running server's database",
    "demo": "start a server, load data, and time a query beside plain DuckDB",
    "kernels": "compile the GPU kernels ahead of time",
}


class CommandError(Exception):
    """A command failed, for a reason that its user can act on. It is shown with no traceback."""


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="einquery", description="A GPU query server for arrays kept as tables.")
    parser.add_argument("--version", action="store_true", help="print the version and exit")
    commands = parser.add_subparsers(metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        if list(argv[:1]) == [name]:  # import no other command's dependencies
            module = importlib.import_module(f"{__name__}.{name}")
            module.configure(command)
            command.set_defaults(run=module.run)
    args = parser.parse_args(argv)
    if args.version:
        from importlib.metadata import version

        print(f"einquery {version('einquery')}")
        return 0
    if "run" not in args:
        parser.print_help(sys.stderr)
        return 2
    try:
        return args.run(args)
    except CommandError as error:
        print(f"einquery: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # as in `einquery sql ... | head`; the flush at exit must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
