// Numbers and cells as text. A number from the data is written exactly, or else marked with "≈".

const EXACT_LENGTH = 11; // a number with no more characters than this is never rounded

export const count = (number) => number.toLocaleString("en-US");

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const duration = (ms) => (ms >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms < 10 ? 2 : 1)} ms`);

export const megabytes = (bytes) => `${(bytes / 1e6).toFixed(1)} MB`;

export const isFloat = ({ type }) => type === "FLOAT" || type === "DOUBLE";

export const isNumeric = (column) =>
  isFloat(column) || /^(U?(TINY|SMALL|BIG|HUGE)?INT(EGER)?|DECIMAL\(.*\))$/.test(column.type);

export const asText = (value) =>
  value === null ? "NULL" : typeof value === "object" ? JSON.stringify(value) : String(value);

/** A FLOAT arrives widened to a double. This is the shortest number that reads back as the same FLOAT. */
function shortestFloat(value) {
  for (let digits = 1; digits <= 9; digits++) {
    const short = Number(value.toPrecision(digits));
    if (Math.fround(short) === value) return short;
  }
  return value;
}

export function cellText({ type }, value) {
  if (!/^FLOAT(\[\d*\])*$/.test(type)) return asText(value);
  const shorten = (part) =>
    Array.isArray(part) ? part.map(shorten) : typeof part === "number" ? shortestFloat(part) : part;
  return asText(shorten(value));
}

/** The text of a number, rounded if it is long, but never so far that it reads like one of its `neighbours`. */
export function briefNumber(text, neighbours) {
  if (text.length <= EXACT_LENGTH || !/^-?\d+[.e]/.test(text)) return text;
  const number = Number(text);
  const others = neighbours.map(Number).filter((other) => Number.isFinite(other) && other !== number);
  for (let digits = 5; digits < 16; digits++) {
    const rounded = Number(number.toPrecision(digits));
    if (rounded === number || String(rounded).length + 1 >= text.length) break;
    // One digit more than tells them apart, so that the gap between them is roughly right too.
    if (others.every((other) => other.toPrecision(digits - 1) !== number.toPrecision(digits - 1))) return `≈${rounded}`;
  }
  return text;
}
