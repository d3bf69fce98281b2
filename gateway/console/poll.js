// When to read the server: one reading at a time, and none while the page is hidden.

const SHORTEST_MS = 1000;
export const LONGEST_MS = 5000;
const REST_FACTOR = 10; // a server that is slow to answer is asked less often

/** `read` resolves to whether it succeeded. Returns a function that asks for a reading now. */
export function startPolling(read) {
  let timer;
  let reading = false;
  let failures = 0;

  async function poll() {
    clearTimeout(timer);
    if (reading || document.hidden) return;
    reading = true;
    const started = performance.now();
    try {
      failures = (await read()) ? 0 : failures + 1;
    } finally {
      reading = false;
      const took = performance.now() - started;
      const rest = Math.max(SHORTEST_MS, SHORTEST_MS * failures, REST_FACTOR * took);
      timer = setTimeout(poll, Math.min(rest, LONGEST_MS));
    }
  }

  document.addEventListener("visibilitychange", poll);
  poll();
  return poll;
}
