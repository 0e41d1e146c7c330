// Values along one axis: a line over numbers and times, bars over words, and dots where labels repeat.

import { svg } from "./dom.js";
import { clamp, frame, plotHeight, labelTicks, readout, roundNumbers, shareOf, tickWidth, widest } from "./figure.js";

const MOST_DOTS = 80;
const FEW_LABELS = 12; // up to here, ticks stand at the labels themselves

function acrossTicks(across, length) {
  const { places, size, shareOf, centres, tick } = across;
  const between = (most) => roundNumbers([places[0], places.at(-1)], most);
  const most = shareOf && size > FEW_LABELS ? Math.floor(length / (widest(between(10).map(String)) + 24)) : 0;
  const round = most ? between(Math.min(most, 12)) : [];
  if (round.length < 2) return labelTicks(across, length, tickWidth(across));
  const unplaced = Array.from({ length: size - places.length }, (_, n) => places.length + n);
  return [
    ...round.map((number) => ({ share: shareOf(number), text: String(number) })),
    ...unplaced.map((n) => ({ share: centres[n], text: tick(n) })),
  ];
}

/** Points that share a pixel become one stroke from their least to their greatest, so that no spike is lost. */
function linePath(rows, x, y, standsAlone) {
  let [path, joined] = ["", false];
  for (let n = 0; n < rows.length;) {
    const [first, at] = [rows[n], x(rows[n])];
    let [start, low, high, end] = [NaN, Infinity, -Infinity, NaN];
    for (; n < rows.length && x(rows[n]) - at < 1; n++) {
      end = y(rows[n]);
      if (Number.isNaN(end)) continue;
      if (Number.isNaN(start)) start = end;
      [low, high] = [Math.min(low, end), Math.max(high, end)];
    }
    if (!Number.isNaN(start)) path += joined && !standsAlone(first) ? `L${at},${start}` : `M${at},${start}h0`;
    if (low < high) path += `V${low}V${high}V${Number.isNaN(end) ? high : end}`;
    joined = !Number.isNaN(end);
  }
  return path;
}

/** A path through the distinct pieces that `piece` gives for the rows, told apart by their rounded places. */
function distinctPath(rows, x, y, piece) {
  const pieces = new Map();
  for (const row of rows) {
    const place = Math.round(x(row) / 2) * 10_000 + Math.round(y(row) / 2);
    if (!Number.isNaN(place) && !pieces.has(place)) pieces.set(place, piece(row));
  }
  return [...pieces.values()].join("");
}

/**
 * Draws `rows` over the laid-out axis `across`. They are `distinct` if no two share a label.
 * `value` is {name, numbers, text(row)}, and `extremes` are the rows with its least and greatest number.
 */
export function lineChart({ width, height, across, value, rows, extremes, distinct }) {
  const bars = distinct && !across.places.length;
  const [least, greatest] = extremes.map((row) => value.numbers[row]);
  const bounds = bars ? [Math.min(least, 0), Math.max(greatest, 0)] : [least, greatest];
  const depth = (number) => (Number.isFinite(number) ? 0.98 - 0.96 * shareOf(number, bounds) : NaN);
  const round = roundNumbers(bounds, Math.floor(plotHeight(height) / 36)).map((number) => ({
    share: depth(number),
    text: String(number),
  }));
  const ends = [...new Set(extremes)].map((row) => ({ share: depth(value.numbers[row]), text: value.text(row) }));
  const { figure, area } = frame({
    width,
    height,
    title: `${value.name} by ${across.name}`,
    x: { name: across.title, ticks: (length) => acrossTicks(across, length) },
    y: { name: value.name, ruled: true, ticks: round.length > 1 ? round : ends },
  });

  const share = (row) => across.centres[across.index[row]];
  const x = (row) => area.x + share(row) * area.width;
  const y = (row) => area.y + depth(value.numbers[row]) * area.height;
  const ordered = distinct ? inLabelOrder(across, rows) : rows;
  if (bars) {
    const thickness = Math.min(Math.max((0.7 * area.width) / across.size, 1), 60);
    const d = distinctPath(rows, x, y, (row) => `M${x(row)},${area.y + depth(0) * area.height}V${y(row)}`);
    figure.append(svg("path", { class: "bars", "stroke-width": thickness, d }));
  } else if (distinct) {
    figure.append(
      svg("path", { class: "series", d: linePath(ordered, x, y, (row) => across.index[row] >= across.places.length) }),
    );
    const dots = ordered.length <= MOST_DOTS ? Array.from(ordered).filter((row) => !Number.isNaN(y(row))) : [];
    figure.append(...dots.map((row) => svg("circle", { class: "dot", cx: x(row), cy: y(row), r: 3 })));
  } else {
    figure.append(
      svg("path", {
        class: "scatter",
        d: distinctPath(rows, x, y, (row) => `M${x(row).toFixed(1)},${y(row).toFixed(1)}h0`),
      }),
    );
  }

  function nearest(right, lower) {
    const [wantedX, wantedY] = [area.x + right * area.width, area.y + lower * area.height];
    // Along a line only the label counts, until labels crowd into one pixel.
    const weight = !distinct ? 1 : ordered.length > area.width ? 0.02 : 0;
    const distance = (row) => (x(row) - wantedX) ** 2 + (weight && (weight * (y(row) - wantedY)) ** 2);
    let [best, shortest] = [0, Infinity];
    ordered.forEach((row, n) => distance(row) < shortest && ([best, shortest] = [n, distance(row)]));
    return best;
  }

  const line = readout(figure, area, {
    start: 0,
    at: nearest,
    step: (n, right, lower) => clamp(n + right + lower, ordered.length),
    read(n) {
      const row = ordered[n];
      const text = `${across.name} = ${across.label(across.index[row])}: ${value.name} = ${value.text(row)}`;
      return { text, across: share(row), down: depth(value.numbers[row]) };
    },
  });
  return [figure, line];
}

function inLabelOrder({ size, index }, rows) {
  const ordered = new Int32Array(size).fill(-1);
  for (const row of rows) ordered[index[row]] = row;
  return ordered.filter((row) => row >= 0);
}
