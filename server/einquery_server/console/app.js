// Ties the editor, the list of tables and the views together.

import { request } from "./api.js";
import { showChart } from "./chart.js";
import { byId, chip, empty, enable, html, onPress, redraw, tabs } from "./dom.js";
import { readDraft, requestOf, setUpEditor } from "./editor.js";
import { EXAMPLES } from "./examples.js";
import { count, counted, duration } from "./format.js";
import { gridView } from "./grid.js";
import { remember, replaceDraft, setUpHistory } from "./history.js";
import { comparisonView, ofKernels, planView, whereItRan } from "./plan.js";
import { readTable, tableList, tableView } from "./tables.js";
import { setUpToken } from "./token.js";
import { setUpUpload } from "./upload.js";
import { attend, isBusy, showError, showStatus } from "./work.js";

const TIMED_RUNS = 3;
const TIMING_MS = 500; // no further run is started once this much has been spent on one route

const state = {
  view: "rows",
  run: null, // the last request that ran: {request, result}
  plan: null,
  table: null, // the chosen table's name
  uploadNotes: [], // what the server assumed about its file
  reading: null, // the AbortController of the requests for it
  listings: 0,
};

const view = byId("view");

const hint = (text) => html("p", { class: "empty hint" }, text);

const VIEWS = {
  rows: () =>
    redraw(
      view,
      state.run ? gridView(state.run.result) : hint("Choose an example above, or write a query and press Run."),
    ),
  chart: () => (state.run ? showChart(view, state.run.result) : redraw(view, hint("Run a query to draw its result."))),
  plan: () => redraw(view, state.plan ? planView(state.plan) : hint("Run or explain a query to see what runs where.")),
  table: () =>
    state.table === null ? redraw(view, empty("Choose a table from the list to see its rows and axes.")) : showTable(),
};

const markView = tabs(byId("views"), (chosen) => showView(chosen));

function remarks() {
  if (state.view === "table") return state.table === null ? [] : state.uploadNotes;
  if (state.view === "plan" || !state.run || state.run.result.complete) return [];
  return [
    `The result is too large for this page, which has only its first ${counted(state.run.result.rows.length, "row")}. A download has them all.`,
  ];
}

function showView(chosen = state.view) {
  const hadFocus = view.contains(document.activeElement);
  state.reading?.abort();
  if (chosen !== state.view) view.scrollTo(0, 0);
  state.view = chosen;
  markView(chosen);
  redraw(
    byId("remarks"),
    remarks().map((remark) => html("p", {}, remark)),
  );
  try {
    VIEWS[chosen]();
  } catch (error) {
    redraw(view, empty(`This view could not be drawn: ${error.message}`)); // which says nothing of the query
    reportError(error);
  }
  if (hadFocus && !view.contains(document.activeElement)) view.focus({ preventScroll: true });
  showButtons();
}

/** Reads the table afresh each time, since anyone may have replaced or dropped it. */
async function showTable() {
  const { signal } = (state.reading = new AbortController());
  redraw(view, empty(`Reading ${state.table}…`));
  try {
    const table = await readTable(state.table, signal);
    if (!signal.aborted) redraw(view, tableView(table, showRows));
  } catch (error) {
    if (signal.aborted) return;
    redraw(view, empty(error.code === "not_found" ? `The table ${state.table} no longer exists.` : error.message));
  }
  listTables().catch(showError);
}

function showButtons() {
  const result = !isBusy() && state.run?.result.columns.length > 0;
  for (const button of [byId("run"), byId("explain"), ...byId("examples").children]) enable(button, !isBusy());
  enable(byId("compare"), result && "sql" in state.run.request);
  for (const button of document.querySelectorAll("[data-download]")) enable(button, result);
  view.setAttribute("aria-busy", isBusy());
  byId("downloads").hidden = state.view === "table";
}

function forgetResult() {
  state.run = state.plan = null;
  byId("comparison").hidden = true;
  showView(state.view === "table" ? "rows" : state.view);
}

function rowCount({ columns, rows, complete }) {
  return !columns.length ? "Done" : complete ? counted(rows.length, "row") : `The first ${count(rows.length)} rows`;
}

/** Returns the status to show. */
async function execute(job, asked, chosenView) {
  forgetResult();
  try {
    state.run = { request: asked, result: await job.request("POST", "console/run", { body: { request: asked } }) };
  } finally {
    listTables().catch(() => {}); // even a script that failed may have changed them
    if (state.view === "table") showView();
  }
  const { result } = state.run;
  state.plan = result.stats;
  showView(chosenView ?? state.view);
  return `${rowCount(result)} in ${duration(result.ms)} on ${whereItRan(result.stats)}`;
}

async function executeDraft(job, chosenView) {
  const draft = readDraft();
  const asked = requestOf(draft);
  remember(draft, "Not finished"); // in case the page is closed first
  try {
    const status = await execute(job, asked, chosenView);
    remember(draft, rowCount(state.run.result));
    return status;
  } catch (error) {
    remember(draft, job.cancelled ? "Cancelled" : "Failed");
    throw error;
  }
}

async function bestTime(job, asked, leastRuns = 1) {
  const runs = [];
  const spent = () => runs.reduce((total, { ms }) => total + ms, 0);
  while (runs.length < leastRuns || (runs.length < TIMED_RUNS && spent() < TIMING_MS)) {
    runs.push(await job.request("POST", "console/time", { body: { request: asked } }));
  }
  return runs.sort((a, b) => a.ms - b.ms)[0];
}

async function compareWithDuckDB(job) {
  const { request: asked, result } = state.run;
  showStatus("Timing a warm run");
  // After kernels have run it, `auto` may spend one run on timing DuckDB.
  const warm = await bestTime(job, asked, ofKernels(result.stats, "op").length ? 2 : 1);
  showStatus("Timing DuckDB alone");
  const alone = await bestTime(job, { ...asked, options: { ...asked.options, route: "never" } });
  redraw(byId("comparison"), comparisonView(result.complete ? result : null, warm, alone));
  byId("comparison").hidden = false;
  return `${counted(warm.count, "row")} in ${duration(warm.ms)} on ${whereItRan(warm.stats)}`;
}

const run = () => attend("Running", (job) => executeDraft(job));

const runExample = (sql) =>
  attend("Running", async (job) => {
    replaceDraft({ language: "sql", sql, route: "auto", precision: "full" });
    await executeDraft(job, "chart");
    return compareWithDuckDB(job);
  });

const showRows = (sql) =>
  attend("Running", async (job) => `${state.table}: ${await execute(job, { sql, options: {} }, "rows")}`);

const explain = () =>
  attend("Planning", async (job) => {
    const body = requestOf(readDraft());
    forgetResult();
    state.plan = await job.request("POST", "explain", { body });
    showView("plan");
    return "Planned, not run";
  });

const download = (kind) =>
  attend("Downloading", async (job) => {
    const body = { request: state.run.request, result_id: state.run.result.result_id };
    const href = URL.createObjectURL(await job.request("POST", `console/download/${kind}`, { body, blob: true }));
    html("a", { href, download: `result.${kind}` }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60_000); // by when the browser has begun to save it
    return `Downloaded result.${kind}`;
  });

function openTable(name, uploadNotes = []) {
  Object.assign(state, { table: name, uploadNotes });
  showView("table");
  byId("output").scrollIntoView({ block: "nearest" });
}

async function listTables() {
  const listing = ++state.listings;
  const { tables } = await request("GET", "tables");
  if (listing === state.listings) redraw(byId("tables"), tableList(tables, state.table, openTable));
}

const deviceChip = ({ name, model, failure }) =>
  chip(name, [name, failure ? "failed" : model].filter(Boolean).join(" · "));

async function refresh() {
  try {
    const [{ devices }] = await Promise.all([request("GET", "devices"), listTables()]);
    redraw(byId("devices"), devices.map(deviceChip));
    if (state.view === "table") showView();
  } catch (error) {
    showError(error);
  }
}

function reconnect() {
  showError(null);
  refresh();
}

const compare = () => attend("Timing", compareWithDuckDB);
for (const [id, action] of Object.entries({ run, explain, compare, refresh: reconnect })) onPress(byId(id), action);
for (const button of document.querySelectorAll("[data-download]"))
  onPress(button, () => download(button.dataset.download));
redraw(
  byId("examples"),
  Object.entries(EXAMPLES).map(([title, sql]) => onPress(html("button", {}, title), () => runExample(sql))),
);
document.addEventListener("busychange", showButtons);
new ResizeObserver(
  () => state.view === "chart" && requestAnimationFrame(() => state.view === "chart" && showView()),
).observe(byId("output"));

setUpEditor(run);
setUpHistory();
setUpToken(reconnect);
setUpUpload(({ name, rows, notes }) => {
  if (!isBusy()) showStatus(`Stored ${counted(rows, "row")} in ${name}`);
  openTable(name, notes);
});
showView();
refresh();
