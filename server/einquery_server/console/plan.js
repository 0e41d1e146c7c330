// What ran on which device and for how long, and the same query's time on DuckDB alone.

import { chip, empty, html, meter, note } from "./dom.js";
import { asText, duration } from "./format.js";

const NOT_KERNELS = ["load", "view", "emit", "sql"];

export function planView({ steps, declined, planned, planning_ms: planningMs }) {
  if (!steps.length && !declined.length) return [empty("The statement has no steps.")];
  const longest = steps.reduce((most, step) => Math.max(most, step.elapsed_ms ?? 0), 0);
  const items = steps.map(({ op, device, elapsed_ms: ms, ...details }) => {
    const timed = typeof ms === "number";
    return html(
      "li",
      {},
      html("b", {}, op),
      html("span", {}, device ? chip(device) : null),
      html("span", { class: "number" }, timed ? duration(ms) : ""),
      html("div", {}, timed ? meter(device, longest ? ms / longest : 0) : null),
      html("dl", {}, Object.entries(details).map(detail)),
    );
  });
  const reasons = declined.map((reason) => html("p", { class: "declined" }, reason));
  return [
    planned ? html("p", { class: "planning muted" }, `Planning took ${duration(planningMs)}.`) : null,
    reasons.length ? html("div", { class: "stack" }, html("h2", {}, "Left to DuckDB"), reasons) : null,
    html("ol", { class: "plan", "aria-label": "Steps" }, items),
  ];
}

function detail([name, value]) {
  if (value === null || value === false) return null;
  return html(
    "div",
    {},
    html("dt", {}, name),
    value === true ? null : html("dd", {}, html("code", {}, detailText(value))),
  );
}

function detailText(value) {
  if (Array.isArray(value)) return value.map(asText).join(value.every(Number.isInteger) ? " × " : ", ");
  if (typeof value !== "object") return String(value);
  return Object.entries(value)
    .filter(([, part]) => part !== "")
    .map(([key, part]) => `${key}(${asText(part)})`)
    .join(" ");
}

/** The distinct values of one field, over the steps that kernels computed. */
export const ofKernels = ({ steps }, field) => [
  ...new Set(steps.filter((step) => !NOT_KERNELS.includes(step.op)).map((step) => step[field])),
];

export const whereItRan = (stats) => ofKernels(stats, "device").join(", ") || "duckdb";

function verdict(warm, alone) {
  if (!ofKernels(warm.stats, "op").length) return "No kernel ran: both times are DuckDB's";
  if (ofKernels(alone.stats, "op").length) return "einsum() needs kernels, so both runs used them";
  const ratio = Math.max(alone.ms / warm.ms, warm.ms / alone.ms);
  return `${ratio.toFixed(ratio < 10 ? 1 : 0)}× as ${alone.ms >= warm.ms ? "fast" : "slow"} as DuckDB alone`;
}

/** Each run is {ms, stats}. `first` is null if that run stopped before its last row. */
export function comparisonView(first, warm, alone) {
  const runs = [
    ["First run", first],
    ["Warm", warm],
    ["DuckDB alone", alone],
  ].filter(([, run]) => run);
  const longest = Math.max(...runs.map(([, run]) => run.ms));
  const lanes = runs.flatMap(([name, { ms, stats }]) => [
    html("span", {}, name),
    html("span", { class: "number" }, duration(ms)),
    meter(whereItRan(stats), ms / longest),
  ]);
  const kernels = ofKernels(warm.stats, "op");
  const summary = html(
    "div",
    {},
    html("b", {}, verdict(warm, alone)),
    kernels.length
      ? html(
          "p",
          { class: "kernels" },
          "Kernels: ",
          html("code", {}, kernels.join(", ")),
          " on ",
          chip(whereItRan(warm.stats)),
        )
      : null,
    note("Timed on the server, with no rows sent."),
  );
  return [summary, html("div", { class: "race" }, lanes)];
}
