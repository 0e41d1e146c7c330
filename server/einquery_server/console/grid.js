// A result as rows, a page at a time.

import { empty, enable, html, isEnabled } from "./dom.js";
import { cellText, count, isNumeric } from "./format.js";

const PAGE_ROWS = 200;
const PAGE_CELLS = 6000; // a wide result has shorter pages, so that the browser lays one out quickly
const LONGEST_CELL = 2000;

function cell(column, value) {
  const text = cellText(column, value);
  const shown =
    text.length > LONGEST_CELL ? `${text.slice(0, LONGEST_CELL)}… (${count(text.length)} characters)` : text;
  return html("td", { class: `${isNumeric(column) ? "number" : ""} ${value === null ? "null" : ""}` }, shown);
}

/** `remark` gives the small text under a column's name. */
export function rowsTable(columns, rows, remark = (column) => column.type) {
  const heading = (column) =>
    html("th", { class: isNumeric(column) && "number" }, column.name, html("small", {}, remark(column)));
  const line = (row) =>
    html(
      "tr",
      {},
      row.map((value, c) => cell(columns[c], value)),
    );
  return html(
    "table",
    { class: "grid" },
    html("thead", {}, html("tr", {}, columns.map(heading))),
    html("tbody", {}, rows.map(line)),
  );
}

export function gridView({ columns, rows, complete }) {
  if (!columns.length) return [empty("Done. The statement has no result.")];
  const size = Math.min(PAGE_ROWS, Math.ceil(PAGE_CELLS / columns.length));
  const page = html("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": "Rows" });
  const place = html("span", { class: "muted" });
  let start = 0;
  const turner = (text, step) =>
    html("button", { click: (event) => isEnabled(event.target) && show(start + step) }, text);
  const [previous, next] = [turner("Previous", -size), turner("Next", size)];

  function show(first) {
    start = first;
    const end = Math.min(start + size, rows.length);
    page.replaceChildren(rowsTable(columns, rows.slice(start, end)), !rows.length && complete ? empty("No rows.") : "");
    page.scrollTop = 0;
    enable(previous, start > 0);
    enable(next, end < rows.length);
    place.textContent = `${count(start + 1)} to ${count(end)} of ${count(rows.length)}`;
  }

  show(0);
  return [page, html("div", { class: "bar actions", hidden: rows.length <= size }, previous, next, place)];
}
