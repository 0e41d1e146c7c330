"""The names that the docs show: the client's calls and arguments, the routes and their fields, and the flags.

interface.txt records them, so that one cannot go by accident. Run this file to record them again.
"""

import contextlib
import inspect
import io
import re
from pathlib import Path

import einquery
from einquery_server.cli import COMMANDS, main
from support.servers import http_client, start

ROOT = Path(__file__).parents[2]
RECORD = Path(__file__).with_name("interface.txt")


def function_names(path, function):
    yield path
    for each in inspect.signature(function).parameters.values():
        if each.name != "self" and each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield (*path, each.name)


def client_names():
    for name in einquery.__all__:
        public = getattr(einquery, name)
        if not inspect.isclass(public):
            yield from function_names(("einquery", name), public)
            continue
        yield "einquery", name
        for member, value in vars(public).items():
            if not member.startswith("_"):
                yield from function_names((name, member), value) if inspect.isfunction(value) else [(name, member)]


def field_names(path, schema, named):
    if "$ref" in schema:
        schema = named[schema["$ref"].rpartition("/")[2]]
    for inner in (*schema.get("anyOf", ()), *filter(None, [schema.get("items")])):
        yield from field_names(path, inner, named)
    for field, inner in schema.get("properties", {}).items():
        yield (*path, field)
        yield from field_names((*path, field), inner, named)


def route_names():
    with start() as server, http_client(server) as http:
        document = http.get("/openapi.json").json()
    for route, methods in document["paths"].items():
        for method, operation in methods.items():
            yield (path := (method.upper(), route))
            yield from ((*path, each["name"]) for each in operation.get("parameters", ()) if each["in"] != "path")
            for content in operation.get("requestBody", {}).get("content", {}).values():
                yield from field_names(path, content["schema"], document["components"]["schemas"])


def flag_names(*command):
    with contextlib.redirect_stdout(io.StringIO()) as shown, contextlib.suppress(SystemExit):
        main([*command, "--help"])
    usage, _, rest = shown.getvalue().partition("\n\n")
    yield "einquery", *command
    yield from (("einquery", *command, flag) for flag in re.findall(r"(?:^  |, )(--[\w-]+)", rest, re.MULTILINE))
    for action in re.findall(r"^    (\w+)", rest, re.MULTILINE) if "ACTION" in usage else ():
        yield from flag_names(*command, action)


def documented_names():
    """Those whose last word stands in the code of some page."""
    pages = "\n".join(page.read_text() for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", pages, re.DOTALL))
    words = {*re.findall(r"--[\w-]+|\w+", code), *re.findall(r"/[\w/{}]+", code)}
    names = {*client_names(), *route_names(), *(name for command in COMMANDS for name in flag_names(command))}
    return sorted(" ".join(name) for name in names if name[-1] in words)


def test_the_record_holds_the_names_that_the_docs_show():
    recorded, now = set(RECORD.read_text().splitlines()), set(documented_names())
    assert sorted(recorded - now) == [], "these are gone: bring them back, or give the upgrade step in CHANGELOG.md"
    assert sorted(now - recorded) == [], "record these with `PYTHONPATH=tests python tests/project/test_interface.py`"


if __name__ == "__main__":
    RECORD.write_text("".join(f"{name}\n" for name in documented_names()))
