"""`einquery serve`: a flag for each setting."""

from __future__ import annotations

import argparse
import gc
import re
from typing import Any

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from einquery_server.cli import CommandError
from einquery_server.cli.allocators import configure_allocators
from einquery_server.errors import StartupError
from einquery_server.settings import Settings


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "Each flag is also a variable: --flight-port is EINQUERY_FLIGHT_PORT. A flag overrides its variable. "
        "Sizes take units, as in 40GB or 512MiB, and lists are separated by commas."
    )
    for name, field in Settings.model_fields.items():
        kind: dict[str, Any] = {"metavar": name.rpartition("_")[2].upper()}
        if field.annotation is bool:
            kind = {"action": argparse.BooleanOptionalAction}
        parser.add_argument(_flag(name), default=argparse.SUPPRESS, help=_help(name, field), **kind)


def run(args: argparse.Namespace) -> int:
    settings = read_settings(args)
    configure_allocators(settings.memory)
    if settings.device.startswith(("auto", "cuda")):
        from einquery_kernels.cuda import start_early

        start_early({int(name.partition(":")[2] or 0) for name in settings.device.split(",")})

    gc.disable()  # imports make no garbage worth looking for
    from einquery_server.serve import serve

    gc.freeze()
    gc.enable()
    try:
        serve(settings)
    except StartupError as error:
        raise CommandError(str(error)) from None
    return 0


def read_settings(args: argparse.Namespace) -> Settings:
    try:
        return Settings(**{name: value for name, value in vars(args).items() if name in Settings.model_fields})
    except ValidationError as invalid:
        problems = []
        for error in invalid.errors():
            where = "".join(f"{_flag(str(name))} (EINQUERY_{str(name).upper()}): " for name in error["loc"][:1])
            problems.append(where + re.sub(r"^Value error, ", "", error["msg"]))
        raise CommandError("; ".join(problems)) from None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _help(name: str, field: FieldInfo) -> str:
    default = field.get_default(call_default_factory=True)
    if name == "memory":
        default = "the machine's, or the container's limit"
    if name.endswith("_bytes") and default and default % (1 << 20) == 0:
        default = f"{default >> 30}GiB" if default % (1 << 30) == 0 else f"{default >> 20}MiB"
    return f"{field.description}{f' (default: {default})' if default else ''}".replace("%", "%%")
