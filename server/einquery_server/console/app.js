// Ties the editor, the list of tables and the views together.

import { onlyReads, request, setToken } from "./api.js";
import { chartView } from "./chart.js";
import { chip, counted, duration, empty } from "./dom.js";
import { gridView } from "./grid.js";
import { comparisonView, kernelDevices, planView } from "./plan.js";
import { tableList, tableView } from "./tables.js";

const byId = (id) => document.getElementById(id);

const state = {
  language: "sql",
  view: "rows",
  run: null, // the last request that ran: {body, result, ms}
  plan: null,
  table: null,
  running: null, // the AbortController of the work in flight
};

const VIEWS = {
  rows: () => (state.run ? gridView(state.run.result) : [empty("Run a query to see its rows. Ctrl+Enter runs it.")]),
  chart: () => (state.run ? chartView(state.run.result, chartSize()) : [empty("A result with one or two axes is drawn here.")]),
  plan: () => (state.plan ? planView(state.plan) : [empty("Run or explain a query to see what runs where.")]),
  table: () => (state.table ? tableView(state.table, showRows) : [empty("Choose a table to see its axes and layout.")]),
};

const chartSize = () => ({ width: byId("view").clientWidth - 32, height: Math.max(220, byId("view").clientHeight - 92) });

function markTab(list, chosen) {
  for (const tab of byId(list).children) tab.setAttribute("aria-selected", tab.dataset.tab === chosen);
}

function showView(view = state.view) {
  state.view = view;
  markTab("views", view);
  byId("view").replaceChildren();
  byId("view").append(...VIEWS[view]());
}

function showLanguage(language) {
  state.language = language;
  markTab("languages", language);
  for (const panel of document.querySelectorAll("[data-panel]")) panel.hidden = panel.dataset.panel !== language;
}

function showError(error) {
  byId("error").textContent = error?.message ?? "";
  byId("error").hidden = !error;
  if (error?.status === 401 && !byId("token-dialog").open) byId("token-dialog").showModal();
}

function showButtons() {
  byId("run").disabled = byId("explain").disabled = Boolean(state.running);
  byId("compare").disabled = Boolean(state.running) || !state.run?.body.sql;
  byId("cancel").hidden = !state.running;
}

/** Runs one piece of work at a time, with a clock and a way to cancel it. `work` returns the closing status. */
async function attend(verb, work) {
  if (state.running) return;
  state.running = new AbortController();
  const start = performance.now();
  const status = (text) => (byId("status").textContent = text);
  const clock = setInterval(() => status(`${verb} ${((performance.now() - start) / 1000).toFixed(1)} s`), 100);
  status(verb);
  showError(null);
  showButtons();
  try {
    status(await work(state.running.signal));
  } catch (error) {
    status(error.name === "AbortError" ? "Cancelled" : "Failed");
    if (error.name !== "AbortError") showError(error);
  } finally {
    clearInterval(clock);
    state.running = null;
    showButtons();
  }
}

function editorBody() {
  const options = { route: byId("route").value, precision: byId("precision").value };
  if (state.language === "sql") return { sql: byId("sql").value, options };
  return { equation: byId("equation").value.trim(), operands: splitOperands(byId("operands").value).map(operand), options };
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
  if (!/^[[{]|^-?[\d.]+$/.test(text)) return text;
  try {
    return text.startsWith("{") ? JSON.parse(text) : { array: JSON.parse(text) };
  } catch {
    throw new Error(`The operand ${text} is not valid JSON.`);
  }
}

async function timed(body, signal) {
  const start = performance.now();
  const result = await request("sql" in body ? "query" : "einsum", body, signal);
  return { body, result, ms: performance.now() - start };
}

function forgetResult() {
  state.run = state.plan = null;
  byId("comparison").hidden = true;
  showView();
}

const run = () =>
  attend("Running", async (signal) => {
    forgetResult();
    try {
      state.run = await timed(editorBody(), signal);
    } finally {
      listTables().catch(() => {}); // even a script that failed may have changed them
    }
    const { rows, stats } = state.run.result;
    state.plan = stats;
    showView(state.view === "table" ? "rows" : state.view);
    return `${counted(rows.length, "row")} in ${duration(state.run.ms)} on ${kernelDevices(stats).join(", ") || "duckdb"}`;
  });

const explain = () =>
  attend("Planning", async (signal) => {
    forgetResult();
    state.plan = await request("explain", editorBody(), signal);
    showView("plan");
    return "Planned, not run";
  });

const compare = () =>
  attend("Running on DuckDB", async (signal) => {
    const { body, result, ms } = state.run;
    if (!(await onlyReads(body.sql, signal))) throw new Error("Only a SELECT can be timed again: a write would happen twice.");
    const alone = await timed({ ...body, options: { ...body.options, route: "never" } }, signal);
    byId("comparison").replaceChildren(comparisonView(result.stats, ms, alone.ms));
    byId("comparison").hidden = false;
    showView();
    return `${counted(alone.result.rows.length, "row")} in ${duration(alone.ms)} on duckdb`;
  });

const openTable = (name) =>
  attend("Reading the table", async (signal) => {
    state.table = await request(`tables/${encodeURIComponent(name)}`, undefined, signal);
    showView("table");
    await listTables();
    return "";
  });

function showRows() {
  const { schema, name } = state.table;
  const parts = schema === "main" ? [name] : [schema, name.slice(schema.length + 1)];
  showLanguage("sql");
  byId("sql").value = `FROM ${parts.map((part) => `"${part.replaceAll('"', '""')}"`).join(".")} LIMIT 1000`;
  run();
}

async function listTables() {
  const { tables } = await request("tables");
  if (!tables.some((entry) => entry.name === state.table?.name)) state.table = null;
  byId("tables").replaceChildren(...tableList(tables, state.table?.name, openTable));
}

const deviceChip = ({ name, model, failure }) => chip(name, [name, failure ? "failed" : model].filter(Boolean).join(" · "));

async function refresh() {
  try {
    const [{ devices }] = await Promise.all([request("devices"), listTables()]);
    byId("devices").replaceChildren(...devices.map(deviceChip));
    showError(null);
  } catch (error) {
    showError(error);
  }
}

for (const [id, action] of Object.entries({ run, explain, compare, refresh })) byId(id).addEventListener("click", action);
for (const tab of byId("views").children) tab.addEventListener("click", () => showView(tab.dataset.tab));
for (const tab of byId("languages").children) tab.addEventListener("click", () => showLanguage(tab.dataset.tab));
byId("cancel").addEventListener("click", () => state.running?.abort());
byId("change-token").addEventListener("click", () => byId("token-dialog").showModal());
byId("token-dialog").addEventListener("submit", () => {
  setToken(byId("token").value);
  byId("token").value = "";
  refresh();
});
byId("editor").addEventListener("keydown", (event) => {
  if (event.key === "Enter" && (event.ctrlKey || event.metaKey || event.target.tagName === "INPUT")) {
    event.preventDefault();
    run();
  }
});

showLanguage("sql");
showView();
refresh();
