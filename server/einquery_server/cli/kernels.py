"""`einquery kernels build`."""

from __future__ import annotations

import argparse
from pathlib import Path

from einquery_kernels.cuda.build import BuildError, build_all
from einquery_server.cli import CommandError


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    build = actions.add_parser("build", help="compile every kernel; needs the gpu extra, but no GPU")
    build.add_argument("--arch", default="sm_90a", help="the card's architecture (default: sm_90a)")
    build.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="a folder that then serves as --kernel-dir with no compiler (default: the user's kernel cache)",
    )


def run(args: argparse.Namespace) -> int:
    try:
        folder = build_all(args.arch, args.out)
    except (BuildError, OSError) as error:
        raise CommandError(str(error)) from None
    print(f"The kernels for {args.arch} are in {folder}")
    return 0
