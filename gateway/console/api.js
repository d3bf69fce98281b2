// Requests to the server. Paths are relative, so they follow --api-prefix and any proxy.

import { keyHeaders, keyWasRefused } from "./key.js";

export class Refusal extends Error {
  /** `error` is the server's, in OpenAI's shape. */
  constructor(status, error, retryAfter = null) {
    super(error?.message ?? `HTTP status ${status}`);
    Object.assign(this, { status, error, retryAfter });
  }
}

/**
 * A successful response. Any other throws a Refusal with the server's words. A 401 locks the page,
 * unless the request is an `order`, for which a key that is good for the rest may not do.
 */
export async function request(path, { body, signal, order = false }) {
  const key = keyHeaders();
  const posted = body && {
    method: "POST",
    headers: { "Content-Type": "application/json", ...key },
    body: JSON.stringify(body),
  };
  const response = await fetch(path, { headers: key, signal, cache: "no-store", ...posted });
  if (response.ok) return response;
  if (response.status === 401 && !order) keyWasRefused(key);
  const refusal = await response.json().catch(() => null); // a proxy's error may be a page
  throw new Refusal(response.status, refusal?.error, Number(response.headers.get("Retry-After")));
}

/** The events of a streamed reply, in one list for each piece that the network delivers. */
export async function* stream(path, body, signal) {
  const response = await request(path, { body: { ...body, stream: true }, signal });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    const events = lines.filter((l) => l.startsWith("data: {")).map((l) => JSON.parse(l.slice(6)));
    yield events.filter((event) => !event.error);
    const error = events.find((event) => event.error)?.error;
    if (error) throw new Refusal(error.code, error);
    if (lines.includes("data: [DONE]")) return;
  }
  throw new Error("the stream ended early");
}
