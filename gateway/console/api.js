// Requests to the server. Paths are relative, so they follow --api-prefix and any proxy.

import { keyHeaders, keyWasRefused } from "./key.js";

export const PATIENCE_MS = 10_000; // for an answer that waits for no model

/** An error that the server, or a proxy, has sent. */
export class Refusal extends Error {
  /** `error` is the server's, in OpenAI's shape. */
  constructor(status, error, retryAfter = null) {
    super(error?.message ?? `HTTP status ${status}`);
    Object.assign(this, { status, error, retryAfter });
  }
}

/**
 * Return a successful response, or throw a Refusal with the server's words. A 401 locks the page,
 * unless the request is an `order`, for which a key that is good for the rest may not do.
 * `key` is as `keyHeaders` gives it, and the other options are those of `fetch`.
 */
export async function request(path, { body, headers, key = keyHeaders(), order, ...options }) {
  const response = await fetch(path, {
    cache: "no-store",
    headers: { ...key, ...headers, ...(body && { "Content-Type": "application/json" }) },
    ...(body && { method: "POST", body: JSON.stringify(body) }),
    ...options,
  });
  if (response.ok) return response;
  if (response.status === 401 && !order) keyWasRefused(key);
  const refusal = await response.json().catch(() => null); // a proxy's error may be a page
  throw new Refusal(response.status, refusal?.error, Number(response.headers.get("Retry-After")));
}

export async function readJson(path) {
  const response = await request(path, { signal: AbortSignal.timeout(PATIENCE_MS) });
  return response.json();
}

/** A network's login page may answer in the server's place. Its bytes are not the stream's. */
export async function requestStream(path, options) {
  const response = await request(path, options);
  if (response.headers.get("Content-Type")?.startsWith("text/event-stream")) return response;
  throw new Error("the answer is not a stream");
}

/**
 * Yield the whole `events` of each piece that the network delivers, and their `nBytes`.
 * A stream is resumed by its bytes, so a part of an event is not counted until the rest has come.
 */
export async function* piecesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let piece; !(piece = await reader.read()).done; ) {
    unread += piece.value;
    const end = unread.lastIndexOf("\n\n");
    const text = end < 0 ? "" : unread.slice(0, end + 2);
    unread = unread.slice(text.length);
    const lines = text.split("\n").filter((line) => line.startsWith("data: {"));
    const events = lines.map((line) => JSON.parse(line.slice("data: ".length)));
    yield { events, nBytes: new TextEncoder().encode(text).length };
  }
}
