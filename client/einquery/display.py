"""Results, plans and descriptions as text for a terminal and as HTML for a notebook. Data is never markup."""

from __future__ import annotations

import html
import json
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa

from einquery import text

MAX_ROWS = 20
MAX_WIDTH = 48


@dataclass(frozen=True)
class Sheet:
    """A table of text, with lines above and below it."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    right: Sequence[bool] = ()  # which columns are aligned right
    above: list[str] = field(default_factory=list)
    below: list[str] = field(default_factory=list)

    def as_text(self) -> str:
        lines = [_printable(line) for line in self.above]
        if self.header:
            cells = [[_printable(cell) for cell in row] for row in (self.header, *self.rows)]
            widths = [max(map(_width, column)) for column in zip(*cells, strict=True)]
            cells.insert(1, ["-" * width for width in widths])
            for row in cells:
                padded = (_pad(cell, widths[at], self._is_right(at)) for at, cell in enumerate(row))
                lines.append("  ".join(padded).rstrip())
        return "\n".join(lines + [_printable(line) for line in self.below])

    def as_html(self) -> str:
        def row(cells: Sequence[str], tag: str) -> str:
            sides = ("right" if self._is_right(at) else "left" for at in range(len(cells)))
            parts = (
                f'<{tag} style="text-align:{side}">{html.escape(cell)}</{tag}>'
                for side, cell in zip(sides, cells, strict=True)
            )
            return f"<tr>{''.join(parts)}</tr>"

        def lines(items: list[str]) -> str:
            return "".join(f"<div>{html.escape(item)}</div>" for item in items)

        body = "".join(row(cells, "td") for cells in self.rows)
        table = f"<table><thead>{row(self.header, 'th')}</thead><tbody>{body}</tbody></table>" if self.header else ""
        return f'<div class="tex2jax_ignore mathjax_ignore">{lines(self.above)}{table}{lines(self.below)}</div>'

    def _is_right(self, column: int) -> bool:
        return column < len(self.right) and self.right[column]


class _Shown:
    def _sheet(self) -> Sheet:
        raise NotImplementedError

    def __repr__(self) -> str:
        return self._sheet().as_text()

    def _repr_html_(self) -> str:
        return self._sheet().as_html()

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(repr(self))


class Plan(_Shown, dict[str, Any]):
    """A request's stats: `elapsed_ms`, `steps` and `declined`."""

    def _sheet(self) -> Sheet:
        rows = []
        for step in self.get("steps", []):
            details = {k: v for k, v in step.items() if k not in ("op", "device", "elapsed_ms") and v is not None}
            took = f"{step['elapsed_ms']:.2f}" if step.get("elapsed_ms") is not None else ""
            rows.append([step["op"], step["device"], took, _pairs(details, 2 * MAX_WIDTH)])
        below = [f"declined: {reason}" for reason in self.get("declined", [])]
        if "columns" in self:
            below.append("columns: " + ", ".join(f"{c['name']} {c['type']}" for c in self["columns"]))
        else:
            below.append(f"total: {self.get('elapsed_ms', 0):.2f} ms")
        return Sheet(["step", "device", "ms", "details"], rows, [False, False, True], below=below)


class Description(_Shown, dict[str, Any]):
    """What the server knows of a table."""

    def _sheet(self) -> Sheet:
        axes = _axes(self)
        rows = [[c["name"], c["type"], axes.get(c["name"], "")] for c in self.get("columns", [])]
        rest = {k: v for k, v in self.items() if k in ("layout", "density", "resident") and v not in (None, [], {})}
        below = [f"{name}: {_short(value, 4 * MAX_WIDTH)}" for name, value in rest.items()]
        title = self["name"] if self.get("rows") is None else f"{self['name']}: {_count(self['rows'])}"
        return Sheet(["column", "type", "axis"], rows, above=[title], below=below)


class Listing(_Shown, list[Description]):
    """The server's tables."""

    def _sheet(self) -> Sheet:
        rows = [
            [
                table["name"],
                "" if table.get("rows") is None else f"{table['rows']:,}",
                _short(", ".join(column["name"] for column in table.get("columns", [])), MAX_WIDTH),
                _short(table.get("resident") or "", MAX_WIDTH),
            ]
            for table in self
        ]
        return Sheet(["table", "rows", "columns", "resident"], rows, [False, True])


def rows_as_text(head: pa.Table, count: int, stats: Plan) -> str:
    return _rows(head, count, stats).as_text()


def rows_as_html(head: pa.Table, count: int, stats: Plan) -> str:
    return _rows(head, count, stats).as_html()


def _rows(head: pa.Table, count: int, stats: Plan) -> Sheet:
    columns = [
        ["NULL" if cell is None else _short(cell, MAX_WIDTH) for cell in text.as_text(c.combine_chunks()).to_pylist()]
        for c in head.columns
    ]
    devices = dict.fromkeys(step["device"] for step in stats["steps"] if step["op"] not in ("load", "view", "emit"))
    size = _count(count) + (f", the first {head.num_rows} shown" if head.num_rows < count else "")
    summary = f"{size if columns else 'done'} ({stats['elapsed_ms']:.1f} ms on {' + '.join(devices) or 'the server'})"
    right = [text.is_numeric(kind) for kind in head.schema.types]
    return Sheet(head.schema.names, list(zip(*columns, strict=True)), right, below=[summary])


def _axes(table: dict[str, Any]) -> dict[str, str]:
    axes = dict.fromkeys(table.get("dims") or (), "key")
    for axis in table.get("axes") or ():
        axes[axis["name"]] = _pairs({k: v for k, v in axis.items() if k not in ("name", "type")}, MAX_WIDTH)
    return axes


def _count(rows: int) -> str:
    return f"{rows:,} row{'s' * (rows != 1)}"


def _pairs(details: dict[str, Any], limit: int) -> str:
    return "  ".join(k if v is True else f"{k}={_short(v, limit)}" for k, v in details.items() if v is not False)


def _short(value: Any, limit: int) -> str:
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = ", ".join(value)
    shown = value if isinstance(value, str) else f"{value:.4g}" if isinstance(value, float) else json.dumps(value)
    return shown if len(shown) <= limit else shown[: limit - 1] + "…"


def _printable(cell: str) -> str:
    """Control characters as escapes, so that data cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in cell)


def _width(cell: str) -> int:
    return sum(0 if unicodedata.combining(c) else 2 if unicodedata.east_asian_width(c) in "WF" else 1 for c in cell)


def _pad(cell: str, width: int, right: bool) -> str:
    gap = " " * (width - _width(cell))
    return gap + cell if right else cell + gap
