// A column as a chart's axis: its distinct labels in order, and where each one lies.

import { briefNumber, cellText, isNumeric } from "./format.js";

const DAY_MS = 86_400_000;

const isInstant = ({ type }) => /^(DATE|TIMESTAMP(_\w+| WITH TIME ZONE)?)$/.test(type);

/** Milliseconds from `origin` to a date or timestamp, with their fraction. With no zone it is read as UTC. */
function since(origin, text) {
  const parts = /^(\d{4}-\d\d-\d\d)(?: (\d\d):(\d\d):([\d.]+)(?:([+-])(\d\d)(?::(\d\d))?)?)?$/.exec(text);
  if (!parts) return NaN;
  const zone = parts[5] ? (parts[5] === "-" ? -1 : 1) * (60 * parts[6] + Number(parts[7] ?? 0)) : 0;
  const minutes = parts[2] ? 60 * parts[2] + Number(parts[3]) - zone : 0;
  return Date.parse(parts[1]) - origin + 60_000 * minutes + 1000 * (parts[4] ?? 0);
}

/** Milliseconds in a time of day, or in an interval such as "1 year 2 days 03:00:00". A month has 30 days, as in DuckDB. */
function span(text) {
  const amount = (unit) => Number(new RegExp(`(-?\\d+) ${unit}`).exec(text)?.[1] ?? 0);
  const [, sign, hours, minutes, seconds] = /(-?)(\d+):(\d\d):([\d.]+)/.exec(text) ?? [0, "", 0, 0, 0];
  const days = 360 * amount("year") + 30 * amount("month") + amount("day");
  return days * DAY_MS + (sign ? -1000 : 1000) * (3600 * hours + 60 * minutes + Number(seconds));
}

/**
 * Gives each label a place on a line: NaN for one that has none, such as text or NULL. Where a double could not tell
 * neighbours apart, places count from the first label, and are not `absolute`.
 */
function measure(column, labels) {
  function each(place, absolute = false) {
    const places = new Float64Array(labels.length);
    for (let n = 0; n < labels.length; n++) places[n] = labels[n] === null ? NaN : place(labels[n]);
    return { absolute, places };
  }

  if (isNumeric(column)) {
    const origin = /INT$/.test(column.type) && labels.find((label) => typeof label === "string");
    return origin ? each((label) => Number(BigInt(label) - BigInt(origin))) : each(Number, true);
  }
  if (isInstant(column)) {
    const origin = Math.floor(
      since(
        0,
        labels.find((label) => !Number.isNaN(since(0, label))),
      ),
    );
    return each((label) => since(origin, label));
  }
  return each(/^(TIME|INTERVAL$)/.test(column.type) && !column.type.endsWith("]") ? span : () => NaN);
}

/** Drops the part of a timestamp that is zero in all of them. */
function timeShortener(labels) {
  const zeros = [/ 00:00:00(\+00)?$/, /(?<=\d\d:\d\d):00(?=(\+00)?$)/].find((end) =>
    labels.every((label) => end.test(label)),
  );
  return (text) => (zeros ? text.replace(zeros, "") : text);
}

/** The different cells in the order that they come, and each row's position among them. */
function distinctCells(cells) {
  const index = new Int32Array(cells.length);
  const rises = (cell, row) =>
    cell !== null && typeof cell !== "object" && (!row || (typeof cell === typeof cells[0] && cell > cells[row - 1]));
  if (cells.every(rises)) return { found: cells, index: index.map((_, row) => row) }; // spares a long series the Map
  const [seen, found] = [new Map(), []];
  cells.forEach((cell, row) => {
    const key = cell !== null && typeof cell === "object" ? JSON.stringify(cell) : cell;
    let position = seen.get(key);
    if (position === undefined) seen.set(key, (position = found.push(cell) - 1));
    index[row] = position;
  });
  return { found, index };
}

/**
 * `index` gives each row's position among the `size` labels. The first `places.length` of those are numbers or times,
 * which ascend. The others follow in the order of the rows. `label(n)` is exact, and `tick(n)` is short.
 */
export function axisOf(column, cells) {
  const { found, index } = distinctCells(cells);
  const { places, absolute } = measure(column, found);
  const [measured, others] = [[], []];
  places.forEach((place, n) => (Number.isFinite(place) ? measured : others).push(n));
  const descends = measured.length > 1 && measured.every((n, at) => at === 0 || places[n] < places[measured[at - 1]]);
  measured.sort((a, b) => places[a] - places[b]);
  const shorten = isInstant(column) ? timeShortener(measured.map((n) => found[n])) : (text) => text;
  const text = (n) => (found[n] === "NULL" ? "'NULL'" : cellText(column, found[n]));
  const unsorted = {
    name: column.name,
    numeric: isNumeric(column),
    absolute,
    descends,
    index,
    places,
    label: text,
    shorten,
  };
  return reordered(unsorted, measured.concat(others), measured.length);
}

/** The axis with its labels in another order, of which the first `measured` have places. */
function reordered(axis, order, measured) {
  const moved = new Int32Array(order.length);
  order.forEach((old, n) => (moved[old] = n));
  const label = (n) => axis.label(order[n]);
  const neighbours = (n) => [n - 1, n + 1].filter((other) => other >= 0 && other < measured).map(label);
  return {
    ...axis,
    size: order.length,
    index: axis.index.map((old) => moved[old]),
    places: new Float64Array(measured).map((_, n) => axis.places[order[n]]),
    label,
    tick: (n) => (axis.numeric ? briefNumber(label(n), neighbours(n)) : axis.shorten(label(n))),
  };
}

/** The axis descending, if its rows do. */
export function asInRows(axis) {
  if (!axis.descends) return axis;
  const measured = axis.places.length;
  return reordered(
    axis,
    Array.from({ length: axis.size }, (_, n) => (n < measured ? measured - 1 - n : n)),
    measured,
  );
}

export function isUneven({ places }) {
  const step = places[1] - places[0];
  return places.some((place, n) => n > 1 && Math.abs(place - places[n - 1] - step) > 1e-3 * Math.abs(step));
}

export const allowsLog = ({ places, absolute }) => absolute && places.length > 1 && places[0] > 0 && places.at(-1) > 0;

/**
 * The axis laid along a line from 0 to 1, with `spacing` "linear", "log" or "even". Label n lies at `centres[n]`, in a
 * band from `edges[n]` to `edges[n + 1]`. Labels with no place get equal bands at the end. With `bands`, the first
 * and last labels have as much room outside as inside; without, they lie near the ends.
 */
export function laidOut(axis, spacing, bands) {
  const measured = axis.places.length;
  const [centres, edges] = [new Float64Array(axis.size), new Float64Array(axis.size + 1)];
  const log = spacing === "log" && allowsLog(axis);
  const raw = spacing === "even" ? axis.places.map((_, n) => n) : log ? axis.places.map(Math.log) : axis.places;
  const along = (place) => (place / 2 - raw[0] / 2) / (raw.at(-1) / 2 - raw[0] / 2); // halves cannot overflow
  const spread = measured > 1 && raw[0] !== raw.at(-1);
  const shares = raw.map((place, n) => (spread ? along(place) : (n + 0.5) / measured));
  const [before, after] = !spread ? [0, 0] : bands ? [shares[1] / 2, (1 - shares.at(-2)) / 2] : [0.015, 0.015];
  const rest = axis.size - measured;
  const restWidth = measured ? Math.min(Math.max(rest / axis.size, 0.08 * rest), 0.75) : 1;
  const squeezed = (share) => ((share + before) / (before + 1 + after)) * (1 - restWidth);
  for (let n = 0; n < axis.size; n++) {
    centres[n] = n < measured ? squeezed(shares[n]) : 1 - restWidth + ((n - measured + 0.5) / rest) * restWidth;
    if (n) edges[n] = n === measured ? 1 - restWidth : (centres[n - 1] + centres[n]) / 2;
  }
  edges[axis.size] = 1;
  const linear = spread && axis.absolute && spacing !== "even" && !log;
  const title = log ? `${axis.name} (log scale)` : axis.name;
  return { ...axis, title, centres, edges, shareOf: linear ? (value) => squeezed(along(value)) : null };
}

/** The label whose band holds this share of a laid-out axis. */
export function labelAt({ edges, size }, share) {
  let [low, high] = [0, size - 1];
  while (low < high) {
    const middle = (low + high + 1) >> 1;
    if (edges[middle] <= share) low = middle;
    else high = middle - 1;
  }
  return low;
}
