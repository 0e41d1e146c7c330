// The dialog that stores a file as a table.

import { request, tablePath } from "./api.js";
import { byId, enable, isEnabled } from "./dom.js";
import { megabytes } from "./format.js";

const TEXT_TYPES = {
  csv: "text/csv",
  txt: "text/csv",
  dat: "text/csv",
  tsv: "text/tab-separated-values",
  tab: "text/tab-separated-values",
};
const FORMATS =
  "The console takes CSV, TSV, Parquet, Arrow and .npy files. For NetCDF, Zarr and others, use `einquery load`.";

let connection = null; // the AbortController of the upload in flight

function describe(file) {
  const [, stem, suffix = "", gzipped] = /^(.*?)(?:\.([^.]+?))?(\.gz)?$/is.exec(file.name);
  const name = stem.replace(/[^\p{L}\p{M}\p{N}_]+/gu, "_").replace(/^_|_$/g, "") || "data";
  return { table: name.replace(/^\d/, "t_$&"), textType: TEXT_TYPES[suffix.toLowerCase()], gzipped };
}

function chooseFile() {
  const [file] = byId("upload-file").files;
  if (file) byId("upload-name").value = describe(file).table;
  byId("upload-csv").hidden = !(file && describe(file).textType);
  byId("upload-error").textContent = "";
}

/** Options are written as the server's messages write them: `date_order=dmy null='n/a'`. */
function csvOptions(text) {
  return (text.match(/(?:[^\s']|'[^']*'|')+/g) ?? []).map((option) => {
    const [, name, value = "true"] = /^([^=]*)(?:=(.*))?$/s.exec(option);
    return [name, value.replace(/^'(.+)'$/s, "$1")];
  });
}

function showProgress(bytes, size) {
  byId("upload-progress").hidden = false;
  if (bytes < size) byId("upload-progress").value = bytes / size;
  else byId("upload-progress").removeAttribute("value");
  byId("upload-status").textContent =
    bytes < size ? `${megabytes(bytes)} of ${megabytes(size)} sent` : "The server is reading the file";
}

function send(signal) {
  const [file] = byId("upload-file").files;
  const { textType, gzipped } = describe(file);
  const parameters = new URLSearchParams(textType ? csvOptions(byId("upload-options").value) : []);
  parameters.set("mode", byId("upload-mode").value);
  if (byId("upload-dims").value.trim()) parameters.set("dims", byId("upload-dims").value);
  const headers = {
    "Content-Type": textType ?? "application/octet-stream",
    ...(gzipped && { "Content-Encoding": "gzip" }),
  };
  const sent = (bytes) => showProgress(bytes, file.size);
  return request("PUT", `${tablePath(byId("upload-name").value.trim())}?${parameters}`, {
    body: file,
    headers,
    signal,
    sent,
  });
}

/** `stored` is given the server's reply, {name, rows, notes}. */
export function setUpUpload(stored) {
  const [dialog, form] = [byId("upload-dialog"), byId("upload-form")];
  byId("upload").addEventListener("click", () => dialog.showModal());
  byId("upload-file").addEventListener("change", chooseFile);
  byId("upload-close").addEventListener("click", () => dialog.close());
  dialog.addEventListener("close", () => {
    connection?.abort();
    form.reset();
    chooseFile();
  });
  form.addEventListener("submit", async (event) => {
    event.preventDefault();
    if (!isEnabled(byId("upload-send"))) return;
    enable(byId("upload-send"), false);
    byId("upload-error").textContent = "";
    connection = new AbortController();
    try {
      const reply = await send(connection.signal);
      dialog.close();
      stored(reply);
    } catch (error) {
      if (dialog.open) byId("upload-error").textContent = error.code === "unsupported_format" ? FORMATS : error.message;
    } finally {
      enable(byId("upload-send"), true);
      byId("upload-progress").hidden = true;
      byId("upload-status").textContent = "";
    }
  });

  // Left to itself, the browser would leave the page to show a file that is dropped on it.
  addEventListener("dragover", (event) => event.dataTransfer.types.includes("Files") && event.preventDefault());
  addEventListener("drop", (event) => {
    if (!event.dataTransfer.files.length) return;
    event.preventDefault();
    if (!isEnabled(byId("upload-send"))) return;
    byId("upload-file").files = event.dataTransfer.files;
    chooseFile();
    if (event.dataTransfer.files.length > 1)
      byId("upload-error").textContent = "Only the first of these files will be uploaded.";
    if (!dialog.open) dialog.showModal();
  });
}
