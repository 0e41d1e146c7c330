// Requests to the server that served this page.

const TOKEN_KEY = "einquery-token";
const MAX_RESULT_MB = 100; // a tab that parses much more JSON than this stops responding

export class ApiError extends Error {
  constructor(message, status = 0) {
    super(message);
    this.status = status;
  }
}

export const setToken = (token) => sessionStorage.setItem(TOKEN_KEY, token);

/** GET, or with a body POST. Aborting `signal` closes the connection, which cancels the work on the server. */
export async function request(path, body, signal) {
  const token = sessionStorage.getItem(TOKEN_KEY);
  const headers = { Accept: "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  if (body) headers["Content-Type"] = "application/json";
  let response, text;
  try {
    response = await fetch(`v1/${path}`, { method: body ? "POST" : "GET", headers, body: JSON.stringify(body), signal });
    text = await readBounded(response);
  } catch (error) {
    if (error instanceof TypeError) throw new ApiError("The server did not answer, or its answer broke off.");
    throw error;
  }
  let reply;
  try {
    reply = JSON.parse(text);
  } catch {
    throw new ApiError(`The server's answer is not JSON (HTTP ${response.status}).`, response.status);
  }
  if (!response.ok || reply.error) throw new ApiError(reply.error?.message ?? `HTTP ${response.status}`, response.status);
  return reply;
}

async function readBounded(response) {
  const reader = response.body.getReader();
  const chunks = [];
  let size = 0;
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    chunks.push(part.value);
    size += part.value.length;
    if (size > MAX_RESULT_MB * 1e6) {
      await reader.cancel();
      throw new ApiError(`The result is over ${MAX_RESULT_MB} MB. Add a LIMIT, or fetch it with the Python client.`);
    }
  }
  return new Blob(chunks).text();
}

/** Whether DuckDB's parser finds nothing but SELECT statements, with no write inside them. */
export async function onlyReads(sql, signal) {
  const reply = await request("query", { sql: "SELECT json_serialize_sql(?::VARCHAR)::VARCHAR", params: [sql] }, signal);
  const tree = reply.rows[0][0];
  return tree.startsWith('{"error":false') && !/"type":"\w+_QUERY_NODE"|"function_name":"nextval"/.test(tree);
}
