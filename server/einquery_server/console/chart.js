// A result as a chart, with the controls that choose its axes and its value.

import { allowsLog, asInRows, axisOf, isUneven, laidOut } from "./axis.js";
import { empty, html, picker, redraw } from "./dom.js";
import { extremeRows } from "./figure.js";
import { cellText, counted, isFloat, isNumeric } from "./format.js";
import { heatMap } from "./heatmap.js";
import { lineChart } from "./line.js";

const ROW_NUMBER = -1; // stands for a column
const MOST_KEYS = 6;
const QUICK_ROWS = 200_000;

const charts = new WeakMap(); // by result, since finding a large one's axes takes a while
let last = null; // the user's latest choice, which also holds for the next result with the same columns

function cached(make) {
  const made = new Map();
  return (key) => made.get(key) ?? made.set(key, make(key)).get(key);
}

/** A result's columns as axes and values, each worked out when it is first needed. */
function columnsOf({ columns, rows }) {
  function axis(c) {
    const cells = rows.map((row, r) => (c === ROW_NUMBER ? r + 1 : row[c]));
    return axisOf(columns[c] ?? { name: "row", type: "BIGINT" }, cells);
  }

  function value(c) {
    const numbers = new Float64Array(rows.length).map((_, r) => (rows[r][c] === null ? NaN : Number(rows[r][c])));
    return { name: columns[c].name, numbers, text: (r) => cellText(columns[c], rows[r][c]) };
  }

  return { axis: cached(axis), value: cached(value) };
}

/** The number of different cells that these rows have on these axes. */
function countCells(axes, rows) {
  if (axes.length === 1 && rows.length === axes[0].index.length) return axes[0].size;
  const cells = new Float64Array(rows.length);
  for (const { size, index } of axes) rows.forEach((row, n) => (cells[n] = cells[n] * size + index[row]));
  return cells.sort().reduce((total, cell, n) => total + (cell !== cells[n - 1]), 0);
}

/** The leading columns that together tell the rows apart, less those that add nothing. Empty if there are none. */
function findKeys({ columns }, { axis }, candidates, rows) {
  let [keys, cells] = [[], 1];
  for (const c of candidates.slice(0, MOST_KEYS)) {
    if (isFloat(columns[c]) && rows.length > 20 && axis(c).size === rows.length) return [c]; // a measurement, on no grid
    const more = countCells([...keys, c].map(axis), rows);
    if (more > cells) [keys, cells] = [[...keys, c], more];
    if (cells === rows.length) return keys;
  }
  return [];
}

/** Whether a heat map to scale would hide cells, as those of the labels 0.0001, 0.001 and 1. */
function needsLog(axes) {
  const uneven = axes.filter(isUneven);
  return uneven.every(allowsLog) && uneven.some(({ places }) => places.length <= 50 && places[1] < places.at(-1) / 50);
}

function prepare(result, numeric) {
  const source = columnsOf(result);
  const everyRow = new Int32Array(result.rows.length).map((_, r) => r);
  const candidates = result.columns.map((_, c) => c).filter((c) => c !== numeric.at(-1));
  const keys = findKeys(result, source, candidates, everyRow);
  const across = keys.at(-1) ?? candidates[0] ?? ROW_NUMBER;
  const later = numeric.filter((c) => c > across);
  const value = later.find((c) => isFloat(result.columns[c])) ?? later[0] ?? numeric.at(-1);
  const signature = JSON.stringify([result.columns, keys]);
  const spacing = keys.length > 1 && needsLog(keys.slice(-2).map(source.axis)) ? "log" : "linear";
  const choice = last?.signature === signature ? last.choice : { across, down: keys.at(-2) ?? null, value, spacing };
  return { source, everyRow, keys, signature, choice, slices: new Map() };
}

const chosenAxes = ({ choice }) => [choice.down, choice.across].filter((c) => c !== null);

/** The keys that are not drawn. The chart shows one label of each. */
function slicedKeys(chart) {
  const drawn = chosenAxes(chart);
  return drawn.every((c) => chart.keys.includes(c)) ? chart.keys.filter((c) => !drawn.includes(c)) : [];
}

function plot(chart, size) {
  const { source, choice, slices } = chart;
  let rows = chart.everyRow;
  for (const c of slicedKeys(chart)) {
    const [{ index }, position] = [source.axis(c), slices.get(c) ?? 0];
    rows = rows.filter((row) => index[row] === position);
  }
  const value = source.value(choice.value);
  const extremes = extremeRows(value.numbers, rows);
  if (!extremes) return [empty(`${value.name} has no finite value${rows === chart.everyRow ? "" : " in this slice"}.`)];
  const axes = chosenAxes(chart).map(source.axis);
  const distinct =
    (chart.keys.length && chosenAxes(chart).every((c) => chart.keys.includes(c))) ||
    countCells(axes, rows) === rows.length;
  const spacing = (axis) => (isUneven(axis) ? choice.spacing : "linear");
  if (axes.length === 1)
    return lineChart({ ...size, across: laidOut(axes[0], spacing(axes[0]), false), value, rows, extremes, distinct });
  if (!distinct)
    return [
      empty(`Several rows have the same ${axes[0].name} and ${axes[1].name}. Choose other axes, or group by these.`),
    ];
  const [down, across] = axes.map((axis) => laidOut(asInRows(axis), spacing(axis), true));
  return heatMap({ ...size, across, down, value, rows, extremes });
}

function slider({ name, size, label }, position, moved) {
  const shown = html("output", {}, label(position));
  const input = ({ target }) => {
    shown.textContent = label(target.valueAsNumber);
    target.setAttribute("aria-valuetext", shown.textContent);
    moved(target.valueAsNumber);
  };
  const attributes = {
    type: "range",
    min: 0,
    max: size - 1,
    value: position,
    "aria-label": name,
    "aria-valuetext": label(position),
    input,
  };
  return html("label", { class: "slider" }, name, html("input", attributes), shown);
}

const afterPaint = (work) => requestAnimationFrame(() => setTimeout(work));

/** Fills `holder`, and sizes the drawing to the room that is left in it. */
export function showChart(holder, result) {
  const numeric = result.columns.map((_, c) => c).filter((c) => isNumeric(result.columns[c]));
  if (!result.rows.length || !numeric.length)
    return redraw(holder, empty("A chart needs at least one row, and a column of numbers."));
  if (!charts.has(result) && result.rows.length > QUICK_ROWS) {
    const waiting = empty(`Drawing ${counted(result.rows.length, "row")}…`);
    redraw(holder, waiting);
    return afterPaint(
      () => waiting.isConnected && charts.set(result, prepare(result, numeric)) && showChart(holder, result),
    );
  }
  if (!charts.has(result)) charts.set(result, prepare(result, numeric));
  const chart = charts.get(result);
  const { source, choice, slices } = chart;
  const drawing = html("div", { class: "drawing" });
  const draw = () => redraw(drawing, plot(chart, size));

  const choose = (part) => (chosen) => {
    const other = { across: "down", down: "across" }[part];
    const swapped =
      other && choice[other] === chosen ? { [other]: choice[part] ?? (chosen === 0 ? ROW_NUMBER : 0) } : {};
    chart.choice = { ...choice, ...swapped, [part]: chosen };
    last = { signature: chart.signature, choice: chart.choice };
    showChart(holder, result);
  };
  const named = result.columns.map((column, c) => [c, column.name]);
  const axes = [...named, [ROW_NUMBER, "(row number)"]];
  const uneven = chosenAxes(chart).map(source.axis).filter(isUneven);
  const spacings = [
    ["linear", "to scale"],
    ...(uneven.some(allowsLog) ? [["log", "logarithmic"]] : []),
    ["even", "even"],
  ];
  const controls = html(
    "div",
    { class: "controls" },
    picker("across", axes, choice.across, choose("across")),
    picker("down", [[null, "(none)"], ...axes], choice.down, choose("down")),
    picker(
      "value",
      numeric.map((c) => named[c]),
      choice.value,
      choose("value"),
    ),
    uneven.length ? picker("spacing", spacings, choice.spacing, choose("spacing")) : null,
    slicedKeys(chart).map((c) =>
      slider(source.axis(c), slices.get(c) ?? 0, (position) => slices.set(c, position) && draw()),
    ),
  );
  redraw(holder, html("div", { class: "chart" }, controls, drawing));
  const size = {
    width: drawing.clientWidth,
    height: Math.max(240, drawing.clientHeight - (drawing.clientWidth < 560 ? 40 : 24)),
  };
  draw();
}
