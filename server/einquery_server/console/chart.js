// A result with one axis as a line, and with two as a heat map.

import { asText, empty, html, picker, svg } from "./dom.js";
import { cellMap, extent, frame, readout, roundTicks, shareOf } from "./figure.js";
import { isNumeric } from "./grid.js";

const NO_AXES =
  "A chart needs one or two leading columns that tell the rows apart, and a numeric column after them. " +
  "Filter or group the result down to two axes.";

export function chartView(result, size) {
  if (result.rows.length < 2) return [empty("A chart needs at least two rows.")];
  const axes = findAxes(result);
  const values = result.columns.map((_, c) => c).filter((c) => axes && c > axes.at(-1).column && isNumeric(result.columns[c]));
  if (!values.length) return [empty(NO_AXES)];

  const holder = html("div");
  const draw = (choice) => {
    const numbers = result.rows.map((row) => (row[values[choice]] === null ? null : Number(row[values[choice]])));
    const bounds = extent(numbers);
    const plot = axes.length === 1 ? line : heatMap;
    const name = result.columns[values[choice]].name;
    holder.replaceChildren(bounds[0] <= bounds[1] ? plot(axes, name, numbers, bounds, size) : empty("The column has no finite value."));
  };
  draw(0);
  const names = values.map((c) => result.columns[c].name);
  return [html("div", { class: "stack" }, picker("value", names, 0, draw), holder)];
}

/** The first one or two columns that vary, if together they identify each row. */
function findAxes({ columns, rows }) {
  const axes = [];
  for (let column = 0; column < columns.length && axes.length < 2; column++) {
    const axis = axisOf(columns[column], column, rows);
    if (axis.size === 1) continue;
    axes.push(axis);
    if (new Set(rows.map((_, r) => cellOf(axes, r))).size === rows.length) return axes;
  }
  return null;
}

const cellOf = (axes, row) => axes.reduce((cell, axis) => cell * axis.size + axis.positions[row], 0);

/** Numbers and times ascend, unless the rows already descend. Other labels keep the order of the rows. */
function axisOf(description, column, rows) {
  const texts = rows.map((row) => asText(row[column]));
  let labels = [...new Set(texts)];
  const isTime = /^(DATE|TIMESTAMP)/.test(description.type);
  const measure = isTime ? instant : isNumeric(description) ? Number : () => NaN;
  const measured = labels.every((label) => Number.isFinite(measure(label)));
  if (measured && !labels.every((label, n) => n === 0 || measure(label) < measure(labels[n - 1]))) {
    labels = labels.map((label) => [measure(label), label]).sort((a, b) => a[0] - b[0]).map((pair) => pair[1]);
  }
  const position = new Map(labels.map((label, n) => [label, n]));
  const atMidnight = isTime && labels.every((label) => /[T ]00:00:00$/.test(label));
  const step = Math.abs(labels.at(-1) - labels[0]) / labels.length;
  const decimals = Math.min(Math.max(Math.ceil(-Math.log10(step)) + 1, 0), 100); // enough to tell neighbours apart
  const shorten = (label) => {
    if (isTime) return atMidnight ? label.slice(0, -9) : label.replace("T", " ").replace(/(:\d\d):00$/, "$1");
    return measured && /FLOAT|DOUBLE/.test(description.type) ? String(Number(Number(label).toFixed(decimals))) : label;
  };
  return {
    column,
    name: description.name,
    size: labels.length,
    positions: texts.map((text) => position.get(text)),
    label: (n) => shorten(labels[n]),
    places: labels.map((label, n) => (measured ? measure(label) : n)),
    continuous: measured && !isTime && labels.length > 12,
  };
}

// A time with no zone is read as UTC, so that the browser's daylight saving does not bend the axis.
const instant = (text) => Date.parse(/[T ][\d:.]+$/.test(text) ? `${text.replace(" ", "T")}Z` : text);

function heatMap(axes, name, numbers, bounds, size) {
  const cells = new Map(numbers.map((number, r) => [cellOf(axes, r), number]));
  const [rows, columns] = axes;
  return cellMap({ ...size, name, rows, columns, bounds, value: (row, column) => cells.get(row * columns.size + column) });
}

function line([axis], name, numbers, bounds, size) {
  const span = extent(axis.places);
  const points = numbers
    .map((number, r) => ({ number, position: axis.positions[r], share: shareOf(axis.places[axis.positions[r]], span) }))
    .sort((a, b) => a.share - b.share);
  const nearest = (share) => points.reduce((best, p) => (Math.abs(p.share - share) < Math.abs(best.share - share) ? p : best));
  const marked = points.length <= 12 ? points : [...new Set([0, 0.2, 0.4, 0.6, 0.8, 1].map(nearest))];
  const ticks = axis.continuous ? roundTicks(span, 10) : marked.map((p) => ({ share: p.share, text: axis.label(p.position) }));
  const { figure, area } = frame({
    ...size,
    title: `${name} by ${axis.name}`,
    x: { name: axis.name, ticks },
    y: { name, ruled: true, ticks: roundTicks(bounds, 7).map((tick) => ({ ...tick, share: 1 - tick.share })) },
  });

  const place = (p) => [area.x + p.share * area.width, area.y + (1 - shareOf(p.number, bounds)) * area.height];
  const drawn = (p) => Number.isFinite(p?.number);
  // A missing value breaks the line; "h0" shows a point that stands alone.
  const path = points.map((p, n) => (!drawn(p) ? "" : drawn(points[n - 1]) ? `L${place(p)}` : `M${place(p)}h0`));
  const dots = points.length <= 60 ? points.filter(drawn).map(place) : [];
  figure.append(svg("path", { class: "series", d: path.join("") }), ...dots.map(([cx, cy]) => svg("circle", { class: "dot", cx, cy, r: 3 })));
  const describe = (p) => `${axis.name} = ${axis.label(p.position)}: ${name} = ${asText(p.number)}`;
  return html("div", {}, figure, readout(figure, area, (share) => describe(nearest(share))));
}
