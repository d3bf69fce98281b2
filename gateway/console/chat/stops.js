// Stopping replies on the server. A resumable stream runs on when its connection closes, so an
// order to stop is kept, and given again, until the server has taken it.

import { PATIENCE_MS, Refusal, request } from "../api.js";
import { isLocked } from "../key.js";
import { Records } from "../storage.js";

// A stop can overtake its own request, so the server is told once more after this time.
const REPEAT_MS = 2000;

const stops = new Records("stop", { version: 2 }); // by stream, with the time it was `ordered`
const undelivered = new Set(); // the streams whose last order did not reach the server
let sending = Promise.resolve();
let timer = 0;
let onNews = () => {};

/** By stream: the key that began it, which alone can read and stop it. */
export const streamKeys = new Map();

export function startStops(listener) {
  onNews = listener;
  sendStops();
}

export function orderStop(stream) {
  stops.put({ id: stream, ordered: Date.now() });
  sendStops();
}

/** Whether the server may still be generating a reply that was stopped here. */
export const isStopUndelivered = (stream) => undelivered.has(stream);

/** Resolves once the orders have been tried, which frees their places in the key's limits. */
export const stopsWereSent = () => sending;

function sendStops() {
  sending = Promise.all(stops.all().map(sendStop)).then(() => {
    clearTimeout(timer);
    if (stops.all().length) timer = setTimeout(sendStops, REPEAT_MS);
    else undelivered.clear();
    onNews();
  });
}

async function sendStop({ id: stream, ordered }) {
  const isRepeated = !(Math.abs(Date.now() - ordered) < REPEAT_MS);
  const wasTaken = !isLocked() && (await deleteStream(stream));
  if (wasTaken) undelivered.delete(stream);
  else undelivered.add(stream);
  if (wasTaken && isRepeated) {
    stops.delete(stream);
    streamKeys.delete(stream);
  }
}

/** Resolves to false if it is worth trying again. */
async function deleteStream(stream) {
  const path = `v1/stream?conv_id=${encodeURIComponent(stream)}`;
  const signal = AbortSignal.timeout(PATIENCE_MS);
  try {
    await request(path, { method: "DELETE", key: streamKeys.get(stream), keepalive: true, signal });
    return true;
  } catch (error) {
    if (error.status === 401) streamKeys.delete(stream);
    return error instanceof Refusal && error.status !== 401 && error.status < 500;
  }
}
