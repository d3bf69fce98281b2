// Requests to the server. Paths are relative, so they follow --api-prefix and any proxy.

import { askForKey, keyHeaders } from "./key.js";

export class Refusal extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** A successful response. Any other throws a Refusal with the server's words. */
export async function request(path, options) {
  const key = keyHeaders();
  const headers = { ...options.headers, ...key };
  const response = await fetch(path, { ...options, headers, cache: "no-store" });
  if (response.ok) return response;
  if (response.status === 401) askForKey(key);
  const body = await response.json().catch(() => null); // a proxy's error may be a page
  throw new Refusal(response.status, body?.error?.message ?? `HTTP status ${response.status}`);
}

/** The events of a streamed reply, in one list for each piece that the network delivers. */
export async function* stream(path, body, signal) {
  const response = await request(path, {
    method: "POST",
    headers: { "Content-Type": "application/json" },
    body: JSON.stringify({ ...body, stream: true }),
    signal,
  });
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unfinished = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    const lines = (unfinished + piece.value).split("\n");
    unfinished = lines.pop();
    const events = lines.filter((l) => l.startsWith("data: {")).map((l) => JSON.parse(l.slice(6)));
    yield events.filter((event) => !event.error);
    const error = events.find((event) => event.error)?.error;
    if (error) throw new Refusal(error.code, error.message);
    if (lines.includes("data: [DONE]")) return;
  }
  throw new Error("the stream ended early");
}
