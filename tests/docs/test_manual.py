"""The manual's examples run, and its links lead somewhere.

A page's `python` and `sql` blocks run in order on one server, and so do its `sh` blocks that only talk to a server.
A block is left out if the line before it is `<!-- not run -->`.
"""

import os
import re
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import einquery
from support.servers import clear

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"(<!-- not run -->\n\s*)?```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
CLIENT_COMMAND = re.compile(r"(curl|einquery sql|einquery load|printf|echo|cat) |#|$")
ADDRESS = re.compile(r"(?:https?|grpc(?:\+tls)?)://[^\s/'\"]+")


def examples(page):
    """The line, language and code of each block that runs."""
    text = page.read_text()
    for block in BLOCK.finditer(text):
        language, code = block[2], textwrap.dedent(block[3])
        commands = [line for line in code.splitlines() if not line.startswith(" ")]
        talks = language == "sh" and all(map(CLIENT_COMMAND.match, commands))
        if not block[1] and (language in ("python", "sql") or talks):
            yield text.count("\n", 0, block.start(3)), language, code


@pytest.mark.parametrize("page", [page for page in PAGES if any(examples(page))], ids=lambda page: page.name)
def test_examples_run(page, server, db, tmp_path, monkeypatch):
    connect = einquery.connect
    monkeypatch.setattr(einquery, "connect", lambda url=server.flight_url, *rest, **more: connect(url, *rest, **more))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("EINQUERY_URL", server.flight_url)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("no_proxy", "*")
    clear(server)
    names = {"einquery": einquery, "np": np, "db": db}
    for line, language, code in examples(page):
        where = f"{page.name}:{line + 1}"
        code = re.sub(r"(http://)?(127\.0\.0\.1|localhost):8000", server.http_url, code)
        code = re.sub(r"grpc://(127\.0\.0\.1|localhost):8815", server.flight_url, code)
        assert set(ADDRESS.findall(code)) <= {server.http_url, server.flight_url}, f"{where} names another server"
        if language == "python":
            exec(compile("\n" * line + code, page, "exec"), names)
        elif language == "sql":
            db.sql(code)
        elif "curl" not in code or shutil.which("curl"):
            script = f'curl() {{ command curl --fail-with-body "$@"; }}\n{code}'
            shell = ["bash", "-e", "-o", "pipefail", "-c", script]
            done = subprocess.run(shell, stdin=subprocess.DEVNULL, capture_output=True, timeout=120)
            assert done.returncode == 0, f"{where}: {done.stdout!r} {done.stderr!r}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_readme_lists_every_page():
    readme = PAGES[0].read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
