"""The interactive SQL shell."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import duckdb
from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory, History, InMemoryHistory

import einquery
from einquery_server.cli import CommandError
from einquery_server.cli.completion import SqlCompleter
from einquery_server.cli.output import FORMATS, Output
from einquery_server.cli.statements import PRECISIONS, ROUTES, read_sql

HELP = {
    ".tables": ("", "list the tables"),
    ".describe": ("TABLE", "a table's columns, axes and layout"),
    ".explain": ("SQL", "what would run where"),
    ".plan": ("", "what ran where, for the last statement"),
    ".read": ("FILE", "run a file of SQL"),
    ".save": ("FILE", "write the last result as .csv, .json or .parquet"),
    ".format": ("table|csv|json", "how results are printed"),
    ".route": ("|".join(ROUTES), "whether kernels are used"),
    ".precision": ("|".join(PRECISIONS), "the least precision that you accept"),
    ".help": ("", "this list"),
    ".quit": ("", "leave, as Ctrl-D does"),
}


class Shell:
    def __init__(self, client: einquery.Client, output: Output, options: dict[str, Any]) -> None:
        self._client = client
        self._db = client.session()  # closing the client ends it
        self._output = output
        self._options = options
        self._last: einquery.Result | None = None
        self._completer = SqlCompleter(lambda: self._db.tables(), list(HELP))

    def run(self) -> None:
        session: PromptSession[str] = PromptSession(
            "einquery> ",
            prompt_continuation="     ...> ",
            multiline=Condition(lambda: not is_complete(get_app().current_buffer.text)),
            history=_history(),
            completer=self._completer,
            complete_while_typing=False,
        )
        print("End a statement with a semicolon. Tab completes, Ctrl-C cancels, and .help lists the commands.")
        while True:
            try:
                self._handle(session.prompt().strip())
            except EOFError:
                return
            except KeyboardInterrupt:
                print("Cancelled.", file=sys.stderr)
            except (einquery.Error, CommandError) as error:
                print(error, file=sys.stderr)
                if isinstance(error, einquery.Error) and error.code == "unknown_session":
                    self._start_again()

    def _start_again(self) -> None:
        try:
            self._db = self._client.session()
            print("That did not run. A new session has begun.", file=sys.stderr)
        except einquery.Error as error:
            print(error, file=sys.stderr)

    def _handle(self, entry: str) -> None:
        if not entry.startswith("."):
            if entry:
                self._query(entry)
            return
        name, *rest = entry.rstrip(";").split(maxsplit=1)
        argument = "".join(rest)
        if name not in HELP:
            raise CommandError(f"There is no command {name}; .help lists them.")
        usage = HELP[name][0]
        if bool(usage) != bool(argument) or ("|" in usage and argument not in usage.split("|")):
            raise CommandError(f"Usage: {name} {usage}")
        actions: dict[str, Callable[[], object]] = {
            ".tables": lambda: print(self._db.tables()),
            ".describe": lambda: print(self._db.describe(argument)),
            ".explain": lambda: print(self._db.explain(argument, **self._options)),
            ".plan": lambda: print(self._last_result().stats),
            ".read": lambda: self._query(read_sql(Path(argument).expanduser())),
            ".save": lambda: self._save(Path(argument).expanduser()),
            ".format": lambda: self._set_format(argument),
            ".route": lambda: self._options.update(route=argument),
            ".precision": lambda: self._options.update(precision=argument),
            ".help": lambda: print("\n".join(f"{f'{key} {args}':<36}{text}" for key, (args, text) in HELP.items())),
            ".quit": sys.exit,
        }
        actions[name]()

    def _query(self, sql: str) -> None:
        self._completer.forget_tables()
        start = time.perf_counter()
        self._last = self._db.sql(sql, **self._options)
        elapsed_ms = (time.perf_counter() - start) * 1e3
        self._output.write(self._last)
        devices = [step["device"] for step in self._last.stats["steps"] if step["op"] not in ("load", "view", "emit")]
        print(f"{elapsed_ms:,.1f} ms on {' + '.join(dict.fromkeys(devices)) or 'the server'}\n", file=sys.stderr)

    def _set_format(self, name: str) -> None:
        self._output = dataclasses.replace(self._output, format=name)

    def _save(self, path: Path) -> None:
        suffix = path.suffix.lower().lstrip(".")
        if suffix not in FORMATS:
            raise CommandError("The file's name must end in .csv, .json or .parquet.")
        dataclasses.replace(self._output, format=suffix, path=path).write(self._last_result())

    def _last_result(self) -> einquery.Result:
        if self._last is None:
            raise CommandError("No statement has run yet.")
        return self._last


def is_complete(entry: str) -> bool:
    """Whether Enter should run this: it is blank, a command, or SQL that ends in a semicolon outside quotes."""
    if not entry.strip() or entry.lstrip().startswith("."):
        return True
    starts = [start for start, kind in duckdb.tokenize(entry) if kind != duckdb.token_type.comment]
    return bool(starts) and entry.encode()[starts[-1] :].startswith(b";")


def _history() -> History:
    path = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state", "einquery", "history")
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
        return FileHistory(path)
    return InMemoryHistory()
