// Requests to the server that served this page.

import { tabStore } from "./storage.js";

const NO_ANSWER = "The server did not answer, or its answer broke off.";
const LAST_WORD_MS = 300; // for the answer of a job that ended just before it was cancelled

export class ApiError extends Error {
  constructor(message, status = 0, code = "") {
    super(message);
    Object.assign(this, { status, code });
  }
}

export const tablePath = (name) => `tables/${encodeURIComponent(name)}`;

/**
 * Resolves to the answer's JSON, or with `blob` to its bytes. `body` is a file, or else is sent as JSON.
 * Aborting `signal` closes the connection, which stops the work on the server.
 */
export function request(method, path, { body, headers = {}, signal, blob = false, sent, received } = {}) {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    const call = new XMLHttpRequest(); // fetch cannot tell how much of a file has been sent
    call.open(method, `v1/${path}`);
    call.responseType = "blob";
    const token = tabStore.get("token");
    const named = {
      "Content-Type": "application/json",
      ...(token && { Authorization: `Bearer ${token}` }),
      ...headers,
    };
    for (const [name, value] of Object.entries(named)) call.setRequestHeader(name, value);
    if (sent) call.upload.onprogress = (event) => sent(event.loaded);
    if (received) call.onprogress = (event) => received(event.loaded);
    call.onload = () => resolve(blob && call.status === 200 ? call.response : parsed(call));
    call.onerror = () => reject(new ApiError(NO_ANSWER));
    call.onabort = () => reject(signal?.reason ?? new ApiError(NO_ANSWER));
    signal?.addEventListener("abort", () => call.abort());
    call.send(body instanceof Blob ? body : JSON.stringify(body));
  });
}

async function parsed({ response, status }) {
  let reply;
  try {
    reply = JSON.parse(await response.text());
  } catch {
    throw new ApiError(`The server's answer is not JSON (HTTP ${status}).`, status);
  }
  if (status !== 200) throw new ApiError(reply.error?.message ?? `HTTP ${status}`, status, reply.error?.code);
  return reply;
}

/** Requests made one after another, which can be asked for their progress and cancelled. */
export class Job {
  cancelled = false;
  bytes = 0; // of the current request's answer, so far
  #key = Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(16)).join("");
  #connection = new AbortController();

  async request(method, path, options) {
    if (this.cancelled) throw new ApiError("the request was cancelled", 499, "cancelled");
    this.bytes = 0;
    const headers = { ...options.headers, "X-Request-ID": `console-${this.#key}` };
    const received = (bytes) => (this.bytes = bytes);
    return request(method, path, { ...options, headers, signal: this.#connection.signal, received });
  }

  /** The share of the running statement that is done, or null if the server cannot tell. */
  async progress() {
    return (await request("GET", `console/jobs/${this.#key}`)).done;
  }

  /** The connection stays open if it can, since only the answer says whether a write had already committed. */
  async cancel() {
    this.cancelled = true;
    const { found } = await request("DELETE", `console/jobs/${this.#key}`).catch(() => ({}));
    if (!found) setTimeout(() => this.#connection.abort(), LAST_WORD_MS);
  }
}
