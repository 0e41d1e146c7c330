"""Run benchmark suites. Exits with 1 if a suite fails or a figure is under its floor."""

from __future__ import annotations

import argparse
import ast
import dataclasses
import importlib
import json
import multiprocessing
import sys
from pathlib import Path

from benchmarks import report
from benchmarks.harness import Bench, Skip

SUITES = {path.stem: path for path in sorted(Path(__file__).with_name("suites").glob("[!_]*.py"))}


def main() -> int:
    args = _arguments()
    bench = Bench(_default_device() if args.device == "auto" else args.device, args.quick, args.only)
    print(f"{report.hardware()}\nDevice: {bench.device}", flush=True)
    failed = []
    for name in args.suites or SUITES:
        # A process each, so that no suite inherits another's memory, caches or CUDA fault.
        process = multiprocessing.get_context("spawn").Process(target=_run_suite, args=(name, bench, args.json))
        process.start()
        process.join()
        if process.exitcode:
            failed.append(name)
    if failed:
        print(f"\nFailed, or under a floor: {', '.join(failed)}")
    return 1 if failed else 0


def _arguments() -> argparse.Namespace:
    listing = "\n".join(f"  {name:<16}{_summary(name)}" for name in SUITES)
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog=f"suites:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help="all of them by default")
    parser.add_argument("--device", default="auto", help="auto, cpu or cuda:N")
    parser.add_argument("--quick", action="store_true", help="fewer sizes and repeats")
    parser.add_argument("--only", default="", metavar="TEXT", help="only work whose name contains this")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also append each row to this file, a line each")
    args = parser.parse_args()
    for name in args.suites:
        if name not in SUITES:
            parser.error(f"no suite is named {name}; choose from {', '.join(SUITES)}")
    return args


def _summary(name: str) -> str:
    return (ast.get_docstring(ast.parse(SUITES[name].read_text())) or "").partition("\n")[0]


def _default_device() -> str:
    from einquery_kernels.backend import DeviceUnavailable
    from einquery_kernels.cuda import device_count

    try:
        return "cuda:0" if device_count() else "cpu"
    except DeviceUnavailable:
        return "cpu"


def _run_suite(name: str, bench: Bench, log: Path | None) -> None:
    print(f"\n== {name}: {_summary(name)}", flush=True)
    under_floor = False
    try:
        for count, row in enumerate(importlib.import_module(f"benchmarks.suites.{name}").run(bench)):
            if count == 0:
                print(report.HEADING)
            print(report.line(row), flush=True)
            under_floor |= row.under_floor
            if log:
                with log.open("a") as file:
                    print(json.dumps({"suite": name, **dataclasses.asdict(row), "ratio": row.ratio}), file=file)
    except Skip as reason:
        print(f"skipped: {reason}", flush=True)
    sys.exit(int(under_floor))
