"""`einquery kernels build`."""

from __future__ import annotations

import argparse
import importlib.util
import re
from pathlib import Path

from einquery_server.cli import CommandError


def configure(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(metavar="ACTION", required=True)
    build = actions.add_parser("build", help="compile every kernel; needs the gpu extra, but no GPU")
    build.add_argument("--arch", type=_architecture, default="sm_90a", help="the card's architecture (default: sm_90a)")
    build.add_argument(
        "--out",
        type=Path,
        metavar="DIR",
        help="a folder that then serves as --kernel-dir with no compiler (default: the user's kernel cache)",
    )


def run(args: argparse.Namespace) -> int:
    if importlib.util.find_spec("cutlass") is None:
        raise CommandError("compiling kernels needs the gpu extra: in the checkout, run pip install '.[gpu]'")

    from einquery_kernels.cuda.build import build_all

    try:
        folder = build_all(args.arch, args.out)
    except OSError as error:
        raise CommandError(str(error)) from None
    print(f"The kernels for {args.arch} are in {folder}")
    return 0


def _architecture(text: str) -> str:
    if not re.fullmatch(r"sm_\d+[a-z]?", text):
        raise argparse.ArgumentTypeError(f"{text!r} is no architecture; try sm_80, sm_90a, sm_100a or sm_120a")
    return text
