// The editor: its draft, which outlives a reload, and the request that the draft stands for.

import { byId, tabs } from "./dom.js";
import { browserStore, tabStore } from "./storage.js";

const FIELDS = ["sql", "equation", "operands", "route", "precision"];

let language = "sql";

const markLanguage = tabs(byId("languages"), (chosen) => writeDraft({ language: chosen }));

export const readDraft = () => ({ language, ...Object.fromEntries(FIELDS.map((id) => [id, byId(id).value])) });

/** Sets the fields that `draft` has, and leaves the others. */
export function writeDraft(draft) {
  language = draft.language ?? language;
  markLanguage(language);
  for (const panel of document.querySelectorAll("[data-panel]")) panel.hidden = panel.dataset.panel !== language;
  for (const id of FIELDS) if (id in draft) byId(id).value = draft[id];
  saveDraft();
}

// Each tab has a draft of its own. A new tab starts from the one that was edited last.
function saveDraft() {
  for (const store of [tabStore, browserStore]) store.set("draft", readDraft());
}

export const focusEditor = () => byId(language === "sql" ? "sql" : "equation").focus();

export function requestOf({ language, sql, equation, operands, route, precision }) {
  const options = { route, precision };
  if (language === "sql") {
    if (!sql.trim()) throw new Error("The editor is empty. Write some SQL, or choose an example above.");
    return { sql, options };
  }
  const parts = splitOperands(operands);
  if (!parts.length) throw new Error("An einsum needs an equation and at least one operand.");
  return { equation: equation.trim(), operands: parts.map(operand), options };
}

/** Splits at the commas that lie outside brackets, braces and quotes. */
function splitOperands(text) {
  const parts = [""];
  let depth = 0;
  for (const token of text.match(/"[^"]*"|./gs) ?? []) {
    depth += "[{".includes(token) - "]}".includes(token);
    if (token === "," && depth === 0) parts.push("");
    else parts[parts.length - 1] += token;
  }
  return parts.map((part) => part.trim()).filter(Boolean);
}

function operand(text) {
  if (!/^[[{"]|^-?[\d.]+$/.test(text)) return text;
  try {
    // Numbers are sent as they were typed: JavaScript would turn 2.0 into an integer, and round a long one.
    const value = JSON.parse(text, (_, part, typed) =>
      typeof part === "number" && typed ? JSON.rawJSON(typed.source) : part,
    );
    return /^[{"]/.test(text) ? value : { array: value };
  } catch {
    throw new Error(`The operand ${text} is not valid JSON.`);
  }
}

export function setUpEditor(run) {
  writeDraft(tabStore.get("draft") ?? browserStore.get("draft") ?? {});
  byId("editor").addEventListener("input", saveDraft);
  byId("editor").addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || event.isComposing) return;
    if (!(event.ctrlKey || event.metaKey || event.target.tagName === "INPUT")) return;
    event.preventDefault();
    if (!event.repeat) run();
  });
}
