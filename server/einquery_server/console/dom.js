// Builds elements. Strings become text nodes, so data is never read as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child !== null) element.append(child);
  return element;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const empty = (message) => html("p", { class: "empty" }, message);

export const table = (kind, headings, rows) =>
  html("table", { class: kind }, html("thead", {}, html("tr", {}, headings)), html("tbody", {}, rows));

/** A labelled list of choices. `changed` is given the index of the new one. */
export function picker(label, choices, chosen, changed) {
  const options = choices.map((choice, index) => html("option", { selected: index === chosen }, choice));
  return html("label", {}, label, html("select", { change: (event) => changed(event.target.selectedIndex) }, options));
}

const deviceClass = (device) => `device ${/^(cuda|duckdb)/.exec(device)?.[0] ?? "cpu"}`;

export const chip = (device, text = device) => html("span", { class: `chip ${deviceClass(device)}` }, text);

export function meter(device, share) {
  const element = html("div", { class: `meter ${deviceClass(device)}` });
  element.style.width = `${100 * share}%`;
  return element;
}

export const count = (number) => number.toLocaleString("en-US");

export const counted = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;

export const duration = (ms) => (ms >= 1000 ? `${(ms / 1000).toFixed(2)} s` : `${ms.toFixed(ms < 10 ? 2 : 1)} ms`);

export const asText = (value) => (value === null ? "NULL" : typeof value === "object" ? JSON.stringify(value) : String(value));
