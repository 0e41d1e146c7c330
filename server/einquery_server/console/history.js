// The queries that were run in this browser, and the drafts that something else replaced.

import { byId, empty, html, onPress, redraw } from "./dom.js";
import { focusEditor, readDraft, writeDraft } from "./editor.js";
import { browserStore } from "./storage.js";

const MOST_ENTRIES = 100;
const MOST_CHARACTERS = 1_000_000; // browsers allow a site about five times this

const entries = () => browserStore.get("history") ?? [];

const textOf = ({ language, sql, equation, operands }) =>
  (language === "sql" ? sql : `${equation}  ${operands}`).trim();

/** The draft without the other language's fields. */
function ownFields({ sql, equation, operands, ...rest }) {
  return rest.language === "sql" ? { ...rest, sql } : { ...rest, equation, operands };
}

export function remember(draft, outcome) {
  if (!textOf(draft)) return;
  const older = entries().filter((entry) => textOf(entry.draft) !== textOf(draft));
  const all = [{ draft: ownFields(draft), outcome, time: Date.now() }, ...older].slice(0, MOST_ENTRIES);
  let room = MOST_CHARACTERS;
  browserStore.set(
    "history",
    all.filter((entry) => textOf(entry.draft).length <= room && (room -= textOf(entry.draft).length) >= 0),
  );
  showHistory();
}

/** Puts a draft in the editor. The text that it replaces goes to the history, unless it is there already. */
export function replaceDraft(draft) {
  const replaced = { ...readDraft(), language: draft.language };
  if (!entries().some((entry) => textOf(entry.draft) === textOf(replaced))) remember(replaced, "Not run");
  writeDraft(draft);
}

function entryButton({ draft, outcome, time }) {
  const when = new Date(time).toLocaleString(undefined, {
    month: "short",
    day: "numeric",
    hour: "2-digit",
    minute: "2-digit",
  });
  const text = textOf(draft).slice(0, 300);
  const button = html(
    "button",
    { class: "entry", "data-key": time },
    html("code", {}, text),
    html("span", {}, `${outcome} · ${when}`),
  );
  return onPress(button, () => {
    replaceDraft(draft);
    focusEditor();
  });
}

function showHistory() {
  redraw(
    byId("history"),
    entries().length ? entries().map(entryButton) : empty("The queries that you run are kept here."),
  );
}

export function setUpHistory() {
  onPress(byId("clear-history"), () => {
    if (!entries().length || !confirm("Forget every query in the history?")) return;
    browserStore.set("history", []);
    showHistory();
  });
  addEventListener("storage", (event) => event.key === "einquery-history" && showHistory());
  showHistory();
}
