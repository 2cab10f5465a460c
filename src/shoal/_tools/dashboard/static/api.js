// Fetches the JSON of the server's views.

import { nodeNames } from "./format.js";
import { queryString } from "./url.js";

const PATIENCE_MS = 30_000;

/** A request that got no answer (its status is 0), or an answer that is an error. */
export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

export async function get(view, params = {}, patienceMs = PATIENCE_MS) {
  let response, text;
  try {
    const signal = AbortSignal.timeout(patienceMs);
    response = await fetch(`api/${view}${queryString(params)}`, { signal });
    text = await response.text();
  } catch {
    throw new ApiError("The dashboard cannot be reached. The cluster may have ended.", 0);
  }
  if (response.status === 401) location.reload(); // The server then asks for the token.
  if (response.headers.get("Content-Type") !== "application/json") {
    throw new ApiError(`The dashboard answered ${response.status}: ${text}`, response.status);
  }
  const data = JSON.parse(text);
  if (!response.ok) throw new ApiError(data.error, response.status);
  for (const [id, name] of Object.entries(data.node_names)) nodeNames.set(id, name);
  return data;
}

/** Waits for several calls of `get`, and joins their answers and their notices. */
export async function combined(...requests) {
  const answers = (await Promise.all(requests)).filter(Boolean);
  const notices = new Set(answers.flatMap((answer) => answer.notices));
  return Object.assign({}, ...answers, { notices: [...notices] });
}
