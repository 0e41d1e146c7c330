// Values over two axes, as coloured cells.

import { labelAt } from "./axis.js";
import { html, note, svg } from "./dom.js";
import { clamp, frame, plotHeight, labelTicks, LINE_HEIGHT, readout, shareOf, tickWidth, widest } from "./figure.js";
import { briefNumber } from "./format.js";

// Even steps in lightness, from dark violet to yellow, so that order survives colour blindness and print.
const VIRIDIS = [
  [68, 1, 84],
  [59, 82, 139],
  [33, 145, 140],
  [94, 201, 98],
  [253, 231, 37],
];
const MOST_CAPTIONS = 600;

function palette(ramp) {
  return Array.from({ length: 256 }, (_, level) => {
    const place = (level / 255) * (ramp.length - 1);
    const low = Math.min(Math.floor(place), ramp.length - 2);
    return [...ramp[low].map((channel, c) => channel + (ramp[low + 1][c] - channel) * (place - low)), 255];
  });
}

/** An image of shades from 0 to 1, a row of `width` after another. NaN is left clear. */
function bitmap(box, width, shades, ramp) {
  const [pixels, colours] = [new ImageData(width, shades.length / width), palette(ramp)];
  const bytes = pixels.data;
  shades.forEach((shade, n) => {
    const colour = colours[Math.round(255 * shade)];
    if (colour) for (let c = 0; c < 4; c++) bytes[4 * n + c] = colour[c];
  });
  const canvas = html("canvas", { width, height: pixels.height });
  canvas.getContext("2d", { willReadFrequently: true }).putImageData(pixels, 0, 0);
  return svg("image", { ...box, href: canvas.toDataURL(), preserveAspectRatio: "none" });
}

/** Each label's first pixel, and the one after its last. Every label has at least one. */
function pixelBands({ edges }, length) {
  const starts = Int32Array.from(edges.subarray(0, -1).map((edge) => Math.min(Math.round(edge * length), length - 1)));
  return [starts, starts.map((start, n) => Math.max(start + 1, Math.round(edges[n + 1] * length)))];
}

/** The mean shade of the cells that cover each pixel, and whether any pixel has several. */
function paint({ width, height }, across, down, rows, shade) {
  const [sums, counts] = [new Float64Array(width * height), new Int32Array(width * height)];
  const [[lefts, rights], [tops, bottoms]] = [pixelBands(across, width), pixelBands(down, height)];
  for (const row of rows) {
    const [own, column, line] = [shade(row), across.index[row], down.index[row]];
    if (!Number.isFinite(own)) continue;
    for (let y = tops[line]; y < bottoms[line]; y++) {
      for (let pixel = y * width + lefts[column]; pixel < y * width + rights[column]; pixel++) {
        sums[pixel] += own;
        counts[pixel]++;
      }
    }
  }
  return { shades: sums.map((sum, pixel) => sum / counts[pixel]), merged: counts.some((cells) => cells > 1) };
}

/** Each cell's number written in it, if there is room for them all. */
function captions(area, across, down, rows, text, shade) {
  if (rows.length > MOST_CAPTIONS) return [];
  const band = ({ edges, index }, row, length) => [edges[index[row]] * length, edges[index[row] + 1] * length];
  const cells = Array.from(rows, (row) => ({
    row,
    x: band(across, row, area.width),
    y: band(down, row, area.height),
    text: text(row),
  }));
  if (!cells.every(({ x, y, text }) => x[1] - x[0] >= widest([text]) + 4 && y[1] - y[0] >= 14)) return [];
  return cells.map(({ row, x, y, text }) => {
    const ground = !Number.isFinite(shade(row)) ? "on-clear" : shade(row) < 0.55 ? "on-dark" : "on-light";
    return svg(
      "text",
      {
        class: `cell ${ground}`,
        x: area.x + (x[0] + x[1]) / 2,
        y: area.y + (y[0] + y[1]) / 2 + 4,
        "text-anchor": "middle",
      },
      text,
    );
  });
}

/**
 * Draws `rows`, no two of which share a cell of the laid-out axes `across` and `down`.
 * `value` is {name, numbers, text(row)}, and `extremes` are the rows with its least and greatest number.
 */
export function heatMap({ width, height, across, down, value, rows, extremes, ramp = VIRIDIS }) {
  const bounds = extremes.map((row) => value.numbers[row]);
  const brief = (row) => briefNumber(value.text(row), bounds);
  const shade = (row) => (Number.isFinite(value.numbers[row]) ? shareOf(value.numbers[row], bounds) : NaN);
  const [least, greatest] = extremes.map(brief);
  const keyHeight = width < 560 ? 46 : 20;
  const { figure, area } = frame({
    width,
    height: height - keyHeight,
    title: `${value.name} by ${down.name} and ${across.name}`,
    x: { name: across.title, ticks: (length) => labelTicks(across, length, tickWidth(across)) },
    y: { name: down.title, ticks: labelTicks(down, plotHeight(height - keyHeight), LINE_HEIGHT) },
  });
  const { shades, merged } = paint(area, across, down, rows, shade);
  figure.append(bitmap(area, area.width, shades, ramp), ...captions(area, across, down, rows, brief, shade));

  const scale = bitmap(
    { width: "100%", height: 10 },
    64,
    new Float64Array(64).map((_, n) => (bounds[0] < bounds[1] ? n / 63 : 0.5)),
    ramp,
  );
  const key = html(
    "p",
    { class: "key" },
    html("b", {}, value.name),
    html("span", {}, least),
    svg("svg", { height: 10 }, scale),
    html("span", {}, greatest),
  );
  const line = readout(figure, area, {
    start: [0, 0],
    at: (x, y) => [labelAt(across, x), labelAt(down, y)],
    step: ([column, line], right, lower) => [clamp(column + right, across.size), clamp(line + lower, down.size)],
    read([column, line]) {
      const row = rows.find((each) => across.index[each] === column && down.index[each] === line);
      const place = [
        [down, line],
        [across, column],
      ]
        .filter(([axis]) => axis.name)
        .map(([axis, n]) => `${axis.name} = ${axis.label(n)}`);
      const text = `${place.join(", ")}: ${row === undefined ? "no row" : `${value.name} = ${value.text(row)}`}`;
      return { text, across: across.centres[column], down: down.centres[line] };
    },
  });
  return [
    figure,
    html("div", { class: "caption" }, line, key),
    merged ? note("Cells that share a pixel show their mean.") : null,
  ];
}
