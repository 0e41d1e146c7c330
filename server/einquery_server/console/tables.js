// The list of tables, and one table's first rows, axes and layout.

import { request, tablePath } from "./api.js";
import { chip, empty, html, note, onPress } from "./dom.js";
import { count, counted } from "./format.js";
import { rowsTable } from "./grid.js";
import { showLayout } from "./layout.js";

const FIRST_ROWS = 8;
const UNNAMED = "#"; // the server's name for an axis that is no column

export function tableList(tables, current, open) {
  if (!tables.length) return [empty("No tables yet. Upload a file, or run CREATE TABLE.")];
  return tables.map((entry) =>
    html(
      "button",
      {
        class: "entry",
        "data-key": entry.name,
        "aria-current": String(entry.name === current),
        click: () => open(entry.name),
      },
      html("b", {}, entry.name),
      html("span", {}, outline(entry)),
      html("span", {}, typeof entry.rows === "number" ? counted(entry.rows, "row") : entry.kind),
    ),
  );
}

/** The axes if the server knows them all without a scan. A query that read only some keys leaves the others unnamed. */
function outline({ axes, dims, columns }) {
  if (axes?.length && axes.every((axis) => axis.name !== UNNAMED))
    return axes.map((axis) => `${axis.name} ${count(axis.extent)}`).join(" × ");
  return dims?.length ? dims.join(" × ") : columns.map((column) => column.name).join(", ");
}

/** A table's description, with its first rows as `head`. */
export async function readTable(name, signal) {
  const described = await request("GET", tablePath(name), { signal });
  const body = { request: { sql: `FROM ${described.sql} LIMIT ${FIRST_ROWS}`, options: { route: "never" } } };
  return { ...described, head: await request("POST", "console/run", { body, signal }) };
}

function layoutSection({ layout, axes }) {
  if (!layout) return note("It has no memory layout: it is a view, it is empty, or its rows form no grid.");
  const holder = html("div", { class: "layout" });
  const names = axes.map((axis) => (axis.name === UNNAMED ? "(repeats)" : axis.name));
  const summary = html("summary", { "data-key": "layout" }, "Memory layout ", html("code", {}, layout));
  function toggle({ target }) {
    if (!target.open) return;
    showLayout(holder, layout, names);
    target.scrollIntoView({ block: "nearest" });
  }
  return html("details", { toggle }, summary, holder);
}

/** `showRows` is given the SQL that reads the whole table. */
export function tableView(table, showRows) {
  const { name, rows, density, head } = table;
  const facts = [
    counted(rows, "row"),
    typeof density === "number" && `${+(100 * density).toPrecision(3)}% of its grid`,
  ];
  const remark = (column) => {
    const axis = table.axes?.find((candidate) => candidate.name === column.name);
    return axis ? `${column.type}\naxis of ${count(axis.extent)}` : column.type;
  };
  const heading = html(
    "div",
    { class: "controls" },
    html("h3", {}, name),
    html("span", { class: "muted" }, facts.filter(Boolean).join(" · ")),
    (table.resident ?? []).map((device) => chip(device, `resident on ${device}`)),
    onPress(html("button", { "data-key": "rows" }, "Show rows"), () => showRows(`FROM ${table.sql}`)),
  );
  const firstRows = html("div", { class: "head" }, rowsTable(head.columns, head.rows, remark));
  const rest = rows > head.rows.length ? note(`and ${counted(rows - head.rows.length, "more row")}`) : null;
  return [html("div", { class: "stack" }, heading, firstRows, rest, layoutSection(table))];
}
