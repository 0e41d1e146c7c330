// Draws a CuTe layout: each cell of two axes, shaded by its offset in the buffer.

import { axisOf, laidOut } from "./axis.js";
import { html, note, picker, redraw } from "./dom.js";
import { extremeRows } from "./figure.js";
import { heatMap } from "./heatmap.js";

const CORNER = 12;
const MOST_POSITIONS = 256;
const GREYS = [
  [40, 46, 54],
  [226, 230, 235],
]; // so that offsets are not taken for a chart's values

/** The top-level modes of text such as "((4,2),8):((8,64),1)", each a list of [extent, stride], fastest first. */
function parseLayout(text) {
  const nested = (side) =>
    JSON.parse(
      side
        .replaceAll("(", "[")
        .replaceAll(")", "]")
        .replace(/,\s*\]/g, "]"),
    );
  const [shape, stride] = text
    .split(":")
    .map(nested)
    .map((side) => (Array.isArray(side) ? side : [side]));
  const leaves = (mode) => [mode].flat(Infinity);
  return shape.map((mode, m) => leaves(mode).map((size, n) => [size, leaves(stride[m])[n]]));
}

const sizeOf = (mode) => mode.reduce((product, [size]) => product * size, 1);

function offsetOf(mode, position) {
  let offset = 0;
  for (const [size, stride] of mode) {
    offset += (position % size) * stride;
    position = Math.floor(position / size);
  }
  return offset;
}

function positionsOf({ mode }, corner) {
  const step = corner ? 1 : Math.ceil(sizeOf(mode) / MOST_POSITIONS);
  return Array.from(
    { length: Math.min(Math.ceil(sizeOf(mode) / step), corner ? CORNER : Infinity) },
    (_, n) => n * step,
  );
}

function offsetMap(sides, corner, size) {
  const [lines, columns] = sides.map((side) => positionsOf(side, corner));
  const cells = lines.flatMap((line) => columns.map((column) => [line, column]));
  const [down, across] = sides.map(({ name }, s) =>
    laidOut(
      axisOf(
        { name, type: "BIGINT" },
        cells.map((cell) => cell[s]),
      ),
      "even",
      true,
    ),
  );
  const numbers = cells.map(([line, column]) => offsetOf(sides[0].mode, line) + offsetOf(sides[1].mode, column));
  const rows = cells.map((_, n) => n);
  const value = { name: "offset", numbers, text: (row) => `@${numbers[row]}` };
  return heatMap({ ...size, across, down, value, rows, extremes: extremeRows(numbers, rows), ramp: GREYS });
}

/** Fills `holder`, which must be on the page already. `names` are those of the layout's axes. */
export function showLayout(holder, text, names) {
  const modes = /^[\d(), -]+:[\d(), -]+$/.test(text) ? parseLayout(text) : []; // a table of offsets has no stride
  if (!modes.length || modes.some((mode) => sizeOf(mode) === 0))
    return redraw(holder, note("This layout has no strides to draw."));
  const named = modes.map((mode, m) => ({ mode, name: names[m] }));
  if (named.length === 1) named.unshift({ mode: [[1, 0]], name: "" });
  const choice = { down: named.length - 2, across: named.length - 1, corner: false };

  const choose = (part, other) => (chosen) => {
    if (other && choice[other] === chosen) choice[other] = choice[part];
    choice[part] = chosen;
    draw();
  };

  function draw() {
    const axes = named.map((axis, n) => [n, axis.name]);
    const others = modes.length > 2 ? " The other axes are at position 0." : "";
    const size = { width: Math.min(holder.clientWidth, 760), height: modes.length > 1 ? 340 : 130 };
    redraw(
      holder,
      note(`These are places in memory, not the table's values. The axes count positions, not labels.${others}`),
      html(
        "div",
        { class: "controls" },
        modes.length > 1 ? picker("across", axes, choice.across, choose("across", "down")) : null,
        modes.length > 1 ? picker("down", axes, choice.down, choose("down", "across")) : null,
        picker(
          "show",
          [
            [false, "every position"],
            [true, `the first ${CORNER}`],
          ],
          choice.corner,
          choose("corner"),
        ),
      ),
      offsetMap([named[choice.down], named[choice.across]], choice.corner, size),
    );
  }

  draw();
}
