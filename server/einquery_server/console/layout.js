// Draws a CuTe layout: each cell of two axes, coloured by its offset in the buffer.

import { html, picker } from "./dom.js";
import { cellMap, extent } from "./figure.js";

const CORNER = 12;
const MOST_CELLS = 512;

/** The top-level modes of text such as "((4,2),8):((8,64),1)", each a list of [extent, stride], fastest first. */
function parseLayout(text) {
  const nested = (side) => JSON.parse(side.replaceAll("(", "[").replaceAll(")", "]").replace(/,\s*\]/g, "]"));
  const [shape, stride] = text.split(":").map(nested).map((side) => (Array.isArray(side) ? side : [side]));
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

export function layoutDrawing(text, names) {
  if (!/^[\d(), -]+:[\d(), -]+$/.test(text)) return null; // an axis read through a table of offsets has no stride
  const modes = parseLayout(text);
  if (!modes.length || modes.some((mode) => sizeOf(mode) === 0)) return null;
  const named = modes.map((mode, m) => ({ mode, name: names[m] ?? `axis ${m}` }));
  if (named.length === 1) named.unshift({ mode: [[1, 0]], name: "" });
  const choice = { down: named.length - 2, across: named.length - 1, corner: false };
  const holder = html("div");

  function axisOf({ mode, name }) {
    const size = Math.min(sizeOf(mode), choice.corner ? CORNER : MOST_CELLS);
    const position = (n) => (choice.corner ? n : Math.floor((n * sizeOf(mode)) / size));
    const offsets = Array.from({ length: size }, (_, n) => offsetOf(mode, position(n)));
    return { name, size, offsets, label: (n) => (name ? String(position(n)) : "") };
  }

  function choose(side, other, index) {
    if (choice[other] === index) choice[other] = choice[side];
    choice[side] = index;
    draw();
  }

  function draw() {
    const [rows, columns] = [named[choice.down], named[choice.across]].map(axisOf);
    const bounds = [0, 1].map((end) => extent(rows.offsets)[end] + extent(columns.offsets)[end]);
    const choices = named.map((axis) => axis.name);
    const zoom = (index) => {
      choice.corner = index === 1;
      draw();
    };
    holder.replaceChildren(
      html(
        "div",
        { class: "controls" },
        modes.length > 1 ? picker("down", choices, choice.down, (index) => choose("down", "across", index)) : null,
        modes.length > 1 ? picker("across", choices, choice.across, (index) => choose("across", "down", index)) : null,
        picker("show", ["every position", `the first ${CORNER}`], Number(choice.corner), zoom),
      ),
      cellMap({
        width: 640,
        height: modes.length > 1 ? 330 : 110,
        name: "offset",
        rows,
        columns,
        bounds,
        value: (row, column) => rows.offsets[row] + columns.offsets[column],
      }),
      html("p", { class: "muted" }, `Colour is each cell's offset in memory${modes.length > 2 ? ", with the other axes at 0" : ""}.`),
    );
  }

  draw();
  return holder;
}
