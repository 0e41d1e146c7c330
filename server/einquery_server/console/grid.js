// A result as rows, a page at a time.

import { asText, count, empty, html, table } from "./dom.js";

const PAGE = 200;
const LONGEST_CELL = 2000;

export const isNumeric = (column) => /^(U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|FLOAT|DOUBLE|DECIMAL\(.*\))$/.test(column.type);

/** A FLOAT arrives widened to a double. This is the shortest number that reads back as the same FLOAT. */
function shortestFloat(value) {
  for (let digits = 1; digits <= 9; digits++) {
    const short = Number(value.toPrecision(digits));
    if (Math.fround(short) === value) return short;
  }
  return value;
}

export function gridView({ columns, rows }) {
  if (!columns.length) return [empty("Done. The statement has no result.")];
  const classes = columns.map((column) => (isNumeric(column) ? "number" : ""));
  const headings = columns.map((column, c) => html("th", { class: classes[c] }, column.name, html("small", {}, column.type)));
  const page = html("div", { class: "scroll" });
  const pager = html("div", { class: "bar actions", hidden: rows.length <= PAGE });

  function cell(value, c) {
    const text = asText(columns[c].type === "FLOAT" && typeof value === "number" ? shortestFloat(value) : value);
    const shown = text.length > LONGEST_CELL ? `${text.slice(0, LONGEST_CELL)}… (${count(text.length)} characters)` : text;
    return html("td", { class: value === null ? `${classes[c]} null` : classes[c] }, shown);
  }

  function show(start) {
    const end = Math.min(start + PAGE, rows.length);
    page.replaceChildren(table("grid", headings, rows.slice(start, end).map((row) => html("tr", {}, row.map(cell)))));
    if (!rows.length) page.append(empty("No rows."));
    page.scrollTop = 0;
    pager.replaceChildren(
      html("button", { disabled: start === 0, click: () => show(start - PAGE) }, "Previous"),
      html("button", { disabled: end === rows.length, click: () => show(end) }, "Next"),
      html("span", { class: "muted" }, `${count(start + 1)} to ${count(end)} of ${count(rows.length)}`),
    );
  }

  show(0);
  return [page, pager];
}
