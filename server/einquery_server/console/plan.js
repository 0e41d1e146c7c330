// What ran on which device and for how long, and the same query's time on DuckDB alone.

import { asText, chip, duration, empty, html, meter, table } from "./dom.js";
import { extent } from "./figure.js";

export function planView({ steps, declined }) {
  if (!steps.length && !declined.length) return [empty("The statement has no steps.")];
  const longest = extent(steps.map((step) => step.elapsed_ms))[1];
  const rows = steps.map(({ op, device, elapsed_ms: ms, ...details }) => {
    const timed = typeof ms === "number";
    return html(
      "tr",
      {},
      html("td", {}, html("b", {}, op)),
      html("td", {}, chip(device)),
      html("td", { class: "number" }, timed ? duration(ms) : ""),
      html("td", {}, timed ? meter(device, longest ? ms / longest : 0) : null),
      html("td", {}, html("dl", {}, Object.entries(details).map(detail))),
    );
  });
  const headings = ["Step", "Device", "Time", "", "Details"].map((text) => html("th", { class: text === "Time" && "number" }, text));
  const reasons = declined.map((reason) => html("p", { class: "declined" }, reason));
  return [
    reasons.length ? html("div", { class: "stack" }, html("h2", {}, "Left to DuckDB"), reasons) : "",
    table("plan", headings, rows),
  ];
}

function detail([name, value]) {
  if (value === null || value === false) return null;
  return html("div", {}, html("dt", {}, name), value === true ? null : html("dd", {}, html("code", {}, detailText(value))));
}

function detailText(value) {
  if (Array.isArray(value)) return value.map(asText).join(value.every(Number.isInteger) ? " × " : ", ");
  if (typeof value !== "object") return String(value);
  return Object.entries(value).filter(([, part]) => part !== "").map(([key, part]) => `${key}(${asText(part)})`).join(" ");
}

/** The devices whose kernels computed something. */
export function kernelDevices({ steps }) {
  const computed = steps.filter((step) => step.device !== "duckdb" && !["load", "view", "emit"].includes(step.op));
  return [...new Set(computed.map((step) => step.device))];
}

export function comparisonView(stats, ms, duckdbMs) {
  const devices = kernelDevices(stats);
  const lane = (name, device, time) => [
    html("span", {}, name),
    html("span", { class: "number" }, duration(time)),
    meter(device, time / Math.max(ms, duckdbMs)),
  ];
  const ratio = duckdbMs >= ms ? `${(duckdbMs / ms).toFixed(1)}× as fast as` : `${(ms / duckdbMs).toFixed(1)}× as slow as`;
  return html(
    "div",
    { class: "stack" },
    html("b", {}, devices.length ? `${ratio} DuckDB alone` : "No kernel ran, so both times are DuckDB's"),
    html("div", { class: "race" }, lane("This run", devices[0] ?? "duckdb", ms), lane("DuckDB alone", "duckdb", duckdbMs)),
  );
}
