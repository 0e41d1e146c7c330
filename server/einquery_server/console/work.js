// Runs one piece of work at a time, with its status, its progress, its error and a way to cancel it.

import { Job } from "./api.js";
import { byId, onPress } from "./dom.js";
import { megabytes } from "./format.js";
import { askForToken } from "./token.js";

const TICK_MS = 250;

let running = null;

export const isBusy = () => running !== null;

export function showError(error) {
  byId("error").textContent = error?.message ?? "";
  byId("error").hidden = !error;
  if (error?.status === 401) askForToken();
}

export const showStatus = (text) => (byId("status").textContent = text);

function showRunning(job) {
  running = job;
  if (!job && document.activeElement === byId("cancel")) byId("run").focus();
  byId("cancel").hidden = !job;
  byId("progress").hidden = true;
  byId("clock").textContent = "";
  document.dispatchEvent(new Event("busychange"));
}

async function followProgress(job) {
  const start = performance.now();
  for (;;) {
    await new Promise((resolve) => setTimeout(resolve, TICK_MS));
    const done = running === job && !job.bytes ? await job.progress().catch(() => null) : null;
    if (running !== job) return;
    if (done === null) byId("progress").removeAttribute("value");
    else byId("progress").value = done;
    byId("progress").hidden = false;
    const seconds = `${((performance.now() - start) / 1000).toFixed(1)} s`;
    const parts = [
      done !== null && `${Math.floor(100 * done)}%`,
      job.bytes && `${megabytes(job.bytes)} received`,
      seconds,
    ];
    byId("clock").textContent = parts.filter(Boolean).join(" · ");
  }
}

/** Does nothing while other work runs. `work` is given a Job, and returns the closing status. */
export async function attend(status, work) {
  if (running) return;
  const job = new Job();
  showStatus(status);
  showError(null);
  showRunning(job);
  followProgress(job);
  try {
    showStatus(await work(job));
  } catch (error) {
    const cancelled = job.cancelled && (error.code === "cancelled" || !error.status);
    showStatus(cancelled ? "Cancelled" : "Failed");
    if (!cancelled || /commit/.test(error.message)) showError(error);
  } finally {
    showRunning(null);
  }
}

onPress(byId("cancel"), () => {
  showStatus("Cancelling");
  running?.cancel();
});
