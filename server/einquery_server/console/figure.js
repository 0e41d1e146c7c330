// What lines and heat maps share: ticks, a frame, and a cursor that reads values.

import { html, svg } from "./dom.js";

const CHARACTER_WIDTH = 6.8;
const LONGEST_TICK = 16;
export const LINE_HEIGHT = 24; // the least distance between ticks that stand above each other

/** Only words are cut: a number or a time without its end would read as another. */
const clip = (text) =>
  text.length > LONGEST_TICK && !/^[≈\d\s.:e+-]{1,42}$/.test(text) ? `${text.slice(0, LONGEST_TICK - 1)}…` : text;

export const widest = (texts) => CHARACTER_WIDTH * Math.max(1, ...texts.map((text) => text.length));

/** The rows that hold the least and the greatest finite number, or null if none does. */
export function extremeRows(numbers, rows) {
  let [low, high] = [-1, -1];
  for (const row of rows) {
    if (!Number.isFinite(numbers[row])) continue;
    if (low < 0 || numbers[row] < numbers[low]) low = row;
    if (high < 0 || numbers[row] > numbers[high]) high = row;
  }
  return low < 0 ? null : [low, high];
}

/** Where `value` lies between two bounds, from 0 to 1. Halving first keeps the widest ranges from overflowing. */
export const shareOf = (value, [low, high]) =>
  high / 2 > low / 2 ? (value / 2 - low / 2) / (high / 2 - low / 2) : 0.5;

const roundStep = (least) =>
  [1, 2, 5, 10].map((factor) => factor * 10 ** Math.floor(Math.log10(least))).find((step) => step >= least);

/** Round numbers between two bounds. There may be none, where the bounds differ only in their last digits. */
export function roundNumbers([low, high], most) {
  const step = roundStep(high / most - low / most);
  if (!(step > 0)) return [];
  const numbers = Array.from({ length: most + 1 }, (_, n) =>
    Number(((Math.ceil(low / step) + n) * step).toPrecision(15)),
  );
  return [...new Set(numbers)].filter((number) => number >= low && number <= high);
}

/** The least distance between an axis's ticks when they stand side by side. */
export function tickWidth({ size, tick }) {
  const sample = [0, 1, size >> 2, size >> 1, size - 2, size - 1].filter((n) => n >= 0 && n < size);
  return widest(sample.map((n) => clip(tick(n)))) + 12;
}

/** Ticks, as {share, text}, at those labels of a laid-out axis that have `gap` pixels between them. */
export function labelTicks({ size, places, centres, tick }, length, gap) {
  const chosen = [];
  const offer = (n, room) =>
    chosen.every((other) => Math.abs(centres[other] - centres[n]) * length >= room) && chosen.push(n);
  if (places.length && places.length < size) offer(size - 1, gap); // NULL, which must not pass for a number
  const stride = roundStep(Math.max(1, (size * gap) / length));
  for (let n = 0; n < size; n += stride) offer(n, gap);
  // On an uneven axis, that leaves long stretches bare.
  for (let n = 0; n < size; n += Math.ceil(size / 5000)) offer(n, Math.max(gap, (stride * length) / size));
  if (chosen.length < 3) offer(size - 1, gap);
  return chosen.sort((a, b) => a - b).map((n) => ({ share: centres[n], text: clip(tick(n)) }));
}

/** The height of the plot area in a figure. */
export const plotHeight = (height) => height - 54;

/**
 * A plot area inside a figure of the given size. Shares run rightwards and downwards. `y.ticks` is a list, and
 * `x.ticks` a function of the area's width, which depends on that list.
 */
export function frame({ width, height, right = 12, title, x, y }) {
  const left = Math.min(30 + widest(y.ticks.map((tick) => tick.text)), width * 0.6);
  const area = {
    x: Math.round(left),
    y: 10,
    width: Math.max(20, Math.round(width - left - right)),
    height: plotHeight(height),
  };
  const bottom = area.y + area.height;
  let taken = -Infinity;
  const figure = svg(
    "svg",
    { class: "figure", width, height, role: "img", "aria-label": title, tabindex: 0, "data-key": "figure" },
    x.ticks(area.width).flatMap(({ share, text }) => {
      const [at, half] = [area.x + share * area.width, widest([text]) / 2];
      const middle = Math.min(Math.max(at, half), width - half);
      if (middle - half < taken) return [];
      taken = middle + half + 4;
      return [
        svg("line", { class: "mark", x1: at, x2: at, y1: bottom, y2: bottom + 4 }),
        svg("text", { class: "x", x: middle, y: bottom + 17, "text-anchor": "middle" }, text),
      ];
    }),
    y.ticks.flatMap(({ share, text }) => {
      const at = area.y + share * area.height;
      return [
        svg("line", {
          class: y.ruled ? "rule" : "mark",
          x1: area.x - 4,
          x2: area.x + (y.ruled ? area.width : 0),
          y1: at,
          y2: at,
        }),
        svg("text", { class: "y", x: area.x - 7, y: at + 4, "text-anchor": "end" }, text),
      ];
    }),
    svg("text", { class: "title", x: area.x + area.width / 2, y: bottom + 38, "text-anchor": "middle" }, x.name),
    svg(
      "text",
      { class: "title", transform: `translate(12 ${area.y + area.height / 2}) rotate(-90)`, "text-anchor": "middle" },
      y.name,
    ),
  );
  return { figure, area };
}

/**
 * A line of text that reads the value under the pointer, a tap or the arrow keys. `at` turns two shares of the area
 * into a position, `step` moves a position, and `read` gives its {text, across, down}.
 */
export function readout(figure, area, { start, at, step, read }) {
  const line = html("p", { class: "readout", "aria-live": "polite" }, "Point or tap to read a value.");
  const ring = svg("circle", { class: "cursor", r: 6, visibility: "hidden" });
  let position = null;

  function show(next) {
    position = next;
    const { text, across, down } = read(position);
    line.textContent = text;
    ring.setAttribute("visibility", Number.isFinite(down) ? "visible" : "hidden");
    ring.setAttribute("cx", area.x + across * area.width);
    ring.setAttribute("cy", area.y + (Number.isFinite(down) ? down : 0) * area.height);
  }

  function point(event) {
    const box = figure.getBoundingClientRect();
    const shares = [(event.clientX - box.x - area.x) / area.width, (event.clientY - box.y - area.y) / area.height];
    if (shares.every((share) => share > -0.03 && share < 1.03)) show(at(...shares));
  }

  figure.addEventListener("pointermove", point);
  figure.addEventListener("pointerdown", point);
  figure.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
    if (!move) return;
    event.preventDefault();
    show(position === null ? start : step(position, ...move));
  });
  figure.append(ring);
  return line;
}

export const clamp = (position, size) => Math.min(Math.max(position, 0), size - 1);
