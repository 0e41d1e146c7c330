// The list of tables, and one table's columns, axes and layout.

import { chip, count, counted, empty, html, table } from "./dom.js";
import { layoutDrawing } from "./layout.js";

export function tableList(tables, current, open) {
  if (!tables.length) return [empty("No tables yet. Make one with CREATE TABLE, einquery load, or the Python client.")];
  return tables.map((entry) =>
    html(
      "button",
      { class: "entry", "aria-current": String(entry.name === current), click: () => open(entry.name) },
      html("b", {}, entry.name),
      html("span", {}, outline(entry)),
      typeof entry.rows === "number" ? html("span", {}, counted(entry.rows, "row")) : null,
    ),
  );
}

/** The axes where the server knows them without a scan, else the columns. */
function outline({ axes, dims, columns }) {
  if (axes?.length) return axes.map((axis) => `${axis.name} ${count(axis.extent)}`).join(" × ");
  return dims?.length ? dims.join(" × ") : columns.map((column) => column.name).join(", ");
}

export function tableView(described, query) {
  const { name, columns, rows, layout, density } = described;
  const axes = described.axes ?? [];
  const facts = [typeof rows === "number" && counted(rows, "row"), typeof density === "number" && `${+(100 * density).toPrecision(3)}% dense`];
  const listed = columns.map((column) => {
    const axis = axes.find((candidate) => candidate.name === column.name);
    const cells = [html("code", {}, column.name), column.type, axis ? `axis of ${count(axis.extent)}` : axes.length ? "value" : ""];
    return html("tr", {}, cells.map((cell) => html("td", {}, cell)));
  });
  const drawing = layout && layoutDrawing(layout, axes.map((axis) => axis.name));
  return [
    html(
      "div",
      { class: "stack" },
      html(
        "div",
        { class: "controls" },
        html("h3", {}, name),
        layout ? html("code", {}, layout) : null,
        html("span", { class: "muted" }, facts.filter(Boolean).join(" · ")),
        (described.resident ?? []).map((device) => chip(device, `resident on ${device}`)),
        html("button", { click: query }, "Show rows"),
      ),
      html(
        "div",
        { class: "split" },
        drawing || empty("There is no layout to draw: the table is empty, or its rows form no grid."),
        table("columns", ["Column", "Type", "Role"].map((text) => html("th", {}, text)), listed),
      ),
    ),
  ];
}
