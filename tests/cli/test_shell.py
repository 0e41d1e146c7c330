"""The shell, driven by keystrokes on a real terminal."""

import os
import signal
import sys

import pexpect
import pytest

from einquery_server.cli.shell import is_complete

UP = "\x1b[A"


@pytest.mark.parametrize(
    ("entry", "complete"),
    [
        ("SELECT 1", False),
        ("SELECT 'é';", True),
        ("SELECT 1; -- done", True),
        ("SELECT 1 -- not yet;", False),
        ("SELECT 'a;", False),
        ("SELECT 1;\nSELECT", False),
        (".tables", True),
        ("", True),
    ],
)
def test_a_statement_ends_at_a_semicolon_outside_quotes(entry, complete):
    assert is_complete(entry) == complete


def test_a_session(server, tmp_path):
    def open_shell():
        env = os.environ | {"XDG_STATE_HOME": str(tmp_path), "TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1"}
        arguments = ["-m", "einquery_server", "sql", "--url", server.flight_url, "--format", "csv"]
        return pexpect.spawn(
            sys.executable,
            arguments,
            env=env,
            cwd=tmp_path,
            encoding="utf-8",
            timeout=60,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores Ctrl-C
        )

    def enter(keys, *replies):
        shell.expect_exact("einquery>")
        shell.send(keys + "\r")
        for reply in replies:
            shell.expect_exact(reply)

    with open_shell() as shell:
        enter("CREATE TABLE zephyrs AS\rSELECT 6 * 7 AS n;", "Count", " ms on duckdb")
        enter("FROM nowhere;", "does not exist")
        enter("BEGIN;", " ms on ")
        enter("DELETE FROM zephyrs;", "Count")
        enter("ROLLBACK;", " ms on ")
        enter(".route sometimes", "Usage: .route auto|always|never")

        shell.expect_exact("einquery>")
        shell.send("FROM zeph\t")
        shell.expect_exact("yrs")
        shell.send(";\r")
        shell.expect_exact("n\r\n42")

        enter(".save out.json")
        enter(".describe zephyrs", "INTEGER")
        assert (tmp_path / "out.json").read_text() == '[\n{"n":42}\n]\n'

        enter("SELECT count(*) FROM range(10_000_000_000_000) WHERE sin(range) > 2;", "query:")  # its progress bar
        shell.sendintr()
        shell.expect_exact("Cancelled.")
        enter("SELECT 111 * 3 AS again;", "333")
        enter(".quit")
        shell.expect(pexpect.EOF)
    assert shell.exitstatus == 0

    with open_shell() as shell:
        shell.expect_exact("einquery>")
        shell.send(UP + UP)
        shell.expect_exact("again")
        shell.send("\r")
        shell.expect_exact("333")
        shell.expect_exact("einquery>")
        shell.sendeof()
        shell.expect(pexpect.EOF)
    assert shell.exitstatus == 0
