// What the charts and the layout drawing share: a frame, axes, and a map of coloured cells.

import { html, svg } from "./dom.js";

// Even steps in lightness, from dark violet to yellow, so that order survives colour blindness and print.
const RAMP = [[68, 1, 84], [59, 82, 139], [33, 145, 140], [94, 201, 98], [253, 231, 37]];
const MOST_PIXELS = 2048;
const CHARACTER_WIDTH = 6.8;

function colour(share) {
  const place = share * (RAMP.length - 1);
  const low = Math.min(Math.floor(place), RAMP.length - 2);
  return RAMP[low].map((channel, c) => channel + (RAMP[low + 1][c] - channel) * (place - low));
}

const brief = (number) => String(Number.isInteger(number) && Math.abs(number) < 1e10 ? number : Number(number.toPrecision(5)));

const clip = (text) => (text.length > 20 ? `${text.slice(0, 19)}…` : text);

const widest = (texts) => CHARACTER_WIDTH * Math.max(1, ...texts.map((text) => clip(text).length));

/** The least and the greatest finite value. */
export function extent(values) {
  let [low, high] = [Infinity, -Infinity];
  for (const value of values) {
    if (!Number.isFinite(value)) continue;
    if (value < low) low = value;
    if (value > high) high = value;
  }
  return [low, high];
}

/** Where `value` lies between two bounds, from 0 to 1. Halving first keeps the widest ranges from overflowing. */
export const shareOf = (value, [low, high]) => (high > low ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5);

/** Ticks, as {share, text}, at round numbers between two bounds. */
export function roundTicks(bounds, most) {
  const rough = bounds[1] / most - bounds[0] / most;
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough);
  if (!(step > 0)) return [{ share: 0.5, text: brief(bounds[0]) }];
  const first = Math.ceil(bounds[0] / step);
  return Array.from({ length: most + 1 }, (_, n) => Number(((first + n) * step).toPrecision(14)))
    .filter((value) => value <= bounds[1])
    .map((value) => ({ share: shareOf(value, bounds), text: String(value) }));
}

/** Ticks at the middle of some of `size` equal bands. */
function bandTicks({ size, label }, most) {
  const step = Math.ceil(size / most);
  return Array.from({ length: Math.ceil(size / step) }, (_, n) => ({ share: (n * step + 0.5) / size, text: label(n * step) }));
}

/** A plot area inside a figure of the given size. Ticks are {share, text}; shares run rightwards and downwards. */
export function frame({ width, height, right = 20, title, x, y }) {
  const left = 36 + widest(y.ticks.map((tick) => tick.text));
  const area = { x: left, y: 10, width: width - left - right, height: height - 54 };
  const bottom = area.y + area.height;
  const room = Math.max(1, Math.floor(area.width / (widest(x.ticks.map((tick) => tick.text)) + 14)));
  const xTicks = x.ticks.filter((_, n) => n % Math.ceil(x.ticks.length / room) === 0);
  const figure = svg(
    "svg",
    { class: "figure", viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": title },
    xTicks.map(({ share, text }) => {
      const [at, half] = [area.x + share * area.width, widest([text]) / 2];
      return svg("text", { x: Math.min(Math.max(at, half), width - half), y: bottom + 17, "text-anchor": "middle" }, clip(text));
    }),
    y.ticks.flatMap(({ share, text }) => {
      const at = area.y + share * area.height;
      const rule = y.ruled ? svg("line", { class: "rule", x1: area.x, x2: area.x + area.width, y1: at, y2: at }) : null;
      return [rule, svg("text", { x: area.x - 7, y: at + 4, "text-anchor": "end" }, clip(text))];
    }),
    svg("text", { class: "title", x: area.x + area.width / 2, y: bottom + 38, "text-anchor": "middle" }, x.name),
    svg("text", { class: "title", transform: `translate(12 ${area.y + area.height / 2}) rotate(-90)`, "text-anchor": "middle" }, y.name),
  );
  return { figure, area };
}

/** A line of text that follows the pointer. `describe` is given its place in the area, as two shares. */
export function readout(figure, area, describe) {
  const line = html("p", { class: "readout" });
  figure.addEventListener("pointermove", (event) => {
    const point = new DOMPoint(event.clientX, event.clientY).matrixTransform(figure.getScreenCTM().inverse());
    const shares = [(point.x - area.x) / area.width, (point.y - area.y) / area.height];
    line.textContent = shares.every((share) => share >= 0 && share < 1) ? describe(...shares) : "";
  });
  return line;
}

function bitmap(area, width, height, shareAt) {
  const canvas = html("canvas", { width, height });
  const pixels = new ImageData(width, height);
  for (let y = 0; y < height; y++) {
    for (let x = 0; x < width; x++) {
      const share = shareAt(y, x);
      if (Number.isFinite(share)) pixels.data.set([...colour(share), 255], 4 * (y * width + x));
    }
  }
  canvas.getContext("2d").putImageData(pixels, 0, 0);
  return svg("image", { ...area, href: canvas.toDataURL(), preserveAspectRatio: "none" });
}

/**
 * Cells coloured by `value(row, column)`, and left clear where that is not finite.
 * `rows` and `columns` are {name, size, label(position)}.
 */
export function cellMap({ width, height, name, rows, columns, value, bounds }) {
  const { figure, area } = frame({
    width,
    height,
    right: 44 + widest(bounds.map(brief)),
    title: `${name} by ${rows.name} and ${columns.name}`,
    x: { name: columns.name, ticks: bandTicks(columns, 16) },
    y: { name: rows.name, ticks: bandTicks(rows, Math.floor(height / 30)) },
  });
  const [tall, wide] = [rows, columns].map((axis) => Math.min(axis.size, MOST_PIXELS));
  const sampled = (y, x) => value(Math.floor((y * rows.size) / tall), Math.floor((x * columns.size) / wide));
  const shade = (number) => (Number.isFinite(number) ? shareOf(number, bounds) : NaN);
  const key = { x: area.x + area.width + 16, y: area.y, width: 12, height: area.height };
  figure.append(
    bitmap(area, wide, tall, (y, x) => shade(sampled(y, x))),
    bitmap(key, 1, 128, (y) => 1 - y / 127),
    svg("text", { x: key.x + 18, y: key.y + 9 }, brief(bounds[1])),
    svg("text", { x: key.x + 18, y: key.y + key.height }, brief(bounds[0])),
  );

  const [cellWidth, cellHeight] = [area.width / columns.size, area.height / rows.size];
  const cells = cellHeight >= 15 && cellWidth >= 15 ? rows.size * columns.size : 0;
  const numbers = Array.from({ length: cells }, (_, n) => value(Math.floor(n / columns.size), n % columns.size));
  if (widest(numbers.map(brief)) + 4 <= cellWidth) {
    numbers.forEach((number, n) => {
      if (!Number.isFinite(number)) return;
      const x = area.x + ((n % columns.size) + 0.5) * cellWidth;
      const y = area.y + (Math.floor(n / columns.size) + 0.5) * cellHeight + 4;
      figure.append(svg("text", { class: shade(number) < 0.55 ? "on-dark" : "on-light", x, y, "text-anchor": "middle" }, brief(number)));
    });
  }

  const line = readout(figure, area, (across, down) => {
    const [row, column] = [Math.floor(down * rows.size), Math.floor(across * columns.size)];
    const place = [[rows, row], [columns, column]].filter(([axis]) => axis.name).map(([axis, n]) => `${axis.name} = ${axis.label(n)}`);
    return `${place.join(", ")}: ${name} = ${value(row, column) ?? "none"}`;
  });
  return html("div", {}, figure, line);
}
