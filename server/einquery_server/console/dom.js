// Builds elements. Strings become text nodes, so data is never read as markup.

function fill(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== false) element.setAttribute(name, value);
  }
  for (const child of children.flat()) if (child !== null) element.append(child);
  return element;
}

export const byId = (id) => document.getElementById(id);

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const empty = (message) => html("p", { class: "empty" }, message);

export const note = (message) => html("p", { class: "muted" }, message);

/** Replaces an element's children. The focus passes from an old control to the new one with the same `data-key`. */
export function redraw(holder, ...children) {
  const key = holder.contains(document.activeElement) ? document.activeElement.dataset.key : undefined;
  holder.replaceChildren(...children.flat().filter(Boolean));
  if (key === undefined) return;
  const controls = [...holder.querySelectorAll("[data-key]")];
  (controls.find((control) => control.dataset.key === key) ?? controls[0])?.focus({ preventScroll: true });
}

/** `aria-disabled` stands in for `disabled`, which would take the focus from a button as it is pressed. */
export const enable = (button, enabled) => button.setAttribute("aria-disabled", !enabled);

export const isEnabled = (button) => button.getAttribute("aria-disabled") !== "true";

/** Calls `action` once for a press, even a double click or a key held down, and never while the button is disabled. */
export function onPress(button, action) {
  button.addEventListener("click", (event) => event.detail < 2 && isEnabled(button) && action());
  button.addEventListener("keydown", (event) => event.repeat && event.key === "Enter" && event.preventDefault());
  return button;
}

/** Makes a row of tabs work by pointer and by arrow keys. Returns a function that marks one as chosen. */
export function tabs(list, choose) {
  const buttons = [...list.children];
  buttons.forEach((button, n) => {
    button.addEventListener("click", () => choose(button.dataset.tab));
    button.addEventListener("keydown", (event) => {
      const next = { ArrowLeft: n - 1, ArrowRight: (n + 1) % buttons.length, Home: 0, End: -1 }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      buttons.at(next).focus();
      buttons.at(next).click();
    });
  });
  return (chosen) => {
    for (const button of buttons) {
      button.setAttribute("aria-selected", button.dataset.tab === chosen);
      button.tabIndex = button.dataset.tab === chosen ? 0 : -1;
    }
  };
}

/** A labelled list of `[value, text]` choices. `changed` is given the new value. */
export function picker(label, choices, chosen, changed) {
  const options = choices.map(([value, text]) => html("option", { selected: value === chosen }, text));
  const change = (event) => changed(choices[event.target.selectedIndex][0]);
  return html("label", {}, label, html("select", { "aria-label": label, "data-key": label, change }, options));
}

const deviceClass = (device) => `device ${/^(cuda|duckdb)/.exec(device)?.[0] ?? "cpu"}`;

export const chip = (device, text = device) => html("span", { class: `chip ${deviceClass(device)}` }, text);

export function meter(device, share) {
  const element = html("div", { class: `meter ${deviceClass(device)}` });
  element.style.width = `${100 * share}%`;
  return element;
}
